"""A program's own generators, for the jobs of one call."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ait_diffusion.runtime.errors import RequestError
from ait_diffusion.runtime.sampling.noise import IMAGE, MASKED_IMAGE, Noise, Purpose
from ait_diffusion.runtime.sampling.request import Job


def use_generators(jobs: Sequence[Job], generator: Any, pictures: Mapping[str, int]) -> None:
    """`pictures` counts those of the call, by option. diffusers encodes each once, whatever the batch."""
    generators = list(generator) if isinstance(generator, list | tuple) else [generator]
    if not all(isinstance(each, torch.Generator) for each in generators):
        raise RequestError(
            "generator must be a torch.Generator, or a list of them", fix="for a number, use seed"
        )
    if len(generators) not in (1, len(jobs)):
        raise RequestError(
            f"got {len(generators)} generators for {len(jobs)} images", fix="give one, or one for each"
        )
    rows: dict[Purpose, int] = {
        IMAGE: pictures["image"],
        MASKED_IMAGE: max(pictures["image"], pictures["mask_image"]),
    }
    if len(generators) > 1 and jobs[0].request.options.task == "img2img":
        rows = {}
    noise = Noise(generators, len(jobs), rows)
    for row, job in enumerate(jobs):
        job.seed, job.noise, job.noise_row, job.needs = None, noise, row, (*job.needs, "generator")
