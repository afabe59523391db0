"""What a bundle keeps of a network so that the runtime can merge LoRAs into its packed weights."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from ait_diffusion.compile.graph.program import Program
from ait_diffusion.runtime.bundle.recipes import WeightRecipe

MIN_GAIN = 1e-2  # Times a smaller one, a weight can underflow fp16, and dividing does not bring it back.


def lora_targets(model: nn.Module) -> dict[str, list[int]]:
    """The shape of each parameter that a LoRA can change."""
    return {name: list(value.shape) for name, value in model.named_parameters()}


def _not_recoverable(recipe: WeightRecipe, parameters: Mapping[str, Tensor]) -> Iterator[str]:
    """The weights that `WeightRecipe.unpack` would not give back exactly enough."""
    if recipe.step == "multiply":
        weight, gains = recipe.args
        if gains.evaluate(parameters.__getitem__, "cpu").abs().min() < MIN_GAIN:
            yield from weight.parameters()
    for arg in recipe.args:
        if isinstance(arg, WeightRecipe):
            yield from _not_recoverable(arg, parameters)


def write_recipes(path: Path, programs: Mapping[str, Program], model: nn.Module, dtype: torch.dtype) -> None:
    parameters = dict(model.named_parameters())
    shapes = {name: parameter.shape for name, parameter in parameters.items()}
    targets = lora_targets(model)
    # The cofactors of norms and biases are whole weights, which the runtime unpacks if it ever needs them.
    matrices = {name for name, shape in targets.items() if len(shape) > 1}
    slices = []
    factors: set[str] = set()
    for module, program in programs.items():
        for weight, name in program.weights().items():
            stop = 0
            # Taken apart, so that a LoRA costs only the rows that it changes.
            for recipe in weight.args if weight.step == "stack" else [weight]:
                start, stop = stop, stop + recipe.shape(shapes)[0]
                if any(parameter in targets for parameter in recipe.parameters()):
                    slices.append([module, name, start, stop, recipe.to_json()])
                    factors.update(recipe.cofactors(matrices), _not_recoverable(recipe, parameters))
    described = {"shapes": shapes, "targets": list(targets), "pieces": slices}
    tensors = {name: parameters[name].to("cpu", dtype, copy=True).contiguous() for name in sorted(factors)}
    save_file(tensors, path, metadata={"recipes": json.dumps(described)})
