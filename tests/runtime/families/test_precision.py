"""Half precisions, on the CPU: models that overflow fp16, and bf16 as the way out."""

import diffusers
import numpy as np
import pytest
import torch

from ait_diffusion.compile.target import DTYPES
from ait_diffusion.runtime.errors import BuildError
from tests.support.eager import build_eager, load_eager
from tests.support.editing import edit_weights
from tests.support.reference import distance
from tests.support.workflows import LONG, SMALL, Model, mask, photo, save_kohya


@pytest.mark.slow
def test_sdxl_generates_the_right_image_in_half_precision(tmp_path, monkeypatch):
    model = Model("sdxl", tmp_path, controlnet=True)
    edit_weights(
        model.checkpoint / "vae/diffusion_pytorch_model.safetensors",
        lambda name, tensor: name.endswith("mid_block.resnets.0.conv2.weight") and tensor.mul_(3e5),
    )
    with torch.no_grad():
        assert model.load_reference().vae.half().decode(torch.ones(1, 4, 4, 4).half()).sample.isnan().any()
    monkeypatch.setitem(DTYPES, "cpu", DTYPES["cuda"])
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


@pytest.mark.slow
def test_a_unet_that_overflows_fp16_is_refused_and_then_built_in_bf16(tmp_path, monkeypatch):
    model = Model("sd-v1-5", tmp_path)
    edit_weights(
        model.checkpoint / "unet/diffusion_pytorch_model.safetensors",
        lambda name, tensor: name == "up_blocks.3.resnets.1.conv1.weight" and tensor.mul_(3e5),
    )
    monkeypatch.setitem(DTYPES, "cpu", DTYPES["cuda"])
    sizes = dict(width=(64, 64), height=(48, 48), batch_size=1)
    with pytest.raises(BuildError, match=r"(?s)not finite.*--dtype bfloat16"):
        build_eager(model.checkpoint, tmp_path / "bundle", **sizes)
    pipe = load_eager(build_eager(model.checkpoint, tmp_path / "bundle", dtype="bfloat16", **sizes))
    modules = pipe.bundle.manifest.modules.values()
    assert {spec.dtype for module in modules for spec in module.weights.values()} == {"bfloat16"}

    # Image to image also samples the VAE's distribution, which must use the generator as diffusers does.
    reference = diffusers.StableDiffusionImg2ImgPipeline.from_pretrained(model.checkpoint).to(torch.bfloat16)
    options = dict(image=photo(), num_inference_steps=4, output_type="np")
    expected = reference("a cat", generator=torch.Generator().manual_seed(SMALL["seed"]), **options).images
    assert distance(pipe("a cat", seed=SMALL["seed"], **options).images, expected) < 4


def test_a_dtype_that_the_device_is_not_built_for_is_refused(narrow_checkpoint, tmp_path):
    with pytest.raises(BuildError, match=r"(?s)float16 cannot be built for cpu.*float32 or bfloat16"):
        build_eager(narrow_checkpoint, tmp_path / "bundle", dtype="float16")
