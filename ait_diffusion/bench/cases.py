"""What to time, and what comes of it."""

import re
from dataclasses import dataclass
from string import ascii_lowercase
from typing import Any, get_args

from ait_diffusion.runtime.bundle.limits import MAX_PROMPT_CHUNKS
from ait_diffusion.runtime.errors import RequestError
from ait_diffusion.runtime.options import SchedulerName, Task

PROMPT = "a lighthouse on a cliff at dusk, oil painting"
PEERS = ("eager", "compile", "max-autotune", "openvino")
STRENGTHS = {"img2img": 0.75, "inpaint": 1.0}
CHUNK_TOKENS = 75
SWITCHES = ("generator", "callback", "plain")


@dataclass(frozen=True)
class BenchCase:
    width: int
    height: int
    images: int = 1
    steps: int = 50
    guidance: float = 7.5
    task: Task = "txt2img"
    chunks: int = 1  # Of the prompt.
    lora: int = 0  # The rank of a seeded LoRA to merge, or 0 for none.
    scheduler: str | None = None
    generator: bool = False  # One for the whole batch, in place of a seed for each image.
    callback: bool = False  # One that reads the latents after every step.
    plain: bool = False  # Leave out the bundle's ControlNets and IP-Adapter.

    @classmethod
    def parse(cls, text: str, width: int, height: int) -> "BenchCase":
        """From text like "512x768,images=3"; `width` and `height` stand where it names no size."""
        settings: dict[str, Any] = {"width": width, "height": height}
        for item in filter(None, text.replace(" ", "").split(",")):
            if size := re.fullmatch(r"(\d{1,6})x(\d{1,6})", item):
                settings |= {"width": int(size[1]), "height": int(size[2])}
            elif count := re.fullmatch(r"(images|steps|chunks|lora)=([1-9]\d{0,3})", item):
                settings[count[1]] = int(count[2])
            elif scale := re.fullmatch(r"guidance=(\d+\.?\d*)", item):
                settings["guidance"] = float(scale[1])
            elif item.removeprefix("scheduler=") in get_args(SchedulerName):
                settings["scheduler"] = item.removeprefix("scheduler=")
            elif item in SWITCHES:
                settings[item] = True
            elif item in ("img2img", "inpaint"):
                settings["task"] = item
            else:
                raise RequestError(
                    f"cannot read {item!r}",
                    fix="write a case like 512x768,images=3,steps=4,guidance=1; "
                    "it may also have img2img or inpaint, chunks=3, lora=32, scheduler=heun, "
                    + ", ".join(SWITCHES),
                )
        case = cls(**settings)
        if case.chunks > MAX_PROMPT_CHUNKS:
            raise RequestError(f"a prompt has at most {MAX_PROMPT_CHUNKS} chunks, not {case.chunks}")
        return case

    @property
    def prompt_chunks(self) -> list[str]:
        if self.chunks == 1:
            return [PROMPT]
        return [f"{letter} " * CHUNK_TOKENS for letter in ascii_lowercase[: self.chunks]]

    @property
    def options(self) -> dict[str, Any]:
        """All but the input images, in diffusers' names, which are ours too."""
        options: dict[str, Any] = {
            "prompt": "".join(self.prompt_chunks),
            "width": self.width,
            "height": self.height,
            "num_images_per_prompt": self.images,
            "num_inference_steps": self.steps,
            "guidance_scale": self.guidance,
        }
        if self.task in STRENGTHS:
            options["strength"] = STRENGTHS[self.task]
        return options | ({"scheduler": self.scheduler} if self.scheduler else {})

    def __str__(self) -> str:
        images = "1 image" if self.images == 1 else f"{self.images} images"
        parts = [f"{self.width}x{self.height}", images, f"{self.steps} steps"]
        if self.guidance <= 1:
            parts.append("no guidance")
        if self.task != "txt2img":
            parts.append(self.task)
        if self.chunks > 1:
            parts.append(f"{self.chunks} chunks")
        if self.lora:
            parts.append(f"LoRA of rank {self.lora}")
        parts += filter(None, [self.scheduler, *(name for name in SWITCHES if getattr(self, name))])
        return ", ".join(parts)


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
    difference: float = 0  # From the first row's image.
    lora_swap_ms: float | None = None  # In a case with a LoRA, for a runner that can swap one.
