"""Bundles and peers in one run: all load and compile side by side, then each is timed alone."""

import multiprocessing
import os
import platform
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from importlib.metadata import version
from itertools import islice

import numpy as np
import torch

from ait_diffusion.bench import contenders
from ait_diffusion.bench.cases import Case, Row
from ait_diffusion.compile.checkpoint import Checkpoint
from ait_diffusion.runtime.bundle import Bundle

PROCESS_DEVICE_BYTES = 6 << 30


def describe_machine(device: torch.device) -> dict[str, str]:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    machine = {"device": name, "cores": str(len(os.sched_getaffinity(0))), "torch": str(torch.__version__)}
    packages = ["diffusers", "transformers", *["triton"] * (device.type == "cuda")]
    return machine | {package: version(package) for package in packages}


def _name(bundle: Bundle) -> str:
    kernels = {kind for module in bundle.manifest.modules.values() for kind in module.kernels}
    return f"ours ({bundle.manifest.backend}{', library kernels' if kernels == {'library'} else ''})"


def compare(
    bundles: Sequence[Bundle],
    checkpoint: Checkpoint | None,
    peers: Sequence[str],
    cases: Sequence[Case],
    device: torch.device,
    rounds: int,
) -> Iterator[Row]:
    sources: list[tuple[str, Bundle, Checkpoint | None]] = [(_name(each), each, None) for each in bundles]
    sources += [(peer, bundles[0], checkpoint) for peer in peers]
    waiting = ((*source, device, case) for case in cases for source in sources)
    at_once = 1
    if device.type == "cuda":
        at_once = max(
            1, min(len(os.sched_getaffinity(0)), torch.cuda.mem_get_info(device)[0] // PROCESS_DEVICE_BYTES)
        )
    first_images: dict[str, np.ndarray] = {}
    while entrants := list(islice(waiting, at_once)):
        with ExitStack() as stack:
            spawn = multiprocessing.get_context("spawn")
            processes = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in entrants]
            started = [
                p.submit(contenders.prepare, *args) for p, args in zip(processes, entrants, strict=True)
            ]
            for future in started:
                future.result()
            for process in processes:
                row, image = process.submit(contenders.measure, rounds).result()
                row.difference = float(np.abs(image - first_images.setdefault(row.case, image)).mean())
                yield row
