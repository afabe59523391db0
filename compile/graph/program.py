"""A graph of ops. It holds no batch or image size, so one graph serves a whole range of shapes."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ait_diffusion.compile.graph.ops import OPS
from ait_diffusion.runtime.bundle.recipes import WeightRecipe


def map_leaves(function: Callable[[Any], Any], args: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: [function(item) for item in value] if isinstance(value, list) else function(value)
        for name, value in args.items()
    }


def leaves(args: Mapping[str, Any]) -> Iterator[Any]:
    for value in args.values():
        yield from value if isinstance(value, list) else [value]


@dataclass(eq=False, repr=False)
class Node:
    """An input, or a call of `OPS[op]` whose arguments are nodes, weights, constants or lists of them."""

    op: str
    args: dict[str, Any]
    shape: tuple[int, ...]  # As exported: only the rank and the channels hold for every call.
    origin: str = ""  # The submodule that it came from, for error messages.

    @property
    def width(self) -> int:
        return self.shape[-1]

    @property
    def operands(self) -> list["Node"]:
        return [value for value in leaves(self.args) if isinstance(value, Node)]

    def become(self, op: str, /, **args: Any) -> None:
        """Compute the same value another way. Nodes that lose their last user drop out of the graph."""
        self.op, self.args = op, args


Call = Callable[[Node, dict[str, Any]], Any]


def call_reference(node: Node, args: dict[str, Any]) -> Tensor:
    return OPS[node.op](**args)


@dataclass
class Program:
    outputs: dict[str, Node]
    matches: Counter[str] = field(default_factory=Counter)  # How often each rewrite applied.

    def nodes(self) -> list[Node]:
        """Every node that an output needs, each after its operands."""
        done: dict[Node, None] = {}
        stack = list(reversed(self.outputs.values()))
        while stack:
            if waiting := [operand for operand in stack[-1].operands if operand not in done]:
                stack.extend(reversed(waiting))
            else:
                done[stack.pop()] = None
        return list(done)

    def inputs(self) -> dict[str, Node]:
        return {node.args["name"]: node for node in self.nodes() if node.op == "input"}

    def users(self) -> dict[Node, list[Node | None]]:
        """Who reads each node, with None for the program's caller."""
        users: dict[Node, list[Node | None]] = defaultdict(list)
        for node in self.nodes():
            for operand in node.operands:
                users[operand].append(node)
        for node in self.outputs.values():
            users[node].append(None)
        return users

    def weights(self) -> dict[WeightRecipe, str]:
        """Each weight's name in the bundle, in the order of first use."""
        names: dict[WeightRecipe, str] = {}
        for node in self.nodes():
            for value in leaves(node.args):
                if isinstance(value, WeightRecipe) and value not in names:
                    source = next(value.parameters(), value.step).replace(".", "_")
                    names[value] = f"w{len(names)}_{source}"
        return names

    def run(self, inputs: Mapping[str, Any], weights: Mapping[str, Any], call: Call = call_reference) -> Any:
        """The outputs by name, with `call` computing each node from its resolved arguments."""
        names, users = self.weights(), self.users()
        values: dict[Node, Any] = {}

        def resolve(value: Any) -> Any:
            if isinstance(value, Node):
                return values[value]
            return weights[names[value]] if isinstance(value, WeightRecipe) else value

        for node in self.nodes():
            is_input = node.op == "input"
            values[node] = (
                inputs[node.args["name"]] if is_input else call(node, map_leaves(resolve, node.args))
            )
            for operand in node.operands:
                if users[operand][-1] is node:
                    values.pop(operand, None)
        return {name: values[node] for name, node in self.outputs.items()}

    def __str__(self) -> str:
        names: dict[Any, str] = {node: f"%{number}" for number, node in enumerate(self.nodes())}
        lines = [f"{name} = {names[node]}" for name, node in self.outputs.items()]
        names.update(self.weights())
        for node in reversed(self.nodes()):
            args = map_leaves(lambda value: names.get(value, value), node.args)
            lines.insert(0, f"{names[node]} = {node.op} {args} -> {node.width}")
        return "\n".join(lines)
