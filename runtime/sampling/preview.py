"""A picture of an unfinished job."""

import copy
from dataclasses import replace

import torch.nn.functional as F
from PIL import Image

from ait_diffusion.runtime.engine import Engine
from ait_diffusion.runtime.sampling.request import Job

SIDE = 256  # Pixels, if the bundle's range reaches down to that. Decoding costs by the area.


def preview(pipe: Engine, job: Job) -> Image.Image:
    """Of a job that has taken a step. Its latents go through the VAE and the safety checker, scaled down."""
    manifest, (width, height) = pipe.bundle.manifest, job.request.size
    scale = min(1, max(SIDE / max(width, height), manifest.width.min / width, manifest.height.min / height))
    rows, columns = (
        round(side * scale / extent.multiple) * extent.multiple // manifest.latents.vae_scale_factor
        for side, extent in ((height, manifest.height), (width, manifest.width))
    )
    finished = copy.copy(job)
    finished.step = job.steps
    finished.request = replace(job.request, images=replace(job.request.images, crop=None))  # Not pasted back.
    with pipe.executor.use():
        latents = job.latents * (1 if job.done else job.request.schedule.input_scales[job.step])
        latents = F.adaptive_avg_pool2d(latents.permute(2, 0, 1), (rows, columns))
        finished.latents = latents.permute(1, 2, 0).contiguous()
    return pipe.finish(finished).image
