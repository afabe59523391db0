"""torch.export of a reference module, with its timestep sinusoid kept as one op."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ait_diffusion.compile.graph import ops

Forward = Callable[..., dict[str, Tensor]]


@torch.library.custom_op("ait_diffusion::sinusoid", mutates_args=())
def _sinusoid(x: Tensor, size: int, flip: bool, shift: float) -> Tensor:
    return ops.sinusoid(x, size, flip, shift, torch.float32)


@_sinusoid.register_fake
def _(x: Tensor, size: int, flip: bool, shift: float) -> Tensor:
    return x.new_empty(x.shape[0], size, dtype=torch.float32)


class _Sinusoid(nn.Module):
    def __init__(self, original: Any) -> None:
        super().__init__()
        self.settings = original.num_channels, original.flip_sin_to_cos, original.downscale_freq_shift

    def forward(self, x: Tensor) -> Tensor:
        return _sinusoid(x, *self.settings)


class _Caller(nn.Module):
    def __init__(self, model: nn.Module, call: Forward) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        return self.call(self.model, **inputs)


def export(
    meta_model: nn.Module, call: Forward, inputs: Mapping[str, Tensor]
) -> torch.export.ExportedProgram:
    """Trace `call(meta_model, **inputs)` on the meta device. `meta_model` is used up."""
    from diffusers.models.embeddings import Timesteps

    for name, child in list(meta_model.named_modules()):
        if isinstance(child, Timesteps):
            meta_model.set_submodule(name, _Sinusoid(child))
    with torch.no_grad():
        program = torch.export.export(_Caller(meta_model, call), (dict(inputs),), strict=False)
    for node in list(program.graph.nodes):  # They would keep alive what only an unused output needs.
        if getattr(node.target, "__name__", "").startswith("_assert"):
            program.graph.erase_node(node)
    program.graph.eliminate_dead_code()
    return program
