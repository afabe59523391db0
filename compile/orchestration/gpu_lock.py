"""Modules build side by side, but use the GPU one at a time, so that timings are true and memory suffices."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from filelock import FileLock

from ait_diffusion.runtime import paths


@contextmanager
def gpu_lock(device: torch.device) -> Iterator[None]:
    if device.type != "cuda":
        yield
        return
    paths.cache().mkdir(parents=True, exist_ok=True)
    with FileLock(paths.cache() / f"gpu-{torch.cuda.get_device_properties(device).uuid}.lock"):
        yield
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()
