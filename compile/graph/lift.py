"""An exported ATen graph as a Program, with every permute and reshape gone.

Each ATen tensor is tracked as a strided view of a channels-last node. Layout ops only change the
view, and each computing op checks that its view puts the channels where it expects them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from ait_diffusion.compile.graph.program import Node, Program, leaves
from ait_diffusion.compile.internals.aten import parameters_of
from ait_diffusion.runtime.bundle.recipes import WeightRecipe
from ait_diffusion.runtime.errors import BuildError

IDENTITIES = {"alias", "clone", "contiguous", "detach", "dropout", "to"}
VIEWS = {"expand", "flatten", "permute", "squeeze", "transpose", "unsqueeze", "view"}


class Unsupported(Exception):
    pass


def require(condition: object, problem: str) -> None:
    if not condition:
        raise Unsupported(problem)


def _meta(shape: Sequence[int]) -> Tensor:
    return torch.empty(tuple(shape), device="meta")


@dataclass
class View:
    node: Node
    tensor: Tensor  # On the meta device: only its shape and strides matter.

    def channels_at(self, dim: int) -> Node:
        moved = self.tensor.movedim(dim, -1)
        is_whole = moved.numel() == _meta(self.node.shape).numel() and moved.shape[-1] == self.node.width
        require(is_whole and moved.is_contiguous(), "on an axis that is not the channels")
        return self.node


class Padded(View):
    """An image that the convolution reading it must extend by a row and a column of zeros."""


class Lifter:
    """Has one method for each ATen op that it understands, under that op's name."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.nodes: dict[Any, Node] = {}
        self.origin = ""
        self.shape: Sequence[int] = ()  # Of the ATen tensor being lifted.

    def emit(self, op: str, shape: Sequence[int], /, **args: Any) -> Node:
        args = {name: value for name, value in args.items() if value is not None}
        key = (op, *args, *leaves(args))  # Repeats, like each block's SiLU of the time, share one node.
        return self.nodes.setdefault(key, Node(op, args, tuple(shape), self.origin))

    def same_layout(self, x: View, op: str, /, **args: Any) -> View:
        """A node with the shape and layout of `x`."""
        return View(self.emit(op, x.node.shape, **args), x.tensor)

    def with_channels_at(self, dim: int, source: Node, op: str, /, **args: Any) -> View:
        """A node with the pixels of `source`, and the current tensor's channels at `dim`."""
        shape = list(self.shape)
        width = shape.pop(dim)
        node = self.emit(op, (*source.shape[:-1], width), **args)
        return View(node, _meta([*shape, width]).movedim(-1, dim))

    def nhwc(self, op: str, /, **args: Any) -> View:
        batch, width, *size = self.shape
        node = self.emit(op, (batch, *size, width), **args)
        return View(node, _meta(node.shape).movedim(-1, 1))

    def conv2d(self, x: View, weight: WeightRecipe, bias: WeightRecipe | None, *settings: Any) -> View:
        stride, padding, dilation, groups = settings
        require(groups == 1 and set(dilation) == {1}, "with groups or dilation")
        require(len(set(stride)) == len(set(padding)) == 1, "with unequal strides or padding")
        node = x.channels_at(1)
        if isinstance(x, Padded):
            require(padding[0] == 0, "with padding twice")
            # Padding on all sides is the same, if a first row and column of zero taps meet the surplus.
            weight = WeightRecipe.of("pad", WeightRecipe.of("channels_last", weight), 0, 0, 1, 0, 1, 0)
            return self.nhwc("conv", x=node, weight=weight, bias=bias, stride=stride[0], padding=1)
        if (stride[0], padding[0]) == (1, 0) and self.shape[2:] == x.tensor.shape[2:]:
            return self.nhwc("linear", x=node, weight=WeightRecipe.of("matrix", weight), bias=bias)
        weight = WeightRecipe.of("channels_last", weight)
        return self.nhwc("conv", x=node, weight=weight, bias=bias, stride=stride[0], padding=padding[0])

    def pad(self, x: View, sides: list[int], mode: str, value: float | None) -> View:
        require(list(sides) == [0, 1, 0, 1] and mode == "constant" and not value, "of another kind")
        return Padded(x.node, x.tensor)

    def linear(self, x: View, weight: WeightRecipe, bias: WeightRecipe | None) -> View:
        return self.with_channels_at(-1, x.node, "linear", x=x.channels_at(-1), weight=weight, bias=bias)

    def group_norm(
        self, x: View, groups: int, weight: WeightRecipe, bias: WeightRecipe, eps: float, _: bool
    ) -> View:
        require(len(x.node.shape) == 4 and weight and bias, "without pixels, scale or shift")
        sources = [x.channels_at(1)]
        return self.same_layout(
            x, "group_norm", sources=sources, weight=weight, bias=bias, groups=groups, eps=eps
        )

    def layer_norm(
        self, x: View, shape: list[int], weight: WeightRecipe, bias: WeightRecipe, eps: float, _: bool
    ) -> View:
        require(len(shape) == 1, "over several axes")
        return self.same_layout(x, "layer_norm", x=x.channels_at(-1), eps=eps, weight=weight, bias=bias)

    def scaled_dot_product_attention(self, q: View, k: View, v: View, mask: Any, *settings: Any) -> View:
        _, causal, scale, _ = settings
        if mask is not None:
            causal = isinstance(mask, Tensor) and torch.equal(mask, torch.ones_like(mask).tril())
            require(causal, "with a mask that is not causal")
        nodes = [View(x.node, x.tensor.transpose(1, 2).flatten(2)).channels_at(-1) for x in (q, k, v)]
        _, heads, _, size = q.tensor.shape
        args = dict(zip("qkv", nodes, strict=True))
        return self.same_layout(q, "attention", **args, heads=heads, scale=scale or size**-0.5, causal=causal)

    def silu(self, x: View) -> View:
        return self.same_layout(x, "activate", x=x.node, activation="silu")

    def sigmoid(self, x: View) -> View:
        return self.same_layout(x, "activate", x=x.node, activation="sigmoid")

    def gelu(self, x: View, approximate: str) -> View:
        require(approximate == "none", "with an approximation")
        return self.same_layout(x, "activate", x=x.node, activation="gelu")

    def add(self, x: View, y: View | WeightRecipe, alpha: float) -> View:
        require(alpha == 1 and isinstance(y, View | WeightRecipe), "of a constant")
        if isinstance(y, WeightRecipe):
            return self.same_layout(x, "add", x=x.channels_at(-1), y=y)
        if y.tensor.shape[2:] == (1, 1):
            return self.same_layout(x, "add_channels", x=x.channels_at(1), y=y.channels_at(1))
        return self._pair("add", x, y)

    def mul(self, x: View, y: View | float) -> View:
        if isinstance(y, View) and y.node.shape[1:-1] == (1, 1):  # A factor for each image and channel.
            return self.same_layout(x, "multiply", x=x.channels_at(1), y=y.channels_at(1))
        if isinstance(y, View):
            return self._pair("multiply", x, y)
        return x if y == 1 else self.same_layout(x, "multiply", x=x.node, y=float(y))

    def div(self, x: View, y: float) -> View:
        require(isinstance(y, int | float), "by a tensor")
        return self.mul(x, 1 / y)

    def _pair(self, op: str, x: View, y: View) -> View:
        is_alike = x.node.shape == y.node.shape and x.tensor.squeeze().stride() == y.tensor.squeeze().stride()
        require(is_alike, "of unlike tensors")
        return self.same_layout(x, op, x=x.node, y=y.node)

    def cat(self, views: list[View], dim: int) -> View:
        return self.with_channels_at(
            dim, views[0].node, "concat", sources=[x.channels_at(dim) for x in views]
        )

    concat = cat

    def chunk(self, x: View, count: int, dim: int) -> list[View]:
        node, size = x.channels_at(dim), self.shape[dim]
        spans = [(i * size, (i + 1) * size) for i in range(count)]
        return [
            self.with_channels_at(dim, node, "channels", x=node, start=start, stop=stop)
            for start, stop in spans
        ]

    def slice(self, x: View, dim: int, start: int | None, stop: int | None, step: int) -> View:
        start, stop, _ = slice(start, stop).indices(x.tensor.shape[dim])
        require(step == 1, "with a step")
        if self.shape == x.tensor.shape:
            return x
        return self.with_channels_at(dim, x.node, "channels", x=x.channels_at(dim), start=start, stop=stop)

    def upsample_nearest2d(self, x: View, size: list[int] | None, _: Any) -> View:
        require(
            [(n + 1) // 2 for n in self.shape[2:]] == list(x.tensor.shape[2:]), "by a factor other than 2"
        )
        like = None
        if size:  # diffusers asks for the size of the skip connection that comes next.
            like = next(node for node in reversed(self.nodes.values()) if list(node.shape[1:-1]) == size)
        return self.nhwc("upsample", x=x.channels_at(1), like=like)

    def embedding(self, table: WeightRecipe, index: View | Tensor, *_: Any) -> View | WeightRecipe:
        if isinstance(index, Tensor):
            require(index.flatten().tolist() == list(range(index.numel())), "of positions out of order")
            return WeightRecipe.of("rows", table, 0, index.numel())
        return View(self.emit("gather", self.shape, x=table, index=index.node), _meta(self.shape))

    def sinusoid(self, x: View, size: int, flip: bool, shift: float) -> View:
        node = self.emit(
            "sinusoid", self.shape, x=x.node, size=size, flip=flip, shift=shift, dtype=self.dtype
        )
        return View(node, _meta(self.shape))

    def call(self, target: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = target.__name__.split(".")[0]
        if name == "getitem":
            return target(*args)
        if name in IDENTITIES:
            return args[0]
        if not any(isinstance(x, View | WeightRecipe) for x in leaves(dict(enumerate(args)))):  # type: ignore[arg-type]
            return target(*args, **kwargs | ({"device": "cpu"} if "device" in kwargs else {}))
        require(name == "conv2d" or not isinstance(args[0], Padded), "after padding")
        if name in VIEWS or name == "reshape":
            try:
                view = (Tensor.view if name == "reshape" else target)(args[0].tensor, *args[1:], **kwargs)
            except RuntimeError:
                raise Unsupported("that moves data") from None
            return View(args[0].node, view)
        method: Callable[..., Any] | None = getattr(self, name, None)
        if method is None:
            raise Unsupported("")
        rest = parameters_of(target)[len(args) :]
        return method(*args, *(kwargs.get(argument.name, argument.default_value) for argument in rest))


def lift(
    exported: torch.export.ExportedProgram, inputs: Sequence[str], dtype: torch.dtype, title: str
) -> Program:
    """Convert `exported`, whose inputs and outputs are channels-last, or list every op that cannot be."""
    lifter, signature = Lifter(dtype), exported.graph_signature
    input_names = dict(zip(signature.user_inputs, inputs, strict=True))
    parameters = {**signature.inputs_to_parameters, **signature.inputs_to_buffers}
    values: dict[fx.Node, Any] = {}
    problems: dict[str, str] = {}
    *body, output = exported.graph.nodes
    for aten in body:
        example = aten.meta.get("val")
        lifter.shape = getattr(example[0] if isinstance(example, list) else example, "shape", ())
        path, _ = list(aten.meta.get("nn_module_stack", {"": ("", "")}).values())[-1]
        lifter.origin = path.removeprefix("model.")
        if aten.name in input_names:
            node = lifter.emit("input", lifter.shape, name=input_names[aten.name])
            values[aten] = View(node, _meta(lifter.shape))
        elif aten.op == "placeholder":
            values[aten] = WeightRecipe.of(
                "parameter", parameters.get(aten.name, aten.name).removeprefix("model.")
            )
        else:
            args, kwargs = fx.map_arg((aten.args, aten.kwargs), values.__getitem__)
            try:
                values[aten] = lifter.call(aten.target, args, dict(kwargs))
            except Unsupported as problem:
                # Later layout complaints would only be echoes of the placeholder below.
                if not problems or not str(problem):
                    problems.setdefault(f"{aten.target} {problem}".strip(), lifter.origin)
                placeholder = View(Node("input", {}, tuple(lifter.shape)), _meta(lifter.shape))
                values[aten] = [placeholder] * len(example) if isinstance(example, list) else placeholder
    if problems:
        raise BuildError(
            f"{title} uses ops that cannot be compiled:\n"
            + "\n".join(f"  {problem} (first in {origin})" for problem, origin in problems.items()),
            fix="use a checkpoint with a Stable Diffusion architecture",
        )
    views = [values[aten] for aten in output.args[0]]
    outputs = exported.call_spec.out_spec.unflatten(views)
    return Program({name: view.channels_at(-1) for name, view in outputs.items()})
