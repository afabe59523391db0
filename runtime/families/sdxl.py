"""SDXL base: two text encoders, and size conditioning."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from ait_diffusion.runtime.families.sd import StableDiffusion
from ait_diffusion.runtime.modules.base import Module
from ait_diffusion.runtime.options import EMBEDDING_OPTIONS, Options, Task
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
    is_sdxl = True
    encode_prompt_arguments = (
        "prompt", "prompt_2", "device", "num_images_per_prompt", "do_classifier_free_guidance",
        "negative_prompt", "negative_prompt_2", *EMBEDDING_OPTIONS,
    )  # fmt: skip
    upcasts_vae = True

    def clip_skip_embeds(self, clip: Module, hidden_states: Tensor) -> Tensor:
        return hidden_states  # SDXL never applies the final norm.

    def time_ids(self, options: Options, size: tuple[int, int], cfg_batch: int) -> Tensor:
        original, target = options.original_size or size[::-1], options.target_size or size[::-1]
        corner = options.crops_coords_top_left or (0, 0)
        negative_original, negative_target = options.negative_original_size, options.negative_target_size
        negative = positive = [*original, *corner, *target]
        if options.task != "txt2img":  # These pipelines of diffusers give both rows one corner.
            negative = [*(negative_original or original), *corner, *(negative_target or target)]
        elif negative_original and negative_target:
            negative = [
                *negative_original,
                *(options.negative_crops_coords_top_left or (0, 0)),
                *negative_target,
            ]
        return torch.tensor([negative, positive][-cfg_batch:], dtype=torch.float32)

    def added_conditioning(self, request: Request) -> dict[str, Tensor]:
        assert request.time_ids is not None
        sizes = self._sinusoid("sizes", request.time_ids, flip_sin_to_cos=True, freq_shift=0)
        return super().added_conditioning(request) | {"sizes": sizes}

    def unused_options(self, options: Options) -> list[str]:
        unused = ["negative_crops_coords_top_left"]
        if options.task == "txt2img":
            has_both = options.negative_original_size and options.negative_target_size
            unused = [] if has_both else [*unused, "negative_original_size", "negative_target_size"]
        return [name for name in unused if getattr(options, name) not in (None, (0, 0))]
