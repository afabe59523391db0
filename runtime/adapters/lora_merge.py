"""LoRAs merged into the modules' weights in place, so that captured graphs see them.

A module's weights are packed and folded, each by a recipe. A LoRA changes a weight by the recipe's value
with the LoRA, less its value without. Only the changed parameters' cofactors affect that difference, so
zeros stand in for the rest. The bundle stores the cofactors that a plain LoRA needs. Any other parameter
that is needed, as DoRA needs the weight itself, is unpacked from the modules.
"""

from collections import defaultdict
from collections.abc import Mapping
from functools import cache, partial

import torch
from torch import Tensor

from ait_diffusion.runtime.adapters.lora import LoraRegistry, LoraSet, Recipes, WeightSlice
from ait_diffusion.runtime.adapters.low_rank import NotLowRank, Terms, add_change, low_rank_change
from ait_diffusion.runtime.bundle.recipes import WeightRecipe
from ait_diffusion.runtime.device.device import Device
from ait_diffusion.runtime.modules.base import Module


class LoraMerger:
    """Holds no device memory before the first LoRA. Then it keeps the cofactors, and the weights replaced."""

    def __init__(self, registry: LoraRegistry, modules: Mapping[str, Module], device: Device) -> None:
        self._registry, self._modules, self._device = registry, modules, device
        self._merged: LoraSet | None = ()  # None after a swap that failed half-way.
        self._originals: dict[WeightSlice, Tensor] = {}
        self._factors: dict[tuple[Recipes, str], Tensor] = {}

    def use(self, lora_set: LoraSet) -> None:
        if lora_set == self._merged:
            return
        self._merged = None
        terms: dict[str, Terms] = defaultdict(lambda: defaultdict(list))
        for adapter, strength in lora_set:
            for update, tensors in adapter.split(self._device.upload(adapter.values).float()):
                terms[update.part][update.parameter].append((update, tensors, strength))
        for part, recipes in self._registry.recipes.items():
            for weight_slice in recipes.slices:
                if not weight_slice.parameters.isdisjoint(terms[part]):
                    self._merge(weight_slice, recipes, terms[part])
                elif weight_slice in self._originals:
                    self._rows(weight_slice).copy_(self._originals.pop(weight_slice))
        self._merged = lora_set

    def close(self) -> None:
        self._originals, self._factors = {}, {}

    def _rows(self, weight_slice: WeightSlice) -> Tensor:
        weight = self._modules[weight_slice.module].weights[weight_slice.weight]
        return weight[weight_slice.start : weight_slice.stop]

    def _merge(self, weight_slice: WeightSlice, recipes: Recipes, terms: Terms) -> None:
        rows, recipe, where = self._rows(weight_slice), weight_slice.recipe, self._device.torch_device
        if weight_slice not in self._originals:
            self._originals[weight_slice] = rows.clone()
        original, base = self._originals[weight_slice], partial(self._parameter, recipes)
        try:
            add_change(original, low_rank_change(recipe, terms, lambda x: x.evaluate(base, where)), rows)
        except NotLowRank:
            torch.add(original, self._change(recipe, recipes, terms), out=rows)

    def _change(self, recipe: WeightRecipe, recipes: Recipes, terms: Terms) -> Tensor:
        where = self._device.torch_device
        base = cache(partial(self._parameter, recipes))
        cofactors, zero = set(recipe.cofactors(terms)), torch.zeros((), device=where)

        def plain(name: str) -> Tensor:
            is_needed = name in cofactors or name in recipes.factors
            return base(name) if is_needed else zero.expand(recipes.shapes[name])

        def adapted(name: str) -> Tensor:
            value = plain(name)
            for update, tensors, strength in terms.get(name, ()):
                value = update.add_to(value, tensors, partial(base, name), strength)
            return value

        return recipe.evaluate(adapted, where) - recipe.evaluate(plain, where)

    def _parameter(self, recipes: Recipes, name: str) -> Tensor:
        """The checkpoint's own value in fp32, whatever is merged."""
        where = self._device.torch_device
        if name in recipes.factors:
            if (recipes, name) not in self._factors:
                self._factors[recipes, name] = recipes.factors[name].to(where)
            return self._factors[recipes, name].float()
        parameter = torch.full(recipes.shapes[name], torch.nan, device=where)
        matrix = parameter.view(len(parameter), -1)
        for weight_slice in recipes.slices:
            if name in weight_slice.parameters:
                packed = self._originals.get(weight_slice, self._rows(weight_slice)).float()
                unpacked = weight_slice.recipe.unpack(
                    packed, recipes.shapes, partial(self._parameter, recipes)
                )
                for found, column, values in unpacked:
                    if found == name:
                        values = values.reshape(len(matrix), -1)
                        matrix[:, column : column + values.shape[1]] = values
        return parameter
