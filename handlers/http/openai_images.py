"""OpenAI's image API, translated to and from the service's terms."""

import asyncio
import io
import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from PIL import Image, ImageOps

from ait_diffusion.handlers import protocol
from ait_diffusion.handlers.protocol import HttpRequest, Reply, Result, ServedOptions
from ait_diffusion.runtime.errors import RequestError

MAX_MASK_SIDE = 4096
# OpenAI's fields that change nothing here, with the values that are true of what is returned.
_FIXED: dict[str, list[Any]] = {
    "response_format": ["b64_json"],
    "background": ["auto", "opaque"],
    "quality": ["auto", "standard"],
    "moderation": ["auto"],
    "stream": [False],
}
_NOT_OPTIONS = ("model", "user")
_STARTED = int(time.time())
_mask_reader = ThreadPoolExecutor(1, "ait-mask")  # one at a time, to bound the memory


def read(fields: dict[str, Any]) -> HttpRequest:
    """OpenAI's fields, and any of the service's own options beside them."""
    values = {name: value for name, value in fields.items() if value is not None and name not in _NOT_OPTIONS}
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
    return HttpRequest.parse(values | renamed)


async def edit_fields(parts: list[tuple[str, str | bytes]]) -> dict[str, Any]:
    """The form of an edit, as fields for `read`."""
    fields: dict[str, Any] = {}
    for name, value in parts:
        if (name := name.removesuffix("[]")) in fields:
            raise RequestError(f"{name}: this server takes only one")
        is_text = name.startswith(("prompt", "negative_prompt")) or name in _NOT_OPTIONS
        fields[name] = value if is_text or isinstance(value, bytes) else _from_text(value)
    if "image" not in fields:
        raise RequestError("image: an edit needs one")
    if "mask" in fields:
        mask = _mask_reader.submit(_white_where_transparent, fields.pop("mask"))
        fields["mask_image"] = await asyncio.wrap_future(mask)
    return fields


def reply(request: HttpRequest, outcome: Result | BaseException) -> Reply:
    if not isinstance(outcome, Result):
        return protocol.failure(outcome)
    images = zip(outcome.images, outcome.seeds, outcome.flagged, strict=True)
    document = {
        "created": int(time.time()),
        "data": [{"b64_json": image, "seed": seed, "flagged": flagged} for image, seed, flagged in images],
        "output_format": request.output_format,
        "warnings": outcome.warnings,
    }
    return Reply(200, protocol.JSON, protocol.json_line(document))


def model_entry(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": _STARTED, "owned_by": "ait-diffusion"}


def schema(*files: str) -> dict[str, Any]:
    """Of a request, for OpenAPI."""
    options = ServedOptions.model_json_schema()
    options["properties"] |= {
        **{name: {"type": "string"} for name in (*_NOT_OPTIONS, "size")},
        **{name: {"enum": allowed} for name, allowed in _FIXED.items()},
        **{name: {"type": "string", "format": "binary"} for name in files},
        "n": {"type": "integer"},
    }
    return options


def _from_text(value: str) -> Any:
    """A form has no types, so numbers, booleans and objects come as JSON."""
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return value


def _white_where_transparent(content: bytes) -> bytes:
    """OpenAI repaints what is transparent, whatever the colours of the rest."""
    try:
        mask = Image.open(io.BytesIO(content), formats=["PNG"])
        if max(mask.size) <= MAX_MASK_SIDE and mask.has_transparency_data:
            alpha = ImageOps.exif_transpose(mask).convert("RGBA").getchannel("A")
            ImageOps.invert(alpha).save(file := io.BytesIO(), "PNG", compress_level=1)
            return file.getvalue()
        cause = ""
    except Exception as error:  # Pillow reports a bad file with any kind of exception.
        cause = f"it cannot be read ({type(error).__name__})"
    raise RequestError(
        f"mask: give a PNG of up to {MAX_MASK_SIDE} pixels a side, transparent where it is to be repainted",
        cause=cause,
        fix="or send one that is white there as mask_image",
    )
