"""A Python call's arguments, in the forms that diffusers takes, as plain options for each prompt."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from ait_diffusion.runtime.bundle.manifest import Manifest
from ait_diffusion.runtime.drop_in.refusals import ARGUMENTS
from ait_diffusion.runtime.errors import RequestError, UnsupportedError
from ait_diffusion.runtime.options import EMBEDDING_OPTIONS, FILE_OPTIONS, MAX_IMAGES, PROMPT_OPTIONS, Options

PICTURES = ("image", "mask_image", "control_image")  # One for all, for each prompt or for each image.
LATENTS = ("latents", "masked_image_latents")
_BATCHED_RANK = dict.fromkeys(PICTURES, 4) | {
    name: 2 if "pooled" in name else 3 for name in EMBEDDING_OPTIONS
}


@dataclass(frozen=True)
class CallStyle:
    """Where the class of a diffusers pipeline decides what a call means."""

    positional: tuple[str, ...] = ("prompt",)
    image_is_control: bool = False  # As in ControlNet's text-to-image pipelines.
    inpaints_at_native_size: bool = False

    def name_arguments(
        self, args: Sequence[Any], named: Mapping[str, Any], manifest: Manifest
    ) -> dict[str, Any]:
        """All by our names, without those that are None, which stands for the default."""
        values = by_name(self.positional, args, named)
        for name, (harmless, fix) in ARGUMENTS.items():
            if values.pop(name, None) not in (None, harmless):
                raise UnsupportedError(f"a compiled pipeline takes no {name}", fix=fix)
        values = {name: x for name, x in values.items() if x is not None or name not in Options.model_fields}
        if self.image_is_control and "image" in values and "control_image" not in values:
            values["control_image"] = values.pop("image")
        if self.inpaints_at_native_size and "mask_image" in values:
            values = {"width": manifest.width.native, "height": manifest.height.native} | values
        return values


def by_name(positional: Sequence[str], args: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
    if len(args) > len(positional):
        raise RequestError(
            f"only {', '.join(positional)} can be given by position", fix="name the other arguments"
        )
    if twice := [name for name in positional[: len(args)] if name in named]:
        raise RequestError(f"{twice[0]} is given twice")
    return dict(zip(positional, args, strict=False)) | dict(named)


def split_call(
    options: Mapping[str, Any], controlnets: int = 0
) -> tuple[list[dict[str, Any]], dict[str, int]]:
    """The options of each request, and how many of each picture were given."""
    values = {name: _plain(name, value) for name, value in options.items()}
    lists = {
        name: list(values[name])
        for name in (*PROMPT_OPTIONS, *_BATCHED_RANK)
        if name in values and _is_several(name, values[name], controlnets)
    }
    given = {name: len(lists.get(name, [None])) for name in PICTURES}
    count = len(lists.get("prompt", lists.get("prompt_embeds", [None])))
    each = values.get("num_images_per_prompt", 1)
    each = (
        each if isinstance(each, int) and 0 < each <= MAX_IMAGES else 1
    )  # Options says what is wrong with it.
    repeats = (
        each if count * each in given.values() else 1
    )  # A picture for each image makes a request of each.
    if repeats > 1:
        values["num_images_per_prompt"] = 1
    for name, items in lists.items():
        if not count or len(items) not in ((1, count, count * each) if name in PICTURES else (count,)):
            raise RequestError(
                f"got {count} prompts and {len(items)} {name.replace('_', ' ').removesuffix('s')}s"
            )
    total = count * repeats
    for name in LATENTS:
        if (
            getattr(values.get(name), "ndim", 0) == 4
            and total > 1
            and (len(values[name]) > 1 or name == "latents")
        ):
            if len(values[name]) != count * each:
                raise RequestError(
                    f"got {name} for {len(values[name])} images, and {count * each} are generated"
                )
            lists[name] = list(values[name].reshape(total, -1, *values[name].shape[1:]))
    requests = [values | {name: x[n * len(x) // total] for name, x in lists.items()} for n in range(total)]
    return requests, given


def _is_several(name: str, value: Any, controlnets: int) -> bool:
    if not isinstance(value, list):
        return getattr(value, "ndim", None) == _BATCHED_RANK.get(name, -1) and len(value) > 1
    # With several ControlNets a list has an image for each, and a list of such lists one for each prompt.
    return name != "control_image" or controlnets < 2 or all(isinstance(item, list) for item in value)


def _plain(name: str, value: Any) -> Any:
    if name in ("ip_adapter_image", "ip_adapter_image_embeds"):
        while isinstance(value, list | tuple):
            if len(value) != 1:
                raise UnsupportedError(
                    f"{name} takes one item, for the bundle's one IP-Adapter, and not {len(value)}"
                )
            (value,) = value
    if isinstance(value, list | tuple):
        return [_plain(name, item) for item in value]
    if name in FILE_OPTIONS:
        return _read(name, value) if isinstance(value, str | os.PathLike) else value
    return value.tolist() if isinstance(value, np.generic | np.ndarray | Tensor) else value


def _read(name: str, path: str | os.PathLike[str]) -> bytes:
    """Only here, for the caller's own program, is text the name of a file."""
    try:
        return Path(path).expanduser().read_bytes()
    except OSError as error:
        raise RequestError(f"cannot read the {name} {str(path)[:200]}", cause=str(error.strerror)) from None
