"""The denoising loop: advance any set of images of one size by one step, in one UNet call."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ait_diffusion.runtime.device import Device
from ait_diffusion.runtime.manifest import Manifest
from ait_diffusion.runtime.modules.base import Module
from ait_diffusion.runtime.options import Options
from ait_diffusion.runtime.schedule import LATENTS, NOISE, OUTPUT, Schedule


@dataclass(eq=False)
class Request:
    """What the images of one prompt share. The tensors are made on the device, at the first step."""

    options: Options
    size: tuple[int, int]  # Width and height in pixels.
    token_ids: Tensor  # [rows, tokens]: the negative prompt, if guidance is on, then the prompt.
    schedule: Schedule
    warnings: list[str]
    key: Hashable = field(default_factory=object)
    conditioning: dict[str, Tensor] = field(default_factory=dict)
    weights: Tensor = field(init=False)  # [steps, window * (2 + rows)], with the guidance in them.

    @property
    def rows(self) -> int:
        return len(self.token_ids)


@dataclass(eq=False)
class Job:
    """One image in the making. Dropping it cancels it."""

    request: Request
    seed: int
    step: int = 0
    generator: torch.Generator = field(init=False)
    latents: Tensor = field(init=False)  # [height, width, channels], fp32
    history: Tensor = field(init=False)  # [window, 2 + rows, *latents]: latents, noise and UNet outputs

    @property
    def steps(self) -> int:
        return len(self.request.schedule.timesteps)

    @property
    def done(self) -> bool:
        return self.step == self.steps

    @property
    def warnings(self) -> list[str]:
        return self.request.warnings

    @property
    def batch_key(self) -> Hashable:
        """Jobs can share a UNet call exactly when their keys are equal."""
        return self.request.size, self.request.token_ids.shape[1]


class Denoiser:
    def __init__(self, manifest: Manifest, modules: Mapping[str, Module], device: Device) -> None:
        self.manifest, self.modules, self.device = manifest, modules, device

    def step(self, jobs: Sequence[Job]) -> None:
        """Queue one step. If this runs out of memory, no job has advanced."""
        for job in jobs:
            if job.step == 0:
                self._begin(job)
        owners = [number for number, job in enumerate(jobs) for _ in range(job.request.rows)]
        height, width, _ = jobs[0].latents.shape
        dims = {"images": len(jobs), "rows": len(owners), "height": height, "width": width}
        call = self.device.prepare(
            self.modules["unet"], dims | {"tokens": jobs[0].request.token_ids.shape[1]}
        )
        if call.contents != (members := [job.request.key for job in jobs]):
            torch.cat([job.request.conditioning["context"] for job in jobs], out=call.inputs["context"])
            call.inputs["owner"].copy_(self.device.upload(torch.tensor(owners)))
            call.contents = members
        for job, sample, time in zip(jobs, call.inputs["sample"], call.inputs["time"], strict=True):
            torch.mul(job.latents, job.request.schedule.input_scales[job.step], out=sample)
            time.copy_(job.request.conditioning["time"][job.step])

        outputs = self.device.replay(call)["prediction"].split([job.request.rows for job in jobs])
        results = [torch.empty_like(job.latents) for job in jobs]
        for job, output, result in zip(jobs, outputs, results, strict=True):
            self._advance(job, output, result)

    def _advance(self, job: Job, output: Tensor, result: Tensor) -> None:
        slot = job.history[job.step % len(job.history)]
        slot[LATENTS], slot[OUTPUT:] = job.latents, output
        if job.request.schedule.adds_noise[job.step]:
            slot[NOISE] = self._noise(job)
        torch.mv(job.history.view(-1, result.numel()).T, job.request.weights[job.step], out=result.view(-1))
        job.latents = result
        job.step += 1
        if job.done:
            del job.history

    def _noise(self, job: Job) -> Tensor:
        """The next draw from the job's generator, in the layout and precision that diffusers draws in."""
        latents, dtype = self.manifest.latents, getattr(torch, self.manifest.dtype)
        width, height = (side // latents.pixels for side in job.request.size)
        noise = torch.randn(latents.channels, height, width, generator=job.generator, dtype=dtype)
        return self.device.upload(noise.permute(1, 2, 0).float().contiguous())

    def _begin(self, job: Job) -> None:
        request = job.request
        if not request.conditioning:
            self._condition(request)
        job.generator = torch.Generator("cpu").manual_seed(job.seed)
        job.latents = self._noise(job) * request.schedule.initial_scale
        window = request.schedule.weights.shape[1]
        job.history = job.latents.new_zeros(window, OUTPUT + request.rows, *job.latents.shape)

    def _condition(self, request: Request) -> None:
        device, scale, weights = self.device, request.options.guidance_scale, request.schedule.weights
        # Guidance is a weighted sum too: (1 - scale) * unconditional + scale * conditional.
        shares = torch.tensor([1 - scale, scale] if request.rows == 2 else [1.0], dtype=torch.float32)
        weights = torch.cat([weights[..., :OUTPUT], weights[..., OUTPUT:] * shares], dim=-1)
        request.weights = device.upload(weights.flatten(1))
        clip = device.prepare(self.modules["clip"], {"texts": request.rows})
        clip.inputs["token_ids"].copy_(device.upload(request.token_ids))
        request.conditioning = device.run(
            self.modules["conditioning"],
            text=device.replay(clip)["text"],
            timestep=device.upload(request.schedule.timesteps),
        )
