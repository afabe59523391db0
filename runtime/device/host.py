"""What native code depends on in this machine."""

import os
import platform
import re
from pathlib import Path

import torch

from ait_diffusion.runtime.errors import DeviceError

_INSTRUCTION_SETS = re.compile(r"avx|amx|sse|ssse|fma|f16c|bmi|gfni|asimd|sve|bf16|i8mm")
_first_user: int | None = None


def cpu_features() -> list[str]:
    flags = re.findall(r"^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return sorted(flag for flag in " ".join(flags[:1]).split() if _INSTRUCTION_SETS.match(flag))


def has_bf16() -> bool:
    return "bf16" in Path("/proc/cpuinfo").read_text()


def cpu_name() -> str:
    """With its family and model, since virtual machines give many processors one name."""
    fields = r"^(?:model name|cpu family|model|CPU part)\s*:\s*(.*)"
    return " ".join(dict.fromkeys(re.findall(fields, Path("/proc/cpuinfo").read_text(), re.MULTILINE)))


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else cpu_name()


def find_device(name: str | torch.device | None) -> torch.device:
    """`name` with its index filled in. The default is the first GPU if there is one."""
    text = str(name or ("cuda" if torch.cuda.device_count() else "cpu"))
    if text == "cpu":
        return torch.device("cpu")
    if not (match := re.fullmatch(r"cuda(?::(\d+))?", text)):
        raise DeviceError(f"unknown device {text!r}", fix="use cpu, cuda or cuda:N")
    index, count = int(match[1] or 0), torch.cuda.device_count()
    if index >= count:
        raise DeviceError(
            f"there is no {text}",
            cause=f"torch {torch.__version__} sees {count} GPU(s)",
            fix="run `ait-diffusion doctor`, and check CUDA_VISIBLE_DEVICES",
        )
    return torch.device("cuda", index)


def architecture(device: torch.device) -> str:
    if device.type == "cpu":
        return platform.machine()
    try:
        return "sm_{}{}".format(*torch.cuda.get_device_capability(device))
    except RuntimeError as error:
        if "forked subprocess" in str(error):
            raise fork_error(str(device)) from None
        raise


def claim(device: torch.device) -> None:
    """Refuse to load in the fork of a process that has loaded, where OpenMP would wait for ever."""
    global _first_user
    _first_user = _first_user or os.getpid()
    if _first_user != os.getpid():
        raise fork_error(str(device))


def fork_error(device: str) -> DeviceError:
    return DeviceError(
        f"{device} cannot be used in this process",
        cause="the process was forked after the device was opened, and CUDA and OpenMP do not survive a fork",
        fix="load no pipeline before the fork, or start processes with the 'spawn' method",
    )
