"""Our Triton launches as nodes of an exported graph, which AOTInductor compiles into the `.so`.

`torch.library.wrap_triton` cannot pass tensor descriptors, and traces each launch several times to turn
its writes into results and back. So a launch is an operator that returns its output, with its own lowering.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from types import SimpleNamespace
from typing import Any, cast

import sympy
import torch
import triton
from torch import Tensor
from torch._higher_order_ops import triton_kernel_wrap as wrap
from torch._inductor import ir, lowering
from torch._inductor.codegen.cpp_utils import cexpr
from torch._inductor.codegen.cpp_wrapper_gpu import CppWrapperGpu, DeferredTritonCallWrapper
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.dependencies import ReadWrites, StarDep
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.virtualized import V
from torch.utils._ordered_set import OrderedSet
from triton.tools.tensor_descriptor import TensorDescriptor

from ait_diffusion.compile.internals.inductor import lowered_by
from ait_diffusion.compile.internals.triton_jit import renamed
from ait_diffusion.compile.kernels.launch import OUTPUTS, Launch
from ait_diffusion.compile.kernels.tma import TmaTensor, unwrap
from ait_diffusion.runtime.utils.patching import patched

_traced: list[tuple[Launch, str]] = []  # A node holds its launch's index in this list.


@contextmanager
def lowering_launches() -> Iterator[Callable[[str, Launch], Tensor]]:
    """Yield a replacement for `launch.run()`, for graphs that are exported and compiled inside the block."""
    with ExitStack() as stack:
        stack.callback(_traced.clear)
        stack.enter_context(lowered_by(_launch_operator(), _lower))
        for owner, name, replacement in _patches():
            stack.enter_context(patched(owner, name, replacement))
        yield _trace_launch


@cache
def _launch_operator() -> Any:
    name = "ait_diffusion::launch"
    torch.library.define(name, "(int number, Tensor[] tensors, SymInt[] sizes, SymInt[] shape) -> Tensor")

    @torch.library.register_fake(name)
    def _(number: int, tensors: list[Tensor], sizes: list[int], shape: list[int]) -> Tensor:
        return tensors[0].new_empty(shape, dtype=_traced[number][0].out.dtype)

    return torch.ops.ait_diffusion.launch.default


def _inputs(launch: Launch) -> dict[str, Tensor]:
    tensors = {name: unwrap(value) for name, value in launch.args.items() if name not in OUTPUTS}
    return {name: value for name, value in tensors.items() if isinstance(value, Tensor)}


def _sizes(launch: Launch) -> dict[str, torch.SymInt]:
    return {name: value for name, value in launch.args.items() if isinstance(value, torch.SymInt)}


def _trace_launch(label: str, launch: Launch) -> Tensor:
    _traced.append((launch, label))
    sizes = [*(*launch.grid, 1, 1)[:3], *_sizes(launch).values()]
    return _launch_operator()(len(_traced) - 1, list(_inputs(launch).values()), sizes, launch.out.shape)


@cache
def _configured(kernel: Any, label: str, num_warps: int, num_stages: int) -> Any:
    """`kernel` with one configuration, under a name that tells a profiler's reader what it computes."""
    config = triton.Config({}, num_warps=num_warps, num_stages=num_stages)
    return triton.autotune([config], key=[])(renamed(kernel, f"{kernel.__name__}__{label}"))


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
    tma_tensors = {name: value for name, value in launch.args.items() if isinstance(value, TmaTensor)}
    kernel = _configured(launch.kernel, label, launch.num_warps, launch.num_stages)
    settings: dict[str, Any] = {
        "kernel_idx": wrap.kernel_side_table.add_kernel(kernel),
        "grid": [sizes[:3]],
        "tma_descriptor_metadata": {name: _descriptor_metadata(value) for name, value in tma_tensors.items()},
        "kernel_args": args,
    }
    if "launch_kwargs" in inspect.signature(ir.UserDefinedTritonKernel).parameters:  # From torch 2.14 on.
        settings["launch_kwargs"] = ()
    ir.TMADescriptor._CACHE.clear()  # It would take descriptors of different boxes for the same.
    call = ir.UserDefinedTritonKernel(**settings)
    for name, value in tma_tensors.items():
        call.kwargs[name].tma_box = value.tma_box
    return out


def _descriptor_metadata(tensor: TmaTensor) -> Any:
    create: Any = wrap.create_tma_stable_metadata
    if "descriptor_class" in inspect.signature(create).parameters:  # From torch 2.16 on.
        return create(tensor.block_shape, TensorDescriptor.__module__, TensorDescriptor.__name__)
    return create(tensor.block_shape)


def _written(kernel: Any, args: dict[str, Any], _: Any) -> list[str]:
    return [name for name in OUTPUTS if args.get(name) is not None]


def _accessed(kernel: Any, args: dict[str, Any], _: Any) -> Any:
    tensors = [name for name, value in args.items() if isinstance(value, ir.TensorBox)]
    reads, writes = (OrderedSet(map(StarDep, names)) for names in (tensors, _written(kernel, args, _)))
    return wrap.TensorAccesses(ReadWrites(reads, writes, OrderedSet()), can_fuse_epilogue=False)  # type: ignore[arg-type]


def _patches() -> Iterator[tuple[object, str, Callable[..., Any]]]:
    """What Inductor has no setting for: the owner of each function, its name, and what replaces it."""
    original_run = CachingAutotuner.run

    def save_without_running(kernel: Any, *args: Any, stream: Any, **named: Any) -> Any:
        if not kernel.custom_kernel:
            return original_run(kernel, *args, stream=stream, **named)
        if not kernel.launchers:
            kernel.precompile()
        return kernel.save_gpu_kernel(stream, kernel.launchers[0])

    # Inductor runs each kernel once on made-up arguments, and cannot make up a descriptor of a view.
    yield CachingAutotuner, "run", save_without_running
    yield PythonWrapperCodegen, "_generate_tma_descriptor_call", lambda *_, **__: "None"

    # It would run Triton's front end for each launch to learn which arguments it writes.
    if hasattr(wrap, "identify_accessed_tensors"):  # From torch 2.12 on.
        yield wrap, "identify_accessed_tensors", _accessed
    else:
        yield wrap, "identify_mutated_tensors", _written

    original_descriptor: Any = CppWrapperGpu._generate_stable_tma_descriptor

    def descriptor_in_cpp(wrapper: Any, descriptor: Any) -> None:
        with (
            # Inductor formats sizes as Python, whose // starts a comment in C++.
            patched(sympy.Expr, "__format__", lambda n, _: str(n) if n.is_Atom else cexpr(n)),
            patched(descriptor, "block_shape", descriptor.tma_box),
        ):
            original_descriptor(wrapper, descriptor)

    yield CppWrapperGpu, "_generate_stable_tma_descriptor", descriptor_in_cpp

    # From torch 2.15 on, a launch overwrites that box with the one that the kernel was compiled for.
    if original_encoding := getattr(DeferredTritonCallWrapper, "_generate_tma_descriptor_initializers", None):

        def encode_keeping_box(wrapper: Any, code: Any, *args: Any) -> None:
            lines: list[str] = []
            original_encoding(wrapper, SimpleNamespace(writeline=lines.append), *args)
            code.writelines([line for line in lines if ".block_shape[" not in line])

        yield DeferredTritonCallWrapper, "_generate_tma_descriptor_initializers", encode_keeping_box
