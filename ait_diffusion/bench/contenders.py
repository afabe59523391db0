"""A bundle or a diffusers pipeline, in a process of its own, behind the same four calls."""

import resource
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ait_diffusion.bench.cases import Case, Row
from ait_diffusion.compile.checkpoint import Checkpoint
from ait_diffusion.runtime.options import Options
from ait_diffusion.runtime.pipeline import Pipeline

Work = Callable[[], Any]
COMPILE_MODES = {"compile": "reduce-overhead", "max-autotune": "max-autotune"}


class Ours:
    def __init__(self, bundle: Path, device: torch.device) -> None:
        self.pipe = Pipeline.load(bundle, device)
        self.pipe.set_progress_bar_config(disable=True)

    def call(self, case: Case) -> Any:
        return self.pipe(**case.options, seed=0).images[0]

    def parts(self, case: Case) -> tuple[Work, Work, Work]:
        """CLIP, a step and the VAE. The step includes guidance and the scheduler, which a peer's does not."""
        pipe, limit = self.pipe, self.pipe.bundle.manifest.max_batch
        jobs = pipe.start(Options.parse(case.options | {"num_inference_steps": 200}))

        def step() -> None:
            for start in range(0, len(jobs), limit):
                pipe.step(jobs[start : start + limit])

        def module(name: str, run: Callable[[Any], Any], **dims: int) -> Work:
            with pipe.device.use():
                call = pipe.device.prepare(pipe.modules[name], dims)
                for tensor in call.inputs.values():
                    if tensor.is_floating_point():
                        tensor.normal_()

            def work() -> None:
                with pipe.device.use():
                    run(call)

            return work

        pixels = pipe.bundle.manifest.latents.pixels
        size = {"height": case.height // pixels, "width": case.width // pixels}
        clip = module("clip", pipe.device.replay, texts=1 + (case.guidance > 1))
        return clip, step, module("vae", lambda call: pipe.device.run(call.module, **call.inputs), **size)


class Diffusers:
    def __init__(self, checkpoint: Checkpoint, device: torch.device, peer: str) -> None:
        dtype = torch.float16 if device.type == "cuda" else torch.float32
        self.pipe = pipe = checkpoint.pipeline(dtype).to(device)
        pipe.set_progress_bar_config(disable=True)
        if mode := COMPILE_MODES.get(peer):
            for network in (pipe.unet, pipe.vae):
                network.to(memory_format=torch.channels_last)
            pipe.unet.fuse_qkv_projections()
            step = torch.compile(pipe.unet.forward, mode=mode, fullgraph=True, dynamic=False)
            # Without guidance a scheduler keeps the output itself, which the next replay overwrites.
            pipe.unet.forward = lambda *args, **named: (step(*args, **named)[0].clone(),)
            pipe.vae.decode = torch.compile(pipe.vae.decode, mode=mode, fullgraph=True, dynamic=False)

    def call(self, case: Case) -> Any:
        generators = [torch.Generator("cpu").manual_seed(seed) for seed in range(case.images)]
        return self.pipe(**case.options, generator=generators).images[0]

    def parts(self, case: Case) -> tuple[Work, Work, Work]:
        """Each repeats the last call that the pipeline made, so nothing is compiled again."""
        methods = [(self.pipe, "encode_prompt"), (self.pipe.unet, "forward"), (self.pipe.vae, "decode")]
        stock = [getattr(*method) for method in methods]
        last: dict[int, Work] = {}
        vae_dtypes = []

        def noting(number: int) -> Callable[..., Any]:
            def method(*args: Any, **named: Any) -> Any:
                vae_dtypes.append(self.pipe.vae.dtype)
                last[number] = torch.no_grad()(lambda: stock[number](*args, **named))
                return stock[number](*args, **named)

            return method

        for number, method in enumerate(methods):
            setattr(*method, noting(number))
        self.call(Case(case.width, case.height, case.images, 2, case.guidance))
        for method, function in zip(methods, stock, strict=True):
            setattr(*method, function)
        torch.nn.Module.to(self.pipe.vae, vae_dtypes[-1])  # SDXL's is in fp32 only while it decodes.
        return last[0], last[1], last[2]


def median_ms(work: Work, device: torch.device, calls: int, rounds: int) -> float:
    """Wall time per call, with `calls` queued at once as in a real run."""
    times = []
    for _ in range(rounds + (device.type == "cuda")):
        start = time.perf_counter()
        for _ in range(calls):
            work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append((time.perf_counter() - start) / calls * 1e3)
    return statistics.median(times[-rounds:])


class Entrant:
    """The state of one benchmark process."""

    current: "Entrant"

    def __init__(self, name: str, source: Path | Checkpoint, device: torch.device, case: Case) -> None:
        start = time.perf_counter()
        self.name, self.device, self.case = name, device, case
        if device.type == "cuda":
            torch.cuda.set_device(device)
        self.contender = Ours(source, device) if isinstance(source, Path) else Diffusers(source, device, name)
        self.image = self.contender.call(case)
        self.first_call_s = time.perf_counter() - start

    def measure(self, rounds: int) -> Row:
        device, on_gpu = self.device, self.device.type == "cuda"
        if on_gpu:  # What tuning and compiling used is no part of a call.
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(device)
        call = median_ms(lambda: self.contender.call(self.case), device, 1, rounds)
        memory = torch.cuda.max_memory_reserved(device) if on_gpu else resource.getrusage(0).ru_maxrss * 1024
        parts = self.contender.parts(self.case)
        clip, step, vae = (
            median_ms(part, device, n if on_gpu else 1, rounds)
            for part, n in zip(parts, (10, 10, 3), strict=True)
        )
        vae /= self.case.images if isinstance(self.contender, Diffusers) else 1
        return Row(str(self.case), self.name, clip, step, vae, call, self.first_call_s, memory / 1e9)


def prepare(*args: Any) -> None:
    Entrant.current = Entrant(*args)


def measure(rounds: int) -> tuple[Row, np.ndarray]:
    return Entrant.current.measure(rounds), np.asarray(Entrant.current.image, dtype=np.float32)
