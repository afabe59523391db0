"""The two measurements that every benchmark makes: wall time, and the distance between two images."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image

Work = Callable[[], Any]


def median_ms(work: Work, device: torch.device, calls: int, rounds: int) -> float:
    """Wall time per call, with `calls` queued at once as in a real run."""
    times, warm_ups = [], 1 if device.type == "cuda" else 0
    for _ in range(warm_ups + rounds):
        start = time.perf_counter()
        for _ in range(calls):
            work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append((time.perf_counter() - start) / calls * 1e3)
    return statistics.median(times[warm_ups:])


def mean_difference(first: Image.Image, second: Image.Image) -> float:
    """Per channel of a pixel, in levels of 255."""
    return float(np.abs(np.asarray(first, float) - np.asarray(second, float)).mean())
