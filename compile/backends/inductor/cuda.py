"""A module for a GPU: the tuned kernel of each op, embedded in the `.so`."""

import math
from collections import Counter
from pathlib import Path

import torch

from ait_diffusion.compile.backends import Compiled, Task
from ait_diffusion.compile.backends.inductor.aot import compile_program
from ait_diffusion.compile.graph.program import call_reference, leaves
from ait_diffusion.compile.graph.sites import Layout, Site, find_sites
from ait_diffusion.compile.internals.inductor import portable_host_code
from ait_diffusion.compile.kernels import TUNED_OPS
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


def compile_for_gpu(task: Task, library: Path) -> Compiled:
    _refuse_oversized(task)
    torch.cuda.set_device(task.target.device)
    sites = find_sites(task.program, task.interface, task.dims)
    with portable_host_code():
        if task.target.uses_triton:
            return _compile_with_our_kernels(task, sites, library)
        compile_program(task, library, call_reference, OPTIONS)
    return Compiled({"library": sum(len(site.nodes) for site in sites if site.op in TUNED_OPS)})


def _compile_with_our_kernels(task: Task, sites: list[Site], library: Path) -> Compiled:
    # Imported here, so that a build can still finish with the libraries' kernels if these imports fail.
    from ait_diffusion.compile.internals.triton_lowering import embedding_launches
    from ait_diffusion.compile.kernels.dispatch import dispatch
    from ait_diffusion.compile.kernels.tuning import tune

    tuning = tune(task, sites)
    with embedding_launches() as embed:
        compile_program(task, library, dispatch(sites, tuning.choices, embed), OPTIONS)
    chosen = zip(sites, tuning.choices, strict=True)
    kinds = [choice.kind for site, choice in chosen if site.op in TUNED_OPS for _ in site.nodes]
    return Compiled(dict(Counter(kinds)), tuning.fallbacks)
