"""The options of a generation and their limits, for the API, the CLI and every server."""

import base64
import re
from collections.abc import Mapping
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

from ait_diffusion.runtime.bundle.limits import MAX_CLIP_SKIP
from ait_diffusion.runtime.errors import RequestError

MAX_PROMPT_CHARACTERS = 4000
MAX_SIDE = 65536  # Pixels, of any image that is given or asked for.
MAX_STEPS = 500
MAX_IMAGES = 64
MAX_SEED = 2**63 - 1 - MAX_IMAGES
MAX_LORAS = 16
MAX_LORA_SCALE = 100
LORA_NAME = r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}$"

IMAGE_OPTIONS = ("image", "mask_image", "control_image")
EMBEDDING_OPTIONS = (
    "prompt_embeds",
    "negative_prompt_embeds",
    "pooled_prompt_embeds",
    "negative_pooled_prompt_embeds",
)
SIZE_CONDITIONING_OPTIONS = ("original_size", "crops_coords_top_left", "target_size")


def _attachment(value: Any) -> Any:
    """Text is a file's content and never its name, so a request can open nothing. Objects pass through."""
    if not isinstance(value, str | int | float | list | dict):
        return value
    try:
        return base64.b64decode("".join(re.sub(r"^data:[^,]*,", "", value).split()), validate=True)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        raise ValueError("give one file's content in base64, not its name or URL") from None


Task = Literal["txt2img", "img2img", "inpaint"]
SchedulerName = Literal["pndm", "ddim", "euler", "euler-a", "dpm++2m", "dpm++2m-karras", "unipc", "lcm"]
TimestepSpacing = Literal["leading", "linspace", "trailing"]
Text = Annotated[str, Field(max_length=MAX_PROMPT_CHARACTERS)]
Pixels = Annotated[int, Field(gt=0, le=MAX_SIDE, multiple_of=8)]
Side = Annotated[int, Field(ge=0, le=MAX_SIDE)]
Pair = Annotated[tuple[Side, Side], Strict(False)]
Attachment = Annotated[
    Any, PlainValidator(_attachment), WithJsonSchema({"type": "string", "contentEncoding": "base64"})
]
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
    "pooled_prompt_embeds": "prompt_embeds",
    "negative_pooled_prompt_embeds": "negative_prompt_embeds",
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
    clip_skip: int | None = Field(
        None, ge=0, le=MAX_CLIP_SKIP, description="CLIP layers to leave off the end."
    )
    loras: LoraScales | None = Field(None, description="The scale of each LoRA to use, by its name.")

    image: Attachment | None = Field(None, description="A picture to start from.")
    strength: float | None = Field(None, gt=0, le=1, description="How far to move from the image, up to 1.")
    mask_image: Attachment | None = Field(None, description="White where the image is to be repainted.")
    control_image: Attachment | None = Field(None, description="The picture that the ControlNet follows.")
    controlnet_conditioning_scale: float | None = Field(None, ge=0, le=10, description="ControlNet strength.")

    original_size: Pair | None = Field(None, description="SDXL's size conditioning: height and width.")
    crops_coords_top_left: Pair | None = Field(None, description="SDXL's crop conditioning: top and left.")
    target_size: Pair | None = Field(None, description="SDXL's target size: height and width.")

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
        for name in ("prompt", "negative_prompt"):
            if getattr(self, name) and getattr(self, f"{name}_embeds") is not None:
                raise ValueError(f"give {name} or {name}_embeds, not both")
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
