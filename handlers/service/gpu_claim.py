"""A server's hold on its GPU."""

import errno
import os
import socket
from functools import cache
from typing import Any

import pynvml

from ait_diffusion.runtime.errors import DeviceError

SHARE = "AIT_DIFFUSION_SHARE_GPU"


class GpuClaim:
    """Keeps other workers off the GPU with this UUID, until `release` or the end of the process."""

    def __init__(self, uuid: str) -> None:
        # An abstract socket's name is one per host, whatever the user or TMPDIR, and cannot go stale.
        self._claim = socket.socket(socket.AF_UNIX)
        try:
            self._claim.bind(f"\0ait-diffusion/{uuid}")
        except OSError as error:
            self._claim.close()
            if error.errno != errno.EADDRINUSE:
                raise
            if os.environ.get(SHARE) != "1":
                raise DeviceError(
                    f"another worker already serves from GPU {uuid}",
                    cause="a second worker doubles the memory used and splits the batches",
                    fix=f"run one worker per GPU, pick another with CUDA_VISIBLE_DEVICES, or set {SHARE}=1",
                ) from None

    def release(self) -> None:
        self._claim.close()


@cache
def hold(uuid: str) -> GpuClaim:
    """This process's claim, which covers all the bundles that it and its workers load."""
    return GpuClaim(uuid)


def memory_used(uuid: str) -> int | None:
    """Bytes in use by every process, or None where NVML does not say (a MIG slice, no library)."""
    try:
        return int(pynvml.nvmlDeviceGetMemoryInfo(_handle(uuid)).used)
    except pynvml.NVMLError:
        return None


@cache
def _handle(uuid: str) -> Any:
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
