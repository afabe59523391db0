"""Exact rewrites that do less work, or do it in fewer passes. Each counts its matches in the Program."""

from collections import defaultdict
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

from ait_diffusion.compile.graph.program import Node, Program
from ait_diffusion.runtime.bundle.recipes import WeightRecipe

Users = dict[Node, list[Node | None]]
PLAIN = {"x", "weight", "bias"}


def _matches(value: Any, op: str, /, **args: Any) -> bool:
    return isinstance(value, Node) and value.op == op and args.items() <= value.args.items()


def _is_private(value: Any, op: str, users: Users) -> bool:
    return _matches(value, op) and len(users[value]) == 1


def _is_plain_linear(value: Any) -> bool:
    return _matches(value, "linear") and value.args.keys() <= PLAIN


def _absorb(node: Node, inner: Node, /, **args: Any) -> bool:
    """Make `node` do the work of `inner` with more arguments."""
    node.become(inner.op, **inner.args | args)
    node.origin = inner.origin
    return True


def _bias(node: Node) -> WeightRecipe:
    return node.args.get("bias") or WeightRecipe.of("zeros", node.width)


def _spans(nodes: list[Node]) -> list[tuple[int, int]]:
    return list(pairwise(accumulate((node.width for node in nodes), initial=0)))


def gated_activation(node: Node, users: Users) -> bool:
    """x * sigmoid(1.702 x) is quick GELU; one half of x times the GELU of the other is GEGLU."""
    if node.op != "multiply" or not _matches(gate := node.args["y"], "activate"):
        return False
    value, inner, size = node.args["x"], gate.args["x"], node.width
    if gate.args["activation"] == "sigmoid" and _matches(inner, "multiply", x=value, y=1.702):
        node.become("activate", x=value, activation="quick_gelu")
    elif (
        gate.args["activation"] == "gelu"
        and _matches(value, "channels", start=0)
        and _matches(inner, "channels", x=value.args["x"], start=size, stop=value.args["x"].width)
    ):
        node.become("activate", x=value.args["x"], activation="geglu")
    return node.op == "activate"


def fuse_activation(node: Node, users: Users) -> bool:
    if node.op != "activate":
        return False
    x, activation = node.args["x"], node.args["activation"]
    if activation == "silu" and _is_private(x, "group_norm", users) and "silu" not in x.args:
        return _absorb(node, x, silu=True)
    return _is_private(x, "linear", users) and _is_plain_linear(x) and _absorb(node, x, activation=activation)


def fuse_time_bias(node: Node, users: Users) -> bool:
    x: Any = node.args.get("x")
    if node.op != "add_channels" or not _is_private(x, "conv", users) or "channel_bias" in x.args:
        return False
    return _absorb(node, x, channel_bias=node.args["y"])


def fuse_shortcut(node: Node, users: Users) -> bool:
    """A block's 1x1 shortcut becomes more columns of its last convolution."""
    if node.op != "add":
        return False
    shortcut, main = node.args["x"], node.args["y"]
    if not (_is_private(main, "conv", users) and _is_private(shortcut, "linear", users)):
        return False
    if not _is_plain_linear(shortcut) or "extras" in main.args:
        return False
    bias = WeightRecipe.of("add", _bias(main), _bias(shortcut))
    return _absorb(
        node, main, bias=bias, extras=[shortcut.args["x"]], extra_weights=[shortcut.args["weight"]]
    )


def fuse_residual(node: Node, users: Users) -> bool:
    if node.op != "add" or len(node.operands) != 2:
        return False
    for main, other in (node.operands, node.operands[::-1]):
        if main.op in ("conv", "linear") and len(users[main]) == 1:  # noqa: SIM102
            if not main.args.keys() & {"activation", "residual"}:
                return _absorb(node, main, residual=other)
    return False


def fold_layer_norm(node: Node, users: Users) -> bool:
    """W (g x + b) = (W g) x + W b: the next GEMM takes over the scale and shift."""
    if node.op != "linear" or not _is_private(norm := node.args["x"], "layer_norm", users):
        return False
    if not norm.args.keys() >= {"weight", "bias"}:
        return False
    weight, shift = node.args["weight"], WeightRecipe.of("matmul", node.args["weight"], norm.args.pop("bias"))
    node.args["weight"] = WeightRecipe.of("multiply", weight, norm.args.pop("weight"))
    node.args["bias"] = WeightRecipe.of("add", shift, node.args["bias"]) if "bias" in node.args else shift
    return True


def merge_linears(node: Node, users: Users) -> bool:
    """P (W x + b + r) = (P W) x + P b + P r: one GEMM for the feed-forward's output and `proj_out`."""
    if node.op != "linear" or not _is_private(inner := node.args["x"], "linear", users):
        return False
    if node.args.keys() - PLAIN - {"residual"} or inner.args.keys() - PLAIN != {"residual"}:
        return False
    if node.width > inner.width:
        return False
    outer = node.args["weight"]
    node.args.update(
        x=inner.args["x"],
        weight=WeightRecipe.of("matmul", outer, inner.args["weight"]),
        bias=WeightRecipe.of("add", WeightRecipe.of("matmul", outer, _bias(inner)), _bias(node)),
        extras=[inner.args["residual"]],
        extra_weights=[outer],
    )
    return True


def read_concat_in_place(node: Node, users: Users) -> bool:
    """The consumers of a skip concatenation read its two sources."""
    name = "sources" if node.op == "group_norm" else "extras"
    if len(node.args.get(name, [])) != 1 or not _matches(joined := node.args[name][0], "concat"):
        return False
    node.args[name] = list(joined.operands)
    if name == "extras":
        (weight,) = node.args["extra_weights"]
        node.args["extra_weights"] = [
            WeightRecipe.of("columns", weight, *span) for span in _spans(joined.operands)
        ]
    return True


def fold_upsampling(node: Node, users: Users) -> bool:
    """Nearest 2x upsampling and a 3x3 convolution are four 2x2 convolutions of the small input."""
    if not _matches(node, "conv", stride=1, padding=1) or node.args.keys() - PLAIN - {"stride", "padding"}:
        return False
    if not _is_private(small := node.args["x"], "upsample", users) or small.shape[1:3] != node.shape[1:3]:
        return False
    weight = WeightRecipe.of("upsample_taps", node.args["weight"], 3 if "like" in small.args else 2)
    node.become("upsample_conv", **small.args, weight=weight, bias=_bias(node))
    return True


def pack_projections(program: Program) -> None:
    """GEMMs of one input become one: Q, K and V; every prompt key and value; every time projection."""
    siblings: dict[Node, list[Node]] = defaultdict(list)
    for node in filter(_is_plain_linear, program.nodes()):
        siblings[node.args["x"]].append(node)
    for x, nodes in siblings.items():
        if len(nodes) < 2:
            continue
        args = {"x": x, "weight": WeightRecipe.of("stack", *(node.args["weight"] for node in nodes))}
        if any("bias" in node.args for node in nodes):
            args["bias"] = WeightRecipe.of("stack", *map(_bias, nodes))
        packed = Node("linear", args, (*x.shape[:-1], sum(node.width for node in nodes)), nodes[0].origin)
        for node, (start, stop) in zip(nodes, _spans(nodes), strict=True):
            node.become("channels", x=packed, start=start, stop=stop)
        program.matches["pack_projections"] += 1


def _apply(program: Program, *rules: Callable[[Node, Users], bool]) -> None:
    for rule in rules:
        users = program.users()
        program.matches[rule.__name__] += sum(rule(node, users) for node in program.nodes())


def rewrite(program: Program) -> Program:
    _apply(program, gated_activation, fuse_activation, fuse_time_bias, fuse_shortcut, fuse_residual)
    pack_projections(program)
    _apply(program, fold_layer_norm, merge_linears, read_concat_in_place, fold_upsampling)
    return program
