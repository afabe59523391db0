"""How each tensor of a bundle is made from a checkpoint's parameters.

A recipe is data, so the packing and folding chosen for one checkpoint replay on any other of the
same architecture. Convolution weights are [out, height, width, in]; linear weights are [out, in].
"""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# Nearest 2x upsampling and a 3-tap filter equal 2 taps on the small input. These are the 2 taps, as
# sums of the 3, for even outputs, odd outputs, and the last output of an odd size.
UPSAMPLE_PHASES = (((1, 0, 0), (0, 1, 1)), ((1, 1, 0), (0, 0, 1)), ((1, 0, 0), (0, 1, 0)))

# The 3 taps again, as sums of the even phase's 2 and the odd phase's 2.
_UPSAMPLE_INVERSE = (((1, 0), (0, 0)), ((0, 1), (0, -1)), ((0, 0), (0, 1)))
_EVEN_AND_ODD_PHASES = (0, 1, 3, 4)


def _upsample_taps(weight: Tensor, phases: int) -> Tensor:
    sums = weight.new_tensor(UPSAMPLE_PHASES[:phases])
    return torch.einsum("pay,qbx,nyxc->pqnabc", sums, sums, weight)


def _undo_upsample_taps(taps: Tensor) -> Tensor:
    undo = taps.new_tensor(_UPSAMPLE_INVERSE)
    return torch.einsum("ypa,xqb,pqnabc->nyxc", undo, undo, taps[:2, :2])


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

    def shape(self, shapes: Mapping[str, Sequence[int]]) -> torch.Size:
        """Given those of the parameters."""
        return self.evaluate(lambda name: torch.empty(shapes[name], device="meta"), "meta").shape

    def cofactors(self, changed: Container[str]) -> Iterator[str]:
        """The parameters that are multiplied by a `changed` one. No others affect how the result changes."""
        if self.step in BILINEAR_STEPS:
            for one, other in (self.args, self.args[::-1]):
                if any(name in changed for name in one.parameters()):
                    yield from other.parameters()
        for arg in self.args:
            if isinstance(arg, WeightRecipe):
                yield from arg.cofactors(changed)

    def unpack(
        self, value: Tensor, shapes: Mapping[str, Sequence[int]], parameter: Callable[[str], Tensor]
    ) -> Iterator[tuple[str, int, Tensor]]:
        """Undo `evaluate` where that is possible: each parameter's name, first column and values.

        `parameter` is asked only for the gains that a weight was multiplied by.
        """
        if self.step == "parameter":
            yield self.args[0], 0, value
            return
        if self.step == "stack":
            parts = value.split([arg.shape(shapes)[0] for arg in self.args])
            for arg, part in zip(self.args, parts, strict=True):
                yield from arg.unpack(part, shapes, parameter)
            return
        first_column = 0
        match self.step, self.args[1:]:
            case "matrix", _:
                pass
            case "columns", (start, _):
                first_column = start
            case "channels_last", _:
                value = value.permute(0, 3, 1, 2)
            case "as_filter", _:
                value = value[:, 0, 0]
            case "pad", padding:
                value = torch.nn.functional.pad(value, [-size for size in padding])
            case "multiply", (gains,):
                value = (value / gains.evaluate(parameter, value.device)).nan_to_num(0, 0, 0)
            case "upsample_taps", _:
                value = _undo_upsample_taps(value)
            case "phases", phases if phases == _EVEN_AND_ODD_PHASES:
                value = value.unflatten(0, (2, 2, -1))
            case _:
                return
        for name, column, values in self.args[0].unpack(value, shapes, parameter):
            yield name, first_column + column, values

    def to_json(self) -> list[Any]:
        return [self.step, *(arg.to_json() if isinstance(arg, WeightRecipe) else arg for arg in self.args)]

    @classmethod
    def from_json(cls, items: list[Any]) -> "WeightRecipe":
        return cls(items[0], tuple(cls.from_json(x) if isinstance(x, list) else x for x in items[1:]))
