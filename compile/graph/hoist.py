"""Exact rewrites across calls: what need not be computed at every step, or for both halves of guidance."""

from collections.abc import Collection, Mapping
from functools import cache

from ait_diffusion.compile.graph.program import Node, Program, map_leaves


def _sources(program: Program) -> dict[Node, frozenset[str]]:
    """The inputs that each node depends on."""
    sources: dict[Node, frozenset[str]] = {}
    for node in program.nodes():
        own = frozenset([node.args["name"]] if node.op == "input" else [])
        sources[node] = own.union(*(sources[operand] for operand in node.operands))
    return sources


def hoist(program: Program, names: Mapping[str, str]) -> Program:
    """Move what depends only on per-request inputs out of `program`, into the program returned.

    `names` maps each such input to the name of the result that it leads to.
    """
    sources = _sources(program)
    outputs: dict[str, Node] = {}
    for node, users in program.users().items():
        if not sources[node] <= names.keys() or all(user and sources[user] <= names.keys() for user in users):
            continue
        whole = node.args["x"] if node.op == "channels" else node
        if whole.op != "input":
            name = base = names[min(sources[whole])]
            while name in outputs:
                name = f"{base}{len(outputs)}"
            outputs[name] = Node(whole.op, whole.args, whole.shape, whole.origin)
            whole.become("input", name=name)
        program.matches[f"hoist_{whole.args['name']}"] += 1
    return Program(outputs)


def share_prefix(program: Program, per_row: Collection[str], index: str) -> None:
    """Run everything before the first use of a `per_row` input once per image, not per row of the CFG batch.

    The new input `index` gives the image that each row belongs to.
    """
    shared = {node for node, names in _sources(program).items() if names.isdisjoint(per_row)}
    image_index = Node("input", {"name": index}, (1,))

    @cache
    def expand_to_rows(value: object) -> object:
        if not isinstance(value, Node) or value not in shared:
            return value
        if value.op == "channels":
            return Node(
                "channels", value.args | {"x": expand_to_rows(value.args["x"])}, value.shape, value.origin
            )
        return Node("gather", {"x": value, "index": image_index}, value.shape, value.origin)

    for node in program.nodes():
        if node not in shared:
            node.args = map_leaves(expand_to_rows, node.args)
    program.outputs = map_leaves(expand_to_rows, program.outputs)
    program.matches["share_prefix"] = sum(node.op not in ("input", "channels") for node in shared)
