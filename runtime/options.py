"""The options of a generation and their limits, for the API, the CLI and every server."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ait_diffusion.runtime.errors import RequestError

MAX_PROMPT_CHARACTERS = 4000
MAX_STEPS = 500
MAX_IMAGES = 64
MAX_SEED = 2**63 - 1 - MAX_IMAGES

SchedulerName = Literal["pndm", "ddim", "euler", "euler-a", "dpm++2m", "dpm++2m-karras", "unipc", "lcm"]
Text = Annotated[str, Field(max_length=MAX_PROMPT_CHARACTERS)]
Pixels = Annotated[int, Field(gt=0, multiple_of=8)]


class Options(BaseModel):
    """What to draw for one prompt. Names and defaults are diffusers'."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)

    prompt: Text = Field(description="What to draw.")
    negative_prompt: Text | None = Field(None, description="What to steer away from.")
    num_inference_steps: int = Field(50, ge=1, le=MAX_STEPS, description="Denoising steps.")
    guidance_scale: float = Field(7.5, ge=0, le=100, description="Prompt strength; 1 or less skips guidance.")
    width: Pixels | None = Field(None, description="Pixels; the model's native size by default.")
    height: Pixels | None = Field(None, description="Pixels; the model's native size by default.")
    num_images_per_prompt: int = Field(1, ge=1, le=MAX_IMAGES, description="Pictures to draw.")
    seed: int | None = Field(None, ge=0, le=MAX_SEED, description="Image i uses seed + i; random by default.")
    scheduler: SchedulerName | None = Field(None, description="The checkpoint's own by default.")

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate `values`, or raise a RequestError that names each bad field but quotes no prompt."""
        try:
            return cls.model_validate(dict(values))
        except ValidationError as error:
            problems = [
                f"{'.'.join(map(str, problem['loc']))}: "
                + ("unknown option" if problem["type"] == "extra_forbidden" else problem["msg"])
                for problem in error.errors()
            ]
            unknown = set(values) - set(cls.model_fields)
            fix = f"the options are {', '.join(cls.model_fields)}" if unknown else ""
            raise RequestError("; ".join(problems), fix=fix) from None
