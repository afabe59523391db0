"""A Program through AOTInductor."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ait_diffusion.compile.backends.base import CompileTask
from ait_diffusion.compile.graph.program import Call, Program
from ait_diffusion.compile.internals.inductor import aot_compile
from ait_diffusion.compile.internals.tracing import already_traced, trace
from ait_diffusion.runtime.bundle.manifest import Interface


class _Module(torch.nn.Module):
    """Weights are plain inputs, so the `.so` holds none and serves any checkpoint of its architecture."""

    def __init__(self, program: Program, interface: Interface, call: Call) -> None:
        super().__init__()
        self.program, self.names, self.call = program, [*interface.inputs, *interface.weights], call

    def forward(self, tensors: list[Tensor]) -> tuple[Tensor, ...]:
        named = dict(zip(self.names, tensors, strict=True))
        outputs = self.program.run(named, named, self.call)
        return tuple(output.contiguous() for output in outputs.values())


def _examples(task: CompileTask) -> tuple[list[Tensor], list[list[int]]]:
    """The module's arguments, and the axes of each that vary."""
    interface = task.interface
    varying = {name: span for name, span in interface.dims.items() if span.min < span.max}
    # An example size of 1 would be compiled in as a constant.
    dims = {
        name: max(task.dims[name], 2) if name in varying else span.min
        for name, span in interface.dims.items()
    }
    specs = [*interface.inputs.values(), *interface.weights.values()]
    # Only shapes are read, and memory that is never written is never really allocated on the host.
    examples = [
        torch.empty(spec.size(dims), dtype=getattr(torch, spec.dtype), device=task.target.device)
        for spec in specs
    ]
    return examples, [[i for i, axis in enumerate(spec.axes) if axis.dim in varying] for spec in specs]


def compile_program(task: CompileTask, library: Path, call: Call, options: Mapping[str, Any]) -> None:
    options = {
        "aot_inductor.output_path": str(task.scratch / "module.so"),
        "aot_inductor.compile_wrapper_opt_level": "O0",  # It only launches kernels, and O1 is slow to build.
        "size_asserts": False,  # `Module` checks its inputs.
        "compile_threads": task.target.jobs,
        "layout_optimization": False,  # Everything is NHWC already.
        "pattern_matcher": False,  # The graph is fused already.
        "use_joint_graph_passes": False,
        "use_pre_grad_passes": False,
        "cpp.dynamic_threads": True,  # Use the cores of the host that runs it, not of this one.
        **options,
    }
    task.report("compiling")
    module, (examples, dynamic) = _Module(task.program, task.interface, call), _examples(task)
    with torch.no_grad():
        if examples[0].is_cpu:
            with already_traced():
                built = aot_compile(trace(module, examples, dynamic), tuple(examples), options)
        else:  # A launch of one of our kernels writes to its arguments, and only an export allows that.
            shapes = ([dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in dynamic],)
            exported = torch.export.export(module, (examples,), dynamic_shapes=shapes, strict=False)
            built = aot_compile(exported.module(check_guards=False), (examples,), options)
    shutil.move(built, library)
