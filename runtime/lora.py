"""LoRAs merged into the modules' weights in place, so that captured graphs see them.

A module's weights are packed and folded, each by a recipe. A LoRA changes a weight by the recipe's
value with the LoRA, less its value without. Only the parameters that a recipe multiplies by a changed
one affect that difference, so the bundle keeps those "factors" alone, and zeros stand in for the rest.
"""

import json
import os
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from ait_diffusion.runtime.bundle import Bundle
from ait_diffusion.runtime.device import Device
from ait_diffusion.runtime.errors import RequestError
from ait_diffusion.runtime.lora_file import Adapter, read_adapter
from ait_diffusion.runtime.modules.base import Module
from ait_diffusion.runtime.recipes import Weight

Choice = tuple[tuple[Adapter, float], ...]
Terms = dict[str, list[tuple[Tensor, Tensor, float]]]  # By parameter: up, down and scale.
PARTS = ("unet", "text_encoder", "text_encoder_2")


def recipes_file(part: str) -> str:
    return f"{part}-recipes.safetensors"


@dataclass(frozen=True)
class Piece:
    """Rows of a module's weight, and how they are made."""

    module: str
    weight: str
    start: int
    stop: int
    recipe: Weight = field(compare=False)
    parameters: frozenset[str] = field(compare=False)


class Recipes:
    """What the build wrote down for one part of the checkpoint."""

    def __init__(self, bundle: Bundle, part: str) -> None:
        self.file = recipes_file(part)
        with safe_open(bundle.path / self.file, "pt") as file:
            described = json.loads(file.metadata()["recipes"])
        self.shapes: dict[str, list[int]] = described["shapes"]
        self.targets = {name: self.shapes[name] for name in described["targets"]}
        self.pieces = [
            Piece(module, weight, start, stop, recipe, frozenset(recipe.parameters()))
            for module, weight, start, stop, items in described["pieces"]
            for recipe in [Weight.from_json(items)]
        ]


class Library:
    """The LoRAs that requests can name. Host work only."""

    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle
        self._named: dict[str, Adapter | None] = dict.fromkeys(bundle.manifest.loras)  # Read at first use.

    @cached_property
    def recipes(self) -> dict[str, Recipes]:
        parts = [part for part in PARTS if recipes_file(part) in self._bundle.manifest.files]
        self._bundle.check_hashes(map(recipes_file, parts))  # A rebuild may have replaced the folder.
        return {part: Recipes(self._bundle, part) for part in parts}

    def read(self, source: str | os.PathLike[str], name: str | None = None) -> Adapter:
        return read_adapter(source, {part: recipes.targets for part, recipes in self.recipes.items()}, name)

    def add(self, name: str, source: str | os.PathLike[str]) -> None:
        self._named[name] = self.read(source, name)

    def choose(self, scales: Mapping[str, float]) -> Choice:
        if unknown := sorted(scales.keys() - self._named.keys()):
            known = ", ".join(sorted(self._named))
            raise RequestError(
                f"there is no LoRA named {unknown[0]}",
                fix=f"choose among {known}" if known else "add it with --lora NAME=PATH, or pipe.load_lora",
            )
        return tuple((self._get(name), scale) for name, scale in sorted(scales.items()) if scale)

    def _get(self, name: str) -> Adapter:
        if (adapter := self._named[name]) is None:
            file = self._bundle.manifest.loras[name]
            self._bundle.check_hashes([file])
            adapter = self._named[name] = self.read(self._bundle.path / file, name)
        return adapter


class Merger:
    """Holds no device memory before the first LoRA. Then it keeps the factors, and the weights replaced."""

    def __init__(
        self, bundle: Bundle, library: Library, modules: Mapping[str, Module], device: Device
    ) -> None:
        self._bundle, self._library, self._modules, self._device = bundle, library, modules, device
        self._merged: Choice | None = ()  # None after a swap that failed half-way.
        self._originals: dict[Piece, Tensor] = {}
        self._factors: dict[str, dict[str, Tensor]] = {}

    def use(self, choice: Choice) -> None:
        if choice == self._merged:
            return
        self._merged = None
        terms: dict[str, Terms] = defaultdict(lambda: defaultdict(list))
        for adapter, scale in choice:
            for layer, up, down in adapter.split(self._device.upload(adapter.values).float()):
                terms[layer.part][layer.parameter].append((up, down, scale * layer.scale))
        for part, recipes in self._library.recipes.items():
            for piece in recipes.pieces:
                is_changed = not piece.parameters.isdisjoint(terms[part])
                if not is_changed and piece not in self._originals:
                    continue
                rows = self._modules[piece.module].weights[piece.weight][piece.start : piece.stop]
                if not is_changed:
                    rows.copy_(self._originals.pop(piece))
                    continue
                if piece not in self._originals:
                    self._originals[piece] = rows.clone()
                torch.add(self._originals[piece], self._change(piece.recipe, recipes, terms[part]), out=rows)
        self._merged = choice

    def close(self) -> None:
        self._originals, self._factors = {}, {}

    def _change(self, recipe: Weight, recipes: Recipes, terms: Terms) -> Tensor:
        where = self._device.torch_device
        if recipes.file not in self._factors:
            self._factors[recipes.file] = load_file(self._bundle.path / recipes.file, device=str(where))
        factors, zero = self._factors[recipes.file], torch.zeros((), device=where)

        def plain(name: str) -> Tensor:
            return factors[name].float() if name in factors else zero.expand(recipes.shapes[name])

        def adapted(name: str) -> Tensor:
            value = plain(name)
            for up, down, scale in terms.get(name, ()):
                value = torch.addmm(value.flatten(1), up, down, alpha=scale).view(value.shape)
            return value

        return recipe.make(adapted, where) - recipe.make(plain, where)
