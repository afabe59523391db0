"""Every way to compute an op: the libraries' and ours."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from ait_diffusion.compile.graph.ops import OPS, split_heads
from ait_diffusion.compile.kernels import attention, group_norm, layer_norm, product
from ait_diffusion.compile.kernels.launch import Gpu

KERNELS: dict[str, Any] = {
    "attention": attention,
    "conv": product,
    "group_norm": group_norm,
    "layer_norm": layer_norm,
    "linear": product,
    "upsample_conv": product,
}


class Candidate(Protocol):
    """Takes the arguments of its op. Its `repr` identifies it."""

    @property
    def kind(self) -> str: ...

    def __call__(self, *args: Any, **named: Any) -> Tensor: ...


@dataclass(frozen=True)
class Reference:
    """cuBLAS, cuDNN and, in a build, what Inductor generates around them."""

    op: str

    kind = "library"

    def __call__(self, **args: Any) -> Tensor:
        return OPS[self.op](**args)


@dataclass(frozen=True)
class LibraryAttention:
    """One named kernel of PyTorch's, so that a build runs the one that was timed."""

    name: str

    kind = "library"

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, heads: int, scale: float, causal: bool = False
    ) -> Tensor:
        kernel = getattr(torch.ops.aten, f"_scaled_dot_product_{self.name}_attention")
        no_bias = () if self.name == "flash" else (None, False)
        y = kernel(*(split_heads(x, heads) for x in (q, k, v)), *no_bias, is_causal=causal, scale=scale)[0]
        return y.transpose(1, 2).reshape(q.shape)


def candidates(op: str, gpu: Gpu, args: dict[str, Any]) -> list[Candidate]:
    """The libraries' first. Only the shapes of `args` matter."""
    x = args["q"] if op == "attention" else args["sources"][0] if op == "group_norm" else args["x"]
    if gpu.capability < 80 or x.element_size() != 2:
        return [Reference(op)]
    library: list[Candidate] = [Reference(op)]
    if op == "attention" and x.shape[-1] // args["heads"] % 8 == 0:
        library = [LibraryAttention(name) for name in ("efficient", "flash", "cudnn")]
    return list(dict.fromkeys([*library, *KERNELS[op].candidates(gpu, **args)]))
