"""The LoRAs that requests can name, and what a bundle records for merging them. Host work only."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from ait_diffusion.runtime.adapters.lora_file import Adapter, Shapes, parse_adapter, read_adapter
from ait_diffusion.runtime.adapters.lora_tags import lora_name
from ait_diffusion.runtime.bundle.bundle import Bundle
from ait_diffusion.runtime.bundle.reading import TensorFile, read_tensors
from ait_diffusion.runtime.bundle.recipes import WeightRecipe
from ait_diffusion.runtime.errors import BundleError, RequestError
from ait_diffusion.runtime.options import MAX_LORAS

Source = str | os.PathLike[str] | Mapping[str, Any]  # A file, a folder or a state dict.
LoraSet = tuple[tuple[Adapter, float], ...]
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

    def __init__(self, file: TensorFile) -> None:
        described = json.loads(file.metadata["recipes"])
        self.factors = file.tensors
        self.shapes: dict[str, list[int]] = described["shapes"]
        self.targets = frozenset(described["targets"])
        self.slices = []
        for module, weight, start, stop, items in described["pieces"]:
            recipe = WeightRecipe.from_json(items)
            self.slices.append(
                WeightSlice(module, weight, start, stop, recipe, frozenset(recipe.parameters()))
            )


class LoraRegistry:
    """The bundle's files are parsed when they are first needed."""

    def __init__(self, bundle: Bundle, files: Mapping[str, TensorFile] | None = None) -> None:
        """`files` are the bundle's, if they have been read already."""
        self._bundle, manifest = bundle, bundle.manifest
        names = {part: recipes_file(part) for part in LORA_PARTS if recipes_file(part) in manifest.files}
        files = files or read_tensors(bundle, [*names.values(), *manifest.loras.values()])
        self._recipe_files = {part: files[name] for part, name in names.items()}
        self._named: dict[str, Adapter | TensorFile] = {
            name: files[file] for name, file in manifest.loras.items()
        }

    @cached_property
    def recipes(self) -> dict[str, Recipes]:
        return {part: Recipes(file) for part, file in self._recipe_files.items()}

    @property
    def shapes(self) -> Shapes:
        return {part: recipes.shapes for part, recipes in self.recipes.items()}

    def read(self, source: Source, name: str | None = None) -> Adapter:
        if isinstance(source, Mapping):  # A path that has no settings beside it.
            adapter = parse_adapter(name or "", Path(os.devnull, "state dict"), source, {}, self.shapes)
        else:
            adapter = read_adapter(source, self.shapes, name)
        for update in adapter.updates:
            if update.parameter not in self.recipes[update.part].targets:
                raise BundleError(
                    f"the LoRA {adapter.name} changes {update.parameter}, which this bundle cannot change",
                    cause="the version that built it recorded only linear and convolution weights",
                    fix=f"build it again: {self._bundle.build_command(in_place=True)}",
                )
        return adapter

    def add(self, name: str, source: Source) -> Adapter:
        adapter = self._named[name] = self.read(source, name)
        return adapter

    def remove(self, name: str) -> None:
        """The bundle's own stay."""
        if name not in self._bundle.manifest.loras:
            self._named.pop(name, None)

    def choose(self, scales: Mapping[str, float]) -> LoraSet:
        if unknown := sorted(scales.keys() - self._named.keys()):
            known = ", ".join(sorted(self._named))
            raise RequestError(
                f"there is no LoRA named {unknown[0]}",
                fix=f"choose among {known}" if known else "add it with --lora NAME=PATH, or pipe.load_lora",
            )
        return tuple((self._get(name), scale) for name, scale in sorted(scales.items()) if scale)

    def for_request(
        self, default: LoraSet, scales: Mapping[str, float] | None, tags: Mapping[str, float]
    ) -> LoraSet:
        """Those of `scales`, or else `default`, with those that the prompt's `tags` add or rescale."""
        if scales is not None:
            chosen = self.choose({**scales, **tags})
        else:
            kept = [(adapter, tags.get(lora_name(adapter.name), scale)) for adapter, scale in default]
            names = {lora_name(adapter.name) for adapter, _ in default}
            chosen = (*kept, *self.choose({name: scale for name, scale in tags.items() if name not in names}))
        if len(chosen) > MAX_LORAS:
            raise RequestError(f"a request can use {MAX_LORAS} LoRAs, and this one has {len(chosen)}")
        return chosen

    def close(self) -> None:
        self._recipe_files, self._named = {}, {}
        vars(self).pop("recipes", None)

    def _get(self, name: str) -> Adapter:
        held = self._named[name]
        if isinstance(held, TensorFile):
            held = self._named[name] = parse_adapter(
                name, held.path, held.tensors, held.metadata, self.shapes
            )
        return held
