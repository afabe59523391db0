"""The options of a generation and their limits, for the API, the CLI and every server."""

import base64
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PlainValidator,
    Strict,
    ValidationError,
    WithJsonSchema,
    model_validator,
)

from ait_diffusion.runtime.bundle.limits import MAX_CLIP_SKIP, MAX_CONTROLNETS
from ait_diffusion.runtime.errors import RequestError

MAX_PROMPT_CHARACTERS = 4000
MAX_SIDE = 65536  # Pixels, of any image that is given or asked for.
MAX_STEPS = 500
MAX_IMAGES = 64
MAX_SEED = 2**63 - 1 - MAX_IMAGES
MAX_LORAS = 16
MAX_LORA_SCALE = 100
LORA_NAME = r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}$"

IMAGE_OPTIONS = ("image", "mask_image", "control_image", "ip_adapter_image")
PROMPT_OPTIONS = ("prompt", "negative_prompt", "prompt_2", "negative_prompt_2")
EMBEDDING_OPTIONS = (
    "prompt_embeds",
    "negative_prompt_embeds",
    "pooled_prompt_embeds",
    "negative_pooled_prompt_embeds",
)
FILE_OPTIONS = (
    *IMAGE_OPTIONS,
    *EMBEDDING_OPTIONS,
    "latents",
    "masked_image_latents",
    "ip_adapter_image_embeds",
)
SIZE_CONDITIONING_OPTIONS = ("original_size", "crops_coords_top_left", "target_size")
SDXL_OPTIONS = (
    *SIZE_CONDITIONING_OPTIONS,
    *(f"negative_{name}" for name in SIZE_CONDITIONING_OPTIONS),
    "prompt_2",
    "negative_prompt_2",
)


def _attachment(value: Any) -> Any:
    """Text is a file's content and never its name, so a request can open nothing. Objects pass through."""
    if not isinstance(value, str | int | float | list | dict):
        return value
    try:
        return base64.b64decode("".join(re.sub(r"^data:[^,]*,", "", value).split()), validate=True)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        raise ValueError("give one file's content in base64, not its name or URL") from None


def _attachments(value: Any) -> Any:
    if not isinstance(value, list):
        return _attachment(value)
    if len(value) > MAX_CONTROLNETS or all(item is None for item in value):
        raise ValueError(f"give 1 to {MAX_CONTROLNETS} images")
    return list(map(_attachment, value))


Task = Literal["txt2img", "img2img", "inpaint"]
SchedulerName = Literal[
    "pndm", "ddim", "ddpm", "deis", "unipc", "lcm", "tcd",
    "euler", "euler-karras", "euler-a", "heun", "heun-karras", "lms", "lms-karras",
    "dpm2", "dpm2-karras", "dpm2-a", "dpm2-a-karras",
    "dpm++2m", "dpm++2m-karras", "dpm++sde", "dpm++sde-karras",
    "dpm++2m-sde", "dpm++2m-sde-karras", "dpm++3m-sde", "dpm++3m-sde-karras",
]  # fmt: skip
TimestepSpacing = Literal["leading", "linspace", "trailing"]
Text = Annotated[str, Field(max_length=MAX_PROMPT_CHARACTERS)]
Pixels = Annotated[int, Field(gt=0, le=MAX_SIDE, multiple_of=8)]
Side = Annotated[int, Field(ge=0, le=MAX_SIDE)]
Pair = Annotated[tuple[Side, Side], Strict(False)]
_BASE64 = {"type": "string", "contentEncoding": "base64"}
Attachment = Annotated[Any, PlainValidator(_attachment), WithJsonSchema(_BASE64)]
Attachments = Annotated[
    Any,
    PlainValidator(_attachments),
    WithJsonSchema({"anyOf": [_BASE64, {"type": "array", "items": {"anyOf": [_BASE64, {"type": "null"}]}}]}),
]
Share = Annotated[float, Field(ge=0, le=1)]
Shares = Share | Annotated[list[Share], Field(max_length=MAX_CONTROLNETS)]
Scale = Annotated[float, Field(ge=0, le=10)]
Scales = Scale | Annotated[list[Scale], Field(max_length=MAX_CONTROLNETS)]
Timesteps = Annotated[
    list[Annotated[int, Field(ge=0, le=100_000)]], Field(min_length=1, max_length=MAX_STEPS)
]
Sigmas = Annotated[list[Annotated[float, Field(ge=0)]], Field(min_length=2, max_length=MAX_STEPS + 1)]
Weight = Annotated[float, Field(ge=-10, le=10)]
LayerScales = Weight | dict[Literal["down", "mid", "up"], Weight | dict[str, Weight | list[Weight]]]
LoraScales = Annotated[
    dict[
        Annotated[str, Field(pattern=LORA_NAME)],
        Annotated[float, Field(ge=-MAX_LORA_SCALE, le=MAX_LORA_SCALE)],
    ],
    Field(max_length=MAX_LORAS),
]
_NEEDS = {
    "mask_image": "image",
    "strength": "image",
    "controlnet_conditioning_scale": "control_image",
    "padding_mask_crop": "mask_image",
    "masked_image_latents": "mask_image",
    "denoising_start": "image",
    "pooled_prompt_embeds": "prompt_embeds",
    "negative_pooled_prompt_embeds": "negative_prompt_embeds",
}
_EXCLUDES = {
    **{name: f"{name.removesuffix('_2')}_embeds" for name in PROMPT_OPTIONS},
    "timesteps": "sigmas",
    "ip_adapter_image": "ip_adapter_image_embeds",
}


class Options(BaseModel):
    """The options for one prompt. Names are diffusers', and so are defaults, for the model and the task."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)

    prompt: Text = Field(description="What to draw.")
    negative_prompt: Text | None = Field(None, description="What to steer away from.")
    num_inference_steps: int | None = Field(
        None, ge=1, le=MAX_STEPS, description="Denoising steps; 50 by default, 4 for LCM."
    )
    guidance_scale: float | None = Field(
        None,
        ge=0,
        le=100,
        description="Prompt strength; 7.5 by default, 5 for SDXL. 1 or less skips guidance.",
    )
    guidance_rescale: float | None = Field(
        None, ge=0, le=1, description="Against overexposure; 0.7 is usual for zero-terminal-SNR models."
    )
    width: Pixels | None = Field(None, description="Pixels; by default the picture's, or the model's own.")
    height: Pixels | None = Field(None, description="Pixels; by default the picture's, or the model's own.")
    num_images_per_prompt: int = Field(1, ge=1, le=MAX_IMAGES, description="Pictures to draw.")
    seed: int | None = Field(None, ge=0, le=MAX_SEED, description="Image i uses seed + i; random by default.")
    scheduler: SchedulerName | None = Field(None, description="The checkpoint's own by default.")
    timestep_spacing: TimestepSpacing | None = Field(
        None, description="The checkpoint's own by default; trailing for Lightning and Hyper-SD."
    )
    rescale_betas_zero_snr: bool | None = Field(
        None, description="For a zero-terminal-SNR model whose files do not say so."
    )
    eta: float | None = Field(None, ge=0, le=1, description="The noise that ddim and tcd add; 0 by default.")
    timesteps: Timesteps | None = Field(None, description="In place of a number of steps, highest first.")
    sigmas: Sigmas | None = Field(None, description="Likewise: the noise levels, ending with the last.")
    denoising_end: float | None = Field(None, gt=0, le=1, description="Stop at this share of the schedule.")
    denoising_start: float | None = Field(
        None, gt=0, lt=1, description="Go on from this share, from latents given as the image."
    )
    latents: Attachment | None = Field(None, description="In place of the initial noise: a tensor or .npy.")
    clip_skip: int | None = Field(
        None, ge=0, le=MAX_CLIP_SKIP, description="CLIP layers to leave off the end."
    )
    loras: LoraScales | None = Field(None, description="The scale of each LoRA to use, by its name.")

    image: Attachment | None = Field(None, description="A picture to start from.")
    strength: float | None = Field(None, gt=0, le=1, description="How far to move from the image, up to 1.")
    mask_image: Attachment | None = Field(None, description="White where the image is to be repainted.")
    padding_mask_crop: Side | None = Field(
        None, description="Repaint only the mask and this many pixels around it, enlarged."
    )
    masked_image_latents: Attachment | None = Field(None, description="In place of encoding the kept part.")

    control_image: Attachments | None = Field(None, description="The picture that each ControlNet follows.")
    controlnet_conditioning_scale: Scales | None = Field(None, description="Each ControlNet's strength.")
    control_guidance_start: Shares | None = Field(
        None, description="The share of the steps before each acts."
    )
    control_guidance_end: Shares | None = Field(
        None, description="The share of the steps after which it stops."
    )
    guess_mode: bool | None = Field(None, description="Let ControlNets guess what the picture shows.")

    ip_adapter_image: Attachment | None = Field(None, description="The picture that the IP-Adapter follows.")
    ip_adapter_image_embeds: Attachment | None = Field(
        None, description="In place of that: a tensor or .npy."
    )
    ip_adapter_scale: LayerScales | None = Field(None, description="The IP-Adapter's strength; 1 by default.")

    prompt_2: Text | None = Field(None, description="For SDXL's second text encoder; the prompt by default.")
    negative_prompt_2: Text | None = Field(None, description="Likewise, the negative prompt.")
    original_size: Pair | None = Field(None, description="SDXL's size conditioning: height and width.")
    crops_coords_top_left: Pair | None = Field(None, description="SDXL's crop conditioning: top and left.")
    target_size: Pair | None = Field(None, description="SDXL's target size: height and width.")
    negative_original_size: Pair | None = Field(None, description="That of the negative prompt.")
    negative_crops_coords_top_left: Pair | None = Field(None, description="That of the negative prompt.")
    negative_target_size: Pair | None = Field(None, description="That of the negative prompt.")

    prompt_embeds: Attachment | None = Field(None, description="In place of the prompt: a tensor or .npy.")
    negative_prompt_embeds: Attachment | None = Field(None, description="In place of the negative prompt.")
    pooled_prompt_embeds: Attachment | None = Field(None, description="With prompt_embeds, for SDXL.")
    negative_pooled_prompt_embeds: Attachment | None = Field(None, description="Likewise, for the negative.")

    @property
    def task(self) -> Task:
        if self.image is None:
            return "txt2img"
        return "img2img" if self.mask_image is None else "inpaint"

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        for name, needed in _NEEDS.items():
            if getattr(self, name) is not None and getattr(self, needed) is None:
                raise ValueError(f"{name} needs {needed}")
        for name, other in _EXCLUDES.items():
            value = getattr(self, name)
            if (value if name in PROMPT_OPTIONS else value is not None) and getattr(self, other) is not None:
                raise ValueError(f"give {name} or {other}, not both")
        if (self.denoising_start or 0) >= (self.denoising_end or 1):
            raise ValueError("denoising_start must be below denoising_end")
        return self

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate `values`, or raise a RequestError that names each bad field but quotes no prompt."""
        placeholder = {} if values.get("prompt_embeds") is None else {"prompt": ""}
        try:
            return cls.model_validate(placeholder | dict(values))
        except ValidationError as error:
            problems = [
                (f"{'.'.join(map(str, problem['loc']))}: " if problem["loc"] else "")
                + ("unknown option" if problem["type"] == "extra_forbidden" else problem["msg"])
                for problem in error.errors()
            ]
            unknown = set(values) - set(cls.model_fields)
            fix = f"the options are {', '.join(cls.model_fields)}" if unknown else ""
            raise RequestError("; ".join(problems).replace("Value error, ", ""), fix=fix) from None


def check_lora_scales(scales: Iterable[object]) -> None:
    Options.parse({"prompt": "", "loras": {str(number): scale for number, scale in enumerate(scales)}})
