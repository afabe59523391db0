"""Bundles and peers in one run: all load and compile side by side, then each is timed alone."""

import multiprocessing
import os
import platform
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from ait_diffusion.bench import process
from ait_diffusion.bench.cases import BenchCase, Row
from ait_diffusion.bench.measure import mean_difference
from ait_diffusion.bench.seeded_lora import write_seeded_lora
from ait_diffusion.compile.checkpoint.checkpoint import Checkpoint
from ait_diffusion.runtime.bundle.bundle import Bundle

PROCESS_DEVICE_BYTES = 6 << 30


def describe_machine(device: torch.device) -> dict[str, str]:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    machine = {"device": name, "cores": str(len(os.sched_getaffinity(0))), "torch": str(torch.__version__)}
    packages = ["diffusers", "transformers"]
    if device.type == "cuda":
        packages.append("triton")
    return machine | {package: version(package) for package in packages}


def _name(bundle: Bundle) -> str:
    kernels = {kind for module in bundle.manifest.modules.values() for kind in module.kernels}
    return f"ours ({bundle.manifest.backend}{', library kernels' if kernels == {'library'} else ''})"


def compare(
    bundles: Sequence[Bundle],
    checkpoint: Checkpoint | None,
    peers: Sequence[str],
    cases: Sequence[BenchCase],
    device: torch.device,
    rounds: int,
) -> Iterator[Row]:
    runners: list[tuple[str, Bundle, Checkpoint | None]] = [(_name(each), each, None) for each in bundles]
    runners += [(peer, bundles[0], checkpoint) for peer in peers]
    first_images: dict[str, Image.Image] = {}
    with tempfile.TemporaryDirectory(prefix="ait-diffusion-") as scratch:
        loras = {case.lora: _two_loras(bundles[0], Path(scratch), case.lora) for case in cases}
        waiting = ((*runner, device, case, loras[case.lora]) for case in cases for runner in runners)
        at_once = _processes_at_once(device)
        while group := list(islice(waiting, at_once)):
            for row, image in _measure_group(group, rounds):
                row.difference = mean_difference(image, first_images.setdefault(row.case, image))
                yield row


def _two_loras(bundle: Bundle, folder: Path, rank: int) -> list[Path]:
    """One to merge and one to swap it for, or none for a rank of 0."""
    if not rank:
        return []
    return [write_seeded_lora(bundle, folder / f"{rank}-{seed}.safetensors", rank, seed) for seed in (0, 1)]


def _processes_at_once(device: torch.device) -> int:
    if device.type != "cuda":
        return 1
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return max(1, min(len(os.sched_getaffinity(0)), free_bytes // PROCESS_DEVICE_BYTES))


def _measure_group(group: list[tuple[Any, ...]], rounds: int) -> Iterator[tuple[Row, Image.Image]]:
    """`group` has the arguments of each `BenchProcess`."""
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        children = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in group]
        preparing = [
            child.submit(process.prepare, *args) for child, args in zip(children, group, strict=True)
        ]
        for future in preparing:
            future.result()
        for child in children:
            yield child.submit(process.measure, rounds).result()
