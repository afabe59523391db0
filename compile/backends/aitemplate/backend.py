"""What `backends.base.Backend` asks for, from AITemplate."""

from collections import Counter
from pathlib import Path

from ait_diffusion.compile import cache
from ait_diffusion.compile.backends.aitemplate import install
from ait_diffusion.compile.backends.aitemplate.legalize import legalize as legalize_ops
from ait_diffusion.compile.backends.base import Compiled, CompileTask
from ait_diffusion.compile.graph.program import Program
from ait_diffusion.compile.target import Target


def versions(target: Target) -> dict[str, str]:
    return install.versions()


def source_digest(target: Target) -> str:
    return (
        cache.source_digest("backends/aitemplate/*.py", "autotune/trial.py", "autotune/timer.py")
        + install.digest()
    )


def cpu_features(target: Target) -> list[str]:
    return []


def legalize(program: Program, target: Target) -> Program:
    return legalize_ops(program)


def compile_module(task: CompileTask, library: Path) -> Compiled:
    from ait_diffusion.compile.backends.aitemplate import kernels
    from ait_diffusion.compile.backends.aitemplate.container import write_container
    from ait_diffusion.compile.backends.aitemplate.lower import Lowering
    from ait_diffusion.compile.backends.aitemplate.nvcc import Nvcc
    from ait_diffusion.compile.backends.aitemplate.tune import ConvProblem, choose_tiles

    task.report("generating code")
    with kernels.session() as session:
        nvcc = Nvcc(task, session.get_include_directories())
        lowering = Lowering(task.program, task.interface, task.dims)
        # The first op that needs a kernel names it in errors.
        purposes = {step.kernel: step.purpose for step in reversed(lowering.steps) if step.kernel}
        tiles = choose_tiles(
            {key: text for key, text in purposes.items() if isinstance(key, ConvProblem)}, task, nvcc
        )
        convs = {problem: kernels.conv(*problem.form, tile) for problem, tile in tiles.items()}
        container = write_container(lowering, convs, task.scratch)

    def resolve(key: kernels.Kernel | ConvProblem) -> kernels.Kernel:
        return convs[key] if isinstance(key, ConvProblem) else key

    objects = nvcc.compile({resolve(key): text for key, text in purposes.items()}, container)
    task.report("linking")
    nvcc.link(objects, library)
    kinds = [resolve(step.kernel).name.rpartition("_")[0] for step in lowering.steps if step.kernel]
    return Compiled(dict(Counter(kinds)))
