"""A checked request and its jobs, one for each image."""

from collections.abc import Hashable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ait_diffusion.runtime.errors import RequestError
from ait_diffusion.runtime.lora import Choice
from ait_diffusion.runtime.manifest import Manifest
from ait_diffusion.runtime.options import Options
from ait_diffusion.runtime.pictures import Pictures
from ait_diffusion.runtime.prompts import Prompts
from ait_diffusion.runtime.schedule import Schedule

SIZE_OPTIONS = ("original_size", "crops_coords_top_left", "target_size")


@dataclass(frozen=True)
class Amounts:
    """The options whose defaults depend on the model and the task. These are Stable Diffusion's."""

    num_inference_steps: int = 50
    guidance_scale: float = 7.5
    strength: float | None = None
    controlnet_conditioning_scale: float = 1.0


# diffusers' pipelines, by family, task and whether there is a control image.
_DEFAULTS = {
    ("sd", "text", False): Amounts(),
    ("sd", "image", False): Amounts(strength=0.8),
    ("sd", "inpaint", False): Amounts(strength=1.0),
    ("sd", "text", True): Amounts(),
    ("sd", "image", True): Amounts(strength=0.8, controlnet_conditioning_scale=0.8),
    ("sd", "inpaint", True): Amounts(strength=1.0, controlnet_conditioning_scale=0.5),
    ("sdxl", "text", False): Amounts(guidance_scale=5.0),
    ("sdxl", "image", False): Amounts(guidance_scale=5.0, strength=0.3),
    ("sdxl", "inpaint", False): Amounts(strength=0.9999),
    ("sdxl", "text", True): Amounts(guidance_scale=5.0),
    ("sdxl", "image", True): Amounts(guidance_scale=5.0, strength=0.8, controlnet_conditioning_scale=0.8),
    ("sdxl", "inpaint", True): Amounts(guidance_scale=5.0, strength=0.9999),
}


def amounts(options: Options, manifest: Manifest) -> Amounts:
    task = "text" if options.image is None else "image" if options.mask_image is None else "inpaint"
    values = vars(
        _DEFAULTS["sdxl" if manifest.family == "sdxl" else "sd", task, options.control_image is not None]
    )
    if manifest.family == "lcm":
        values = values | {"num_inference_steps": 4, "guidance_scale": 8.5}
    return Amounts(**values | options.model_dump(include=set(values), exclude_none=True))


def check_supported(options: Options, manifest: Manifest) -> None:
    if options.image is not None and "vae_encoder" not in manifest.modules:
        raise RequestError("this bundle takes no image", fix="build it without --no-vae-encoder")
    if options.control_image is not None and "control" not in manifest.modules:
        raise RequestError("this bundle takes no control_image", fix="build it with --controlnet MODEL")
    if manifest.family != "sdxl" and (given := [name for name in SIZE_OPTIONS if getattr(options, name)]):
        raise RequestError(f"{given[0]} is for SDXL, and this bundle is not")


@dataclass(eq=False)
class Request:
    """What the images of one prompt share. The tensors are made on the device, at the first step."""

    options: Options
    amounts: Amounts
    pictures: Pictures
    prompts: Prompts
    schedule: Schedule
    loras: Choice
    warnings: list[str]
    conditioning: dict[str, Tensor] = field(default_factory=dict)
    weights: Tensor = field(init=False)  # [steps, window * (2 + rows)], with the guidance in them.

    @property
    def size(self) -> tuple[int, int]:
        """Width and height in pixels."""
        return self.pictures.size

    @property
    def rows(self) -> int:
        return self.prompts.rows


@dataclass(eq=False)
class Job:
    """One image in the making. Dropping it cancels it."""

    request: Request
    seed: int
    step: int = 0
    key: Hashable = field(default_factory=object)
    generator: torch.Generator = field(init=False)
    latents: Tensor = field(init=False)  # [height, width, channels], fp32
    history: Tensor = field(init=False)  # [window, 2 + rows, *latents]: latents, noise and UNet outputs
    constants: dict[str, Tensor] = field(default_factory=dict)  # The UNet's inputs that no step changes.
    kept: tuple[Tensor, Tensor] | None = None  # The picture's latents and noise, zero inside the mask.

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
