"""OpenAI's POST /v1/images/generations, translated to and from the service's terms."""

import re
import time
from typing import Any

from ait_diffusion.handlers import protocol
from ait_diffusion.handlers.protocol import Reply, Result
from ait_diffusion.runtime.errors import RequestError
from ait_diffusion.runtime.options import Options

# OpenAI's fields that change nothing here, with the values that are true of what is returned.
_FIXED: dict[str, list[Any]] = {
    "response_format": ["b64_json"],
    "output_format": ["png"],
    "background": ["auto", "opaque"],
    "quality": ["auto", "standard"],
    "moderation": ["auto"],
    "stream": [False],
}
_UNUSED = ("model", "user")  # one model is served, under whatever name the client knows


def read(fields: dict[str, Any]) -> Options:
    """OpenAI's fields, and any of the service's own options beside them."""
    values = {name: value for name, value in fields.items() if value is not None and name not in _UNUSED}
    for name, allowed in _FIXED.items():
        if values.pop(name, allowed[0]) not in allowed:
            raise RequestError(f"{name}: this server supports only {' or '.join(map(str, allowed))}")
    renamed = {"num_images_per_prompt": values.pop("n")} if "n" in values else {}
    if (size := values.pop("size", "auto")) != "auto":
        if not (match := re.fullmatch(r"([0-9]{1,6})x([0-9]{1,6})", str(size))):
            raise RequestError('size: give WIDTHxHEIGHT, such as "512x512", or "auto"')
        renamed |= {"width": int(match[1]), "height": int(match[2])}
    if clashes := [name for name, value in renamed.items() if values.get(name, value) != value]:
        raise RequestError(f"{', '.join(clashes)} contradicts n or size")
    return Options.parse(values | renamed)


def reply(outcome: Result | BaseException) -> Reply:
    if not isinstance(outcome, Result):
        return protocol.failure(outcome)
    images = zip(protocol.describe(outcome)["images"], outcome.seeds, outcome.flagged, strict=True)
    data = [{"b64_json": image, "seed": seed, "flagged": flagged} for image, seed, flagged in images]
    document = {
        "created": int(time.time()),
        "data": data,
        "output_format": "png",
        "warnings": outcome.warnings,
    }
    return Reply(200, protocol.JSON, protocol.json_line(document))
