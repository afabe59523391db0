"""The loop fills every input that the manifest lists for the UNet, or says which it cannot."""

import pytest

from ait_diffusion.compile.families.sd import StableDiffusion
from ait_diffusion.compile.models.unet import UNet
from ait_diffusion.runtime.bundle.bundle import Bundle
from ait_diffusion.runtime.errors import ModuleError
from tests.support.eager import build_eager

SMALL = dict(width=(32, 32), height=(32, 32), vae_encoder=False)


def test_an_input_that_the_runtime_cannot_make_fails_the_build_by_name(monkeypatch, tmp_path):
    class WithDepth(UNet):
        def inputs(self):
            return super().inputs() | {"depth": super().inputs()["sample"]}

        def call(self, model, sample, depth, **inputs):
            return super().call(model, sample + depth, **inputs)  # With zeros, it is the plain model.

    monkeypatch.setattr(StableDiffusion, "unet", WithDepth)
    with pytest.raises(ModuleError, match="an input that this runtime cannot make: depth"):
        build_eager("demo", tmp_path / "bundle", **SMALL)


def test_a_new_output_of_the_conditioning_module_reaches_the_unet(monkeypatch, tmp_path):
    """The build ends by comparing images with diffusers', which zeros in place of the prompt would fail."""

    class Renamed(UNet):
        def programs(self):
            conditioning, step = (programs := super().programs()).values()
            conditioning.outputs["context_kv"] = conditioning.outputs.pop("context")
            step.inputs()["context"].args["name"] = "context_kv"
            return programs

    monkeypatch.setattr(StableDiffusion, "unet", Renamed)
    manifest = Bundle.open(build_eager("demo", tmp_path / "bundle", **SMALL)).manifest
    assert "context_kv" in manifest.modules["unet"].inputs
    assert [result.passed for result in manifest.end_to_end] == [True] * 3
