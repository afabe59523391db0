"""How kernels are launched: directly, or into whatever is tracing or compiling them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ait_diffusion.compile.internals import triton_jit
from ait_diffusion.compile.kernels.tiles import Tiled, plain


@dataclass(frozen=True)
class Gpu:
    capability: int  # 90 for an H100.
    processors: int
    shared_memory: int  # Bytes that one block may have.

    @property
    def hopper(self) -> bool:
        """Whether it has the tensor copy engine and dependent launch, as later GPUs do too."""
        return self.capability >= 90


OUTPUTS = ("out", "out2")  # The one tensor that a kernel writes, and the same in blocks of another size.


@dataclass(frozen=True)
class Launch:
    """A kernel writes only its OUTPUTS. Its name starts with `runtime.cuda_graph.OVERLAP_MARK`."""

    kernel: Any
    programs: tuple[Any, ...]
    warps: int
    stages: int
    args: dict[str, Any]

    def arguments(self) -> dict[str, Any]:
        described = {
            name: value.descriptor() for name, value in self.args.items() if isinstance(value, Tiled)
        }
        return self.args | described | {"num_warps": self.warps, "num_stages": self.stages}

    @property
    def out(self) -> Tensor:
        return plain(self.args["out"])

    def run(self) -> Tensor:
        triton_jit.run_kernel(self.kernel, self.programs, self.arguments())
        return self.out


_launcher: ContextVar[Callable[[Launch], Tensor]] = ContextVar("launcher", default=Launch.run)


def launch(kernel: Any, programs: tuple[Any, ...], warps: int, stages: int, /, **args: Any) -> Tensor:
    """The result, to be used in place of `args["out"]`: a tracer returns another tensor."""
    return _launcher.get()(Launch(kernel, programs, warps, stages, args))


@contextmanager
def launching_with(launcher: Callable[[Launch], Tensor]) -> Iterator[None]:
    token = _launcher.set(launcher)
    try:
        yield
    finally:
        _launcher.reset(token)


def record(function: Callable[..., object], **args: Any) -> list[Launch]:
    """The launches that `function(**args)` would make."""
    launches: list[Launch] = []

    def note(launch: Launch) -> Tensor:
        launches.append(launch)
        return launch.out

    with launching_with(note):
        function(**args)
    return launches


def ceil_div(size: Any, block: int) -> Any:
    """For symbolic sizes too."""
    return (size + block - 1) // block


@triton.jit
def await_inputs(HOPPER: tl.constexpr):
    """Every program calls this before it touches memory: the kernel before it may still be running."""
    if HOPPER:
        gdc_wait()
        gdc_launch_dependents()
