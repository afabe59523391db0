"""Our Triton launches as nodes of an exported graph, which AOTInductor compiles into the `.so`.

`torch.library.wrap_triton` cannot pass tensor descriptors, and traces each launch several times to turn
its writes into results and back. So a launch is an operator that returns its output, with its own lowering.
"""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, cast
from unittest.mock import patch

import sympy
import torch
import triton
from torch import Tensor
from torch._higher_order_ops import triton_kernel_wrap as wrap
from torch._inductor import cpp_builder, ir, lowering
from torch._inductor.codegen.cpp_utils import cexpr
from torch._inductor.codegen.cpp_wrapper_gpu import CppWrapperGpu
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.virtualized import V

from ait_diffusion.compile.kernels.launch import OUTPUTS, Launch
from ait_diffusion.compile.kernels.tiles import Tiled, plain


@cache
def _configured(kernel: Any, label: str, warps: int, stages: int) -> Any:
    """`kernel` with one configuration, under a name that tells a profiler's reader what it computes."""
    named = copy.copy(kernel)
    named.__name__ = f"{kernel.__name__}__{label}"
    named._unsafe_update_src(kernel.src.replace(f"def {kernel.__name__}(", f"def {named.__name__}("))
    named.fn = type(kernel.fn)(kernel.fn.__code__, kernel.fn.__globals__, named.__name__)
    return triton.autotune([triton.Config({}, num_warps=warps, num_stages=stages)], key=[])(named)


_OPERATORS = torch.library.Library("ait_diffusion", "FRAGMENT")
_OPERATORS.define("launch(int number, Tensor[] tensors, SymInt[] sizes, SymInt[] shape) -> Tensor")
_traced: list[tuple[Launch, str]] = []


def _inputs(launch: Launch) -> dict[str, Tensor]:
    tensors = {name: plain(value) for name, value in launch.args.items() if name not in OUTPUTS}
    return {name: value for name, value in tensors.items() if isinstance(value, Tensor)}


def _sizes(launch: Launch) -> dict[str, torch.SymInt]:
    return {name: value for name, value in launch.args.items() if isinstance(value, torch.SymInt)}


def embed(label: str, launch: Launch) -> Tensor:
    """Stands in for `launch.run()` while a graph is traced."""
    _traced.append((launch, label))
    sizes = [*(*launch.programs, 1, 1)[:3], *_sizes(launch).values()]
    return torch.ops.ait_diffusion.launch(
        len(_traced) - 1, list(_inputs(launch).values()), sizes, launch.out.shape
    )


@torch.library.register_fake("ait_diffusion::launch")
def _(number: int, tensors: list[Tensor], sizes: list[int], shape: list[int]) -> Tensor:
    return tensors[0].new_empty(shape, dtype=_traced[number][0].out.dtype)


@lowering.register_lowering(torch.ops.ait_diffusion.launch.default, type_promotion_kind=None)
def _lower(number: int, tensors: list[Any], sizes: list[Any], shape: list[Any]) -> Any:
    launch, label = _traced[number]
    out = lowering.empty_strided(shape, None, dtype=launch.out.dtype, device=tensors[0].get_device())
    args = launch.args | dict(zip(_sizes(launch), sizes[3:], strict=True))
    args |= {name: out for name in OUTPUTS if args.get(name) is not None}
    for name, tensor, node in zip(
        _inputs(launch), tensors, cast(Any, V.graph.current_node.args[1]), strict=True
    ):
        laid_out = ir.ExternKernel.require_exact_strides(tensor, node.meta["val"].stride())
        args[name] = laid_out if isinstance(laid_out, ir.TensorBox) else ir.TensorBox(laid_out)
    tiled = {name: value for name, value in launch.args.items() if isinstance(value, Tiled)}
    kernel = _configured(launch.kernel, label, launch.warps, launch.stages)
    ir.TMADescriptor._CACHE.clear()  # It would take descriptors of different boxes for the same.
    call = ir.UserDefinedTritonKernel(
        kernel_idx=wrap.kernel_side_table.add_kernel(kernel),
        grid=[sizes[:3]],
        tma_descriptor_metadata={name: ("stable", (value.kernel_block,)) for name, value in tiled.items()},
        kernel_args=args,
    )
    for name, value in tiled.items():
        call.kwargs[name].engine_box = value.engine_box
    return out


def _written(kernel: Any, args: dict[str, Any], _: Any) -> list[str]:
    return [name for name in OUTPUTS if args.get(name) is not None]


def _accessed(kernel: Any, args: dict[str, Any], _: Any) -> Any:
    from torch._inductor.dependencies import ReadWrites, StarDep
    from torch.utils._ordered_set import OrderedSet

    tensors = [name for name, value in args.items() if isinstance(value, ir.TensorBox)]
    reads, writes = (OrderedSet(map(StarDep, names)) for names in (tensors, _written(kernel, args, _)))
    return wrap.TensorAccesses(ReadWrites(reads, writes, OrderedSet()), can_fuse_epilogue=False)  # type: ignore[arg-type]


@contextmanager
def patched_inductor() -> Iterator[None]:
    """What Inductor has no setting for."""
    stock_flags = cpp_builder._get_optimization_cflags

    def portable_flags(*args: Any, **named: Any) -> tuple[list[str], list[str]]:
        compiler, linker = stock_flags(*args, **named)
        return [flag for flag in compiler if flag != "march=native"], linker

    stock_run = CachingAutotuner.run

    def save_without_running(kernel: Any, *args: Any, stream: Any, **named: Any) -> Any:
        if not kernel.custom_kernel:
            return stock_run(kernel, *args, stream=stream, **named)
        if not kernel.launchers:
            kernel.precompile()
        return kernel.save_gpu_kernel(stream, kernel.launchers[0])

    stock_descriptor: Any = CppWrapperGpu._generate_stable_tma_descriptor

    def descriptor_in_cpp(wrapper: Any, descriptor: Any) -> None:
        with (
            patch.object(sympy.Expr, "__format__", lambda n, _: str(n) if n.is_Atom else cexpr(n)),
            patch.object(descriptor, "block_shape", descriptor.engine_box),
        ):
            stock_descriptor(wrapper, descriptor)

    with ExitStack() as stack:
        # It writes a descriptor's sizes as Python, whose // starts a comment in C++.
        stack.enter_context(patch.object(CppWrapperGpu, "_generate_stable_tma_descriptor", descriptor_in_cpp))
        # Inductor runs each kernel once on made-up arguments, and cannot make up a descriptor of a view.
        stack.enter_context(patch.object(CachingAutotuner, "run", save_without_running))
        stack.enter_context(
            patch.object(CppWrapperGpu, "_generate_tma_descriptor_call", lambda *_, **__: "None")
        )
        stack.enter_context(patch.object(cpp_builder, "_get_optimization_cflags", portable_flags))
        # Inductor would run Triton's front end for each launch to learn which arguments it writes.
        for name, known in (("identify_mutated_tensors", _written), ("identify_accessed_tensors", _accessed)):
            if hasattr(wrap, name):
                stack.enter_context(patch.object(wrap, name, known))
        yield
