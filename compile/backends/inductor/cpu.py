"""A module for a CPU: the fastest library call or algorithm for each heavy op, in Inductor's loops."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from ait_diffusion.compile.autotune.cpu import HEAVY_OPS, CpuKernel, CpuTuner
from ait_diffusion.compile.backends.base import Compiled, CompileTask
from ait_diffusion.compile.backends.inductor.aot import compile_program
from ait_diffusion.compile.graph.program import Node, call_reference
from ait_diffusion.compile.graph.signatures import unique_ops
from ait_diffusion.runtime.device.host_memory import keeping_freed_memory

# Inductor shares out only as many outer loops as it takes to occupy this many threads at the example's size.
# By default it would stop at a batch of two on two cores, and a single image would get one thread.
OPTIONS = {"cpp.threads": 16}


def compile_for_cpu(task: CompileTask, library: Path) -> Compiled:
    task.report("tuning")
    tuner, chosen = CpuTuner(), {}
    with keeping_freed_memory():  # As at run time.
        for signature in unique_ops(task.program, task.interface, task.dims):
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
