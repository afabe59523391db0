"""SDXL base: two text encoders, and size conditioning."""

from typing import Any, ClassVar

from torch import Tensor

from ait_diffusion.runtime.families.sd import StableDiffusion
from ait_diffusion.runtime.modules.base import Module
from ait_diffusion.runtime.options import Task
from ait_diffusion.runtime.sampling.request import Request, SamplingParams


class StableDiffusionXL(StableDiffusion):
    text_encoders: ClassVar[dict[str, str]] = {"clip": "tokenizer", "clip_2": "tokenizer_2"}
    defaults: ClassVar[dict[tuple[Task, bool], SamplingParams]] = {
        ("txt2img", False): SamplingParams(guidance_scale=5.0),
        ("img2img", False): SamplingParams(guidance_scale=5.0, strength=0.3),
        ("inpaint", False): SamplingParams(strength=0.9999),
        ("txt2img", True): SamplingParams(guidance_scale=5.0),
        ("img2img", True): SamplingParams(
            guidance_scale=5.0, strength=0.8, controlnet_conditioning_scale=0.8
        ),
        ("inpaint", True): SamplingParams(guidance_scale=5.0, strength=0.9999),
    }
    scheduler_fixes: ClassVar[dict[Task, dict[str, Any]]] = {}
    has_size_conditioning = True
    upcasts_vae = True

    def clip_skip_embeds(self, clip: Module, hidden_states: Tensor) -> Tensor:
        return hidden_states  # SDXL never applies the final norm.

    def added_conditioning(self, request: Request) -> dict[str, Tensor]:
        options, (width, height) = request.options, request.size
        time_ids: list[float] = [
            *(options.original_size or (height, width)),
            *(options.crops_coords_top_left or (0, 0)),
            *(options.target_size or (height, width)),
        ]
        sizes = self._sinusoid("sizes", time_ids, flip_sin_to_cos=True, freq_shift=0)
        return super().added_conditioning(request) | {"sizes": sizes}
