"""The denoising loop: advance any set of images of one size by one step, in one UNet call."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ait_diffusion.runtime.adapters.ip_adapter import IpAdapter
from ait_diffusion.runtime.device.device import Device
from ait_diffusion.runtime.families.sd import StableDiffusion
from ait_diffusion.runtime.modules.base import Module
from ait_diffusion.runtime.sampling.conditioning import Conditioner
from ait_diffusion.runtime.sampling.encoding import Encoders
from ait_diffusion.runtime.sampling.networks import Networks
from ait_diffusion.runtime.sampling.noise import IMAGE, INITIAL, MASKED_IMAGE, Purpose, SuppliedNoise
from ait_diffusion.runtime.sampling.request import Job, Request
from ait_diffusion.runtime.sampling.schedule import LATENTS, NOISE, OUTPUT
from ait_diffusion.runtime.sampling.schedulers import fork, step_arguments


class Denoiser:
    def __init__(
        self,
        family: StableDiffusion,
        modules: Mapping[str, Module],
        device: Device,
        ip_adapter: IpAdapter | None,
    ) -> None:
        self.family, self.manifest, self.device = family, family.manifest, device
        self.dtype = getattr(torch, self.manifest.dtype)
        self.noise_dtype = self.dtype  # A generator's numbers depend on it.
        self.encoders = Encoders(family, modules, device, ip_adapter)
        self._conditioner = Conditioner(family, modules, device, ip_adapter)
        self._networks = Networks(self.manifest, modules, device, self._conditioner.per_step)

    def step(self, jobs: Sequence[Job]) -> None:
        """Queue one step. If this runs out of memory, no job has advanced."""
        for job in jobs:
            self._prepare(job.request)
            if job.step == 0:
                self._begin(job)
        outputs = self._networks.predict(jobs)
        results = [self._advance(job, output) for job, output in zip(jobs, outputs, strict=True)]
        for job, (latents, scheduler) in zip(jobs, results, strict=True):  # Nothing here allocates.
            job.latents, job.scheduler = latents, scheduler
            job.step += 1
            if job.done:
                job.stop()

    def _prepare(self, request: Request) -> None:
        """Compute what it lacks: everything at its first step, and later what a callback has made stale."""
        request.encoded = request.encoded or self.encoders.encode(request)
        request.conditioning = request.conditioning or self._conditioner.condition(request)
        if request.coefficients is None and (coefficients := request.schedule.coefficients) is not None:
            guidance = torch.tensor(request.guidance, dtype=torch.float32)  # It is linear too.
            guided = torch.cat([coefficients[..., :OUTPUT], coefficients[..., OUTPUT:] * guidance], dim=-1)
            request.coefficients = self.device.upload(guided.flatten(1))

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
            latents.mul_(request.encoded["mask"])
            for term, scale in zip(job.unmasked, scales, strict=True):
                latents.add_(term, alpha=scale)
        return latents, scheduler

    def _step_linearly(self, job: Job, history: Tensor, output: Tensor) -> Tensor:
        """One GEMV, with guidance in it. The slot that it fills held a step that is out of the window."""
        slot = history[job.step % len(history)]
        slot[LATENTS], slot[OUTPUT:] = job.latents, output
        if job.request.schedule.adds_noise[job.step]:
            slot[NOISE] = self._randn(job, (job.step, 0))
        assert job.request.coefficients is not None
        result = torch.empty_like(job.latents)
        torch.mv(history.view(-1, result.numel()).T, job.request.coefficients[job.step], out=result.view(-1))
        return result

    def _step_with_diffusers(self, job: Job, scheduler: Any, output: Tensor) -> Tensor:
        timestep = job.request.schedule.timesteps[job.step]
        latents, guided = (
            x.permute(2, 0, 1)[None].to(self.dtype).contiguous()
            for x in (job.latents, _guide(job.request, output))
        )
        scheduler.scale_model_input(latents, timestep)  # Some find their place in the schedule here.
        noise = SuppliedNoise(lambda number: self._randn(job, (job.step, number)).permute(2, 0, 1)[None])
        arguments = step_arguments(scheduler, noise.generator, job.request.options.eta or 0)
        with noise:
            result = scheduler.step(guided, timestep, latents, **arguments)[0]
        return result[0].permute(1, 2, 0).to(torch.float32, memory_format=torch.contiguous_format, copy=True)

    def _randn(self, job: Job, purpose: Purpose) -> Tensor:
        """Sampled in diffusers' layout and dtype, and returned as NHWC in fp32."""
        latents, dtype = self.manifest.latents, self.noise_dtype
        if purpose in (IMAGE, MASKED_IMAGE):
            dtype = self.family.vae_noise_dtype(dtype)
        width, height = (side // latents.vae_scale_factor for side in job.request.size)
        noise = job.noise.sample(purpose, job.noise_row, (latents.channels, height, width), dtype)
        noise = noise.permute(1, 2, 0).to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        return noise.to(self.device.torch_device) if noise.is_cuda else self.device.upload(noise)

    def _sample_latents(self, job: Job, moments: Tensor, purpose: Purpose) -> Tensor:
        """From the VAE encoder's distribution."""
        mean, logvar = moments.float().chunk(2, dim=-1)
        std = (0.5 * logvar.clamp(-30, 20)).exp()
        return (mean + std * self._randn(job, purpose)) * self.manifest.latents.scaling_factor

    def _begin(self, job: Job) -> None:
        """The generator is used in diffusers' order: the image's latents, the noise, the masked image's."""
        request, schedule = job.request, job.request.schedule
        encoded, images = request.encoded, request.images
        image_latents = None if images.image_latents is None else self.device.upload(images.image_latents)
        if "image_moments" in encoded:
            image_latents = self._sample_latents(job, encoded["image_moments"], IMAGE)
        job.latents, noise = self._initial_latents(job, image_latents)

        masked = None
        if images.masked_image_latents is not None:
            masked = self.device.upload(images.masked_image_latents[job.number])
        elif "masked_image_moments" in encoded:
            masked = self._sample_latents(job, encoded["masked_image_moments"], MASKED_IMAGE)
        elif images.mask is not None and images.image is not None:
            self._randn(job, MASKED_IMAGE)  # diffusers samples these, and ignores them.
        if masked is not None and "inpaint" in self.manifest.modules["unet"].inputs:
            job.own_inputs["inpaint"] = torch.cat([encoded["mask"], masked], -1).to(self.dtype)[None]
        elif images.mask is not None and image_latents is not None and noise is not None:
            job.unmasked = image_latents * (1 - encoded["mask"]), noise * (1 - encoded["mask"])

        if schedule.coefficients is None:
            job.scheduler = schedule.scheduler
        else:
            window = schedule.coefficients.shape[1]
            job.history = job.latents.new_zeros(window, OUTPUT + request.cfg_batch, *job.latents.shape)

    def _initial_latents(self, job: Job, image_latents: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """And the noise in them, which inpainting needs again."""
        request, options = job.request, job.request.options
        given = (
            None if request.images.latents is None else self.device.upload(request.images.latents[job.number])
        )
        if options.task == "img2img":  # There, given latents stand for the image with its noise.
            if given is not None:
                return given, None
            if options.denoising_start and image_latents is not None:
                return image_latents, None
        noise = self._randn(job, INITIAL) if given is None else given
        if image_latents is None or not request.starts_from_image:
            return noise * request.schedule.init_noise_sigma, noise
        image_scale, noise_scale = (1, 0) if options.denoising_start else request.schedule.add_noise_scales[0]
        return image_latents * image_scale + noise * noise_scale, noise


def _guide(request: Request, output: Tensor) -> Tensor:
    return output[0].lerp(output[1], request.params.guidance_scale) if len(output) == 2 else output[0]


def _rescale_guidance(request: Request, output: Tensor) -> Tensor:
    """Scale both rows, so that the guided prediction's deviation moves towards the conditional one's."""
    amount = request.options.guidance_rescale or 0
    return output * (amount * output[1].std() / _guide(request, output).std() + 1 - amount)
