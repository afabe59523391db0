"""Plain LoRAs carried through a weight's recipe as their two factors, so that no whole matrix is made.

That leaves one GEMM of low rank for each weight. Evaluating the recipe instead repeats its products of whole
matrices, which takes a CPU seconds.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from ait_diffusion.runtime.adapters.lora_kinds import Tensors, Update
from ait_diffusion.runtime.bundle.recipes import WeightRecipe

Terms = Mapping[str, list[tuple[Update, Tensors, float]]]  # By parameter, each with its LoRA's strength.
Factors = list[tuple[Tensor, Tensor]]  # The change is the sum of `up @ down`.


class NotLowRank(Exception):
    pass


def low_rank_change(recipe: WeightRecipe, terms: Terms, value: Callable[[WeightRecipe], Tensor]) -> Factors:
    """How `terms` change the matrix that `recipe` makes. `value` evaluates a cofactor without them."""
    if terms.keys().isdisjoint(recipe.parameters()):
        return []
    if recipe.step == "parameter":
        return [_factors(*term) for term in terms[recipe.args[0]]]
    if recipe.step in ("matrix", "add"):
        return [pair for arg in recipe.args for pair in low_rank_change(arg, terms, value)]
    if recipe.step == "multiply" and terms.keys().isdisjoint(recipe.args[1].parameters()):
        gains = value(recipe.args[1])
        return [(up, down * gains) for up, down in low_rank_change(recipe.args[0], terms, value)]
    if recipe.step != "matmul":
        raise NotLowRank
    # (A + dA)(B + dB) - AB = dA B + (A + dA) dB, where B may be a vector.
    left, right = (low_rank_change(arg, terms, value) for arg in recipe.args)
    factors = [(up, (down @ value(recipe.args[1])).view(len(down), -1)) for up, down in left]
    for up, down in right:
        factors.append((sum((a @ (b @ up) for a, b in left), value(recipe.args[0]) @ up), down))
    return factors


def add_change(original: Tensor, factors: Factors, out: Tensor) -> None:
    """In fp32, and rounded once."""
    ups, downs = zip(*factors, strict=True)
    operands = original.view(len(original), -1).float(), torch.cat(ups, 1), torch.cat(downs)
    if out.dtype == torch.float32:
        torch.addmm(*operands, out=out.view(len(out), -1))
    else:
        out.copy_(torch.addmm(*operands).view_as(out))


def _factors(update: Update, tensors: Tensors, strength: float) -> tuple[Tensor, Tensor]:
    if tensors.keys() != {"up", "down"}:
        raise NotLowRank
    return tensors["up"].flatten(1) * (strength * update.scale), tensors["down"].flatten(1)
