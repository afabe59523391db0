import json
import os
import shutil
import subprocess
import sys
import sysconfig
from types import SimpleNamespace

import pynvml
import pytest
import torch
from click.testing import CliRunner
from torch.utils import cpp_extension

from ait_diffusion.cli import doctor
from ait_diffusion.compile.orchestration.preflight import (
    available_memory,
    has_gpu,
    require,
    run_checks,
    select_toolkit,
)
from ait_diffusion.runtime.errors import BuildError, RequestError

GB = 10**9


def failures(*arguments, **needs):
    return {check.name: check.detail for check in run_checks(*arguments, **needs) if not check.ok}


@pytest.fixture
def toolkit(tmp_path, monkeypatch):
    """A stand-in for a CUDA 13 machine whose two GPUs have 10 and 20 GB free."""
    (include := tmp_path / "cuda/include").mkdir(parents=True)
    (include / "cuda.h").touch()
    (include / "cuda_runtime_api.h").touch()
    monkeypatch.setattr(cpp_extension, "CUDA_HOME", str(include.parent))
    monkeypatch.setenv("CUDA_HOME", str(include.parent))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    nvml = dict(
        nvmlInit=lambda: None,
        nvmlShutdown=lambda: None,
        nvmlSystemGetDriverVersion=lambda: "580.1",
        nvmlSystemGetCudaDriverVersion_v2=lambda: 13000,
        nvmlDeviceGetCount=lambda: 2,
        nvmlDeviceGetHandleByIndex=lambda index: index,
        nvmlDeviceGetUUID=lambda gpu: f"GPU-{gpu}abc",
        nvmlDeviceGetName=lambda gpu: f"card {gpu}",
        nvmlDeviceGetMemoryInfo=lambda gpu: SimpleNamespace(free=(gpu + 1) * 10 * GB),
    )
    for name, function in nvml.items():
        monkeypatch.setattr(pynvml, name, function)
    return include


def test_this_machine_can_build_for_its_cpu_and_finds_out_without_torch(tmp_path):
    code = """
import pathlib, sys
from ait_diffusion.compile.orchestration.preflight import require, run_checks
require(run_checks("cpu", memory_bytes=1000, disk={pathlib.Path(sys.argv[1]): 1000}))
print("torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path / "not/yet"], text=True) == "False\n"


def test_one_error_lists_every_failed_check(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(sysconfig, "get_path", lambda *names: str(tmp_path))
    with pytest.raises(BuildError) as caught:
        require(run_checks("cpu", memory_bytes=10**18, disk={tmp_path: 10**18}))
    names = [line.strip().partition(":")[0] for line in caught.value.cause.splitlines()]
    assert names == ["C++ compiler", "Python headers", "memory", "disk"]
    assert "no-such-compiler" in caught.value.cause and len(caught.value.fix.splitlines()) == 4


def test_needs_on_one_file_system_add_up(tmp_path):
    most = shutil.disk_usage(tmp_path).free * 2 // 3
    assert not failures("cpu", disk={tmp_path / "out": most})
    assert list(failures("cpu", disk={tmp_path / "out": most, tmp_path / "cache": most})) == ["disk"]
    (tmp_path / "file").touch()
    assert "not a writable folder" in failures("cpu", disk={tmp_path / "file/out": 1})["disk"]


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/job\n",
            "sys/fs/cgroup/pod/job/memory.max": "max\n",
            "sys/fs/cgroup/pod/memory.max": "5000\n",
            "sys/fs/cgroup/pod/memory.current": "4000\n",
            "sys/fs/cgroup/pod/memory.stat": "anon 3700\nactive_file 100\ninactive_file 200\n",
        },
        {
            "proc/self/cgroup": "5:cpu:/docker/1\n4:memory:/docker/1\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "5000\n",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": "4000\n",
            "sys/fs/cgroup/memory/memory.stat": "inactive_file 7\ntotal_inactive_file 300\n",
        },
    ],
    ids=["v2", "v1"],
)
def test_a_cgroup_limits_memory_but_its_page_cache_is_free(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_memory(tmp_path) == 1300


@pytest.mark.parametrize(
    ("visible", "device", "failed"),
    [
        (None, "cuda", ["GPU memory"]),
        (None, "cuda:1", []),
        (None, "cuda:2", ["GPU"]),
        ("1", "cuda:0", []),
        ("1", "cuda:1", ["GPU"]),
        ("1,0", "cuda:1", ["GPU memory"]),
        ("GPU-1a", "cuda", []),
        ("-1,1", "cuda", ["GPU"]),
        ("", "cuda", ["GPU"]),
    ],
)
def test_the_gpu_checked_is_the_one_that_cuda_will_use(toolkit, monkeypatch, visible, device, failed):
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert list(failures(device, device_bytes=15 * GB)) == failed
    assert has_gpu() == (visible not in ("", "-1,1"))


def test_a_partial_toolkit_and_an_old_driver_are_named(toolkit, monkeypatch):
    (toolkit / "cuda_runtime_api.h").write_text('#include "crt/absent.h"\n')
    monkeypatch.setattr(pynvml, "nvmlSystemGetCudaDriverVersion_v2", lambda: 12040)
    failed = failures("cuda")
    assert "crt/absent.h" in failed["CUDA toolkit"]
    assert "up to 12.4, but torch needs CUDA 13.0" in failed["driver"]


def test_the_toolkit_behind_a_wrapper_of_nvcc_is_found(toolkit, tmp_path, monkeypatch):
    (nvcc := tmp_path / "bin/nvcc").parent.mkdir()
    nvcc.write_text(f"#!/bin/sh\necho '#$ TOP={toolkit}/..' >&2\n")
    nvcc.chmod(0o755)
    monkeypatch.setenv("PATH", str(nvcc.parent), prepend=":")
    monkeypatch.setattr(cpp_extension, "CUDA_HOME", str(tmp_path))  # torch's guess
    assert select_toolkit() == str(tmp_path), "the user's own setting is never overruled"
    monkeypatch.delenv("CUDA_HOME")
    monkeypatch.delenv("CUDA_PATH", raising=False)
    assert not failures("cuda")
    assert os.environ["CUDA_HOME"] == cpp_extension.CUDA_HOME == str(toolkit.parent)


def test_no_cuda_in_torch_and_no_driver(monkeypatch):
    def no_library():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(pynvml, "nvmlInit", no_library)
    assert list(failures("cuda")) == ["torch", "driver"] and not has_gpu()


def test_an_unknown_device_is_refused():
    with pytest.raises(RequestError, match="cpu, cuda or cuda:N"):
        run_checks("gpu")


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_a_real_gpu_passes():
    assert has_gpu() and not failures("cuda", device_bytes=1)


def test_doctor_prints_the_checks_and_fails_with_them(monkeypatch):
    result = CliRunner().invoke(doctor.command, ["--device", "cpu", "--json"])
    report = json.loads(result.stdout)
    assert result.exit_code == 0 and report["ok"] and report["checks"][0]["name"] == "C++ compiler"

    monkeypatch.setenv("CXX", "false")
    result = CliRunner().invoke(doctor.command, ["--device", "cpu"])
    assert (
        result.exit_code == 1
        and "FAIL  C++ compiler" in result.stdout
        and "fix: install g++" in result.stdout
    )
