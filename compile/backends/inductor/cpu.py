"""A module for a CPU: the fastest library call or algorithm for each heavy op, in Inductor's loops."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from ait_diffusion.compile.autotune.cpu import HEAVY_OPS, CpuKernel, CpuTuner
from ait_diffusion.compile.backends.base import Compiled, CompileTask
from ait_diffusion.compile.backends.inductor.aot import compile_program
from ait_diffusion.compile.graph.program import Node, Program, call_reference
from ait_diffusion.compile.graph.signatures import unique_ops
from ait_diffusion.compile.orchestration.device_lock import device_lock
from ait_diffusion.runtime.device.host_memory import keeping_freed_memory

OPTIONS = {
    # Inductor shares out only as many outer loops as occupy this many threads at the example's size. By
    # default it would stop at a batch of two on two cores, and a single image would get one thread.
    "cpp.threads": 16,
    # It would hold Winograd's large buffers for the next of their size. malloc reuses them for any size.
    "allow_buffer_reuse": False,
}


def unfold_upsampling(program: Program) -> Program:
    """For each output and input channel, Winograd multiplies 2.25 times and a folded upsampling 4 times."""
    for node in program.nodes():
        if node.op == "upsample_conv":
            args = dict(node.args)
            taps, bias = args.pop("weight"), args.pop("bias")
            upsampled = Node("upsample", args, (*node.shape[:-1], args["x"].width), node.origin)
            node.become("conv", x=upsampled, weight=taps.args[0], bias=bias, stride=1, padding=1)
            program.matches["fold_upsampling"] -= 1
    return program


def compile_for_cpu(task: CompileTask, library: Path) -> Compiled:
    task.report("tuning")
    signatures = unique_ops(task.program, task.interface, task.dims)
    tuner = CpuTuner()
    chosen: dict[Node, CpuKernel] = {}
    with device_lock(task.target.device), keeping_freed_memory():  # As at run time.
        for signature in signatures:
            if signature.op in HEAVY_OPS:
                chosen |= dict.fromkeys(signature.nodes, tuner.choose(signature))
    return compile_with(chosen, task, library)


def compile_with(chosen: Mapping[Node, CpuKernel], task: CompileTask, library: Path) -> Compiled:
    def call(node: Node, args: dict[str, Any]) -> Tensor:
        if node.op == "group_norm":
            return CpuKernel(node.op)(**args)
        return chosen[node](**args) if node in chosen else call_reference(node, args)

    compile_program(task, library, call, OPTIONS)
    return Compiled(dict(Counter(kernel.kind for kernel in chosen.values())))
