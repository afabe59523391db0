"""A Program run with the chosen kernel for each op."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ait_diffusion.compile.autotune.candidates import KERNELS, Candidate
from ait_diffusion.compile.graph.program import Call, Node, call_reference
from ait_diffusion.compile.graph.signatures import OpSignature
from ait_diffusion.compile.kernels.launch import Launch, launching_with


def dispatch(
    signatures: Sequence[OpSignature], choices: Sequence[Candidate], launcher: Callable[[str, Launch], Tensor]
) -> Call:
    """`launcher` is given each Triton launch, with the label of its op."""
    chosen = {
        node: (signature, choice)
        for signature, choice in zip(signatures, choices, strict=True)
        for node in signature.nodes
    }

    def call(node: Node, args: dict[str, Any]) -> Tensor:
        if node.op not in KERNELS:
            return call_reference(node, args)
        signature, choice = chosen[node]
        with launching_with(partial(launcher, signature.label)):
            return choice(**args)

    return call
