"""Every way to compute an op: the libraries' and ours."""

from dataclasses import dataclass
from importlib import import_module
from typing import Any, Protocol

from torch import Tensor

from ait_diffusion.compile.graph.ops import OPS, split_heads
from ait_diffusion.compile.internals import aten
from ait_diffusion.compile.kernels import TUNED_OPS
from ait_diffusion.compile.kernels.launch import Gpu

KERNELS = {op: import_module(f"{__package__}.{name}") for op, name in TUNED_OPS.items()}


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
        y = aten.attention(self.name, [split_heads(x, heads) for x in (q, k, v)], scale, causal)
        return y.transpose(1, 2).reshape(q.shape)


def candidates(op: str, gpu: Gpu, args: dict[str, Any]) -> list[Candidate]:
    """The libraries' first. Only the shapes of `args` matter."""
    x = args["q"] if op == "attention" else args["sources"][0] if op == "group_norm" else args["x"]
    if x.element_size() != 2:
        return [Reference(op)]
    library: list[Candidate] = [Reference(op)]
    if op == "attention" and x.shape[-1] // args["heads"] % 8 == 0:
        library = [LibraryAttention(name) for name in ("efficient", "flash", "cudnn")]
    return list(dict.fromkeys([*library, *KERNELS[op].candidates(gpu, **args)]))
