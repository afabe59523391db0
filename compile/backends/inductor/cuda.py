"""A module for a GPU: the tuned kernel of each op, embedded in the `.so`."""

import math
from collections import Counter
from functools import partial
from pathlib import Path

import torch

from ait_diffusion.compile.backends import Task
from ait_diffusion.compile.backends.inductor.aot import compile_program
from ait_diffusion.compile.backends.inductor.embedding import embed, patched_inductor
from ait_diffusion.compile.graph.program import leaves
from ait_diffusion.compile.graph.sites import Layout, find_sites
from ait_diffusion.compile.kernels.ahead import tune_ahead
from ait_diffusion.compile.kernels.candidates import KERNELS, Candidate, Reference
from ait_diffusion.compile.kernels.dispatch import dispatch
from ait_diffusion.compile.kernels.tuning import tune
from ait_diffusion.runtime.errors import BuildError

MOST_ELEMENTS = 2**31 - 2**24  # Kernels index with 32 bits, and their masked edges reach a little further.
OPTIONS = {
    "aot_inductor.embed_kernel_binary": True,
    "comprehensive_padding": False,  # Our kernels take strides from the graph.
    "cpp.vec_isa_ok": False,  # The host code must run on any serving host's processor.
    "triton.unique_user_kernel_names": True,
}


def _refuse_oversized(task: Task) -> None:
    largest = {name: span.max for name, span in task.interface.dims.items()}
    for site in find_sites(task.program, task.interface, largest):
        for layout in (site.out, *leaves(site.args)):
            if isinstance(layout, Layout) and math.prod(layout.shape[:-1]) * layout.pitch > MOST_ELEMENTS:
                raise BuildError(
                    f"the largest size in range is too large for the {task.name} module",
                    cause=f"a tensor of {site} would have 2^31 elements or more",
                    fix="lower the top of --width or --height, or --batch-size",
                )


def compile_for_gpu(task: Task, library: Path) -> dict[str, int]:
    _refuse_oversized(task)
    torch.cuda.set_device(task.target.device)
    sites = find_sites(task.program, task.interface, task.dims)
    choices: list[Candidate] = [Reference(site.op) for site in sites]
    ahead_bytes = 0
    if not task.target.library_kernels:
        choices = tune(task, sites)
        ahead_bytes = tune_ahead(task, sites, choices)
    caller = partial(dispatch, task.program, sites, choices, ahead_bytes, embed)
    with patched_inductor():
        compile_program(task, library, caller, OPTIONS)
    kinds = [c.kind for site, c in zip(sites, choices, strict=True) if site.op in KERNELS for _ in site.nodes]
    return dict(Counter(kinds))
