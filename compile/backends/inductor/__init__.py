"""The AOTInductor back end, for CUDA and the CPU."""

from importlib.metadata import version
from pathlib import Path

import torch

from ait_diffusion.compile import cache
from ait_diffusion.compile.backends import Task
from ait_diffusion.compile.backends.inductor.aot import compile_program
from ait_diffusion.compile.graph.program import Program, call_reference
from ait_diffusion.compile.target import Target
from ait_diffusion.runtime import host


def versions(target: Target) -> dict[str, str]:
    on_gpu = target.device.type == "cuda"
    return {"torch": str(torch.__version__)} | ({"triton": version("triton")} if on_gpu else {})


def source_digest(target: Target) -> str:
    on_gpu = ("kernels/*.py", "backends/inductor/*.py") if target.device.type == "cuda" else ()
    return cache.source_digest("graph/ops.py", "backends/inductor/aot.py", *on_gpu)


def cpu_features(target: Target) -> list[str]:
    return host.cpu_features() if target.device.type == "cpu" else []


def adapt(program: Program) -> Program:
    return program


def compile_module(task: Task, library: Path) -> dict[str, int]:
    if task.target.device.type == "cuda":
        from ait_diffusion.compile.backends.inductor.cuda import compile_for_gpu  # Needs Triton.

        return compile_for_gpu(task, library)
    compile_program(task, library, lambda _: call_reference, {})
    return {}
