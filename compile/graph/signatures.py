"""The distinct calls in a Program, by op and argument shapes, with their costs and example arguments."""

import math
import re
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ait_diffusion.compile.example_inputs import RandomTensors
from ait_diffusion.compile.graph.program import Node, Program, call_reference, leaves, map_leaves
from ait_diffusion.runtime.bundle.manifest import Interface

WEIGHT_ARGUMENTS = ("weight", "extra_weights")


@dataclass(frozen=True)
class TensorMeta:
    shape: tuple[int, ...]
    row_stride: int  # More than the last size in a slice of a wider tensor's channels.
    dtype: torch.dtype

    @property
    def storage_shape(self) -> tuple[int, ...]:
        return (*self.shape[:-1], self.row_stride)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def view(self, storage: Tensor) -> Tensor:
        return storage[..., : self.shape[-1]]

    def empty(self, device: torch.device | str) -> Tensor:
        return self.view(torch.empty(self.storage_shape, dtype=self.dtype, device=device))


@dataclass
class OpSignature:
    op: str
    args: dict[str, Any]  # With a TensorMeta for each tensor.
    out: TensorMeta
    nodes: list[Node] = field(default_factory=list, repr=False)

    def empty_args(self, device: torch.device | str = "meta") -> dict[str, Any]:
        return map_leaves(
            lambda value: value.empty(device) if isinstance(value, TensorMeta) else value, self.args
        )

    def example(self, device: torch.device | str) -> dict[str, Any]:
        """Activations around 2 +- 3, and weights that keep them at that scale."""
        random = RandomTensors(device=device)

        def sample(name: str, meta: Any) -> Any:
            if not isinstance(meta, TensorMeta):
                return meta
            mean, std = 2.0, 3.0
            if name in WEIGHT_ARGUMENTS and len(meta.shape) > 1:
                mean, std = 0, _fan_in(meta) ** -0.5
            elif name in ("q", "k"):
                mean, std = 0, 1.5
            return meta.view(random.normal(meta.storage_shape, meta.dtype, mean, std))

        args: dict[str, Any] = {}
        for name, value in self.args.items():
            args |= map_leaves(partial(sample, name), {name: value})
        return args

    def bytes(self) -> int:
        """Each argument read once and the result written once."""
        if self.op == "channels":
            return 0
        if self.op == "gather":
            return 2 * self.out.nbytes
        read = {name: value for name, value in self.args.items() if name != "like"}
        total = self.out.nbytes + sum(meta.nbytes for meta in leaves(read) if isinstance(meta, TensorMeta))
        if self.op == "upsample_conv":  # Even sizes read only four of the phases.
            weight = self.args["weight"]
            total -= weight.nbytes - weight.nbytes * 4 // weight.shape[0] ** 2
        return total

    def flop(self) -> int:
        """Of GEMMs, convolutions and attention."""
        outputs = math.prod(self.out.shape)
        if self.op == "attention":
            return 4 * outputs * math.prod(self.args["k"].shape[1:-1])
        if self.op not in ("linear", "conv", "upsample_conv"):
            return 0
        k = _fan_in(self.args["weight"]) + sum(extra.shape[-1] for extra in self.args.get("extras", ()))
        if self.args.get("activation") == "geglu":
            outputs *= 2  # The value and the gate.
        return 2 * outputs * k

    @property
    def label(self) -> str:
        """What its kernels are named after."""
        return re.sub(r"\W+", "_", str(self))

    def __str__(self) -> str:
        def show(value: Any) -> str:
            return "x".join(map(str, value.shape))

        inputs = self.args.get("sources") or [self.args[k] for k in ("x", "q", "k") if k in self.args]
        notes = [k for k in ("channel_bias", "residual", "silu") if self.args.get(k)]
        notes += [f"+{extra.shape[-1]}" for extra in self.args.get("extras", ())]
        if activation := self.args.get("activation"):
            notes.append(activation)
        if self.args.get("stride") == 2:
            notes.append("stride 2")
        return " ".join([self.op, *map(show, inputs), f"-> {self.out.shape[-1]}", *notes])


def _fan_in(weight: TensorMeta) -> int:
    """Of a linear weight [out, in], or of a convolution's [..., height, width, in]."""
    return math.prod(weight.shape[-3:]) if len(weight.shape) > 2 else weight.shape[-1]


def _meta(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    is_slice = value.ndim > 1 and value.stride(-1) == 1 and not value.is_contiguous()
    return TensorMeta(tuple(value.shape), value.stride(-2) if is_slice else value.shape[-1], value.dtype)


def unique_ops(program: Program, interface: Interface, dims: dict[str, int]) -> list[OpSignature]:
    signatures: dict[str, OpSignature] = {}

    def call(node: Node, args: dict[str, Any]) -> Tensor:
        if node.op == "channels":
            return call_reference(node, args)
        metas = map_leaves(_meta, args)
        if (key := repr((node.op, metas))) not in signatures:
            out = call_reference(node, args)
            signatures[key] = OpSignature(
                node.op, metas, TensorMeta(tuple(out.shape), out.shape[-1], out.dtype)
            )
        signatures[key].nodes.append(node)
        return signatures[key].out.empty("meta")

    tensors = {
        name: torch.empty(spec.size(dims), dtype=getattr(torch, spec.dtype), device="meta")
        for name, spec in (interface.inputs | interface.weights).items()
    }
    program.run(tensors, tensors, call)
    return list(signatures.values())
