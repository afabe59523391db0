"""How much of each op's weights to fetch during the op before it, found by timing the whole module."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from ait_diffusion.compile.backends import Task
from ait_diffusion.compile.gpu_lock import gpu_lock
from ait_diffusion.compile.graph.sites import Site
from ait_diffusion.compile.kernels.candidates import Candidate
from ait_diffusion.compile.kernels.dispatch import dispatch
from ait_diffusion.compile.kernels.launch import Launch
from ait_diffusion.compile.kernels.offline import compile_all
from ait_diffusion.compile.kernels.trial import Stopwatch
from ait_diffusion.compile.kernels.tuning import describe_gpu

SIZES = (0, 2 << 20, 8 << 20, 24 << 20)


def _examples(task: Task, device: torch.device | str) -> dict[str, Tensor]:
    tensors = {}
    for name, spec in (task.interface.inputs | task.interface.weights).items():
        tensor = torch.zeros(spec.size(task.dims), dtype=getattr(torch, spec.dtype), device=device)
        is_matrix = name in task.interface.weights and tensor.ndim > 1
        tensors[name] = tensor.normal_(0, 0.01 if is_matrix else 1) if tensor.is_floating_point() else tensor
    return tensors


def tune_ahead(task: Task, sites: Sequence[Site], choices: Sequence[Candidate]) -> int:
    device, gpu = task.target.device, describe_gpu(task.target.device)
    if not gpu.hopper or task.name != "unet":  # No other module runs often enough to repay the time.
        return 0

    def run(tensors: dict[str, Tensor], size: int, launcher: Callable[[str, Launch], Tensor]) -> None:
        task.program.run(tensors, tensors, dispatch(task.program, sites, choices, size, launcher, tensors))

    launches: list[Launch] = []

    def note(_: str, launch: Launch) -> Tensor:
        launches.append(launch)
        return launch.out

    run(_examples(task, "meta"), max(SIZES), note)
    compile_all(launches, gpu.capability, task.target.jobs, task.report)
    task.report("tuning the whole step")
    times = {}
    with gpu_lock(device), torch.cuda.stream(torch.cuda.Stream(device)), suppress(torch.OutOfMemoryError):
        tensors, watch = _examples(task, device), Stopwatch(device)
        for size in SIZES:
            step = partial(run, tensors, size, lambda _, launch: launch.run())
            step()  # Loads the kernels, which a capture cannot do.
            times[size] = watch.seconds(step)
            print(f"fetching {size} bytes ahead: {times[size] * 1e3:.3f} ms", flush=True)
        del tensors, watch, step
    return min(times, key=times.__getitem__, default=0)
