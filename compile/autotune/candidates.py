"""Every way to compute an op: the libraries' and ours."""

from dataclasses import dataclass
from importlib import import_module
from typing import Any, Protocol

import torch
from torch import Tensor

from ait_diffusion.compile import kernels
from ait_diffusion.compile.graph.ops import OPS, split_heads
from ait_diffusion.compile.internals import aten
from ait_diffusion.compile.kernels.launch import GpuSpec

KERNELS = {op: import_module(f"{kernels.__name__}.{name}") for op, name in kernels.TUNED_OPS.items()}


class Candidate(Protocol):
    """Takes the arguments of its op. Its `repr` identifies it."""

    @property
    def kind(self) -> str: ...

    def __call__(self, *args: Any, **named: Any) -> Tensor: ...


@dataclass(frozen=True)
class LibraryKernel:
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
        y = aten.attention(self.name, [split_heads(x, heads) for x in (q, k, v)], scale, causal)
        return y.transpose(1, 2).reshape(q.shape)


def candidates(op: str, gpu: GpuSpec, args: dict[str, Any]) -> list[Candidate]:
    """The libraries' first. Only the shapes of `args` matter."""
    x = args["sources"][0] if op == "group_norm" else args["q" if op == "attention" else "x"]
    if x.dtype not in (torch.float16, torch.bfloat16):
        return [LibraryKernel(op)]
    library: list[Candidate] = [LibraryKernel(op)]
    if op == "attention" and x.shape[-1] // args["heads"] % 8 == 0:
        library = [LibraryAttention(name) for name in ("efficient", "flash", "cudnn")]
    return list(dict.fromkeys([*library, *KERNELS[op].candidates(gpu, **args)]))
