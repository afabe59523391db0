"""A Program run with the chosen kernel for each op."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from torch import Tensor

from ait_diffusion.compile.graph.program import Call, Node, Program, call_reference
from ait_diffusion.compile.graph.sites import Site
from ait_diffusion.compile.kernels.candidates import KERNELS, Candidate
from ait_diffusion.compile.kernels.launch import Launch, launching_with


def dispatch(
    program: Program,
    sites: Sequence[Site],
    choices: Sequence[Candidate],
    ahead_bytes: int,
    launcher: Callable[[str, Launch], Tensor],
    weights: Mapping[str, Tensor],
) -> Call:
    """`launcher` is given each Triton launch, with the label of its site.

    Most ops are too short to hide the latency of their weights, so the op before each one starts
    fetching up to `ahead_bytes` of them.
    """
    chosen = {
        node: (site, choice) for site, choice in zip(sites, choices, strict=True) for node in site.nodes
    }
    names = program.weights()
    upcoming = {
        node: weights[names[after.args["weight"]]]
        for node, after in pairwise(node for node in program.nodes() if node.op in KERNELS)
        if after.op in ("conv", "linear", "upsample_conv") and ahead_bytes
    }

    def call(node: Node, args: dict[str, Any]) -> Tensor:
        if node.op not in KERNELS:
            return call_reference(node, args)
        site, choice = chosen[node]

        def launch(each: Launch) -> Tensor:
            if each.args["HOPPER"] and (ahead := upcoming.pop(node, None)) is not None:
                size = min(ahead.numel() * ahead.element_size(), ahead_bytes) // 16 * 16
                each = replace(each, args=each.args | {"ahead": ahead, "ahead_bytes": size})
            return launcher(site.label, each)

        with launching_with(launch):
            return choice(**args)

    return call
