"""The denoising loop: advance any set of images of one size by one step, in one UNet call."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ait_diffusion.runtime.bundle.manifest import CFG_BATCH, IMAGE_INDEX
from ait_diffusion.runtime.device.device import CapturedCall, Device
from ait_diffusion.runtime.errors import ModuleError
from ait_diffusion.runtime.families.sd import StableDiffusion
from ait_diffusion.runtime.modules.base import Module
from ait_diffusion.runtime.sampling.conditioning import Conditioner
from ait_diffusion.runtime.sampling.request import Job, Request
from ait_diffusion.runtime.sampling.schedule import LATENTS, NOISE, OUTPUT
from ait_diffusion.runtime.sampling.schedulers import fork, step_arguments


class Denoiser:
    """Fills every input that the manifest lists for the UNet: per step, or once for each job."""

    def __init__(self, family: StableDiffusion, modules: Mapping[str, Module], device: Device) -> None:
        self.manifest, self.modules, self.device = family.manifest, modules, device
        self.conditioner = Conditioner(family, modules, device)
        self._vae_noise_dtype = family.vae_noise_dtype
        self._per_step = self.conditioner.per_step
        others = {"sample", IMAGE_INDEX, *self._per_step}
        self._per_job = [name for name in self.manifest.modules["unet"].inputs if name not in others]

    def step(self, jobs: Sequence[Job]) -> None:
        """Queue one step. If this runs out of memory, no job has advanced or used its generator."""
        for job in jobs:
            if job.step == 0:
                self._begin(job)
        cfg_batches = [job.request.cfg_batch for job in jobs]
        height, width, _ = jobs[0].latents.shape
        dims = {"images": len(jobs), CFG_BATCH: sum(cfg_batches), "height": height, "width": width}
        call = self.device.prepare(self.modules["unet"], dims | {"tokens": jobs[0].request.prompts.tokens})
        self._fill_job_inputs(call, jobs)
        self._fill_step_inputs(call, jobs)

        outputs = self.device.replay(call)["prediction"].split(cfg_batches)
        states = [job.generator.get_state() for job in jobs]
        try:
            results = [self._advance(job, output) for job, output in zip(jobs, outputs, strict=True)]
        except BaseException:
            for job, state in zip(jobs, states, strict=True):
                job.generator.set_state(state)
            raise
        for job, (latents, scheduler) in zip(jobs, results, strict=True):  # Nothing here allocates.
            job.latents, job.scheduler = latents, scheduler
            job.step += 1
            if job.done:
                job.history, job.scheduler = None, None

    def _fill_job_inputs(self, call: CapturedCall, jobs: Sequence[Job]) -> None:
        """These stay in the static buffers for as long as the batch has the same members."""
        members = [job.key for job in jobs]
        if call.filled_for == members:
            return
        call.filled_for = None
        for name in self._per_job:
            torch.cat([job.unet_inputs[name] for job in jobs], out=call.inputs[name])
        image_index = [index for index, job in enumerate(jobs) for _ in range(job.request.cfg_batch)]
        call.inputs[IMAGE_INDEX].copy_(self.device.upload(torch.tensor(image_index)))
        call.filled_for = members

    def _fill_step_inputs(self, call: CapturedCall, jobs: Sequence[Job]) -> None:
        for job, sample in zip(jobs, call.inputs["sample"], strict=True):
            torch.mul(job.latents, job.request.schedule.input_scales[job.step], out=sample)
        for name in self._per_step:
            values = [job.request.conditioning[name][job.step] for job in jobs]
            buffers = call.inputs[name].split([len(value) for value in values])
            for buffer, value in zip(buffers, values, strict=True):
                buffer.copy_(value)

    def _advance(self, job: Job, output: Tensor) -> tuple[Tensor, Any]:
        """The job's next latents, and its scheduler after the step. The step can still be repeated."""
        request, scheduler = job.request, None
        if request.options.guidance_rescale and request.cfg_batch == 2:
            output = _rescale_guidance(request, output.float())
        if job.history is None:
            scheduler = fork(job.scheduler, job.seed)
            latents = self._step_with_diffusers(job, scheduler, output)
        else:
            latents = self._step_linearly(job, job.history, output)
        if job.unmasked:  # Outside the mask, put back the input image at the next step's noise level.
            is_last = job.step + 1 == job.steps
            scales = (1, 0) if is_last else request.schedule.add_noise_scales[job.step + 1]
            latents.mul_(request.conditioning["mask"])
            for term, scale in zip(job.unmasked, scales, strict=True):
                latents.add_(term, alpha=scale)
        return latents, scheduler

    def _step_linearly(self, job: Job, history: Tensor, output: Tensor) -> Tensor:
        """One GEMV, with guidance in it. The slot that it fills held a step that is out of the window."""
        slot = history[job.step % len(history)]
        slot[LATENTS], slot[OUTPUT:] = job.latents, output
        if job.request.schedule.adds_noise[job.step]:
            slot[NOISE] = self._randn(job)
        result = torch.empty_like(job.latents)
        torch.mv(history.view(-1, result.numel()).T, job.request.coefficients[job.step], out=result.view(-1))
        return result

    def _step_with_diffusers(self, job: Job, scheduler: Any, output: Tensor) -> Tensor:
        timestep = job.request.schedule.timesteps[job.step]
        latents, guided = (
            x.permute(2, 0, 1)[None].to(self.conditioner.dtype).contiguous()
            for x in (job.latents, _guide(job.request, output))
        )
        scheduler.scale_model_input(latents, timestep)  # Some find their place in the schedule here.
        result = scheduler.step(guided, timestep, latents, **step_arguments(scheduler, job.generator))[0]
        return result[0].permute(1, 2, 0).to(torch.float32, memory_format=torch.contiguous_format, copy=True)

    def _randn(self, job: Job, dtype: torch.dtype | None = None) -> Tensor:
        """The job's next noise, sampled in diffusers' layout and dtype, as NHWC in fp32."""
        latents, dtype = self.manifest.latents, dtype or self.conditioner.dtype
        width, height = (side // latents.vae_scale_factor for side in job.request.size)
        noise = torch.randn(latents.channels, height, width, generator=job.generator, dtype=dtype)
        return self.device.upload(noise.permute(1, 2, 0).float().contiguous())

    def _sample_latents(self, job: Job, moments: Tensor) -> Tensor:
        """From the VAE encoder's distribution."""
        mean, logvar = moments.float().chunk(2, dim=-1)
        std = (0.5 * logvar.clamp(-30, 20)).exp()
        noise = self._randn(job, self._vae_noise_dtype)
        return (mean + std * noise) * self.manifest.latents.scaling_factor

    def _begin(self, job: Job) -> None:
        """The generator is used in diffusers' order: the image's latents, the noise, the masked image's."""
        request, schedule = job.request, job.request.schedule
        if not request.conditioning:
            self._condition(request)
        values, is_masked = dict(request.conditioning), request.images.mask is not None
        job.generator = torch.Generator("cpu").manual_seed(job.seed)
        image_latents = None
        if "image_moments" in values:
            image_latents = self._sample_latents(job, values["image_moments"])
        noise = self._randn(job)
        if image_latents is None or (is_masked and request.params.strength == 1):
            job.latents = noise * schedule.init_noise_sigma
        else:
            image_scale, noise_scale = schedule.add_noise_scales[0]
            job.latents = image_latents * image_scale + noise * noise_scale
        if "masked_image_moments" in values:
            masked_latents = self._sample_latents(job, values["masked_image_moments"])
            values["inpaint"] = torch.cat([values["mask"], masked_latents], -1).to(self.conditioner.dtype)[
                None
            ]
        elif is_masked and image_latents is not None:
            self._sample_latents(job, values["image_moments"])  # diffusers samples these, and ignores them.
            job.unmasked = image_latents * (1 - values["mask"]), noise * (1 - values["mask"])
        if missing := [name for name in self._per_job if name not in values]:
            raise ModuleError(
                f"the UNet takes an input that this runtime cannot make: {', '.join(missing)}",
                fix="run the bundle with the version of ait-diffusion that built it",
            )
        job.unet_inputs = {name: values[name] for name in self._per_job}
        if schedule.coefficients is None:
            job.scheduler = schedule.scheduler
        else:
            window = schedule.coefficients.shape[1]
            job.history = job.latents.new_zeros(window, OUTPUT + request.cfg_batch, *job.latents.shape)

    def _condition(self, request: Request) -> None:
        if (coefficients := request.schedule.coefficients) is not None:
            # Guidance is linear too: (1 - scale) * unconditional + scale * conditional.
            scale = request.params.guidance_scale
            guidance = torch.tensor(
                [1 - scale, scale] if request.cfg_batch == 2 else [1], dtype=torch.float32
            )
            guided = torch.cat([coefficients[..., :OUTPUT], coefficients[..., OUTPUT:] * guidance], dim=-1)
            request.coefficients = self.device.upload(guided.flatten(1))
        request.conditioning = self.conditioner.condition(request)


def _guide(request: Request, output: Tensor) -> Tensor:
    return output[0].lerp(output[1], request.params.guidance_scale) if len(output) == 2 else output[0]


def _rescale_guidance(request: Request, output: Tensor) -> Tensor:
    """Scale both rows, so that the guided prediction's deviation moves towards the conditional one's."""
    amount = request.options.guidance_rescale or 0
    return output * (amount * output[1].std() / _guide(request, output).std() + 1 - amount)
