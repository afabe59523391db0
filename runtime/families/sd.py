"""Stable Diffusion 1 and 2. Every other family subclasses this, and overrides what differs."""

from dataclasses import asdict, replace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ait_diffusion.runtime.bundle.manifest import Manifest
from ait_diffusion.runtime.errors import RequestError
from ait_diffusion.runtime.modules.base import Module
from ait_diffusion.runtime.options import SDXL_OPTIONS, Options, Task
from ait_diffusion.runtime.sampling.control import check_controls
from ait_diffusion.runtime.sampling.request import Request, SamplingParams
from ait_diffusion.runtime.sampling.schedulers import SchedulerChoice, scheduler_overrides
from ait_diffusion.runtime.utils.imports import lazy_imports

_FIXES: dict[str, Any] = {"steps_offset": 1, "clip_sample": False}


class StableDiffusion:
    # Each text encoder's module, and its tokenizer's folder.
    text_encoders: ClassVar[dict[str, str]] = {"clip": "tokenizer"}
    # Those of diffusers' pipelines, by task and by whether there is a control image.
    defaults: ClassVar[dict[tuple[Task, bool], SamplingParams]] = {
        ("txt2img", False): SamplingParams(),
        ("img2img", False): SamplingParams(strength=0.8),
        ("inpaint", False): SamplingParams(strength=1.0),
        ("txt2img", True): SamplingParams(),
        ("img2img", True): SamplingParams(strength=0.8, controlnet_conditioning_scale=0.8),
        ("inpaint", True): SamplingParams(strength=1.0, controlnet_conditioning_scale=0.5),
    }
    # What diffusers' pipelines override in a checkpoint's scheduler configuration, by task.
    scheduler_fixes: ClassVar[dict[Task, dict[str, Any]]] = {
        "txt2img": _FIXES,
        "img2img": _FIXES,
        "inpaint": _FIXES | {"skip_prk_steps": True},
    }
    is_sdxl = False  # Whether it takes SDXL_OPTIONS.
    # What diffusers' `encode_prompt` takes by position.
    encode_prompt_arguments: ClassVar[tuple[str, ...]] = (
        "prompt", "device", "num_images_per_prompt", "do_classifier_free_guidance", "negative_prompt",
        "prompt_embeds", "negative_prompt_embeds",
    )  # fmt: skip
    upcasts_vae = False  # Whether diffusers runs the VAE in fp32 where ours is in bf16.
    strength_keeps_all_steps = False  # Whether a strength compresses the schedule, and does not cut it short.

    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest
        self._conditioning_inputs = manifest.modules["conditioning"].inputs

    def vae_noise_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """That in which a diffusers pipeline in `dtype` samples the encoder's distribution."""
        is_bf16 = self.manifest.modules["vae"].inputs["latents"].dtype == "bfloat16"
        return torch.float32 if self.upcasts_vae and is_bf16 else dtype

    def check_supported(self, options: Options) -> None:
        modules = self.manifest.modules
        if options.image is not None and "vae_encoder" not in modules:
            raise RequestError("this bundle takes no image", fix="build it without --no-vae-encoder")
        check_controls(options, self.manifest)
        has_image_prompt = options.ip_adapter_image is not None or options.ip_adapter_image_embeds is not None
        if has_image_prompt and not self.manifest.ip_adapter:
            raise RequestError("this bundle has no IP-Adapter", fix="build it with --ip-adapter FILE")
        if options.ip_adapter_scale is not None and not has_image_prompt:
            raise RequestError("ip_adapter_scale needs ip_adapter_image")
        for name in SDXL_OPTIONS:
            if getattr(options, name) and not self.is_sdxl:
                raise RequestError(f"{name} is for SDXL, and this bundle is not")

    def unused_options(self, options: Options) -> list[str]:
        """Those that diffusers accepts for such a request, and ignores."""
        return []

    def resolve_defaults(self, options: Options) -> SamplingParams:
        defaults = self.defaults[options.task, options.control_image is not None]
        return replace(defaults, **options.model_dump(include=set(asdict(defaults)), exclude_none=True))

    @classmethod
    def scheduler(cls, config: str, options: Options) -> SchedulerChoice:
        """`config` is the checkpoint's, as JSON."""
        task = options.task if options.control_image is None else "txt2img"  # ControlNet's add no fixes.
        fixes = tuple(cls.scheduler_fixes.get(task, {}).items())
        return SchedulerChoice(config, fixes, options.scheduler, scheduler_overrides(options))

    def uses_cfg(self, params: SamplingParams) -> bool:
        """A guidance-distilled UNet takes the scale as an input, and needs no unconditional row."""
        return params.guidance_scale > 1 and "guidance" not in self._conditioning_inputs

    def clip_skip_embeds(self, clip: Module, hidden_states: Tensor) -> Tensor:
        """The prompt embeddings, from an earlier layer's hidden states."""
        weight, bias = (clip.weight_from(f"final_layer_norm.{name}") for name in ("weight", "bias"))
        return F.layer_norm(hidden_states, weight.shape, weight, bias, self.manifest.text.norm_eps)

    def time_ids(self, options: Options, size: tuple[int, int], cfg_batch: int) -> Tensor | None:
        """The size conditioning of each row, if the model takes any."""
        return None

    def added_conditioning(self, request: Request) -> dict[str, Tensor]:
        """The time embedding's inputs that come from the options, each [1 or rows, width] on the host."""
        if "guidance" not in self._conditioning_inputs:
            return {}
        w = (request.params.guidance_scale - 1) * 1000
        return {
            "guidance": self._sinusoid("guidance", torch.tensor([[w]]), flip_sin_to_cos=False, freq_shift=1)
        }

    def _sinusoid(self, name: str, values: Tensor, flip_sin_to_cos: bool, freq_shift: float) -> Tensor:
        """Each row's embeddings, side by side, for the conditioning module's input `name`."""
        with lazy_imports:
            from diffusers.models.embeddings import get_timestep_embedding
        width = int(self._conditioning_inputs[name].shape[-1]) // values.shape[1]
        return get_timestep_embedding(values.flatten(), width, flip_sin_to_cos, freq_shift).view(
            len(values), -1
        )
