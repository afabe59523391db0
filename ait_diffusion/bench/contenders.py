"""A bundle or a diffusers pipeline, in a process of its own, behind the same four calls."""

import resource
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ait_diffusion.bench.cases import Case, Row
from ait_diffusion.compile.checkpoint import Checkpoint
from ait_diffusion.compile.stock import example_images, stock_arguments, stock_pipeline
from ait_diffusion.runtime.bundle import Bundle
from ait_diffusion.runtime.manifest import Manifest
from ait_diffusion.runtime.options import Options
from ait_diffusion.runtime.pipeline import Pipeline

Work = Callable[[], Any]
COMPILE_MODES = {"compile": "reduce-overhead", "max-autotune": "max-autotune"}


def _options(case: Case, manifest: Manifest) -> dict[str, Any]:
    return case.options | example_images(manifest, case.width, case.height) | {"seed": 0}


class Ours:
    def __init__(self, bundle: Path, device: torch.device) -> None:
        self.pipe = Pipeline.load(bundle, device)
        self.pipe.set_progress_bar_config(disable=True)

    def call(self, case: Case) -> Any:
        return self.pipe(**_options(case, self.pipe.bundle.manifest)).images[0]

    def parts(self, case: Case) -> tuple[Work, Work, Work]:
        """The text encoders, a step and the VAE. Only our step includes guidance and the scheduler."""
        pipe, manifest = self.pipe, self.pipe.bundle.manifest
        jobs = pipe.start(Options.parse(_options(case, manifest) | {"num_inference_steps": 4}))
        batches = [
            jobs[start : start + manifest.max_batch] for start in range(0, len(jobs), manifest.max_batch)
        ]
        for batch in batches:
            pipe.step(batch)
        latents = [job.latents for job in jobs]

        def step() -> None:
            """The second step, again and again: the first also conditions, and LCM has few to give."""
            for job, before in zip(jobs, latents, strict=True):
                job.step, job.latents = 1, before
            for batch in batches:
                pipe.step(batch)

        def encode() -> None:
            with pipe.device.use():
                for name in jobs[0].request.prompts.token_ids:
                    pipe.device.replay(
                        pipe.device.prepare(pipe.modules[name], {"texts": jobs[0].request.rows})
                    )

        def decode() -> None:
            with pipe.device.use():
                vae = pipe.modules["vae"]
                pipe.device.run(
                    vae, latents=latents[0][None].to(getattr(torch, vae.spec.inputs["latents"].dtype))
                )

        return encode, step, decode


class Diffusers:
    def __init__(self, checkpoint: Checkpoint, manifest: Manifest, device: torch.device, peer: str) -> None:
        """The peer of the bundle that has `manifest`: the same networks, in the same precision."""
        self._manifest = manifest
        self.pipe = pipe = stock_pipeline(checkpoint, getattr(torch, manifest.dtype)).to(device)
        if mode := COMPILE_MODES.get(peer):
            compiled = partial(torch.compile, mode=mode, fullgraph=True, dynamic=False)
            for network in (*self._networks("controlnet", "unet"), pipe.vae):
                network.to(memory_format=torch.channels_last)
            pipe.unet.fuse_qkv_projections()
            step = compiled(pipe.unet.forward)
            # Without guidance a scheduler keeps the output itself, which the next replay overwrites.
            pipe.unet.forward = lambda *args, **named: (step(*args, **named)[0].clone(),)
            pipe.vae.decode = compiled(pipe.vae.decode)
            for controlnet in self._networks("controlnet"):
                controlnet.forward = compiled(controlnet.forward)

    def call(self, case: Case) -> Any:
        return self.pipe(**stock_arguments(_options(case, self._manifest))).images[0]

    def parts(self, case: Case) -> tuple[Work, Work, Work]:
        """Each repeats calls that the pipeline made to its networks, so nothing is compiled again."""
        encodes: list[Work] = []
        steps: list[Work] = []
        decodes: list[Work] = []
        stepping, vae, vae_dtypes = self._networks("controlnet", "unet"), self.pipe.vae, []
        methods = [
            (encoder, "forward", encodes) for encoder in self._networks("text_encoder", "text_encoder_2")
        ]
        methods += [(network, "forward", steps) for network in stepping] + [(vae, "decode", decodes)]

        def noting(method: Callable[..., Any], calls: list[Work]) -> Callable[..., Any]:
            def noted(*args: Any, **named: Any) -> Any:
                vae_dtypes.append(vae.dtype)
                calls.append(partial(method, *args, **named))
                return method(*args, **named)

            return noted

        stock = [getattr(network, name) for network, name, _ in methods]
        for (network, name, calls), method in zip(methods, stock, strict=True):
            setattr(network, name, noting(method, calls))
        self.call(replace(case, steps=2))
        for (network, name, _), method in zip(methods, stock, strict=True):
            setattr(network, name, method)
        torch.nn.Module.to(vae, vae_dtypes[-1])  # SDXL's is in fp32 only while it decodes.
        return _repeat(encodes), _repeat(steps[-len(stepping) :]), _repeat(decodes)

    def _networks(self, *names: str) -> list[Any]:
        return [self.pipe.components[name] for name in names if name in self.pipe.components]


def _repeat(calls: list[Work]) -> Work:
    return torch.no_grad()(lambda: [call() for call in calls])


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

    def __init__(
        self, name: str, bundle: Bundle, checkpoint: Checkpoint | None, device: torch.device, case: Case
    ) -> None:
        """With a `checkpoint`, it is the peer of `bundle` that is called `name`."""
        start = time.perf_counter()
        self.name, self.device, self.case = name, device, case
        if device.type == "cuda":
            torch.cuda.set_device(device)
        self.contender = (
            Diffusers(checkpoint, bundle.manifest, device, name) if checkpoint else Ours(bundle.path, device)
        )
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
