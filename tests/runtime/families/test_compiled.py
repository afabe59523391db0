"""The same workflows on modules that a real compiler built, on the CPU and on a GPU."""

import numpy as np
import pytest
import torch

from ait_diffusion import Pipeline
from tests.support.commands import build
from tests.support.reference import distance
from tests.support.workflows import CLOSE, LONG, Model, mask, photo, save_kohya

pytestmark = pytest.mark.slow
RANGE = ["--width", "32:64", "--height", "32:64", "--batch-size", 2]


MODELS = [("sdxl", True), ("sd-v2-1", False), ("sd-v1-5-inpainting", False)]


@pytest.mark.parametrize(
    ("architecture", "controlnet", "device"),
    # On the CPU, the tests of `drop_in/` compile SDXL with a ControlNet.
    [(*model, "cpu") for model in MODELS[1:]]
    + [pytest.param(*model, "cuda", marks=pytest.mark.gpu) for model in MODELS],
)
def test_compiled_modules_match_diffusers(tmp_path, monkeypatch, architecture, controlnet, device):
    model, close = Model(architecture, tmp_path, controlnet), CLOSE if device == "cpu" else 2
    added = ["--controlnet", model.controlnet] if controlnet else []
    if device == "cuda":
        added.append("--library-kernels")
    bundle = build(model.checkpoint, tmp_path / "bundle", *RANGE, *added, device=device)
    randn = torch.randn  # The reference is in fp32, so both must draw their noise in it.
    monkeypatch.setattr(torch, "randn", lambda *args, dtype=None, **named: randn(*args, **named).to(dtype))
    pictures = dict(image=photo(), mask_image=mask(), strength=0.8)
    pictures |= dict(control_image=photo(1)) if controlnet else {}
    usual = pictures if "inpainting" in architecture else {}
    with Pipeline.load(bundle) as model.pipe:
        assert distance(model.generate(**pictures), model.expected(**pictures)) < close
        plain = model.generate(**usual)
        assert distance(plain, model.expected(**usual)) < close
        expected = model.expected(None, **model.long_arguments(LONG, "fog", 2), **usual)
        assert distance(model.generate(LONG, negative_prompt="fog", **usual), expected) < close

        model.pipe.set_loras({save_kohya(lora := model.lora(0), tmp_path / "a.safetensors"): 0.7})
        changed = model.generate(**usual)
        assert distance(changed, model.expected(reference=model.merged((lora, 0.7)), **usual)) < close
        assert distance(changed, plain) > 2 * close
        model.pipe.set_loras({})
        assert np.array_equal(model.generate(**usual), plain)
