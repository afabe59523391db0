"""Latent consistency models: Stable Diffusion distilled to a few steps."""

from dataclasses import replace
from typing import Any, ClassVar

from ait_diffusion.runtime.families.sd import StableDiffusion
from ait_diffusion.runtime.options import Task
from ait_diffusion.runtime.sampling.request import SamplingParams


class LatentConsistency(StableDiffusion):
    defaults: ClassVar[dict[tuple[Task, bool], SamplingParams]] = {
        key: replace(params, num_inference_steps=4, guidance_scale=8.5)
        for key, params in StableDiffusion.defaults.items()
    }
    scheduler_fixes: ClassVar[dict[Task, dict[str, Any]]] = {}
    strength_keeps_all_steps = True
