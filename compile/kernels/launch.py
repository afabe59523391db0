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
from ait_diffusion.compile.kernels.tma import TmaTensor, unwrap


@dataclass(frozen=True)
class GpuSpec:
    capability: int  # 90 for an H100.
    num_sms: int
    shared_memory: int  # Bytes that one thread block may have.

    @property
    def has_tma(self) -> bool:
        return self.capability >= 90

    @property
    def has_pdl(self) -> bool:
        """Programmatic dependent launch, with which a kernel starts while the one before it still runs."""
        return self.capability >= 90


# The one tensor that a kernel writes, and a second TMA descriptor of it with another box.
OUTPUTS = ("out_ptr", "out_tail_ptr")


@dataclass(frozen=True)
class Launch:
    """A kernel writes only its OUTPUTS, and its name starts with `cuda_graph.PDL_KERNEL_PREFIX`."""

    kernel: Any
    grid: tuple[Any, ...]
    num_warps: int
    num_stages: int
    args: dict[str, Any]

    def arguments(self) -> dict[str, Any]:
        descriptors = {
            name: value.descriptor() for name, value in self.args.items() if isinstance(value, TmaTensor)
        }
        return self.args | descriptors | {"num_warps": self.num_warps, "num_stages": self.num_stages}

    @property
    def out(self) -> Tensor:
        return unwrap(self.args["out_ptr"])

    def run(self) -> Tensor:
        triton_jit.run_kernel(self.kernel, self.grid, self.arguments())
        return self.out


_launcher: ContextVar[Callable[[Launch], Tensor]] = ContextVar("launcher", default=Launch.run)


def launch(kernel: Any, grid: tuple[Any, ...], *, num_warps: int, num_stages: int = 1, **args: Any) -> Tensor:
    """Use the result in place of `args["out_ptr"]`: a tracer returns another tensor."""
    return _launcher.get()(Launch(kernel, grid, num_warps, num_stages, args))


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

    def append(launch: Launch) -> Tensor:
        launches.append(launch)
        return launch.out

    with launching_with(append):
        function(**args)
    return launches


def ceil_div(size: Any, block: int) -> Any:
    """`triton.cdiv`, for symbolic sizes too."""
    return (size + block - 1) // block


@triton.jit
def pdl_wait(USE_PDL: tl.constexpr):
    """Every program calls this before it touches global memory: the previous kernel may still be running."""
    if USE_PDL:
        gdc_wait()
        gdc_launch_dependents()
