"""A diffusers network's method, run by OpenVINO on the CPU with static shapes, in fp32."""

import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ait_diffusion.compile.internals.pytree import tree_flatten, tree_unflatten

# It would take bf16 if it could.
SETTINGS = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}


class _Traceable(nn.Module):
    """One call of a method, as a function from its tensors to its tensors."""

    def __init__(self, network: nn.Module, method: Callable[..., Any], arguments: Any) -> None:
        super().__init__()
        self.network, self.method = network, method
        self.leaves, self.structure = tree_flatten(arguments)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        given = iter(tensors)
        leaves = [next(given) if isinstance(leaf, Tensor) else leaf for leaf in self.leaves]
        args, named = tree_unflatten(leaves, self.structure)
        outputs, self.output_structure = tree_flatten(self.method(*args, **named))
        return tuple(outputs)


def with_openvino(network: nn.Module, method: Callable[..., Any]) -> Callable[..., Any]:
    """`method`, converted at its first call with each set of shapes and settings."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # Without it, nothing is sent.
    import openvino

    converted: dict[str, tuple[Any, Any]] = {}

    def call(*args: Any, **named: Any) -> Any:
        leaves, _ = tree_flatten((args, named))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        key = repr([leaf.shape if isinstance(leaf, Tensor) else leaf for leaf in leaves])
        if key not in converted:
            module = _Traceable(network, method, (args, named)).eval()
            with warnings.catch_warnings(action="ignore", category=torch.jit.TracerWarning):
                traced = torch.jit.trace(module, tuple(tensors), check_trace=False)
            shapes = [openvino.PartialShape(list(tensor.shape)) for tensor in tensors]
            model = openvino.convert_model(traced, example_input=tuple(tensors), input=shapes)
            converted[key] = openvino.Core().compile_model(model, "CPU", SETTINGS), module.output_structure
        compiled, output_structure = converted[key]
        outputs = compiled([tensor.contiguous().numpy() for tensor in tensors]).values()
        return tree_unflatten([torch.from_numpy(output) for output in outputs], output_structure)

    return call
