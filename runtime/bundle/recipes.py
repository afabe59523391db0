"""How each tensor of a bundle is made from a checkpoint's parameters.

A recipe is data, so the packing and folding chosen for one checkpoint replay on any other of the
same architecture. Convolution weights are [out, height, width, in]; linear weights are [out, in].
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# Nearest 2x upsampling and a 3-tap filter equal 2 taps on the small input. These are the 2 taps, as
# sums of the 3, for even outputs, odd outputs, and the last output of an odd size.
UPSAMPLE_PHASES = (((1, 0, 0), (0, 1, 1)), ((1, 1, 0), (0, 0, 1)), ((1, 0, 0), (0, 1, 0)))


def _upsample_taps(weight: Tensor, phases: int) -> Tensor:
    sums = weight.new_tensor(UPSAMPLE_PHASES[:phases])
    return torch.einsum("pay,qbx,nyxc->pqnabc", sums, sums, weight)


# Every other step must be linear in all its tensors at once, which the LoRA swap relies on.
BILINEAR_STEPS = ("multiply", "matmul")
STEPS: dict[str, Callable[..., Tensor]] = {
    "channels_last": lambda weight: weight.permute(0, 2, 3, 1),
    "matrix": lambda weight: weight.flatten(1),
    "rows": lambda weight, start, stop: weight[start:stop],
    "columns": lambda weight, start, stop: weight[:, start:stop],
    "stack": lambda *weights: torch.cat(weights),
    "add": torch.add,
    "multiply": torch.mul,
    "matmul": torch.matmul,
    "upsample_taps": _upsample_taps,
    "phases": lambda weight, *phases: torch.cat([weight[phase // 3, phase % 3] for phase in phases]),
    "as_filter": lambda weight: weight[:, None, None],
    "pad": lambda weight, *padding: torch.nn.functional.pad(weight, padding),
}


@dataclass(frozen=True)
class WeightRecipe:
    """A parameter (`step` is "parameter", `args` its name), zeros, or one of STEPS applied to `args`."""

    step: str
    args: tuple[Any, ...]

    @classmethod
    def of(cls, step: str, *args: Any) -> "WeightRecipe":
        return cls(step, args)

    def evaluate(self, parameter: Callable[[str], Tensor], device: torch.device | str) -> Tensor:
        """The tensor in fp32, given a function that reads a checkpoint parameter by name."""
        if self.step == "parameter":
            return parameter(*self.args).to(device).float()
        if self.step == "zeros":
            return torch.zeros(self.args, device=device)
        args = [
            arg.evaluate(parameter, device) if isinstance(arg, WeightRecipe) else arg for arg in self.args
        ]
        return STEPS[self.step](*args)

    def parameters(self) -> Iterator[str]:
        if self.step == "parameter":
            yield self.args[0]
        for arg in self.args:
            if isinstance(arg, WeightRecipe):
                yield from arg.parameters()

    def to_json(self) -> list[Any]:
        return [self.step, *(arg.to_json() if isinstance(arg, WeightRecipe) else arg for arg in self.args)]

    @classmethod
    def from_json(cls, items: list[Any]) -> "WeightRecipe":
        return cls(items[0], tuple(cls.from_json(x) if isinstance(x, list) else x for x in items[1:]))
