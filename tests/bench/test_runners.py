"""For each family, `bench` gives a peer the same work as the bundle: in the whole call, and in each part."""

from collections import Counter

import pytest
import torch

from ait_diffusion.bench.cases import BenchCase
from ait_diffusion.bench.runners import BundleRunner, DiffusersRunner, without_adapters
from ait_diffusion.compile.verify.reference import checkpoint_of
from ait_diffusion.runtime.bundle.bundle import Bundle
from tests.support.eager import EagerModule, use_eager
from tests.support.reference import distance
from tests.support.workflows import CLOSE

CPU, CASE = torch.device("cpu"), BenchCase(64, 48, steps=3)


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
    ours, theirs = (
        BundleRunner(model.bundle, CPU),
        DiffusersRunner(checkpoint_of(manifest), manifest, CPU, "eager"),
    )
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
    expected = [
        clips,
        ["controlnet", "unet_control"] if model.controlnet else ["unet"],
        ["vae"],
        encoders,
        networks,
        ["vae"],
    ]
    assert list(map(networks_of, parts)) == list(map(Counter, expected))
    for _ in range(60):  # More steps than LCM has.
        parts[1]()


@pytest.mark.parametrize("model", ["sd15", "sdxl", "lcm"], indirect=True)
@pytest.mark.parametrize(
    "text", ["img2img", "inpaint", "chunks=2", "images=2,generator,callback,plain,scheduler=heun"]
)
def test_both_sides_give_the_same_image_in_each_workflow(model, text, monkeypatch):
    manifest, case = Bundle.open(model.bundle).manifest, BenchCase.parse(f"steps=3,{text}", 64, 48)
    use_eager(monkeypatch)
    checkpoint = checkpoint_of(manifest)
    theirs = DiffusersRunner(
        without_adapters(checkpoint) if case.plain else checkpoint, manifest, CPU, "eager", case.task
    )
    assert distance(BundleRunner(model.bundle, CPU).call(case), theirs.call(case)) < CLOSE
