"""A legalized Program as an AITemplate graph, in which every activation has four axes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import sympy
from aitemplate.compiler import ops
from aitemplate.compiler.base import IntImm, IntVar, Operator, Tensor

from ait_diffusion.compile.backends.aitemplate import kernels, pointwise
from ait_diffusion.compile.backends.aitemplate.kernels import NAME, Kernel
from ait_diffusion.compile.backends.aitemplate.legalize import ACTIVATIONS, VECTOR
from ait_diffusion.compile.backends.aitemplate.tune import ConvProblem
from ait_diffusion.compile.graph.program import Node, Program
from ait_diffusion.runtime.bundle.manifest import Interface, TensorSpec
from ait_diffusion.runtime.errors import BuildError

MAX_ELEMENTS = 2**31 - 1  # Kernels index with 32 bits.


@dataclass
class Step:
    """An operator of the graph, and the host code that runs it."""

    op: Any
    node: Node
    kernel: Kernel | ConvProblem | None  # A convolution's is chosen by tuning, and a view has none.
    call: str | None = None  # By default AITemplate writes it.
    condition: str = "true"

    @property
    def purpose(self) -> str:
        return f"{self.node.op} in {self.node.origin or 'the model'}"


@dataclass(frozen=True)
class Value:
    """Channels `start` to `stop` of a tensor."""

    tensor: Any
    start: int
    stop: int

    @classmethod
    def whole(cls, tensor: Any) -> "Value":
        return cls(tensor, 0, tensor.shape()[3].value())

    @property
    def pixels(self) -> list[Any]:
        return self.tensor.shape()[:3]

    @property
    def width(self) -> int:
        return self.stop - self.start

    @property
    def stride(self) -> int:
        return self.tensor.shape()[3].value()

    @property
    def is_aligned(self) -> bool:
        return not any(size % VECTOR for size in (self.start, self.stop, self.stride))

    @property
    def pointer(self) -> str:
        return f"static_cast<char*>((void*){_name(self.tensor)}) + {2 * self.start}"

    @property
    def view(self) -> str:
        return f"{{{self.pointer}, {', '.join(map(_size, self.pixels))}, {self.width}, {self.stride}}}"


def _name(item: Any) -> str:
    return item._attrs["name"]


def _size(dim: Any) -> str:
    return str(dim.value()) if isinstance(dim, IntImm) else _name(dim)


def _symbol(name: str) -> sympy.Symbol:
    return sympy.Symbol(name, integer=True, positive=True)


def _dim(name: str, low: int, high: int) -> Any:
    return IntVar([low, high], f"dim_{name}", _symbol(name)) if low < high else IntImm(low)


class Lowering:
    """Has one method for each op of a legalized Program, under that op's name."""

    def __init__(self, program: Program, interface: Interface, native: Mapping[str, int]) -> None:
        self.steps: list[Step] = []
        # For each input of indices, the rows that it picks from.
        self.index_limits: dict[str, int | str] = {}
        self._dense: dict[tuple[str, int, int], Any] = {}
        self._count = 0
        self._dtype = next(iter(interface.outputs.values())).dtype
        self._node = next(iter(program.outputs.values()))
        self._native = {_symbol(name): native.get(name, span.max) for name, span in interface.dims.items()}
        self._ends = {name: (span.min, span.max) for name, span in interface.dims.items()}
        self._dims = {name: _dim(name, *ends) for name, ends in self._ends.items()}
        self._input_names: dict[str, str] = {}
        inputs = {name: self._input(name, spec) for name, spec in interface.inputs.items()}
        weights = {
            name: Tensor(spec.shape, name=name, dtype=spec.dtype) for name, spec in interface.weights.items()
        }
        values = program.run(inputs, weights, self._lower)
        self.outputs = [self._output(name, values[name], spec) for name, spec in interface.outputs.items()]

    def _lower(self, node: Node, args: dict[str, Any]) -> Value:
        self._node = node
        return getattr(self, node.op)(**args)

    def _input(self, name: str, spec: TensorSpec) -> Value:
        shape = []
        for axis in spec.axes:
            factor, dim, divisor = axis
            if not dim:
                shape.append(IntImm(factor))
            elif divisor > 1:  # Only kernels that take each operand's own sizes read such an input.
                low, high = (axis.size({dim: end}) for end in self._ends[dim])
                shape.append(self._dims.setdefault(f"{dim}_{divisor}", _dim(f"{dim}_{divisor}", low, high)))
            elif factor == 1:
                shape.append(self._dims[dim])
            else:  # Any input may be the only one that gives this dimension.
                shape.append(self._dims[dim] * factor)
        # Names become C++ members, where `time` or `image` might hide something.
        tensor = self._label(Tensor(shape, name=f"in_{name}", dtype=spec.dtype, is_input=True))
        pixels, width = (shape[:-1], shape[-1]) if spec.dtype == self._dtype else (shape, IntImm(1))
        value = self._reshape(tensor, [pixels[0], *[IntImm(1)] * (3 - len(pixels)), *pixels[1:], width])
        self._input_names[_name(value)] = name
        return Value.whole(value)

    def _output(self, name: str, value: Value, spec: TensorSpec) -> Any:
        tensor = self._tensor(value)
        if tensor._attrs["dst_ops"] or tensor._attrs["is_view_of"] or not tensor.src_ops():
            tensor = self._pointwise("map", "u", value.pixels, value.width, value).tensor
        shape = tensor.shape()
        # Always a view, so that renaming it leaves the calls that are written already as they are.
        tensor = self._reshape(tensor, [shape[0], *shape[5 - len(spec.shape) :]])
        tensor._attrs.update(name=f"out_{name}", is_output=True)
        return tensor

    def _label(self, tensor: Any) -> Any:
        self._count += 1
        tensor._attrs["name"] = _name(tensor) or f"t{self._count}"
        for axis, dim in enumerate(tensor.shape()):
            dim._attrs["name"] = _name(dim) or f"t{self._count}_{axis}"
        if (count := math.prod(dim.upper_bound() for dim in tensor.shape())) > MAX_ELEMENTS:
            raise BuildError(
                f"{self._node.op} in {self._node.origin} is too large for AITemplate",
                cause=f"it can have {count:,} elements, and kernels index up to {MAX_ELEMENTS:,}",
                fix="build for a smaller --width, --height or --batch-size",
            )
        return tensor

    def _custom(
        self, inputs: Sequence[Any], shape: Sequence[Any], kernel: Kernel | None, **options: Any
    ) -> Any:
        op = Operator()
        op._attrs.update(op="custom", inputs=list(inputs))
        op._set_depth()
        output = self._label(Tensor(list(shape), src_ops={op}, dtype=self._dtype, **options))
        op._attrs["outputs"] = [output]
        self.steps.append(Step(op, self._node, kernel, ""))
        return output

    def _reshape(self, tensor: Any, shape: Sequence[Any]) -> Any:
        return self._custom([tensor], shape, None, is_view_of=tensor)

    def _pointwise(
        self,
        load: str,
        math: str,
        pixels: Sequence[Any],
        width: int,
        *operands: Value,
        s: float = 0,
        t: float = 0,
    ) -> Value:
        is_aligned = not width % VECTOR and all(x.is_aligned for x in operands if x.tensor.dtype() != "int64")
        kernel = pointwise.kernel(load, math, VECTOR if is_aligned else 1, self._dtype)
        out = Value.whole(self._custom([x.tensor for x in operands], [*pixels, IntImm(width)], kernel))
        views = [out.view, operands[0].view, operands[-1].view]
        self.steps[-1].call = f"{NAME}({', '.join(views)}, {float(s)}, {float(t)}, stream);"
        return out

    def _tensor(self, x: Value) -> Any:
        """The value as a tensor of its own, for kernels that cannot read a slice."""
        key = (_name(x.tensor), x.start, x.stop)
        if x.width != x.stride and key not in self._dense:
            self._dense[key] = self._pointwise("map", "u", x.pixels, x.width, x).tensor
        return self._dense.get(key, x.tensor)

    def _operand(self, x: Any, axis: int) -> Value:
        """A weight as a Value, with its rows along `axis`."""
        if isinstance(x, Value):
            return x
        *rows, width = x.shape()
        shape = [IntImm(math.prod(dim.value() for dim in rows) if i == axis else 1) for i in range(3)]
        return Value.whole(self._reshape(x, [*shape, width]))

    def _native_size(self, dim: Any) -> int:
        return int(sympy.sympify(dim.symbolic_value()).subs(self._native))

    def conv(
        self,
        x: Value,
        weight: Any,
        bias: Any,
        stride: int = 1,
        padding: int = 0,
        residual: Value | None = None,
        only_if_odd: Value | None = None,
    ) -> Value:
        op, y = kernels.conv_op(
            self._tensor(x), weight, bias, residual and self._tensor(residual), stride, padding
        )
        sizes = tuple(map(self._native_size, x.pixels)), tuple(dim.value() for dim in weight.shape())
        self.steps.append(
            Step(op, self._node, ConvProblem(*sizes, stride, padding, residual is not None, self._dtype))
        )
        if only_if_odd:
            self.steps[-1].condition = " || ".join(f"{_size(dim)} % 2" for dim in only_if_odd.pixels[1:])
        return Value.whole(self._label(y))

    def group_norm(
        self, sources: list[Value], weight: Any, bias: Any, groups: int, eps: float, silu: bool = False
    ) -> Value:
        x = self.concat(sources)
        op = (ops.group_norm_swish if silu else ops.group_norm)(groups, x.width)
        y = op(self._tensor(x), weight, bias, eps=float(eps))
        self.steps.append(Step(op, self._node, kernels.group_norm(op)))
        return Value.whole(self._label(y))

    def layer_norm(self, x: Value, eps: float, weight: Any = None, bias: Any = None) -> Value:
        op = ops.layernorm()
        y = op(self._tensor(x), weight, bias, [x.width], float(eps))
        self.steps.append(Step(op, self._node, kernels.layer_norm(op)))
        return Value.whole(self._label(y))

    def attention(
        self, q: Value, k: Value, v: Value, heads: int, scale: float, causal: bool = False
    ) -> Value:
        q, k, v = (x if x.is_aligned else Value.whole(self._tensor(x)) for x in (q, k, v))
        size = q.width // heads
        y = self._custom(
            [q.tensor, k.tensor, v.tensor], [*q.pixels, IntImm(q.width)], kernels.attention(size, self._dtype)
        )
        step = self.steps[-1]
        # Heads that do not fit in registers accumulate in fp32 in the workspace.
        step.op._attrs["workspace"] = 2 * y.size_bytes() if size > 128 else 0
        queries, keys = (" * ".join(map(_size, x.pixels[1:])) for x in (q, k))
        step.call = (
            f"int64_t batch = {_size(q.pixels[0])}, keys = {keys}, queries = {queries};\n"
            f"{NAME}({_name(y)}, {q.pointer}, {k.pointer}, {v.pointer}, &batch, &keys, &queries, {heads}, "
            f"{size}, {size}, 0, {scale}, {int(causal)}, true, nullptr, true, nullptr, "
            f"{q.stride}, {k.stride}, {v.stride}, global_workspace_, stream);"
        )
        return Value.whole(y)

    def channels(self, x: Value, start: int, stop: int) -> Value:
        return replace(x, start=x.start + start, stop=x.start + stop)

    def pad(self, x: Value, width: int) -> Value:
        return self._pointwise("map", "u", x.pixels, width, x)

    def concat(self, sources: list[Value]) -> Value:
        return reduce(lambda a, b: self._pointwise("concat", "u", a.pixels, a.width + b.width, a, b), sources)

    def activate(self, x: Value, activation: str) -> Value:
        if activation != "geglu":
            return self._pointwise("map", ACTIVATIONS[activation], x.pixels, x.width, x)
        half = x.width // 2
        halves = self.channels(x, 0, half), self.channels(x, half, x.width)
        return self._pointwise("combine", "u * gelu(v)", x.pixels, half, *halves)

    def add(self, x: Value, y: Any) -> Value:
        return self._pointwise("combine", "u + v", x.pixels, x.width, x, self._operand(y, 2))

    add_channels = add

    def multiply(self, x: Value, y: Value | float) -> Value:
        if isinstance(y, int | float):
            return self._pointwise("map", "u * s", x.pixels, x.width, x, s=y)
        return self._pointwise("combine", "u * v", x.pixels, x.width, x, self._operand(y, 2))

    def gather(self, x: Any, index: Value) -> Value:
        x = self._operand(x, 0)
        if name := self._input_names.get(_name(index.tensor)):
            rows = x.pixels[0]
            self.index_limits[name] = rows.value() if isinstance(rows, IntImm) else str(rows.symbolic_value())
        rest = index.pixels[1:] if index.pixels[2].upper_bound() > 1 else x.pixels[1:]
        return self._pointwise("gather", "u", [index.pixels[0], *rest], x.width, x, index)

    def sinusoid(self, x: Value, size: int, flip: bool, shift: float, dtype: object) -> Value:
        return self._pointwise("sinusoid", "u", x.pixels, size, x, s=shift, t=flip)

    def _enlarge(self, load: str, x: Value, like: Value | None, width: int, *operands: Value) -> Value:
        sides = like.pixels[1:] if like else [dim * 2 for dim in x.pixels[1:]]
        out = self._pointwise(load, "u", [x.pixels[0], *sides], width, *operands)
        step = self.steps[-1]
        if not like:
            pairs = zip(sides, x.pixels[1:], strict=True)
            step.call = "".join(f"{_name(a)} = 2 * {_size(b)};\n" for a, b in pairs) + str(step.call)
        return out

    def upsample(self, x: Value, like: Value | None = None) -> Value:
        return self._enlarge("upsample", x, like, x.width, x)

    def interleave(
        self, x: Value, phases: Value, edges: Value | None = None, like: Value | None = None
    ) -> Value:
        return self._enlarge("interleave", x, like, phases.width // 4, phases, edges or phases)
