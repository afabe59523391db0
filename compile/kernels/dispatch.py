"""A Program run with the chosen kernel for each op."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ait_diffusion.compile.graph.program import Call, Node, call_reference
from ait_diffusion.compile.graph.sites import Site
from ait_diffusion.compile.kernels.candidates import KERNELS, Candidate
from ait_diffusion.compile.kernels.launch import Launch, launching_with


def dispatch(
    sites: Sequence[Site], choices: Sequence[Candidate], launcher: Callable[[str, Launch], Tensor]
) -> Call:
    """`launcher` is given each Triton launch, with the label of its site."""
    chosen = {
        node: (site, choice) for site, choice in zip(sites, choices, strict=True) for node in site.nodes
    }

    def call(node: Node, args: dict[str, Any]) -> Tensor:
        if node.op not in KERNELS:
            return call_reference(node, args)
        site, choice = chosen[node]
        with launching_with(partial(launcher, site.label)):
            return choice(**args)

    return call
