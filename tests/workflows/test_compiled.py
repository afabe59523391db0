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
@pytest.mark.parametrize(("layout", "controlnet"), [("sdxl", True), ("sd-v2-1", False)])
def test_compiled_modules_match_diffusers(tmp_path, monkeypatch, layout, controlnet, device):
    model, close = Model(layout, tmp_path, controlnet), CLOSE if device == "cpu" else 2
    added = ["--controlnet", model.controlnet] * controlnet + ["--library-kernels"] * (device == "cuda")
    bundle = build(model.checkpoint, tmp_path / "bundle", *RANGE, *added, device=device)
    randn = torch.randn  # The reference is in fp32, so both must draw their noise in it.
    monkeypatch.setattr(torch, "randn", lambda *args, dtype=None, **named: randn(*args, **named).to(dtype))
    pictures = dict(image=photo(), mask_image=mask(), strength=0.8)
    pictures |= dict(control_image=photo(1)) if controlnet else {}
    with Pipeline.load(bundle) as model.pipe:
        for options in ({}, pictures):
            assert distance(model.draw(**options), model.expected(**options)) < close
        expected = model.expected(None, **model.long_arguments(LONG, "fog", 2))
        assert distance(model.draw(LONG, negative_prompt="fog"), expected) < close

        plain, lora = model.draw(), model.lora(0)
        model.pipe.set_loras({save_kohya(lora, tmp_path / "a.safetensors"): 0.7})
        assert distance(model.draw(), model.expected(stock=model.merged((lora, 0.7)))) < close
        assert distance(model.draw(), plain) > 2 * close
        model.pipe.set_loras({})
        assert np.array_equal(model.draw(), plain)
