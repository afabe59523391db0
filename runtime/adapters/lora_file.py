"""A LoRA file, checked against a bundle's layers."""

import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from ait_diffusion.runtime.adapters.lora_keys import flatten, ldm_names, parse_key
from ait_diffusion.runtime.adapters.weight_files import read_start, read_weights
from ait_diffusion.runtime.errors import CheckpointError

Shapes = Mapping[str, Mapping[str, list[int]]]  # By checkpoint part, then parameter.
_IN_FOLDER = ("pytorch_lora_weights", "adapter_model")
_OTHER_KINDS = {"dora_scale": "DoRA", "lora_magnitude": "DoRA", "hada_": "LoHa", "lokr_": "LoKr"}


@dataclass(frozen=True)
class Layer:
    part: str
    parameter: str
    rank: int
    scale: float
    sizes: tuple[int, int]  # Of `up` and `down`.


@dataclass(frozen=True, eq=False)
class Adapter:
    """Each layer's parameter gains `scale * up @ down`."""

    name: str
    layers: list[Layer]
    values: Tensor  # Every layer's `up` and `down`, flattened, so that one copy takes them to the device.

    def split(self, values: Tensor) -> Iterator[tuple[Layer, Tensor, Tensor]]:
        """Each layer with its `up` and `down`, as matrices in a copy of `values`."""
        halves = values.split([size for layer in self.layers for size in layer.sizes])
        for layer, up, down in zip(self.layers, halves[::2], halves[1::2], strict=True):
            yield layer, up.view(-1, layer.rank), down.view(layer.rank, -1)


def _lora_path(source: str | os.PathLike[str]) -> Path:
    """The file, or the one that diffusers or PEFT saved in the folder."""
    path = Path(source).expanduser()
    files = [path / f"{stem}.{suffix}" for suffix in ("safetensors", "bin") for stem in _IN_FOLDER]
    return next(filter(Path.is_file, files), path)


def read_adapter(source: str | os.PathLike[str], shapes: Shapes, name: str | None = None) -> Adapter:
    path = _lora_path(source)
    tensors, metadata = read_weights(path)
    known = {
        (part, flatten(alias)): f"{layer}.weight"
        for part, parameters in shapes.items()
        for layers in [[name.removesuffix(".weight") for name in parameters]]
        for layer, alias in [*zip(layers, layers, strict=True), *ldm_names(layers).items()]
    }
    found: dict[tuple[str, str], dict[str, Tensor]] = defaultdict(dict)
    unused = []
    for key, tensor in tensors.items():
        parsed = parse_key(key)
        if parsed and parsed[:2] in known and isinstance(tensor, Tensor):
            found[parsed[0], known[parsed[:2]]][parsed[2]] = tensor
        else:
            unused.append(key)
    if unused or not found:
        raise _misfit(path, unused, is_lora=any(map(parse_key, tensors)))

    configs = _peft_configs(path, metadata)
    layers, values = [], []
    for (part, parameter), halves in found.items():
        rows, *columns = shapes[part][parameter]
        up, down = (halves.get(role, torch.empty(0)) for role in ("up", "down"))
        rank = len(down) if down.ndim > 1 else 0
        up_fits = up.shape[:2] == (rows, rank) and up.numel() == rows * rank
        down_fits = down.numel() == rank * math.prod(columns)
        if not (rank and up_fits and down_fits):
            raise CheckpointError(
                f"the LoRA {path.name} does not fit this model",
                cause=f"for {part} {parameter} of shape {[rows, *columns]}, "
                f"it has up {list(up.shape)} and down {list(down.shape)}",
                fix="use a LoRA that was trained on this model's family",
            )
        try:
            scale = (
                float(halves["alpha"]) / rank
                if "alpha" in halves
                else _peft_scale(configs[part], parameter, rank)
            )
        except (ValueError, TypeError, AttributeError, RuntimeError, re.error):
            raise CheckpointError(f"the LoRA {path.name} has no valid alpha for {part} {parameter}") from None
        layers.append(Layer(part, parameter, rank, scale, (up.numel(), down.numel())))
        values += [half.flatten() if half.itemsize > 1 else half.flatten().half() for half in (up, down)]
    return Adapter(name or Path(source).stem, layers, torch.cat(values).detach())


def lora_file(name: str) -> str:
    """Where a bundle keeps the LoRA that requests call `name`."""
    return f"loras/{name}.safetensors"


def save_adapter(adapter: Adapter, path: Path) -> None:
    """As one safetensors file that needs no settings beside it."""
    tensors = {}
    for layer, up, down in adapter.split(adapter.values):
        name = f"{layer.part}.{layer.parameter.removesuffix('.weight')}"
        tensors[f"{name}.lora_up.weight"], tensors[f"{name}.lora_down.weight"] = up.clone(), down.clone()
        tensors[f"{name}.alpha"] = torch.tensor(layer.scale * layer.rank, dtype=torch.float64)
    path.parent.mkdir(exist_ok=True)
    save_file(tensors, path)


def _misfit(path: Path, unused: list[str], is_lora: bool) -> CheckpointError:
    if kinds := [kind for mark, kind in _OTHER_KINDS.items() if any(mark in key for key in unused)]:
        return CheckpointError(f"{path.name} is a {kinds[0]}, which is not supported", fix="use a plain LoRA")
    if not is_lora:
        return CheckpointError(f"{path.name} is not a LoRA", cause="it has no kohya or PEFT keys")
    return CheckpointError(
        f"the LoRA {path.name} does not fit this model",
        cause=f"{len(unused)} of its keys match no layer: {', '.join(unused[:3])}",
        fix="use a LoRA that was trained on this model's family",
    )


def _peft_configs(path: Path, metadata: Mapping[str, str]) -> dict[str, dict[str, Any]]:
    """By part. PEFT keeps alpha in a file beside the weights, and diffusers in their metadata."""
    beside = path.with_name("adapter_config.json")
    try:
        shared = json.loads(read_start(beside)) if path.stem == "adapter_model" and beside.exists() else {}
        configs: dict[str, dict[str, Any]] = defaultdict(lambda: dict(shared))
        stated = json.loads(metadata.get("lora_adapter_metadata", "{}"))
        shared |= {key: value for key, value in stated.items() if "." not in key}
        for key, value in stated.items():
            part, _, name = key.partition(".")
            configs[part][name] = value
    except (ValueError, TypeError, AttributeError) as error:
        raise CheckpointError(f"the settings of the LoRA {path.name} are damaged", cause=str(error)) from None
    return configs


def _peft_scale(config: Mapping[str, Any], parameter: str, rank: int) -> float:
    layer, patterns = parameter.removesuffix(".weight"), config.get("alpha_pattern") or {}
    own = [alpha for key, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", layer)]
    alpha = own[0] if own else config.get("lora_alpha", rank)
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
