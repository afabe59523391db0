"""What a bundle keeps of a network so that the runtime can merge LoRAs into its packed weights."""

import json
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

from ait_diffusion.compile.graph.program import Program
from ait_diffusion.runtime.bundle.recipes import BILINEAR_STEPS, WeightRecipe


def _factors(recipe: WeightRecipe, targets: Collection[str]) -> Iterator[str]:
    """The parameters that `recipe` multiplies by one that a LoRA can change."""
    if recipe.step in BILINEAR_STEPS:
        for one, other in (recipe.args, recipe.args[::-1]):
            if any(name in targets for name in one.parameters()):
                yield from other.parameters()
    for arg in recipe.args:
        if isinstance(arg, WeightRecipe):
            yield from _factors(arg, targets)


def lora_targets(model: nn.Module) -> dict[str, list[int]]:
    """The shape of each parameter that a LoRA can change."""
    return {
        f"{name}.weight": list(layer.weight.shape)
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d) and not name.startswith("controlnet.")
    }


def write_recipes(path: Path, programs: Mapping[str, Program], model: nn.Module, dtype: torch.dtype) -> None:
    parameters = dict(model.named_parameters())
    shapes = {name: parameter.shape for name, parameter in parameters.items()}
    targets = lora_targets(model)
    slices = []
    factors: set[str] = set()
    for module, program in programs.items():
        for weight, name in program.weights().items():
            stop = 0
            # Taken apart, so that a LoRA costs only the rows that it changes.
            for recipe in weight.args if weight.step == "stack" else [weight]:
                start = stop
                stop += len(recipe.evaluate(lambda key: torch.empty(shapes[key], device="meta"), "meta"))
                if any(parameter in targets for parameter in recipe.parameters()):
                    slices.append([module, name, start, stop, recipe.to_json()])
                    factors.update(_factors(recipe, targets))
    described = {"shapes": shapes, "targets": list(targets), "pieces": slices}
    tensors = {name: parameters[name].to("cpu", dtype, copy=True).contiguous() for name in sorted(factors)}
    save_file(tensors, path, metadata={"recipes": json.dumps(described)})
