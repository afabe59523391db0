"""Stable Diffusion 1 and 2. Every other family subclasses this, and overrides what differs."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

from ait_diffusion.compile.checkpoint.checkpoint import Checkpoint
from ait_diffusion.compile.models.clip import Clip
from ait_diffusion.compile.models.component import Component
from ait_diffusion.compile.models.controlnet import ControlNet, ControlNetEmbedding, controlnet_problems
from ait_diffusion.compile.models.unet import UNet
from ait_diffusion.compile.models.vae import VaeDecoder, VaeEncoder
from ait_diffusion.compile.target import Target
from ait_diffusion.runtime.bundle.manifest import FamilyName
from ait_diffusion.runtime.errors import CheckpointError
from ait_diffusion.runtime.options import Task

_TASK_NAMES: dict[Task, str] = {"txt2img": "", "img2img": "Img2Img", "inpaint": "Inpaint"}
# The parts decide, since community pipelines save their own names. But these give the parts other inputs.
_OTHER_PIPELINES = "Upscale|Pix2Pix|Depth|UnCLIP|LDM3D|GLIGEN|Variation|Adapter|AnimateDiff|Video|Marigold"
_NETWORK_CLASSES = {"unet": "UNet2DConditionModel", "vae": "AutoencoderKL", "text_encoder": "CLIPTextModel"}


class StableDiffusion:
    name: ClassVar[FamilyName] = "sd"
    text_encoders: ClassVar[tuple[type[Clip], ...]] = (Clip,)
    unet: ClassVar[type[UNet]] = UNet
    controlnet: ClassVar[type[ControlNet]] = ControlNet
    addition_embed_type: ClassVar[str | None] = None
    reference_pipelines = "StableDiffusion"  # How the names of their classes start.

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint

    @staticmethod
    def matches(checkpoint: Checkpoint) -> bool:
        """Whether the checkpoint is meant to be of this family. `check` says whether it can be built."""
        return True

    @property
    def vae_overflows_fp16(self) -> bool:
        """Whether diffusers would run the VAE in fp32 beside an fp16 UNet."""
        return False

    @property
    def zeros_for_empty_negative_prompt(self) -> bool:
        return False

    def check(self) -> None:
        checkpoint = self.checkpoint
        if problem := next(self._problems(), None):
            raise CheckpointError(
                f"{checkpoint.source} is not supported",
                cause=problem,
                fix="use a model of the SD 1, SD 2, SDXL base or LCM families",
            )
        for part in checkpoint.controlnets:
            if problem := next(controlnet_problems(checkpoint, part), None):
                source = checkpoint.changes.get(part, checkpoint.source)
                raise CheckpointError(
                    f"the ControlNet {source} cannot be built with this model",
                    cause=problem,
                    fix="use a plain ControlNet that was trained on this model's family",
                )
        if checkpoint.ip_adapter:
            checkpoint.ip_adapter.check(checkpoint.meta_model("unet"))

    def components(self, target: Target) -> dict[str, Component]:
        """By name. The slowest to build come first."""
        checkpoint, vae_target = self.checkpoint, target
        if target.dtype_name == "float16" and self.vae_overflows_fp16:
            vae_target = replace(target, precision="bfloat16")
        controlnets = range(len(checkpoint.controlnets))
        components: list[Component] = [self.unet(checkpoint, target)]
        components += [self.controlnet(checkpoint, target).numbered(index) for index in controlnets]
        components.append(VaeDecoder(checkpoint, vae_target))
        if target.vae_encoder:
            components.append(VaeEncoder(checkpoint, vae_target))
        components += [encoder(checkpoint, target) for encoder in reversed(self.text_encoders)]
        components += [ControlNetEmbedding(checkpoint, target).numbered(index) for index in controlnets]
        return {component.name: component for component in components}

    def reference_pipeline_class(self, task: Task) -> str:
        controlnet = "ControlNet" if self.checkpoint.has("controlnet") else ""
        return f"{self.reference_pipelines}{controlnet}{_TASK_NAMES[task]}Pipeline"

    def _problems(self) -> Iterator[str]:
        checkpoint = self.checkpoint
        if re.search(_OTHER_PIPELINES, checkpoint.pipeline_class):
            yield f"it is a {checkpoint.pipeline_class}"
        for part, wanted in _NETWORK_CLASSES.items():
            if not checkpoint.class_name(part).startswith(wanted):
                yield f"its {part} is a {checkpoint.class_name(part)}"
        unet, vae = checkpoint.config("unet"), checkpoint.config("vae")
        if unet["in_channels"] not in (vae["latent_channels"], 2 * vae["latent_channels"] + 1):
            yield f"its UNet takes {unet['in_channels']} channels"
        if unet["class_embed_type"] or unet["num_class_embeds"]:
            yield "its UNet needs class labels"
        if unet["addition_embed_type"] != self.addition_embed_type:
            yield f"its UNet's addition_embed_type is {unet['addition_embed_type']}"
        if vae.get("latents_mean") or vae.get("latents_std") or vae.get("shift_factor"):
            yield "its VAE shifts the latents, as Playground's does"
        if not unet["sample_size"]:
            yield "its UNet's config.json has no sample_size, so its native size is unknown"
