"""`(words:1.2)`: how it is read, and what it does to the embeddings."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ait_diffusion.runtime.errors import RequestError
from ait_diffusion.runtime.sampling.emphasis import escape_weights, split_weights
from tests.support.reference import distance
from tests.support.workflows import CLOSE, LONG


@pytest.mark.parametrize(
    ("prompt", "runs"),
    [
        ("a (red:1.2) cat", [("a ", 1), ("red", 1.2), (" cat", 1)]),
        ("(red hat : .5 ), (fog:-1)", [("red hat ", 0.5), (", ", 1), ("fog", -1)]),
        ("(a (b:2) c:1.5)", [("a ", 1.5), ("b", 3), (" c", 1.5)]),
        ("((a:2))", [("(", 1), ("a", 2), (")", 1)]),
        (r"(ada \(opera\):2)", [("ada (opera)", 2)]),
        ("(a (b) c:2)", [("a (b) c", 2)]),
        (r"\(16:9)", [("(16:9)", 1)]),
        ("(a), [b], {c}, d:2), (e:f), (g", [("(a), [b], {c}, d:2), (e:f), (g", 1)]),
        (r"a\b (:2)", [(r"a\b ", 1)]),
    ],
)
def test_reading(prompt, runs):
    assert split_weights(prompt) == runs


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.text("a():1.\\ ", min_size=1))
def test_escaped_text_is_text(text):
    assert split_weights(escape_weights(text)) == [(text, 1)]


def test_a_huge_weight_is_refused():
    for prompt in ("(year:1984)", "(" * 400 + "a" + ":9)" * 400):
        with pytest.raises(RequestError, match="backslash"):
            split_weights(prompt)


@pytest.mark.parametrize("model", ["sd15", "sdxl"], indirect=True)
def test_each_encoder_scales_the_words_tokens_and_keeps_its_chunks_mean(model):
    """A narrow tokenizer has a token for each letter, so "cat" is at 34 to 36 of the second chunk."""
    embeds = model.long_arguments(f"{LONG}cat", "fog", 2)
    for name, chunk, span, weight in (
        ("prompt", 1, slice(34, 37), 1.6),
        ("negative_prompt", 0, slice(1, 4), 0.3),
    ):
        for part in embeds[f"{name}_embeds"][0, 77 * chunk : 77 * (chunk + 1)].split(32, 1):
            mean = part.mean()
            part[span] *= weight
            part *= mean / part.mean()
    image = model.generate(f"{LONG}(cat:1.6)", negative_prompt="(fog:0.3)")
    assert distance(image, model.expected(None, **embeds)) < CLOSE / 5
    assert distance(image, model.generate(f"{LONG}cat", negative_prompt="fog")) > CLOSE
    assert torch.equal(*(model.pipe.encode_prompt(prompt)[0] for prompt in ("a (cat:1.0)", "a cat")))
