"""What `backends.base.Backend` asks for, from AOTInductor."""

from importlib.metadata import version
from pathlib import Path

import torch

from ait_diffusion.compile import cache
from ait_diffusion.compile.autotune.cpu import is_tuned
from ait_diffusion.compile.backends.base import Compiled, CompileTask
from ait_diffusion.compile.backends.inductor.cpu import compile_for_cpu, unfold_upsampling
from ait_diffusion.compile.backends.inductor.cuda import compile_for_gpu
from ait_diffusion.compile.graph.program import Program
from ait_diffusion.compile.target import Target
from ait_diffusion.runtime.device import host


def versions(target: Target) -> dict[str, str]:
    on_gpu = target.device.type == "cuda"
    return {"torch": str(torch.__version__)} | ({"triton": version("triton")} if on_gpu else {})


def source_digest(target: Target) -> str:
    patterns = ["graph/ops.py", "backends/inductor/*.py", "internals/*.py"]
    if target.device.type == "cuda":
        patterns += ["kernels/*.py", "autotune/*.py"]
    else:
        patterns += ["kernels/cpu/*.py", "autotune/cpu.py"]
    return cache.source_digest(*patterns)


def cpu_features(target: Target) -> list[str]:
    return host.cpu_features() if target.device.type == "cpu" else []


def legalize(program: Program, target: Target) -> Program:
    has_winograd = target.device.type == "cpu" and is_tuned(target.dtype)
    return unfold_upsampling(program) if has_winograd else program


def compile_module(task: CompileTask, library: Path) -> Compiled:
    return (compile_for_gpu if task.target.device.type == "cuda" else compile_for_cpu)(task, library)
