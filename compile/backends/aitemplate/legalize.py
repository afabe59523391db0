"""A Program in the forms that AITemplate's kernels take.

Every GEMM becomes a `conv` with a bias and at most a residual, on multiples of 8 channels. Two
CUTLASS kernels per tile size then serve a whole model, which is what keeps builds short. Two ops are new:

- `pad(x, width)` appends channels of zeros.
- `interleave(x, phases, edges, like)` picks each pixel of an `upsample_conv` from the phase that made it.
"""

import math
from typing import Any

from ait_diffusion.compile.graph.program import Node, Program
from ait_diffusion.runtime.bundle.recipes import WeightRecipe
from ait_diffusion.runtime.errors import BuildError

VECTOR = 8  # Channels in the 16 bytes that a kernel reads at once.
ACTIVATIONS = {  # Of the fp32 value `u`.
    "silu": "u / (1.f + expf(-u))",
    "sigmoid": "1.f / (1.f + expf(-u))",
    "quick_gelu": "u / (1.f + expf(-1.702f * u))",
    "gelu": "gelu(u)",
}
# Phases of an upsample_conv, as 3 * row + column. The edges are needed only at odd sizes.
PHASES, EDGES = (0, 1, 3, 4), (2, 5, 6, 7, 8)
SUPPORTED = {
    "activate": "x activation",
    "add": "x y",
    "add_channels": "x y",
    "attention": "q k v heads scale causal",
    "channels": "x start stop",
    "concat": "sources",
    "conv": "x weight bias stride padding channel_bias extras extra_weights residual",
    "gather": "x index",
    "group_norm": "sources weight bias groups eps silu",
    "input": "name",
    "layer_norm": "x eps weight bias",
    "linear": "x weight bias activation extras extra_weights residual",
    "multiply": "x y",
    "sinusoid": "x size flip shift dtype",
    "upsample": "x like",
    "upsample_conv": "x weight bias like",
}


def _problem(node: Node) -> str | None:
    args = node.args
    if node.op not in SUPPORTED:
        return node.op
    if unknown := args.keys() - SUPPORTED[node.op].split():
        return f"{node.op} with {', '.join(sorted(unknown))}"
    if args.get("activation") not in (None, "geglu", *ACTIVATIONS):
        return f"the activation {args['activation']}"
    if not all(isinstance(args.get(name, 0), int) for name in ("stride", "padding")):
        return "conv with uneven stride or padding"
    if node.op == "attention":
        size = node.width // args["heads"]
        if size % VECTOR:
            return f"attention with heads of {size} channels, which is not a multiple of {VECTOR}"
        if not math.isclose(args["scale"], size**-0.5):
            return "attention with a scale of its own"
    return None


def refuse_unsupported(*programs: Program) -> None:
    problems: dict[str, str] = {}
    for node in (node for program in programs for node in program.nodes()):
        if problem := _problem(node):
            problems.setdefault(problem, node.origin)
    if problems:
        raise BuildError(
            "the aitemplate back end cannot build these ops:\n"
            + "\n".join(f"  {problem} (first in {origin})" for problem, origin in problems.items()),
            fix="build with --backend inductor",
        )


def _with_width(node: Node, width: int, op: str, /, **args: Any) -> Node:
    args = {name: value for name, value in args.items() if value is not None}
    return Node(op, args, (*node.shape[:-1], width), node.origin)


def _padded(x: Node) -> Node:
    width = x.width + -x.width % VECTOR
    return x if width == x.width else _with_width(x, width, "pad", x=x, width=width)


def _conv(
    node: Node,
    width: int,
    x: Node,
    weight: WeightRecipe,
    bias: WeightRecipe | None,
    residual: Node | None,
    **args: Any,
) -> Node:
    more_in, more_out = -x.width % VECTOR, -width % VECTOR
    if more_in or more_out:
        weight = WeightRecipe.of("pad", weight, 0, more_in, 0, 0, 0, 0, 0, more_out)
    if bias and more_out:
        bias = WeightRecipe.of("pad", bias, 0, more_out)
    bias = bias or WeightRecipe.of("zeros", width + more_out)
    residual = residual and _padded(residual)
    y = _with_width(
        node, width + more_out, "conv", x=_padded(x), weight=weight, bias=bias, residual=residual, **args
    )
    return _with_width(node, width, "channels", x=y, start=0, stop=width) if more_out else y


def _as_conv(node: Node) -> Node:
    args, activation = node.args, node.args.get("activation")
    weight = args["weight"] if node.op == "conv" else WeightRecipe.of("as_filter", args["weight"])
    width = node.width * (2 if activation == "geglu" else 1)
    geometry = {name: args.get(name) for name in ("stride", "padding")}
    residual = args.get("residual")
    y = _conv(node, width, args["x"], weight, args.get("bias"), None if activation else residual, **geometry)
    if activation:
        y = _with_width(node, node.width, "activate", x=y, activation=activation)
        y = _with_width(node, node.width, "add", x=y, y=residual) if residual else y
    if args.get("channel_bias"):
        y = _with_width(node, node.width, "add_channels", x=y, y=args["channel_bias"])
    for extra, matrix in zip(args.get("extras", ()), args.get("extra_weights", ()), strict=True):
        y = _conv(node, node.width, extra, WeightRecipe.of("as_filter", matrix), None, y)
    return y


def _upsample_conv(node: Node) -> Node:
    x, like = node.args["x"], node.args.get("like")

    def convolve(phases: tuple[int, ...], **args: Any) -> Node:
        weight = WeightRecipe.of("phases", node.args["weight"], *phases)
        bias = WeightRecipe.of("stack", *[node.args["bias"]] * len(phases))
        return _conv(node, len(phases) * node.width, x, weight, bias, None, padding=1, **args)

    edges = like and convolve(EDGES, only_if_odd=like)
    return _with_width(node, node.width, "interleave", x=x, phases=convolve(PHASES), edges=edges, like=like)


def legalize(program: Program) -> Program:
    refuse_unsupported(program)
    for node in program.nodes():
        if node.op in ("conv", "linear", "upsample_conv"):
            result = _upsample_conv(node) if node.op == "upsample_conv" else _as_conv(node)
            node.become(result.op, **result.args)
    return program
