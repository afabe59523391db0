"""A textual inversion's word is used wherever diffusers uses it, and whole."""

import argparse

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from ait_diffusion.runtime.errors import CheckpointError
from ait_diffusion.runtime.options import Options
from tests.support.eager import build_eager, load_eager
from tests.support.reference import distance
from tests.support.workflows import CLOSE, SMALL


def vectors(seed, count=3):
    return torch.randn(count, 32, generator=torch.Generator().manual_seed(seed))


def test_textual_inversions_match_diffusers_in_each_format(sd15, tmp_path):
    save_file({"<toy>": vectors(0, 1)[0]}, tmp_path / "learned_embeds.safetensors")
    torch.save(
        {"string_to_param": {"*": torch.nn.Parameter(vectors(1))}, "name": "x"}, tmp_path / "Bad-Hands.pt"
    )
    save_file({"emb_params": vectors(2)}, tmp_path / "third.safetensors")
    pipe, reference = load_eager(sd15.bundle), sd15.load_reference()
    files = {"learned_embeds.safetensors": None, "Bad-Hands.pt": None, "third.safetensors": "ugly"}
    words = [pipe.load_textual_inversion(tmp_path / name, token) for name, token in files.items()]
    assert words == ["<toy>", "bad-hands", "ugly"]
    for name, word in zip(files, words, strict=True):
        reference.load_textual_inversion(str(tmp_path / name), word)
    image = pipe("a <toy>, UGLY", negative_prompt="Bad-Hands", output_type="np", **SMALL).images
    assert (
        distance(image, sd15.expected("a <toy>, ugly", reference, negative_prompt="bad-hands")) < CLOSE / 10
    )
    with pytest.raises(CheckpointError, match="'ugly' is taken"):
        pipe.load_textual_inversion(tmp_path / "Bad-Hands.pt", "Ugly")


def test_an_sdxl_inversion_fills_both_encoders(sdxl, sd15, tmp_path):
    save_file({"clip_l": vectors(0), "clip_g": vectors(1)}, path := tmp_path / "toy.safetensors")
    pipe, reference = load_eager(sdxl.bundle), sdxl.load_reference()
    pipe.load_textual_inversion(path)
    reference.load_textual_inversion({"toy": vectors(0)}, "toy", reference.tokenizer, reference.text_encoder)
    reference.load_textual_inversion(
        {"toy": vectors(1)}, "toy", reference.tokenizer_2, reference.text_encoder_2
    )
    # Left as it is, transformers pools at the largest id, which is now the new word's.
    reference.text_encoder_2.text_model.eos_token_id = reference.tokenizer_2.eos_token_id
    assert (
        distance(pipe("a toy car", output_type="np", **SMALL).images, sdxl.expected("a toy car", reference))
        < CLOSE / 10
    )
    with pytest.raises(CheckpointError, match="does not fit this model"):
        sd15.pipe.load_textual_inversion(path)


def test_too_many_vectors_and_other_files_are_refused(sd15, tmp_path):
    save_file({"a": vectors(0, 513)}, tmp_path / "many.safetensors")
    save_file({"a": vectors(0), "b": vectors(1)}, tmp_path / "other.safetensors")
    save_file({"a": vectors(0) * torch.inf}, tmp_path / "nan.safetensors")
    save_file({"emp_params": vectors(0), "emp_params_out": vectors(1)}, tmp_path / "out.safetensors")
    refusals = {"many": "more than 512 vectors", "other": "not a textual inversion", "nan": "not finite"}
    for name, message in (refusals | {"out": "output embeddings"}).items():
        with pytest.raises(CheckpointError, match=message):
            sd15.pipe.load_textual_inversion(tmp_path / f"{name}.safetensors")


@pytest.mark.parametrize(
    ("word", "prompts"),
    [
        ("<ink>", ["two <ink>s", "一只<ink>风格的鹭", "<INK><ink>", "an<ink>_a"]),
        ("inkwash", ["inkwashed", "一只inkwash风格", "inkwash2"]),
        ("café noir", ["Café  Noir", "cafe\u0301 noir"]),
    ],
)
def test_a_word_counts_wherever_it_does_in_diffusers(sd15, tmp_path, word, prompts):
    pipe, reference = load_eager(sd15.bundle), sd15.load_reference()
    save_file({word: vectors(0, 1)}, tmp_path / "a.safetensors")
    pipe.load_textual_inversion(tmp_path / "a.safetensors")
    reference.load_textual_inversion({word: vectors(0, 1)})
    for prompt in prompts:
        image = pipe(prompt, output_type="np", **SMALL).images
        assert (
            distance(image, sd15.expected(prompt, reference))
            < CLOSE / 10
            < distance(image, sd15.generate(prompt))
        )


def test_a_word_that_clip_knows_does_not_count_inside_another(sd15, tmp_path):
    save_file({"x": vectors(0)}, tmp_path / "a.safetensors")
    (pipe := load_eager(sd15.bundle)).load_textual_inversion(tmp_path / "a.safetensors")
    assert [pipe.start(Options(prompt=text))[0].request.prompts.words for text in ("a box", "an x")] == [
        [],
        ["x"],
    ]


def webui(**more):
    held = torch.nn.ParameterDict({"*": torch.nn.Parameter(vectors(0))})
    return {"string_to_token": {"*": torch.tensor(265)}, "string_to_param": held} | more


FORMS = {
    "toy.pt": webui(),
    "renamed.pt": webui(name="Toy", step=np.int64(500), optimizer=argparse.Namespace(rate=0.005)),
    "toy.bin": vectors(0),
    "onetrainer/toy.safetensors": {"emp_params": vectors(0)},
    "comfy/toy.safetensors": {"clip_l": vectors(0)},
    "learned_embeds.bin": {"toy_1": vectors(0)[1], "toy": vectors(0)[0], "toy_2": vectors(0)[2]},
}


@pytest.mark.parametrize("name", FORMS)
def test_each_trainers_file_gives_all_the_vectors(sd15, tmp_path, name):
    (path := tmp_path / name).parent.mkdir(exist_ok=True)
    (save_file if path.suffix == ".safetensors" else torch.save)(FORMS[name], path)
    pipe, reference = load_eager(sd15.bundle), sd15.load_reference()
    pipe.load_textual_inversion(path)
    reference.load_textual_inversion({"toy": vectors(0)})
    image = pipe("a toy", output_type="np", **SMALL).images
    assert distance(image, sd15.expected("a toy", reference)) < CLOSE / 10


def test_words_saved_in_the_checkpoint_and_in_the_bundle_are_whole(sd15, tmp_path):
    reference = sd15.load_reference()
    reference.load_textual_inversion({"<ink>": vectors(1)})
    reference.save_pretrained(tmp_path / "model")
    reference.load_textual_inversion({"toy": vectors(0)})
    torch.save(FORMS["renamed.pt"], tmp_path / "renamed.pt")
    small = dict(width=(64, 64), height=(48, 48), vae_encoder=False)
    bundle = build_eager(
        tmp_path / "model", tmp_path / "bundle", inversions=((None, tmp_path / "renamed.pt"),), **small
    )
    expected = sd15.expected("a toy in <ink>", reference)
    for prompt in ("a toy in <ink>", "a renamed in <ink>"):
        assert distance(load_eager(bundle)(prompt, output_type="np", **SMALL).images, expected) < CLOSE / 10


def test_sdxls_two_files_are_pooled_at_their_word_as_they_were_trained(sdxl, tmp_path):
    files = [tmp_path / f"learned_embeds{suffix}.safetensors" for suffix in ("", "_2")]
    reference = sdxl.load_reference()
    for seed, (file, suffix) in enumerate(zip(files, ("", "_2"), strict=True)):
        save_file({"<ink>": vectors(seed)}, file)
        parts = {name: getattr(reference, name + suffix) for name in ("tokenizer", "text_encoder")}
        reference.load_textual_inversion(str(file), **parts)
    small = dict(width=(64, 64), height=(48, 48), vae_encoder=False, inversions=((None, tmp_path),))
    pipes = [load_eager(build_eager(sdxl.checkpoint, tmp_path / "bundle", **small))]
    for sources in ([tmp_path], files):
        pipes.append(load_eager(sdxl.bundle))
        assert {pipes[-1].load_textual_inversion(source) for source in sources} == {"<ink>"}
    expected = sdxl.expected("<ink> on paper", reference)
    for pipe in pipes:
        assert distance(pipe("<ink> on paper", output_type="np", **SMALL).images, expected) < CLOSE / 10
