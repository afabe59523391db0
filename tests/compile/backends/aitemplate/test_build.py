"""Whole builds of a miniature model with real AITemplate and nvcc."""

import ctypes
import re
import shutil
import subprocess

import numpy as np
import pytest
import torch

from ait_diffusion import Pipeline
from ait_diffusion.compile.backends.aitemplate import kernels
from ait_diffusion.compile.backends.aitemplate.nvcc import Nvcc
from ait_diffusion.compile.checkpoint.seeded import write_seeded_controlnet, write_seeded_ip_adapter
from ait_diffusion.runtime import paths
from ait_diffusion.runtime.bundle.bundle import Bundle
from ait_diffusion.runtime.errors import BuildError
from ait_diffusion.runtime.modules import load_module
from tests.compile.backends.aitemplate import stand_in
from tests.compile.backends.aitemplate.conftest import ARCHITECTURE, make_task, needs_aitemplate
from tests.support.commands import build, cli

pytestmark = [pytest.mark.slow, needs_aitemplate]


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    return stand_in.write_toolkit(tmp_path_factory.mktemp("twins"))


@pytest.fixture(scope="module")
def untuned(narrow_checkpoint, twins, tmp_path_factory):
    out, home = tmp_path_factory.mktemp("bundles") / "untuned", tmp_path_factory.mktemp("home")
    # Kernels' objects are shared with other runs, but each module is generated and linked here.
    (objects := paths.cache() / "aitemplate").mkdir(parents=True, exist_ok=True)
    (home / "cache").mkdir()
    (home / "cache/aitemplate").symlink_to(objects)
    env = {"CUDA_HOME": str(twins), "AIT_DIFFUSION_HOME": str(home)}
    added = ["--controlnet", write_seeded_controlnet("sd-v1-5", home / "control", narrow=True)]
    added += ["--ip-adapter", write_seeded_ip_adapter("sd-v1-5", home / "adapter.safetensors", narrow=True)]
    done = cli("compile", "--model", narrow_checkpoint, *added, "--arch", ARCHITECTURE, "--out", out, env=env)
    assert done.returncode == 0, done.stderr
    assert "using the aitemplate back end" in done.stderr
    return Bundle.open(out)


def test_a_build_without_the_gpu_says_so_and_keeps_references(untuned):
    manifest = untuned.manifest
    assert (manifest.backend, manifest.architecture) == ("aitemplate", ARCHITECTURE)
    assert not manifest.tuned and not manifest.verified
    assert manifest.versions.keys() >= {"nvcc", "gcc", "CUTLASS", "AITemplate"}
    checked = {
        name for spec in manifest.modules.values() for case in spec.references for name in case.modules
    }
    assert checked == manifest.modules.keys() >= {"clip", "unet", "vae"}
    assert [each.dims["images"] for each in manifest.end_to_end_references] == [
        1,
        2,
        1,
    ] and not manifest.end_to_end
    assert "untuned and unverified" in cli("inspect", "--bundle", untuned.path).stdout


def test_modules_need_only_the_system_libraries(untuned):
    for spec in untuned.manifest.modules.values():
        path = untuned.path / spec.library
        assert ctypes.CDLL(str(path)).AITemplateModelContainerRun
        headers = subprocess.check_output(["readelf", "-dlW", path], text=True)
        needed = set(re.findall(r"NEEDED.*\[(?:lib)?([a-z+_]+)", headers))
        assert needed <= {"stdc++", "gcc_s", "c", "m", "ld", "dl", "rt", "pthread"}
        assert re.search(r"GNU_STACK.* RW ", headers)


def test_each_module_exports_the_interface_in_the_manifest(untuned, twins, monkeypatch):
    """The loader compares names, types and largest shapes with the library's, and sets every weight."""
    stand_in.patch_torch(monkeypatch)
    for name, spec in untuned.manifest.modules.items():
        twin = spec.model_copy(update={"library": str(twins / f"{name}.so")})
        module = load_module("aitemplate", untuned.path, name, twin, torch.device("cpu"))
        dims = {
            dim: span.min + (span.min < span.max) for dim, span in spec.dims.items()
        }  # Odd sizes skip nothing.
        module(
            **{k: torch.zeros(v.size(dims), dtype=getattr(torch, v.dtype)) for k, v in spec.inputs.items()}
        )
        assert stand_in.counters(twin.library).launches.value == sum(spec.kernels.values())


def test_a_failed_kernel_is_named_with_its_op_and_the_tools(untuned, narrow_checkpoint, tmp_path):
    out = shutil.copytree(untuned.path, tmp_path / "bundle")
    env = {"NVCC_APPEND_FLAGS": "-Xptxas=--absent", "AIT_DIFFUSION_HOME": str(tmp_path / "home")}
    options = "--arch", ARCHITECTURE, "--out", out, "--jobs", 1, "--force"
    done = cli("compile", "--model", narrow_checkpoint, *options, env=env)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert re.search(
        r"error: \w+ build failed\n  ptxas .*absent.*\n  building \w+, for \w+ in \S+.*\n"
        r"  with nvcc \d.*, gcc \d.*, CUTLASS .*\nlog: +\S+\.log",
        done.stderr,
    ), done.stderr
    Bundle.open(out).check_hashes()


def test_a_real_cutlass_assertion(tmp_path):
    with kernels.session() as session:
        nvcc = Nvcc(make_task(tmp_path), session.get_include_directories())
        good = kernels.conv(False, "float16", "64x64_64x5")
    bad = kernels.Kernel.of("conv", good.source.replace("GemmShape<32, 32, 64", "GemmShape<32, 32, 16"), "")
    with pytest.raises(BuildError) as raised:
        nvcc.compile({bad: "conv in mid_block"})
    assert "static assertion failed" in raised.value.what and "for conv in mid_block" in raised.value.what
    assert "CUTLASS" in raised.value.cause and len(raised.value.what) < 500


def test_the_timeout_ends_a_build(narrow_checkpoint, tmp_path):
    env = {"AIT_DIFFUSION_HOME": str(tmp_path / "home")}
    done = cli(
        "compile",
        "--model",
        narrow_checkpoint,
        "--arch",
        "sm_80",
        "--out",
        tmp_path / "out",
        "--timeout",
        1,
        env=env,
    )
    assert done.returncode == 1 and "timed out after 1 s" in done.stderr and not (tmp_path / "out").exists()


@pytest.mark.gpu
def test_tuned_and_untuned_bundles_generate_the_same(untuned, narrow_checkpoint, tmp_path):
    tuned = Bundle.open(build(narrow_checkpoint, tmp_path / "tuned", device="cuda", backend="aitemplate"))
    assert tuned.manifest.tuned and tuned.manifest.modules["unet"].verified
    images = []
    for bundle in (tuned, untuned):
        with Pipeline(bundle) as pipe:
            options = {"seed": 0, "width": 136, "num_inference_steps": 8, "output_type": "np"}
            images.append(pipe("a lighthouse", **options).images)
    assert np.abs(images[0] - images[1]).mean() < 1 / 255 < images[0].std()
