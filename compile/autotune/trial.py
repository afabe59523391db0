"""Candidates for one op at one shape: whether each is right, and how long it takes. It needs no Triton."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ait_diffusion.compile.autotune.timer import GraphTimer
from ait_diffusion.compile.graph.ops import OPS
from ait_diffusion.compile.graph.program import map_leaves
from ait_diffusion.compile.graph.signatures import WEIGHT_ARGUMENTS, OpSignature
from ait_diffusion.compile.verify.reference import exact_fp32

CALLS = 8  # Per timed graph.


class _PoisonedOutputs(TorchFunctionMode):
    """Fills `new_empty` with NaN. Recycled memory may still hold the last candidate's right answer."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function is Tensor.new_empty and result.is_floating_point():
            result.fill_(torch.nan)
        return result


def _each_tensor(function: Any, args: dict[str, Any]) -> dict[str, Any]:
    return map_leaves(lambda value: function(value) if isinstance(value, Tensor) else value, args)


class Trial:
    def __init__(
        self, signature: OpSignature, device: torch.device | str, args: dict[str, Any] | None = None
    ) -> None:
        self.args = args or signature.example(device)
        with exact_fp32():
            self.expected = OPS[signature.op](**_each_tensor(Tensor.float, self.args))
        self._norms = torch.stack([self.expected.norm(), self.expected.abs().max()])
        self._copies: list[dict[str, Any]] = []

    def matches(self, candidate: Callable[..., Tensor]) -> bool:
        """Within a few roundings of the reference in fp32, overall and in every element."""
        with _PoisonedOutputs():
            found = candidate(**self.args)
        if found.shape != self.expected.shape:
            return False
        difference = found.float() - self.expected
        overall, worst = (torch.stack([difference.norm(), difference.abs().max()]) / self._norms).tolist()
        eps = torch.finfo(found.dtype).eps
        return overall <= eps and worst <= 4 * eps

    def seconds(self, candidate: Callable[..., Tensor], timer: GraphTimer) -> float:
        """As in a real step: replayed from a graph, with activations in the L2 cache and weights not."""
        weights = {name: value for name, value in self.args.items() if name in WEIGHT_ARGUMENTS}
        self._copies = self._copies or [self.args | _each_tensor(Tensor.clone, weights) for _ in range(CALLS)]

        def run() -> None:
            for args in self._copies:
                candidate(**args)

        return timer.seconds(run) / CALLS
