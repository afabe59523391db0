"""A checked request and its jobs, one for each image."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from ait_diffusion.runtime.adapters.ip_adapter import ImagePrompt
from ait_diffusion.runtime.adapters.lora import LoraSet
from ait_diffusion.runtime.options import Options
from ait_diffusion.runtime.sampling.images import InputImages
from ait_diffusion.runtime.sampling.noise import Noise
from ait_diffusion.runtime.sampling.prompts import Prompts
from ait_diffusion.runtime.sampling.schedule import Schedule


@dataclass(frozen=True)
class SamplingParams:
    """The options whose defaults depend on the model and the task. These are Stable Diffusion's."""

    num_inference_steps: int = 50
    guidance_scale: float = 7.5
    strength: float | None = None
    controlnet_conditioning_scale: float | list[float] = 1.0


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
    cfg_batch: int  # Each image's rows in the UNet's batch: 2 with classifier-free guidance, else 1.
    time_ids: Tensor | None  # SDXL's size conditioning, [cfg_batch, 6], on the host.
    controls: dict[int, list[float]]  # By the index of each ControlNet that it uses: its scale at each step.
    image_prompt: ImagePrompt | None
    encoded: dict[str, Tensor] = field(
        default_factory=dict
    )  # What the encoders make of its texts and images.
    # From those, the inputs of the UNet and of each ControlNet, by the name of its module.
    conditioning: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    # [steps, window * (2 + cfg_batch)]: the schedule's, with classifier-free guidance folded in.
    coefficients: Tensor | None = None

    @property
    def size(self) -> tuple[int, int]:
        """Width and height in pixels."""
        return self.images.size

    @property
    def starts_from_image(self) -> bool:
        """Whether the first latents hold the image, and not noise alone or what the request gave."""
        options = self.options
        is_all_noise = options.task == "inpaint" and self.params.strength == 1 and not options.denoising_start
        return options.image is not None and options.latents is None and not is_all_noise

    @property
    def guidance(self) -> list[float]:
        """Classifier-free guidance, as a weight for each row's prediction."""
        scale = self.params.guidance_scale
        return [1 - scale, scale] if self.cfg_batch == 2 else [1]


@dataclass(eq=False)
class Job:
    """One image in the making. Dropping it cancels it."""

    request: Request
    seed: int | None  # None if the noise comes from a program's own generator.
    noise: Noise
    number: int = 0  # Among its request's images.
    noise_row: int = 0  # Among the images that share `noise`.
    needs: tuple[str, ...] = ()  # The Python objects that went into it, which no PNG can hold.
    step: int = 0
    key: Hashable = field(default_factory=object)  # Replaced whenever its conditioning is.
    latents: Tensor = field(init=False)  # [height, width, channels], fp32
    history: Tensor | None = None  # [window, 2 + cfg_batch, *latents]: latents, noise and UNet outputs
    scheduler: Any = None  # In place of `history`, where diffusers does the stepping.
    own_inputs: dict[str, Tensor] = field(default_factory=dict)  # Of the UNet, beside its request's.
    unmasked: tuple[Tensor, Tensor] | None = (
        None  # The input image's latents and noise, zero inside the mask.
    )

    @property
    def steps(self) -> int:
        return len(self.request.schedule.timesteps)

    @property
    def done(self) -> bool:
        return self.step == self.steps

    def revise(self, **changes: Any) -> None:
        """Go on with a changed copy of its request, whose conditioning the next step computes again."""
        self.request, self.key = replace(self.request, conditioning={}, **changes), object()

    def stop(self) -> None:
        """End it with the latents that it has."""
        self.step, self.history, self.scheduler = self.steps, None, None

    @property
    def warnings(self) -> list[str]:
        return self.request.warnings

    @property
    def batch_key(self) -> Hashable:
        """Jobs can share a UNet call exactly when their keys are equal."""
        return self.request.size, self.request.prompts.tokens, self.request.loras
