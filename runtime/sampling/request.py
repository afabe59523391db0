"""A checked request and its jobs, one for each image."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ait_diffusion.runtime.adapters.lora import LoraSet
from ait_diffusion.runtime.options import Options
from ait_diffusion.runtime.sampling.images import InputImages
from ait_diffusion.runtime.sampling.prompts import Prompts
from ait_diffusion.runtime.sampling.schedule import Schedule


@dataclass(frozen=True)
class SamplingParams:
    """The options whose defaults depend on the model and the task. These are Stable Diffusion's."""

    num_inference_steps: int = 50
    guidance_scale: float = 7.5
    strength: float | None = None
    controlnet_conditioning_scale: float = 1.0


@dataclass(eq=False)
class Request:
    """What the images of one prompt share. The tensors are made on the device, at the first step."""

    options: Options
    params: SamplingParams
    images: InputImages
    prompts: Prompts
    schedule: Schedule
    loras: LoraSet
    warnings: list[str]
    conditioning: dict[str, Tensor] = field(default_factory=dict)
    # [steps, window * (2 + cfg_batch)]: the schedule's, with classifier-free guidance folded in.
    coefficients: Tensor = field(init=False)

    @property
    def size(self) -> tuple[int, int]:
        """Width and height in pixels."""
        return self.images.size

    @property
    def cfg_batch(self) -> int:
        """Each image's rows in the UNet's batch: 2 with classifier-free guidance, else 1."""
        return self.prompts.cfg_batch


@dataclass(eq=False)
class Job:
    """One image in the making. Dropping it cancels it."""

    request: Request
    seed: int
    step: int = 0
    key: Hashable = field(default_factory=object)
    generator: torch.Generator = field(init=False)
    latents: Tensor = field(init=False)  # [height, width, channels], fp32
    history: Tensor | None = None  # [window, 2 + cfg_batch, *latents]: latents, noise and UNet outputs
    scheduler: Any = None  # In place of `history`, where diffusers does the stepping.
    unet_inputs: dict[str, Tensor] = field(default_factory=dict)  # Those that no step changes.
    unmasked: tuple[Tensor, Tensor] | None = (
        None  # The input image's latents and noise, zero inside the mask.
    )

    @property
    def steps(self) -> int:
        return len(self.request.schedule.timesteps)

    @property
    def done(self) -> bool:
        return self.step == self.steps

    @property
    def warnings(self) -> list[str]:
        return self.request.warnings

    @property
    def batch_key(self) -> Hashable:
        """Jobs can share a UNet call exactly when their keys are equal."""
        return self.request.size, self.request.prompts.tokens, self.request.loras
