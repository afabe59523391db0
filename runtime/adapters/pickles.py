"""Pickled weights, read by torch's weights-only loader. No code that a file names is imported or run.

Trainers pickle their own objects beside the tensors. The loader is given an inert placeholder for each.
"""

import pickle
import re
import threading
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

from ait_diffusion.runtime.errors import CheckpointError

# Containers and training state. Any other name could mean that the tensors need code to make sense.
_HARMLESS = re.compile(
    r"(pytorch_lightning|lightning|omegaconf|numpy|collections|pathlib|datetime|typing)\.[\w.]+"
    r"|argparse\.Namespace|torch\.nn\.modules\.container\.ParameterDict|torch\.torch_version\.TorchVersion"
    r"|builtins\.(dict|list|tuple|frozenset|int|long|float|str|unicode|bool|object)"
)
_MAPPINGS = ("defaultdict", "AttributeDict")
MAX_PLACEHOLDERS = 64  # Each one costs another pass over the pickle.
_allowlist_lock = threading.Lock()  # torch's allowlist is global to the process.


class _Placeholder:
    state: Any = None

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.state = state


class _MappingPlaceholder:
    """The loader sets items only in real dictionaries."""

    def __new__(cls, *_: object) -> Any:
        return OrderedDict()


def load_pickle(path: Path) -> Any:
    # torch maps only a path, and takes a path's word for it that the file is safetensors.
    mappable = zipfile.is_zipfile(path) and path.suffix != ".safetensors"
    placeholders: dict[str, Any] = {}
    while True:
        allowed = [(placeholder, name) for name, placeholder in placeholders.items()]
        try:
            with _allowlist_lock, torch.serialization.safe_globals(list(allowed)), path.open("rb") as file:
                return torch.load(path if mappable else file, "cpu", weights_only=True, mmap=mappable)
        except pickle.UnpicklingError as error:
            if not (wanted := re.search(r"GLOBAL (\S+)", str(error))):
                raise
        name = wanted[1] if "." in wanted[1] else f"builtins.{wanted[1]}"
        if not _HARMLESS.fullmatch(name) or name in placeholders or len(placeholders) == MAX_PLACEHOLDERS:
            raise CheckpointError(
                f"{path} holds more than weights",
                cause=f"loading it would run {name}",
                fix="use the .safetensors version of this file",
            )
        placeholders[name] = _MappingPlaceholder if name.endswith(_MAPPINGS) else _Placeholder


def flatten_tensors(content: dict[Any, Any]) -> dict[str, Any]:
    """With the items of each dictionary or `nn.ParameterDict` directly inside it, under dotted names."""
    flat: dict[str, Any] = {}
    for key, value in content.items():
        if isinstance(value, _Placeholder) and isinstance(value.state, dict):
            value = value.state.get("_parameters")
        if isinstance(value, dict):
            flat |= {f"{key}.{inner}": item for inner, item in value.items()}
        else:
            flat[str(key)] = value
    return flat
