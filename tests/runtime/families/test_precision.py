"""A GPU's precisions, on the CPU: SDXL in fp16 around a VAE that overflows it."""

import numpy as np
import pytest
import torch

from ait_diffusion.compile.target import Target
from tests.support.editing import edit_weights
from tests.support.reference import distance
from tests.support.workflows import LONG, Model, mask, photo, save_kohya


@pytest.mark.slow
def test_sdxl_generates_the_right_image_in_half_precision(tmp_path, monkeypatch):
    model = Model("sdxl", tmp_path, controlnet=True)
    edit_weights(
        model.checkpoint / "vae/diffusion_pytorch_model.safetensors",
        lambda name, tensor: name.endswith("mid_block.resnets.0.conv2.weight") and tensor.mul_(3e5),
    )
    with torch.no_grad():
        assert model.load_reference().vae.half().decode(torch.ones(1, 4, 4, 4).half()).sample.isnan().any()
    on_a_gpu = Target.dtype.fget
    monkeypatch.setattr(
        Target, "dtype", property(lambda t: on_a_gpu(Target(**vars(t) | {"device": torch.device("cuda")})))
    )
    modules = model.pipe.bundle.manifest.modules
    assert [modules[name].inputs[key].dtype for name, key in [("unet", "sample"), ("vae", "latents")]] == [
        "float16",
        "bfloat16",
    ]

    # The reference is in fp32, so both must draw their noise in it.
    randn = torch.randn
    monkeypatch.setattr(torch, "randn", lambda *args, dtype=None, **named: randn(*args, **named).to(dtype))
    for options in ({}, dict(image=photo(), mask_image=mask(), control_image=photo(1), strength=0.8)):
        assert distance(model.generate(**options), model.expected(**options)) < 1.5

    plain, lora = model.generate(LONG), model.lora(0)
    model.pipe.set_loras({save_kohya(lora, tmp_path / "a.safetensors"): 0.5})
    assert distance(model.generate(), model.expected(reference=model.merged((lora, 0.5)))) < 1.5
    model.pipe.set_loras({})
    assert np.array_equal(model.generate(LONG), plain)
