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

from ait_diffusion.runtime.adapters.lora_file import Adapter, read_adapter
from ait_diffusion.runtime.bundle.bundle import Bundle
from ait_diffusion.runtime.bundle.recipes import WeightRecipe
from ait_diffusion.runtime.device.device import Device
from ait_diffusion.runtime.errors import RequestError
from ait_diffusion.runtime.modules.base import Module

LoraSet = tuple[tuple[Adapter, float], ...]
Terms = dict[str, list[tuple[Tensor, Tensor, float]]]  # By parameter: up, down and scale.
LORA_PARTS = ("unet", "text_encoder", "text_encoder_2")


def recipes_file(part: str) -> str:
    return f"{part}-recipes.safetensors"


@dataclass(frozen=True)
class WeightSlice:
    """Rows of a module's weight, and how they are made."""

    module: str
    weight: str
    start: int
    stop: int
    recipe: WeightRecipe = field(compare=False)
    parameters: frozenset[str] = field(compare=False)


class Recipes:
    """What the build wrote down for one part of the checkpoint."""

    def __init__(self, bundle: Bundle, part: str) -> None:
        self.file = recipes_file(part)
        with safe_open(bundle.path / self.file, "pt") as file:
            described = json.loads(file.metadata()["recipes"])
        self.shapes: dict[str, list[int]] = described["shapes"]
        self.targets = {name: self.shapes[name] for name in described["targets"]}
        self.slices = [
            WeightSlice(module, weight, start, stop, recipe, frozenset(recipe.parameters()))
            for module, weight, start, stop, items in described["pieces"]
            for recipe in [WeightRecipe.from_json(items)]
        ]


class LoraRegistry:
    """The LoRAs that requests can name. Host work only."""

    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle
        self._named: dict[str, Adapter | None] = dict.fromkeys(bundle.manifest.loras)  # Read at first use.

    @cached_property
    def recipes(self) -> dict[str, Recipes]:
        parts = [part for part in LORA_PARTS if recipes_file(part) in self._bundle.manifest.files]
        self._bundle.check_hashes(map(recipes_file, parts))  # A rebuild may have replaced the folder.
        return {part: Recipes(self._bundle, part) for part in parts}

    def read(self, source: str | os.PathLike[str], name: str | None = None) -> Adapter:
        return read_adapter(source, {part: recipes.targets for part, recipes in self.recipes.items()}, name)

    def add(self, name: str, source: str | os.PathLike[str]) -> None:
        self._named[name] = self.read(source, name)

    def choose(self, scales: Mapping[str, float]) -> LoraSet:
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


class LoraMerger:
    """Holds no device memory before the first LoRA. Then it keeps the factors, and the weights replaced."""

    def __init__(
        self, bundle: Bundle, registry: LoraRegistry, modules: Mapping[str, Module], device: Device
    ) -> None:
        self._bundle, self._registry, self._modules, self._device = bundle, registry, modules, device
        self._merged: LoraSet | None = ()  # None after a swap that failed half-way.
        self._originals: dict[WeightSlice, Tensor] = {}
        self._factors: dict[str, dict[str, Tensor]] = {}

    def use(self, lora_set: LoraSet) -> None:
        if lora_set == self._merged:
            return
        self._merged = None
        terms: dict[str, Terms] = defaultdict(lambda: defaultdict(list))
        for adapter, scale in lora_set:
            for layer, up, down in adapter.split(self._device.upload(adapter.values).float()):
                terms[layer.part][layer.parameter].append((up, down, scale * layer.scale))
        for part, recipes in self._registry.recipes.items():
            for weight_slice in recipes.slices:
                is_changed = not weight_slice.parameters.isdisjoint(terms[part])
                if not is_changed and weight_slice not in self._originals:
                    continue
                rows = self._modules[weight_slice.module].weights[weight_slice.weight][
                    weight_slice.start : weight_slice.stop
                ]
                if not is_changed:
                    rows.copy_(self._originals.pop(weight_slice))
                    continue
                if weight_slice not in self._originals:
                    self._originals[weight_slice] = rows.clone()
                torch.add(
                    self._originals[weight_slice],
                    self._change(weight_slice.recipe, recipes, terms[part]),
                    out=rows,
                )
        self._merged = lora_set

    def close(self) -> None:
        self._originals, self._factors = {}, {}

    def _change(self, recipe: WeightRecipe, recipes: Recipes, terms: Terms) -> Tensor:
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

        return recipe.evaluate(adapted, where) - recipe.evaluate(plain, where)
