"""The user's AITemplate and the tools that it builds with, found without importing it."""

import hashlib
import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
from functools import cache
from pathlib import Path

ARCHITECTURES = ("sm_80", "sm_86", "sm_89", "sm_90")
TESTED_COMMIT = "c8aad377"
INSTALL = (
    "install it from https://github.com/facebookincubator/AITemplate#installation "
    f"(tested at commit {TESTED_COMMIT})"
)
REPLACE = f"pip uninstall aitemplate, then {INSTALL}"


def package() -> Path | None:
    spec = importlib.util.find_spec("aitemplate")
    return Path(spec.origin).parent if spec and spec.origin else None


def find() -> Path | None:
    """The package's folder, unless it is absent or is PyPI's unrelated project of that name."""
    folder = package()
    return folder if folder and (folder / "compiler/compiler.py").is_file() else None


def placeholder() -> str | None:
    """What is wrong, if the name is taken by the project on PyPI."""
    if find() or not (package() or any(importlib.metadata.distributions(name="aitemplate"))):
        return None
    return "the `aitemplate` installed here is not AITemplate: on PyPI that name is an unrelated placeholder"


def resource(name: str) -> Path:
    """`static` and `3rdparty` are inside the package in a wheel, and two levels up in a checkout."""
    folder = package()
    assert folder
    return folder / name if (folder / "3rdparty").is_dir() else folder.parent.parent / name


def nvcc() -> str:
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    return (
        (home and shutil.which(f"{home}/bin/nvcc"))
        or shutil.which("nvcc")
        or shutil.which("/usr/local/cuda/bin/nvcc")
        or "nvcc"
    )


def host_compiler() -> str:
    return os.environ.get("NVCC_CCBIN") or os.environ.get("CXX") or "g++"


def _number(text: str, pattern: str) -> str:
    found = re.search(pattern, text)
    return found[1] if found else "unknown"


def _version(program: str, pattern: str) -> str:
    try:
        done = subprocess.run([program, "--version"], capture_output=True, text=True, errors="replace")
    except OSError:
        return "not found"
    return _number(done.stdout, pattern)


def nvcc_version() -> str:
    return _version(nvcc(), r"V(\d[\d.]*)")


@cache
def versions() -> dict[str, str]:
    def stated(path: Path, pattern: str) -> str:
        return _number(path.read_text(errors="replace") if path.is_file() else "", pattern)

    folder = package()
    assert folder
    cutlass = stated(resource("3rdparty/cutlass/CMakeLists.txt"), r"project\(CUTLASS VERSION ([\d.]+)")
    return {
        "nvcc": nvcc_version(),
        "gcc": _version(host_compiler(), r"(?m) (\d+\.\d+\.\d+)(?: |$)"),
        # AITemplate's wheel leaves out the one file that states CUTLASS's version.
        "CUTLASS": "as bundled with AITemplate" if cutlass == "unknown" else cutlass,
        "AITemplate": stated(folder / "_libinfo.py", r'__version__ = "(.*?)"'),
    }


@cache
def digest() -> str:
    """Of AITemplate's generators and headers, whose version number does not change between commits."""
    folder, total = package(), hashlib.sha256()
    assert folder
    for root in (
        folder / "backend",
        folder / "compiler",
        resource("static"),
        resource("3rdparty/cutlass/include"),
    ):
        for path in sorted(root.rglob("*")):
            if path.suffix in (".py", ".h", ".hpp", ".cuh", ".cpp", ".inl"):
                total.update(path.read_bytes())
    return total.hexdigest()
