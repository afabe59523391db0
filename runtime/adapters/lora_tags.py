"""`<lora:NAME:SCALE>` in a prompt, as the WebUI writes it. After a backslash it is plain text."""

import math
import re

from ait_diffusion.runtime.errors import RequestError
from ait_diffusion.runtime.options import MAX_LORA_SCALE

_TAG = re.compile(r"(?P<escape>\\)?(?P<tag><(?:lora|lyco):(?P<name>[^<>:]+)(?::(?P<scale>[^<>]*))?>)")


def lora_name(stem: str) -> str:
    """What requests call the LoRA in a file with this stem."""
    return re.sub(r"[^\w.-]+|^[.-]", "_", stem, flags=re.ASCII)[:90]


def split_lora_tags(prompt: str) -> tuple[str, dict[str, float]]:
    """The prompt's text, and the scale of each LoRA that it names."""
    scales = {}

    def take(match: re.Match[str]) -> str:
        if match["escape"]:
            return match["tag"]
        name = lora_name(match["name"].strip())
        try:
            scales[name] = float(match["scale"] or 1)
        except ValueError:
            scales[name] = math.nan
        if not abs(scales[name]) <= MAX_LORA_SCALE:
            raise RequestError(
                f"the prompt's tag for the LoRA {name} must have one scale, of at most {MAX_LORA_SCALE}",
                fix=f"write it as <lora:{name}:0.8>",
            )
        return ""

    return _TAG.sub(take, prompt), scales


def escape_lora_tags(text: str) -> str:
    """A prompt whose text is `text`."""
    return _TAG.sub(r"\\\g<tag>", text)
