"""AOTInductor's entry point, and the changes to Inductor that need no Triton."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import sympy
import torch
from torch._inductor import cpp_builder, ir, lowering, mkldnn_ir
from torch._inductor.codegen import cpp
from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu

from ait_diffusion.runtime.utils.patching import patched


def aot_compile(graph: torch.fx.GraphModule, args: tuple[Any, ...], options: dict[str, Any]) -> str:
    """The path of the `.so`. The public entry point writes an archive around it instead."""
    with declaring_every_array(), reading_off_strides(), without_input_checks(), ExitStack() as stack:
        # A function for each CPU loop. One for all loops between two library calls holds all their buffers.
        stack.enter_context(patched(cpp.CppScheduling, "MAX_FUSED_KERNEL_ARGS_NUM", 0))
        if torch.backends.mkldnn.is_available():
            stack.enter_context(lowered_by(torch.ops.mkldnn._linear_pointwise.default, _lower_onednn_linear))
            stack.enter_context(trusting_onednn_strides())
        return str(torch._inductor.aot_compile(graph, args, options=options))


@contextmanager
def declaring_every_array() -> Iterator[None]:
    """Up to torch 2.14, Inductor remembers where it declared an array of sizes by the `id` of a short-lived
    object. Python reuses such ids, so now and then the C++ names an array that is not in scope.
    """
    original = CppWrapperCpu.codegen_int_array_var
    alive: dict[Any, Any] = {}

    def declare(wrapper: Any, array: str, writeline: Any, *args: Any, **named: Any) -> str:
        return original(wrapper, array, alive.setdefault(writeline, writeline), *args, **named)

    with patched(CppWrapperCpu, "codegen_int_array_var", declare):
        yield


@contextmanager
def reading_off_strides() -> Iterator[None]:
    """Inductor finds each stride of a CPU loop with `sympy.simplify`, which is most of its time on a UNet.

    Nearly every index is linear in the loop's variable, and then the stride is its coefficient.
    """
    original = cpp.stride_at_vec_range

    def stride(index: sympy.Expr, variable: sympy.Symbol, *args: Any) -> sympy.Expr:
        terms = [term / variable for term in sympy.Add.make_args(index) if term.has(variable)]
        is_linear = not any(term.has(variable) for term in terms)
        return sympy.Add(*terms) if is_linear else original(index, variable, *args)

    with patched(cpp, "stride_at_vec_range", stride):
        yield


@contextmanager
def without_input_checks() -> Iterator[None]:
    """They run only under a debugging variable, and with weights as inputs they are half of the host code."""

    def generate(wrapper: Any) -> None:
        wrapper.prefix.splice(
            """
            static bool _check_aoti_runtime_check_inputs_env() { return false; }
            static void __check_inputs_outputs(AtenTensorHandle*, AtenTensorHandle*) {}
            """
        )

    with patched(CppWrapperCpu, "generate_input_output_runtime_checks", generate):
        yield


def _lower_onednn_linear(*args: Any) -> Any:
    """Inductor's own lowering of this operator takes only constant weights, and ours are inputs."""
    return ir.TensorBox.create(mkldnn_ir.LinearUnary.create(*args))


@contextmanager
def trusting_onednn_strides() -> Iterator[None]:
    """Our inputs are channels-last already. Proving that of sizes with nested divisions crashes Inductor."""
    original = mkldnn_ir._prepare_convolution_fusion_create
    trusting = SimpleNamespace(require_stride_order=lambda x, _: ir.ExternKernel.realize_input(x))

    def prepare(_: type, *args: Any, **named: Any) -> Any:
        return original(trusting, *args, **named)

    with patched(mkldnn_ir, "_prepare_convolution_fusion_create", prepare):
        yield


@contextmanager
def lowered_by(operator: Any, lower: Callable[..., Any]) -> Iterator[None]:
    original = lowering.lowerings.get(operator)
    lowering.lowerings[operator] = lower
    try:
        yield
    finally:
        if original:
            lowering.lowerings[operator] = original
        else:
            del lowering.lowerings[operator]


@contextmanager
def portable_host_code() -> Iterator[None]:
    """Compile for any processor, not for this one. The first releases that we support have no setting."""
    original = cpp_builder._get_optimization_cflags

    def portable_flags(*args: Any, **named: Any) -> tuple[list[str], list[str]]:
        compiler, linker = original(*args, **named)
        return [flag for flag in compiler if flag != "march=native"], linker

    with patched(cpp_builder, "_get_optimization_cflags", portable_flags):
        yield
