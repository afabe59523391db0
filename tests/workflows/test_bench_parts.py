"""For each family, `bench` gives a peer the same work as the bundle: in the whole call, and in each part."""

from collections import Counter

import pytest
import torch

from ait_diffusion.bench.cases import Case
from ait_diffusion.bench.contenders import Diffusers, Ours
from ait_diffusion.compile.stock import checkpoint_of
from ait_diffusion.runtime.bundle import Bundle
from tests.stock import distance
from tests.workflows.eager import EagerModule, use_eager
from tests.workflows.support import CLOSE

CPU, CASE = torch.device("cpu"), Case(64, 48, steps=3)


@pytest.mark.parametrize(
    ("model", "encoders", "networks"),
    [
        ("lcm", {"text_encoder": 1}, ["unet"]),
        ("sdxl", {"text_encoder": 1, "text_encoder_2": 1}, ["controlnet", "unet"]),
        ("inpainting", {"text_encoder": 2}, ["controlnet", "unet"]),
    ],
    indirect=["model"],
)
def test_both_sides_run_the_same_networks(model, encoders, networks, monkeypatch):
    manifest = Bundle.open(model.bundle).manifest
    use_eager(monkeypatch)
    ours, theirs = Ours(model.bundle, CPU), Diffusers(checkpoint_of(manifest), manifest, CPU, "eager")
    assert distance(ours.call(CASE), theirs.call(CASE)) < CLOSE

    parts, ran, run = [*ours.parts(CASE), *theirs.parts(CASE)], [], EagerModule._run
    monkeypatch.setattr(
        EagerModule, "_run", lambda module, *args: ran.append(module.name) or run(module, *args)
    )
    monkeypatch.setattr(theirs.pipe, "tokenizer", None)  # Tokenizing is in neither side's part.
    for name in (*encoders, *networks, "vae"):
        first = next(layer for layer in theirs.pipe.components[name].modules() if not list(layer.children()))
        layer = theirs.pipe.vae.decoder if name == "vae" else first
        layer.register_forward_hook(lambda *_, name=name: ran.append(name))

    def networks_of(part):
        ran.clear()
        part()
        return Counter(ran)

    clips = [name.replace("text_encoder", "clip") for name in encoders]
    expected = [clips, ["unet"], ["vae"], encoders, networks, ["vae"]]
    assert list(map(networks_of, parts)) == list(map(Counter, expected))
    for _ in range(60):  # More steps than LCM has.
        parts[1]()
