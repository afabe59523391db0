"""CUDA sources of AITemplate's kernels, made independent of shapes so that many ops share one object."""

import hashlib
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any

from ait_diffusion.compile.backends.aitemplate.install import INSTALL
from ait_diffusion.runtime.errors import BuildError

NAME = "KERNEL_NAME"  # Stands for a function's name until its source is complete.


@dataclass(frozen=True)
class Kernel:
    """One host function that launches a kernel, and so one object file."""

    name: str
    source: str
    declaration: str

    @classmethod
    def of(cls, kind: str, source: str, declaration: str) -> "Kernel":
        name = f"{kind}_{hashlib.sha256(source.encode()).hexdigest()[:8]}"
        return cls(name, source.replace(NAME, name), declaration.replace(NAME, name))


@contextmanager
def session() -> Iterator[Any]:
    """AITemplate's target, with its defaults for speed over accuracy off, whatever the environment says."""
    for name in [name for name in os.environ if re.match("AIT_(?!DIFFUSION)|FORCE_PROFILE|TRICK_CI", name)]:
        del os.environ[name]
    os.environ["CI_FLAG"] = "CIRCLECI"  # Keeps its own profile database out of the user's home.
    # Its ops look for a GPU unless told. It has one set of kernels from sm_80 on, whatever nvcc targets.
    detection: Any = import_module("aitemplate.testing.detect_target")
    detection.IS_CUDA, detection.FLAG = True, "80"
    logging.getLogger("aitemplate").setLevel(logging.WARNING)
    target = detection.detect_target(use_fp16_acc=False, use_fast_math=False)
    with target:
        yield target


def registered(op: str, part: str) -> Any:
    from aitemplate.backend import registry

    return registry.get(f"cuda.{op}.{part}")


def _edit(source: str, edits: dict[str, str]) -> str:
    for pattern, replacement in edits.items():
        source, count = re.subn(pattern, replacement, source)
        if not count:
            raise BuildError(
                "this version of AITemplate generates code that ait-diffusion does not know",
                cause=f"it has nothing like {pattern!r}",
                fix=INSTALL,
            )
    return source


def _generate(op: Any, edits: dict[str, str], label: str = "") -> Kernel:
    kind = op._attrs["op"]
    op._attrs["name"] = f"{NAME}_swish" if "swish" in kind else NAME  # Group norm looks for that word.
    texts = _edit(op.gen_function(), edits), registered(kind, "func_decl")(op._attrs)
    return Kernel.of(kind + label, *(text.replace(op._attrs["name"], NAME) for text in texts))


def conv_op(x: Any, weight: Any, bias: Any, residual: Any, stride: int, padding: int) -> tuple[Any, Any]:
    from aitemplate.compiler import ops

    if residual is None:
        op = ops.conv2d_bias(stride, padding)
        return op, op(x, weight, bias)
    op = ops.conv2d_bias_add(stride, padding)
    return op, op(x, weight, bias, residual)


@cache
def conv_prototype(has_residual: bool, dtype: str) -> Any:
    """A convolution that knows every CUTLASS configuration. Its function takes all sizes as arguments."""
    from aitemplate.compiler.base import Tensor

    x, weight, residual = (Tensor([8, 1, 1, 8], dtype=dtype) for _ in range(3))
    op, _ = conv_op(x, weight, Tensor([8], dtype=dtype), residual if has_residual else None, 1, 0)
    registered(op._attrs["op"], "config")(op._attrs, dtype=dtype)
    return op


@cache
def conv(has_residual: bool, dtype: str, tile: str) -> Kernel:
    """`tile` is CUTLASS's name for a block of the output and a pipeline: 128x64_32x6 is MxN_KxSTAGES."""
    op = conv_prototype(has_residual, dtype)
    pattern = re.compile(rf"s16816fprop_optimized_b?f16_{tile}_nhwc_align_8_8$")  # "s" accumulates in fp32.
    if not (names := list(filter(pattern.search, op._attrs["op_instance"]))):
        raise BuildError(f"this version of CUTLASS has no {tile} convolution", fix=INSTALL)
    op._attrs["exec_path"] = {"true": names[0]}
    edits = {
        r'#include "cutlass/util/.*': "",  # Slow to compile, and only its profilers use them.
        r"at: %s": "at: %d",  # Its error message formats a line number as a string, and crashes.
        r"fprintf\(stderr, msg\);": "",
    }
    return _generate(op, edits, f"_{tile}")


def group_norm(op: Any) -> Kernel:
    return _generate(
        op,
        {
            # Variants that we never run, and that would take most of a build's time.
            r"if \(channels_first\)": "if constexpr (false)",
            r"if \(gamma_ptr != nullptr && beta_ptr != nullptr\)": "if constexpr (true)",
            r"if \(cols <= 1024\)": "if constexpr (false)",
            # A small call must not lower the limit under a CUDA graph that holds a large one.
            r"(kernel_func, cudaFuncAttributeMaxDynamicSharedMemorySize), smem": r"\1, max_smem_size - 1000",
        },
    )


def layer_norm(op: Any) -> Kernel:
    return _generate(op, {})


def attention(head_size: int, dtype: str) -> Kernel:
    """Memory-efficient attention, reading heads in place from packed projections."""
    return _attention(64 if head_size <= 64 else 128 if head_size <= 128 else 256, dtype)


@cache
def _attention(size_class: int, dtype: str) -> Kernel:
    from aitemplate.compiler import ops
    from aitemplate.compiler.base import Tensor

    op = ops.mem_eff_attention(causal=False)
    op(*(Tensor([1, 1, 1, size_class], dtype=dtype) for _ in "qkv"))
    kernel = _generate(
        op,
        {
            r"(p\.([qkv])_strideM) = .*": r"\1 = \2_stride;",
            r"(p\.[qkv]_strideH) = .*": r"\1 = head_size;",
            r"(p\.q_strideB) = .*": r"\1 = q_stride * *seq_len_q;",
            r"(p\.([kv])_strideB) = .*": r"\1 = \2_stride * *seq_len_kv;",
        },
        f"_{size_class}",
    )
    strides = {r"void\* workspace,": r"int q_stride, int k_stride, int v_stride, \g<0>"}
    return Kernel(kernel.name, _edit(kernel.source, strides), _edit(kernel.declaration, strides))
