"""A Python call's arguments, in the forms that diffusers takes, as plain options for each prompt."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ait_diffusion.runtime.errors import RequestError
from ait_diffusion.runtime.options import EMBEDDING_OPTIONS, IMAGE_OPTIONS


def split_call(prompt: Any, options: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Prompts, images and embeddings can each be one for all, or one for each prompt."""
    values = {name: x.item() if isinstance(x, np.generic) else x for name, x in options.items()}
    if prompt is not None:
        values["prompt"] = prompt
    lists = {}
    for name in ("prompt", *EMBEDDING_OPTIONS, "negative_prompt", *IMAGE_OPTIONS):
        value, batched_rank = values.get(name), 2 if "pooled" in name else 3
        is_batch = name in EMBEDDING_OPTIONS and getattr(value, "ndim", 0) == batched_rank and len(value) > 1  # type: ignore[arg-type]
        if isinstance(value, list | tuple) or is_batch:
            lists[name] = [_read(name, item) for item in values[name]]
        elif name in values:
            values[name] = _read(name, value)
    count = len(lists.get("prompt", lists.get("prompt_embeds", [prompt])))
    for name, items in lists.items():
        if not count or len(items) != count:
            raise RequestError(
                f"got {count} prompts and {len(items)} {name.replace('_', ' ').removesuffix('s')}s"
            )
    return [values | {name: items[number] for name, items in lists.items()} for number in range(count)]


def _read(name: str, value: Any) -> Any:
    """Only here, for the caller's own program, is text the name of a file."""
    if name not in IMAGE_OPTIONS + EMBEDDING_OPTIONS or not isinstance(value, str | os.PathLike):
        return value
    try:
        return Path(value).expanduser().read_bytes()
    except OSError as error:
        raise RequestError(f"cannot read the {name} {str(value)[:200]}", cause=str(error.strerror)) from None
