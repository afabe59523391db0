"""What to time, and what comes of it."""

import re
from dataclasses import dataclass
from typing import Any

from ait_diffusion.runtime.errors import RequestError

PROMPT = "a lighthouse on a cliff at dusk, oil painting"
PEERS = ("eager", "compile", "max-autotune")


@dataclass(frozen=True)
class Case:
    width: int
    height: int
    images: int = 1
    steps: int = 50
    guidance: float = 7.5

    @classmethod
    def parse(cls, text: str, width: int, height: int) -> "Case":
        """From text like "512x768,images=3"; `width` and `height` stand where it names no size."""
        settings: dict[str, Any] = {"width": width, "height": height}
        for item in filter(None, text.replace(" ", "").split(",")):
            if size := re.fullmatch(r"(\d+)x(\d+)", item):
                settings |= {"width": int(size[1]), "height": int(size[2])}
            elif count := re.fullmatch(r"(images|steps)=([1-9]\d*)", item):
                settings[count[1]] = int(count[2])
            elif scale := re.fullmatch(r"guidance=(\d+\.?\d*)", item):
                settings["guidance"] = float(scale[1])
            else:
                raise RequestError(
                    f"cannot read {item!r}", fix="write a case like 512x768,images=3,steps=4,guidance=1"
                )
        return cls(**settings)

    @property
    def options(self) -> dict[str, Any]:
        """In diffusers' names, which are ours too."""
        return {
            "prompt": PROMPT,
            "width": self.width,
            "height": self.height,
            "num_images_per_prompt": self.images,
            "num_inference_steps": self.steps,
            "guidance_scale": self.guidance,
        }

    def __str__(self) -> str:
        guidance = "" if self.guidance > 1 else ", no guidance"
        images = f"{self.images} image{'s' * (self.images > 1)}"
        return f"{self.width}x{self.height}, {images}, {self.steps} steps{guidance}"


@dataclass
class Row:
    case: str
    contender: str
    clip_ms: float
    step_ms: float
    vae_ms: float  # Per image.
    call_ms: float
    first_call_s: float  # Loading and any compiling included.
    memory_gb: float  # The most that torch's allocator held on a GPU; the process's peak on a CPU.
    difference: float = 0  # Mean, of 255, from the first row's picture.
