"""A module for a GPU: the tuned kernel of each op, embedded in the `.so`."""

import math
from collections import Counter
from pathlib import Path

import torch

from ait_diffusion.compile.backends.base import Compiled, CompileTask
from ait_diffusion.compile.backends.inductor.aot import compile_program
from ait_diffusion.compile.graph.program import call_reference, leaves
from ait_diffusion.compile.graph.signatures import OpSignature, TensorMeta, unique_ops
from ait_diffusion.compile.internals.inductor import portable_host_code
from ait_diffusion.compile.kernels import TUNED_OPS
from ait_diffusion.runtime.errors import BuildError

MAX_ELEMENTS = 2**31 - 2**24  # Kernels index with 32 bits, and their masked edges reach a little further.
OPTIONS = {
    "aot_inductor.embed_kernel_binary": True,
    "comprehensive_padding": False,  # Our kernels take strides from the graph.
    "cpp.vec_isa_ok": False,  # The host code must run on any serving host's processor.
    "triton.unique_user_kernel_names": True,
}


def _refuse_oversized(task: CompileTask) -> None:
    largest = {name: span.max for name, span in task.interface.dims.items()}
    for signature in unique_ops(task.program, task.interface, largest):
        for meta in (signature.out, *leaves(signature.args)):
            if isinstance(meta, TensorMeta) and math.prod(meta.storage_shape) > MAX_ELEMENTS:
                raise BuildError(
                    f"the largest size in range is too large for the {task.name} module",
                    cause=f"a tensor of {signature} would have 2^31 elements or more",
                    fix="lower the top of --width or --height, or --batch-size",
                )


def compile_for_gpu(task: CompileTask, library: Path) -> Compiled:
    _refuse_oversized(task)
    torch.cuda.set_device(task.target.device)
    signatures = unique_ops(task.program, task.interface, task.dims)
    with portable_host_code():
        if task.target.uses_triton:
            return _compile_with_our_kernels(task, signatures, library)
        compile_program(task, library, call_reference, OPTIONS)
    return Compiled(
        {"library": sum(len(signature.nodes) for signature in signatures if signature.op in TUNED_OPS)}
    )


def _compile_with_our_kernels(task: CompileTask, signatures: list[OpSignature], library: Path) -> Compiled:
    # Imported here, so that a build can still finish with the libraries' kernels if these imports fail.
    from ait_diffusion.compile.autotune.tuner import tune
    from ait_diffusion.compile.backends.inductor.dispatch import dispatch
    from ait_diffusion.compile.internals.triton_lowering import lowering_launches

    tuning = tune(task, signatures)
    with lowering_launches() as trace_launch:
        compile_program(task, library, dispatch(signatures, tuning.choices, trace_launch), OPTIONS)
    chosen = zip(signatures, tuning.choices, strict=True)
    kinds = [
        choice.kind for signature, choice in chosen if signature.op in TUNED_OPS for _ in signature.nodes
    ]
    return Compiled(dict(Counter(kinds)), tuning.fallbacks)
