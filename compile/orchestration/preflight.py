"""What a build needs of the machine, checked before any long work."""

import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import pynvml

from ait_diffusion.compile.backends.aitemplate import install
from ait_diffusion.compile.orchestration.diagnostics import (
    FETCH_CUTLASS,
    INSTALL_COMPILER,
    INSTALL_NVCC,
    INSTALL_PYTHON_HEADERS,
    INSTALL_TOOLKIT,
    explain,
)
from ait_diffusion.runtime.errors import BuildError, RequestError

# The checks that matter only when a module is not in the cache.
TOOLS = {"C++ compiler", "Python headers", "CUDA toolkit"}
_OR_CPU = "or build with --device cpu"


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str
    fix: str = ""


def run_checks(
    device: str,
    *,
    backend: str = "inductor",
    memory_bytes: int = 0,
    device_bytes: int = 0,
    disk: Mapping[Path, int] = {},
) -> list[Check]:
    """Check the tools for `device` and the given needs. Creates no CUDA context; see `select_toolkit`."""
    if not (parsed := re.fullmatch(r"cpu|cuda(?::([0-9]+))?", device)):
        raise RequestError(f"there is no device {device!r}", fix="choose cpu, cuda or cuda:N")
    checks = list(_aitemplate()) if backend == "aitemplate" else [_compiler(), _python_headers()]
    if device != "cpu":
        checks += _cuda(int(parsed[1] or 0), device_bytes, backend)
    fix = "close other programs, or raise the container's memory limit"
    return [*checks, _enough("memory", available_memory(), memory_bytes, fix), *_disks(disk)]


def require(checks: Iterable[Check]) -> None:
    """Raise one error that lists every failed check."""
    if failed := [check for check in checks if not check.ok]:
        next_line = "\n" + " " * len("cause: ")
        raise BuildError(
            "this machine is not ready to build",
            cause=next_line.join(f"{check.name}: {check.detail}" for check in failed),
            fix=next_line.join(dict.fromkeys(check.fix for check in failed)),
        )


def has_gpu() -> bool:
    """Whether the driver shows this process a GPU, whatever build of torch is installed."""
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            return bool(_visible_gpus())
        finally:
            pynvml.nvmlShutdown()
    return False


def available_memory(root: Path = Path("/")) -> int:
    """Bytes that this process can still take, under the limits of its cgroup and those above it."""
    free = [psutil.virtual_memory().available]
    mount, membership = root / "sys/fs/cgroup", root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        if not controllers:
            top, limit, usage, prefix = mount, "memory.max", "memory.current", ""
        elif "memory" in controllers.split(","):
            top, limit, usage, prefix = (
                mount / "memory",
                "memory.limit_in_bytes",
                "memory.usage_in_bytes",
                "total_",
            )
        else:
            continue
        for level in (Path(group), *Path(group).parents):
            folder = top / level.relative_to("/")
            with suppress(OSError, ValueError):  # the level is hidden from a container, or its limit is "max"
                headroom = int((folder / limit).read_text()) - int((folder / usage).read_text())
                # Usage counts the page cache, which the kernel gives back.
                cache = re.findall(
                    rf"(?m)^{prefix}(?:in)?active_file (\d+)", (folder / "memory.stat").read_text()
                )
                free.append(max(0, headroom + sum(map(int, cache))))
    return min(free)


def select_toolkit() -> str | None:
    """The CUDA toolkit that AOTInductor will use, in this process and its children.

    Without CUDA_HOME torch guesses from nvcc's path, which is wrong when nvcc is a link or a wrapper.
    That guess is corrected here.
    """
    from torch.utils import cpp_extension

    guess = cpp_extension.CUDA_HOME
    if guess and not (os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")):
        nvcc = os.path.realpath(shutil.which("nvcc") or f"{guess}/bin/nvcc")
        reported = re.findall(r"(?m)^#\$ TOP=(.*)", _run(nvcc, "--dryrun", "-E", "any.cu").stderr)
        for home in map(os.path.normpath, (guess, *reported)):
            if Path(home, "include/cuda.h").exists():
                os.environ["CUDA_HOME"] = cpp_extension.CUDA_HOME = home
                break
    return cpp_extension.CUDA_HOME


def _cxx(*arguments: str) -> subprocess.CompletedProcess[str]:
    """Run the compiler that AOTInductor will run."""
    return _run(os.environ.get("CXX", "g++"), *arguments)


def _run(*command: str) -> subprocess.CompletedProcess[str]:
    """Failing to start reads as a failed run."""
    try:
        return subprocess.run(command, input="", capture_output=True, text=True, errors="replace", timeout=30)
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 127, "", getattr(error, "strerror", str(error)))


def _compiler() -> Check:
    result = _cxx("--version")
    if result.returncode:
        reason = result.stderr.strip().partition("\n")[0] or f"exit status {result.returncode}"
        return Check("C++ compiler", False, f"cannot run {result.args[0]!r}: {reason}", INSTALL_COMPILER)
    return Check("C++ compiler", True, result.stdout.partition("\n")[0])


def _python_headers() -> Check:
    folders = [sysconfig.get_path("include"), sysconfig.get_path("include", "posix_prefix")]
    for folder in folders:
        if Path(folder, "Python.h").exists():
            return Check("Python headers", True, folder)
    return Check("Python headers", False, f"there is no Python.h in {folders[0]}", INSTALL_PYTHON_HEADERS)


def _cuda(index: int, needed: int, backend: str) -> Iterator[Check]:
    import torch

    if torch.version.cuda:
        yield Check("torch", True, f"{torch.__version__}, for CUDA {torch.version.cuda}")
        if backend == "inductor":
            yield _toolkit()
    else:
        fix = f"install a CUDA build of torch, {_OR_CPU}"
        yield Check("torch", False, f"{torch.__version__} was built without CUDA", fix)
    if backend == "inductor":
        yield _triton()
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        fix = f"install the NVIDIA driver (in a container, pass --gpus all), {_OR_CPU}"
        yield Check("driver", False, f"no NVIDIA driver answers: {error}", fix)
        return
    try:
        yield _driver(torch.version.cuda, install.nvcc_version() if backend == "aitemplate" else "")
        yield from _gpu(index, needed)
    except pynvml.NVMLError as error:
        yield Check("GPU", False, f"cuda:{index} does not answer: {error}", "see what nvidia-smi reports")
    finally:
        pynvml.nvmlShutdown()


def _triton() -> Check:
    if not importlib.util.find_spec("triton"):
        return Check("Triton", False, "not installed", "pip install triton")
    versions = [found.version for found in importlib.metadata.distributions(name="triton")]
    return Check("Triton", True, versions[0] if versions else "installed")


def _aitemplate() -> Iterator[Check]:
    if detail := install.placeholder():
        yield Check("AITemplate", False, detail, install.REPLACE)
    elif not (folder := install.find()):
        yield Check("AITemplate", False, "not installed", install.INSTALL)
    else:
        yield Check("AITemplate", True, f"{install.versions()['AITemplate']} at {folder}")
        cutlass = install.resource("3rdparty/cutlass")
        if (cutlass / "include/cutlass/cutlass.h").is_file():
            yield Check("CUTLASS", True, install.versions()["CUTLASS"])
        else:
            yield Check("CUTLASS", False, f"the submodule {cutlass} is empty", FETCH_CUTLASS)
    yield _nvcc()


def _nvcc() -> Check:
    """Preprocessing an empty source is quick, and fails if nvcc rejects its host compiler."""
    result = _run(install.nvcc(), "-ccbin", install.host_compiler(), "-E", "-x", "cu", os.devnull)
    if not result.returncode:
        return Check("nvcc", True, f"{install.nvcc_version()}, with {install.host_compiler()}")
    if not shutil.which(install.nvcc()):
        return Check("nvcc", False, "it is not in CUDA_HOME, on the PATH or in /usr/local/cuda", INSTALL_NVCC)
    error = explain("nvcc", result.stderr, None)
    detail = error.cause or error.what.splitlines()[1].strip()
    return Check("nvcc", False, detail, error.fix or INSTALL_NVCC)


def _toolkit() -> Check:
    from torch.utils import cpp_extension

    if not (home := select_toolkit()):
        detail = "CUDA_HOME is not set, nvcc is not on the PATH, and there is no /usr/local/cuda"
        return Check("CUDA toolkit", False, detail, INSTALL_TOOLKIT)
    folders = [f"-I{folder}" for folder in cpp_extension.include_paths("cuda")]
    result = _cxx("-M", "-xc++", *folders, "-include", "cuda.h", "-include", "cuda_runtime_api.h", "-")
    if missing := re.search(r"fatal error: (.*)", result.stderr):
        return Check("CUDA toolkit", False, f"{home} lacks a header: {missing[1]}", INSTALL_TOOLKIT)
    return Check("CUDA toolkit", True, home)


def _driver(torch_cuda: str | None, nvcc: str) -> Check:
    major, minor = divmod(pynvml.nvmlSystemGetCudaDriverVersion_v2() // 10, 100)
    detail = f"{pynvml.nvmlSystemGetDriverVersion()}, for CUDA up to {major}.{minor}"
    # A driver runs every minor version of its major one.
    if torch_cuda and major < int(torch_cuda.partition(".")[0]):
        fix = f"update the driver, or install a build of torch for CUDA {major}"
        return Check("driver", False, f"{detail}, but torch needs CUDA {torch_cuda}", fix)
    if (needed := nvcc.partition(".")[0]).isdecimal() and major < int(needed):
        fix = f"update the driver, or point CUDA_HOME at a toolkit for CUDA {major}"
        return Check("driver", False, f"{detail}, but what nvcc {nvcc} builds needs CUDA {needed}", fix)
    return Check("driver", True, detail)


def _gpu(index: int, needed: int) -> Iterator[Check]:
    visible = _visible_gpus()
    if index >= len(visible):
        setting = os.environ.get("CUDA_VISIBLE_DEVICES")
        note = "" if setting is None else f" with CUDA_VISIBLE_DEVICES={setting!r}"
        fix = f"choose a GPU that nvidia-smi lists, {_OR_CPU}"
        yield Check("GPU", False, f"there is no cuda:{index}: {len(visible)} visible{note}", fix)
        return
    yield Check("GPU", True, f"cuda:{index} is {pynvml.nvmlDeviceGetName(visible[index])}")
    try:
        free = pynvml.nvmlDeviceGetMemoryInfo(visible[index]).free
    except pynvml.NVMLError as error:  # as with unified memory, or a partitioned GPU
        yield Check("GPU memory", True, f"not reported by the driver: {error}")
    else:
        yield _enough(
            "GPU memory", free, needed, "stop other work on this GPU, or choose another with --device"
        )


def _visible_gpus() -> list[Any]:
    """NVML ignores CUDA_VISIBLE_DEVICES, a list of indices and UUIDs that ends at its first bad entry."""
    gpus = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
    if (setting := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return gpus
    visible = []
    for entry in map(str.strip, setting.split(",")):
        if entry.startswith("MIG-"):
            found = [pynvml.nvmlDeviceGetHandleByUUID(entry)]
        elif entry.startswith("GPU-"):
            found = [gpu for gpu in gpus if pynvml.nvmlDeviceGetUUID(gpu).startswith(entry)]
        else:
            found = gpus[int(entry) :][:1] if entry.isdecimal() else []
        if len(found) != 1:
            break
        visible += found
    return visible


def _disks(needs: Mapping[Path, int]) -> Iterator[Check]:
    """Folders on one file system draw on the same free space. They need not exist yet."""
    systems: dict[int, tuple[Path, int]] = {}
    for path, size in needs.items():
        path = path.resolve()
        folder = next(folder for folder in (path, *path.parents) if os.path.exists(folder))
        if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
            fix = "choose another folder with --out or AIT_DIFFUSION_HOME"
            yield Check("disk", False, f"cannot write {path}: {folder} is not a writable folder", fix)
            continue
        first, total = systems.get(folder.stat().st_dev, (folder, 0))
        systems[folder.stat().st_dev] = first, total + size
    for folder, size in systems.values():
        fix = "free some space, or choose another disk with --out and AIT_DIFFUSION_HOME"
        yield _enough("disk", shutil.disk_usage(folder).free, size, fix, f" at {folder}")


def _enough(name: str, free: int, needed: int, fix: str, where: str = "") -> Check:
    detail = f"{free / 1e9:.1f} GB free{where}" + (f", {needed / 1e9:.1f} GB needed" if needed else "")
    return Check(name, free >= needed, detail, "" if free >= needed else fix)
