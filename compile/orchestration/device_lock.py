"""Modules compile side by side, but are tuned and verified one at a time: for timings and memory."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from filelock import FileLock

from ait_diffusion.runtime import paths


@contextmanager
def device_lock(device: torch.device) -> Iterator[None]:
    on_gpu = device.type == "cuda"
    name = f"gpu-{torch.cuda.get_device_properties(device).uuid}" if on_gpu else "cpu"
    paths.cache().mkdir(parents=True, exist_ok=True)
    with FileLock(paths.cache() / f"{name}.lock"):
        yield
        if on_gpu:
            torch.cuda.synchronize(device)
            torch.cuda.empty_cache()
