"""The denoising loop: advance any set of images of one size by one step, in one UNet call."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ait_diffusion.runtime.conditioning import Conditioner
from ait_diffusion.runtime.device import Device
from ait_diffusion.runtime.manifest import Manifest
from ait_diffusion.runtime.modules.base import Module
from ait_diffusion.runtime.request import Job, Request
from ait_diffusion.runtime.schedule import LATENTS, NOISE, OUTPUT


class Denoiser:
    def __init__(self, manifest: Manifest, modules: Mapping[str, Module], device: Device) -> None:
        self.manifest, self.modules, self.device = manifest, modules, device
        self.conditioner = Conditioner(manifest, modules, device)

    def step(self, jobs: Sequence[Job]) -> None:
        """Queue one step. If this runs out of memory, no job has advanced or drawn noise."""
        for job in jobs:
            if job.step == 0:
                self._begin(job)
        rows = [job.request.rows for job in jobs]
        height, width, _ = jobs[0].latents.shape
        dims = {"images": len(jobs), "rows": sum(rows), "height": height, "width": width}
        call = self.device.prepare(self.modules["unet"], dims | {"tokens": jobs[0].request.prompts.tokens})
        if call.contents != (members := [job.key for job in jobs]):
            call.contents = None
            for name in jobs[0].constants:
                torch.cat([job.constants[name] for job in jobs], out=call.inputs[name])
            owners = [number for number, count in enumerate(rows) for _ in range(count)]
            call.inputs["owner"].copy_(self.device.upload(torch.tensor(owners)))
            call.contents = members
        for job, sample in zip(jobs, call.inputs["sample"], strict=True):
            torch.mul(job.latents, job.request.schedule.input_scales[job.step], out=sample)
        for name in self.conditioner.times:
            times = call.inputs[name].split(rows if self.conditioner.time_per_row else 1)
            for job, time in zip(jobs, times, strict=True):
                time.copy_(job.request.conditioning[name][job.step])

        outputs = self.device.replay(call)["prediction"].split(rows)
        states = [job.generator.get_state() for job in jobs]
        try:
            results = [self._next_latents(job, output) for job, output in zip(jobs, outputs, strict=True)]
        except BaseException:
            for job, state in zip(jobs, states, strict=True):
                job.generator.set_state(state)
            raise
        for job, latents in zip(jobs, results, strict=True):  # Nothing here allocates.
            job.latents = latents
            job.step += 1
            if job.done:
                del job.history

    def _next_latents(self, job: Job, output: Tensor) -> Tensor:
        """The slot of the history that this fills held a step that is out of the window, so it can repeat."""
        schedule, slot = job.request.schedule, job.history[job.step % len(job.history)]
        slot[LATENTS], slot[OUTPUT:] = job.latents, output
        if schedule.adds_noise[job.step]:
            slot[NOISE] = self._noise(job)
        result = torch.empty_like(job.latents)
        torch.mv(job.history.view(-1, result.numel()).T, job.request.weights[job.step], out=result.view(-1))
        if job.kept:  # Outside the mask, put back the picture at the next step's level of noise.
            shares = (1, 0) if job.step + 1 == job.steps else schedule.noising[job.step + 1]
            result.mul_(job.request.conditioning["mask"])
            for kept, share in zip(job.kept, shares, strict=True):
                result.add_(kept, alpha=share)
        return result

    def _noise(self, job: Job, dtype: torch.dtype | None = None) -> Tensor:
        """The next draw from the job's generator, in the layout and precision that diffusers draws in."""
        latents, dtype = self.manifest.latents, dtype or self.conditioner.dtype
        width, height = (side // latents.pixels for side in job.request.size)
        noise = torch.randn(latents.channels, height, width, generator=job.generator, dtype=dtype)
        return self.device.upload(noise.permute(1, 2, 0).float().contiguous())

    def _sample(self, job: Job, moments: Tensor) -> Tensor:
        """Latents from the encoder's distribution. Where our VAE is in bf16, diffusers' is in fp32."""
        mean, log_variance = moments.float().chunk(2, dim=-1)
        noise = self._noise(job, torch.float32 if moments.dtype == torch.bfloat16 else None)
        return (
            mean + (0.5 * log_variance.clamp(-30, 20)).exp() * noise
        ) * self.manifest.latents.scaling_factor

    def _begin(self, job: Job) -> None:
        """The draws from the generator come in diffusers' order."""
        request, schedule = job.request, job.request.schedule
        if not request.conditioning:
            self._condition(request)
        shared, is_masked = request.conditioning, request.pictures.mask is not None
        job.generator = torch.Generator("cpu").manual_seed(job.seed)
        job.constants = {
            name: shared[name] for name in ("context", "control", "control_scale") if name in shared
        }
        picture = self._sample(job, shared["picture"]) if "picture" in shared else None
        noise = self._noise(job)
        if picture is None or (is_masked and request.amounts.strength == 1):
            job.latents = noise * schedule.initial_scale
        else:
            job.latents = picture * schedule.noising[0][0] + noise * schedule.noising[0][1]
        if "masked" in shared:
            masked = torch.cat([shared["mask"], self._sample(job, shared["masked"])], dim=-1)
            job.constants["inpaint"] = masked.to(self.conditioner.dtype)[None]
        elif is_masked and picture is not None:
            self._sample(job, shared["picture"])  # diffusers draws for the masked picture, and ignores it.
            job.kept = picture * (1 - shared["mask"]), noise * (1 - shared["mask"])
        job.history = job.latents.new_zeros(
            schedule.weights.shape[1], OUTPUT + request.rows, *job.latents.shape
        )

    def _condition(self, request: Request) -> None:
        scale, weights = request.amounts.guidance_scale, request.schedule.weights
        # Guidance is a weighted sum too: (1 - scale) * unconditional + scale * conditional.
        shares = torch.tensor([1 - scale, scale] if request.rows == 2 else [1.0], dtype=torch.float32)
        weights = torch.cat([weights[..., :OUTPUT], weights[..., OUTPUT:] * shares], dim=-1)
        request.weights = self.device.upload(weights.flatten(1))
        request.conditioning = self.conditioner.condition(request)
