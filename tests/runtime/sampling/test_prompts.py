"""Long prompts, given embeddings, clip_skip and textual inversions."""

import base64
import io

import numpy as np
import pytest
import torch

from ait_diffusion.compile.checkpoint import configs, seeded
from ait_diffusion.runtime.errors import RequestError
from ait_diffusion.runtime.options import Options
from tests.support.reference import distance
from tests.support.workflows import CLOSE, LONG, SMALL, Model

families = pytest.mark.parametrize("model", ["sd15", "sdxl"], indirect=True)


@families
@pytest.mark.parametrize(
    ("prompt", "negative", "chunks"), [(LONG, "fog", 2), ("a cat", LONG * 4, 6)], ids=["2", "6"]
)
def test_a_long_prompt_is_used_whole(model, prompt, negative, chunks):
    expected = model.expected(None, **model.long_arguments(prompt, negative, chunks))
    assert distance(model.generate(prompt, negative_prompt=negative), expected) < CLOSE / 10


def test_the_last_token_counts_and_one_more_is_refused(sd15):
    sd15.assert_matches("a " * 75)
    assert not np.array_equal(sd15.generate("a " * 450), sd15.generate("a " * 449 + "b"))
    with pytest.raises(RequestError, match="the prompt has 451 tokens, and the limit is 450"):
        sd15.generate("a " * 451)


@families
def test_given_embeddings_generate_what_their_text_generates(model):
    positive = model.chunked(LONG, 2)
    assert distance(model.generate(None, **positive), model.generate(LONG)) < CLOSE / 10
    both = positive | {f"negative_{name}": value for name, value in model.chunked("fog", 1).items()}
    assert distance(model.generate(None, **both), model.generate(LONG, negative_prompt="fog")) < CLOSE / 10
    batch = {name: torch.cat([model.chunked(text, 1)[name] for text in "ab"]) for name in positive}
    assert distance(model.generate(None, **batch), model.generate(["a", "b"])) < CLOSE / 10


def test_embeddings_reach_a_server_as_npy_in_base64(sd15):
    np.save(file := io.BytesIO(), sd15.chunked("a cat", 1)["prompt_embeds"].numpy())
    options = Options.parse(SMALL | {"prompt_embeds": base64.b64encode(file.getvalue()).decode()})
    (picture,) = sd15.pipe.generate(sd15.pipe.start(options))
    assert distance(picture.image, sd15.pipe("a cat", **SMALL).images[0]) < CLOSE


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            dict(prompt_embeds=torch.zeros(1, 70, 64)),
            r"has shape \[1, 70, 64\], and this model takes \[77, 64\]",
        ),
        (dict(prompt_embeds=torch.zeros(1, 77, 64)), "needs pooled_prompt_embeds"),
        (dict(prompt_embeds=torch.full((77, 64), torch.nan)), "not finite"),
        (dict(prompt_embeds=b"\x93NUMPY"), "whole .npy file"),
        (dict(prompt="a cat", prompt_embeds=torch.zeros(77, 64)), "not both"),
        ({}, "prompt: Field required"),
    ],
)
def test_bad_embeddings_are_named(sdxl, options, message):
    with pytest.raises(RequestError, match=message):
        sdxl.pipe(**options)


def test_sdxl_skips_from_its_last_layer_but_one(tmp_path, monkeypatch):
    narrow = seeded.narrowed(configs.MODEL_CONFIGS["sdxl"])
    for name in ("text_encoder", "text_encoder_2"):
        narrow[name]["num_hidden_layers"] = 4
    monkeypatch.setattr(seeded, "narrowed", lambda _: narrow)
    model = Model("sdxl", tmp_path)
    assert (
        distance(
            model.assert_matches(clip_skip=2, negative_prompt="fog"), model.generate(negative_prompt="fog")
        )
        > CLOSE
    )
