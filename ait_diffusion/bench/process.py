"""What runs in a benchmark's child process: one runner, on one case."""

import resource
import time
from itertools import cycle
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from ait_diffusion.bench.cases import BenchCase, Row
from ait_diffusion.bench.measure import median_ms
from ait_diffusion.bench.runners import BundleRunner, DiffusersRunner, without_adapters
from ait_diffusion.compile.checkpoint.checkpoint import Checkpoint
from ait_diffusion.runtime.bundle.bundle import Bundle

GPU_CALLS = (10, 10, 3)  # Of CLIP, a step and the VAE: how many are queued in each timing.


class BenchProcess:
    current: "BenchProcess"

    def __init__(
        self,
        name: str,
        bundle: Bundle,
        checkpoint: Checkpoint | None,
        device: torch.device,
        case: BenchCase,
        loras: list[Path],
    ) -> None:
        """With a `checkpoint`, it is the peer of `bundle` that is called `name`. It merges the first LoRA."""
        start = time.perf_counter()
        self.name, self.device, self.case, self.loras = name, device, case, loras
        if device.type == "cuda":
            torch.cuda.set_device(device)
        lora = loras[0] if loras else None
        self.runner: BundleRunner | DiffusersRunner
        if checkpoint:
            checkpoint = without_adapters(checkpoint) if case.plain else checkpoint
            self.runner = DiffusersRunner(checkpoint, bundle.manifest, device, name, case.task, lora)
        else:
            self.runner = BundleRunner(bundle.path, device, lora)
        self.image = self.runner.call(case)
        self.first_call_s = time.perf_counter() - start

    def measure(self, rounds: int) -> Row:
        runner, device, on_gpu = self.runner, self.device, self.device.type == "cuda"
        if on_gpu:  # What tuning and compiling used is no part of a call.
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(device)
        call = median_ms(lambda: runner.call(self.case), device, 1, rounds)
        memory = torch.cuda.max_memory_reserved(device) if on_gpu else resource.getrusage(0).ru_maxrss * 1024
        clip, step, vae = (
            median_ms(part, device, calls if on_gpu else 1, rounds)
            for part, calls in zip(runner.parts(self.case), GPU_CALLS, strict=True)
        )
        if isinstance(runner, DiffusersRunner):  # It decodes the whole batch at once.
            vae /= self.case.images
        row = Row(str(self.case), self.name, clip, step, vae, call, self.first_call_s, memory / 1e9)
        if self.loras and runner.can_swap_lora:
            others = cycle(reversed(self.loras))
            row.lora_swap_ms = median_ms(lambda: runner.swap_lora(next(others)), device, 1, rounds)
        return row


def prepare(*args: Any) -> None:
    BenchProcess.current = BenchProcess(*args)


def measure(rounds: int) -> tuple[Row, Image.Image]:
    return BenchProcess.current.measure(rounds), BenchProcess.current.image
