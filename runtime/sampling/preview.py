"""A rough picture of an unfinished job: one pixel for each latent, by an affine map in place of the VAE."""

import io
from functools import cached_property

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from ait_diffusion.runtime.options import Options
from ait_diffusion.runtime.pipeline import WARM_UP_SCHEDULER, Pipeline
from ait_diffusion.runtime.sampling.request import Job

PATCHES = 8  # Along each side of the latents that the map is fitted to.
UNCHECKED_SIDE = 16  # The safety checker sees no preview, so a bundle that has one shows only a blur.


class Previewer:
    def __init__(self, pipe: Pipeline) -> None:
        self._pipe = pipe

    def jpeg(self, job: Job) -> bytes:
        """Of a job that has taken a step."""
        (latents,) = self._pipe.device.download(job.latents)
        scale = 1 if job.done else job.request.schedule.input_scales[job.step]
        colours = F.pad(latents * scale, (0, 1), value=1) @ self._to_rgb
        image = Image.fromarray((colours.clamp(0, 1) * 255).round().byte().numpy())
        if self._pipe.bundle.manifest.safety_checker:
            image.thumbnail((UNCHECKED_SIDE, UNCHECKED_SIDE))
        image.save(file := io.BytesIO(), "JPEG")
        return file.getvalue()

    @cached_property
    def _to_rgb(self) -> Tensor:
        """[channels + 1, 3], by least squares on what this bundle's VAE makes of random flat patches."""
        pipe, manifest = self._pipe, self._pipe.bundle.manifest
        (job,) = pipe.start(Options(prompt="", num_inference_steps=1, scheduler=WARM_UP_SCHEDULER))
        width, height = (side // manifest.latents.vae_scale_factor for side in job.request.size)
        generator = torch.Generator().manual_seed(0)
        patches = torch.randn(1, manifest.latents.channels, PATCHES, PATCHES, generator=generator)
        latents = F.interpolate(patches, (height, width))[0].permute(1, 2, 0).contiguous()
        with pipe.device.use():
            job.latents, job.step = pipe.device.upload(latents), job.steps
        pixels = pipe.finish(job, "pt").tensor
        assert pixels is not None
        colours = F.adaptive_avg_pool2d(pixels.permute(2, 0, 1), PATCHES).flatten(1).T
        return torch.linalg.lstsq(F.pad(patches[0].flatten(1).T, (0, 1), value=1), colours).solution
