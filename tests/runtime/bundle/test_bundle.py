"""A bundle that is damaged, or built for another host, is refused before its code is loaded."""

import shutil
from pathlib import Path

import pytest
import torch

from ait_diffusion import Pipeline
from ait_diffusion.runtime.errors import BundleError, DeviceError, ModuleError
from ait_diffusion.runtime.modules import LOADERS
from ait_diffusion.runtime.paths import find_bundle
from tests.support.editing import edit_json, edit_weights, flip_a_bit


def refusal(bundle):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(BundleError) as caught:
        patch.setitem(LOADERS, "inductor", lambda *_: pytest.fail("its code was loaded"))
        Pipeline.load(bundle)
    assert caught.value.fix
    return str(caught.value)


def truncate(path):
    path.write_bytes(path.read_bytes()[:100])


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        *((pattern, Path.unlink) for pattern in ("manifest.json", "vae*.so", "tokenizer/tokenizer.json")),
        *((pattern, truncate) for pattern in ("manifest.json", "unet*.so", "vae.safetensors")),
        *((pattern, flip_a_bit) for pattern in ("vae*.so", "tokenizer/tokenizer.json", "scheduler/*.json")),
        *((f"{name}.safetensors", flip_a_bit) for name in ("unet", "clip", "vae_encoder", "unet-recipes")),
    ],
)
def test_a_damaged_file_is_named(bundle_copy, pattern, damage):
    path = next(bundle_copy.glob(pattern))
    damage(path)
    assert path.name in refusal(bundle_copy)


def test_the_weights_of_an_older_bundle_are_checked_too(bundle_copy):
    edit_json(
        bundle_copy / "manifest.json", lambda fields: [file.pop("crc32") for file in fields["files"].values()]
    )
    Pipeline.load(bundle_copy).close()
    flip_a_bit(bundle_copy / "vae.safetensors")
    assert "vae.safetensors does not match" in refusal(bundle_copy)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (dict(versions={"torch": "2.1.0"}), ["torch 2.1.0", torch.__version__.split("+")[0], "compile.py"]),
        (dict(architecture="riscv64"), ["riscv64", "compile.py --model"]),
        (dict(cpu_features=["avx1024"]), ["avx1024"]),
        (dict(device_type="cuda", architecture="sm_10"), ["cannot run here"]),
        (dict(format_version=99, novelty=1), ["version 99", "upgrade"]),
        (dict(max_batch="many"), ["max_batch"]),
    ],
    ids=["torch", "architecture", "instructions", "GPU", "format", "field"],
)
def test_another_host_or_format_is_named(bundle_copy, change, named):
    edit_json(bundle_copy / "manifest.json", lambda fields: fields.update(change))
    message = refusal(bundle_copy)
    assert all(text in message for text in named), message


@pytest.mark.parametrize("device", ["tpu", "cuda:99"])
def test_a_device_that_does_not_exist_is_named(narrow_bundle, device):
    with pytest.raises(DeviceError, match=device):
        Pipeline.load(narrow_bundle, device)


def test_a_bundle_is_found_by_folder_name_or_environment(narrow_bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("AIT_DIFFUSION_HOME", str(tmp_path))
    with pytest.raises(BundleError, match=r"compile\.py --model sd-v1-5"):
        find_bundle()
    first = shutil.copytree(narrow_bundle, tmp_path / "bundles/first")
    assert find_bundle() == first
    second = shutil.copytree(narrow_bundle, tmp_path / "bundles/second")
    with pytest.raises(BundleError, match="first, second"):
        find_bundle()
    usual = shutil.copytree(narrow_bundle, tmp_path / "bundles/sd-v1-5")
    assert find_bundle() == usual
    monkeypatch.setenv("AIT_DIFFUSION_BUNDLE", "second")
    assert (find_bundle(), find_bundle("first"), find_bundle(narrow_bundle)) == (second, first, narrow_bundle)


@pytest.mark.parametrize(("module", "stage"), [("unet", "UNet"), ("vae", "VAE")])
def test_a_non_finite_result_names_its_stage_instead_of_being_a_black_image(bundle_copy, module, stage):
    edit_weights(bundle_copy / f"{module}.safetensors", lambda _, tensor: tensor.mul_(1e30))
    with Pipeline.load(bundle_copy) as pipe, pytest.raises(ModuleError, match=f"{stage} gave non-finite"):
        pipe("a cat", num_inference_steps=2, width=64, height=64)


@pytest.fixture(scope="module")
def pipe(narrow_bundle):
    with Pipeline.load(narrow_bundle) as loaded:
        yield loaded


@pytest.mark.parametrize(
    ("latents", "message"),
    [
        (torch.zeros(2, 8, 8, 4), r"shape \[2, 8, 8, 4\]"),
        (torch.zeros(1, 8, 8, 3), r"shape \[1, 8, 8, 3\]"),
        (torch.zeros(8, 8, 4), r"shape \[8, 8, 4\]"),
        (torch.zeros(1, 7, 8, 4), "height 7, outside the built range 8:32"),
        (torch.zeros(1, 8, 33, 4), "width 33, outside the built range 8:32"),
        (torch.zeros(1, 8, 8, 4).double(), "float64"),
        (torch.zeros(1, 8, 8, 4).transpose(1, 2), "strides"),
        (torch.zeros(1, 8, 8, 4, device="meta"), "is on meta"),
    ],
)
def test_the_loader_refuses_what_a_module_would_misread(pipe, latents, message):
    with pytest.raises(ModuleError, match=f"vae: latents .*{message}"):
        pipe.modules["vae"](latents=latents)


def test_the_loader_refuses_wrong_names_and_inputs_that_disagree(pipe):
    unet = pipe.modules["unet"]
    dims = {name: span.min for name, span in unet.spec.dims.items()}
    inputs = {
        name: torch.zeros(spec.size(dims), dtype=getattr(torch, spec.dtype))
        for name, spec in unet.spec.inputs.items()
    }
    assert unet(**inputs)["prediction"].shape == (1, 8, 8, 4)
    with pytest.raises(ModuleError, match="has shape"):
        unet(**inputs | {"sample": torch.zeros(2, 8, 8, 4)})
    with pytest.raises(ModuleError, match="unknown tensors: input0"):
        unet(**inputs, input0=torch.zeros(1))
