"""The same workflows on modules that a real compiler built, on the CPU and on a GPU."""

import numpy as np
import pytest
import torch

from ait_diffusion import Pipeline
from tests.conftest import build
from tests.stock import distance
from tests.workflows.support import CLOSE, LONG, Model, mask, photo, save_kohya

pytestmark = pytest.mark.slow
RANGE = ["--width", "32:64", "--height", "32:64", "--batch-size", 2]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("layout", "controlnet"), [("sdxl", True), ("sd-v2-1", False), ("sd-v1-5-inpainting", False)]
)
def test_compiled_modules_match_diffusers(tmp_path, monkeypatch, layout, controlnet, device):
    model, close = Model(layout, tmp_path, controlnet), CLOSE if device == "cpu" else 2
    added = ["--controlnet", model.controlnet] * controlnet + ["--library-kernels"] * (device == "cuda")
    bundle = build(model.checkpoint, tmp_path / "bundle", *RANGE, *added, device=device)
    randn = torch.randn  # The reference is in fp32, so both must draw their noise in it.
    monkeypatch.setattr(torch, "randn", lambda *args, dtype=None, **named: randn(*args, **named).to(dtype))
    pictures = dict(image=photo(), mask_image=mask(), strength=0.8)
    pictures |= dict(control_image=photo(1)) if controlnet else {}
    usual = pictures if "inpainting" in layout else {}
    with Pipeline.load(bundle) as model.pipe:
        assert distance(model.draw(**pictures), model.expected(**pictures)) < close
        plain = model.draw(**usual)
        assert distance(plain, model.expected(**usual)) < close
        expected = model.expected(None, **model.long_arguments(LONG, "fog", 2), **usual)
        assert distance(model.draw(LONG, negative_prompt="fog", **usual), expected) < close

        model.pipe.set_loras({save_kohya(lora := model.lora(0), tmp_path / "a.safetensors"): 0.7})
        changed = model.draw(**usual)
        assert distance(changed, model.expected(stock=model.merged((lora, 0.7)), **usual)) < close
        assert distance(changed, plain) > 2 * close
        model.pipe.set_loras({})
        assert np.array_equal(model.draw(**usual), plain)
