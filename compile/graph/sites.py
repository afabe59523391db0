"""The distinct calls in a Program, by op and argument shapes, and seeded tensors to make them with."""

import math
import re
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ait_diffusion.compile.graph.program import Node, Program, call_reference, leaves, map_leaves
from ait_diffusion.runtime.manifest import Interface

WEIGHT_ARGUMENTS = ("weight", "extra_weights")


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    pitch: int  # Between rows: more than the last size, for some channels of a wider tensor.
    dtype: torch.dtype

    def view(self, rows: Tensor) -> Tensor:
        return rows[..., : self.shape[-1]]

    def empty(self, device: torch.device | str) -> Tensor:
        return self.view(torch.empty(*self.shape[:-1], self.pitch, dtype=self.dtype, device=device))


@dataclass
class Site:
    op: str
    args: dict[str, Any]  # With a Layout for each tensor.
    out: Layout
    nodes: list[Node] = field(default_factory=list, repr=False)

    def shapes(self, device: torch.device | str = "meta") -> dict[str, Any]:
        return map_leaves(
            lambda value: value.empty(device) if isinstance(value, Layout) else value, self.args
        )

    def example(self, device: torch.device | str) -> dict[str, Any]:
        """Activations around 2 +- 3, and weights that keep them at that scale."""
        generator, args = torch.Generator(device).manual_seed(0), self.shapes(device)
        for name, value in args.items():
            for tensor in leaves({name: value}):
                if not isinstance(tensor, Tensor):
                    continue
                if name in WEIGHT_ARGUMENTS and tensor.ndim > 1:
                    tensor.normal_(
                        0,
                        math.prod(tensor.shape[-3 if tensor.ndim > 2 else -1 :]) ** -0.5,
                        generator=generator,
                    )
                else:
                    tensor.normal_(*(0, 1.5) if name in ("q", "k") else (2, 3), generator=generator)
        return args

    def bytes(self) -> int:
        """Each argument read once and the result written once."""
        if self.op == "channels":
            return 0
        read = [
            value
            for value in leaves({k: v for k, v in self.args.items() if k != "like"})
            if isinstance(value, Layout)
        ]
        sizes = [math.prod(layout.shape) * layout.dtype.itemsize for layout in (*read, self.out)]
        if self.op == "upsample_conv":  # Even sizes use four phases.
            sizes[1] = sizes[1] * 4 // self.args["weight"].shape[0] ** 2
        return 2 * sizes[-1] if self.op == "gather" else sum(sizes)

    def flop(self) -> int:
        """Of matrix products, convolutions and attention."""
        outputs = math.prod(self.out.shape)
        if self.op == "attention":
            return 4 * outputs * math.prod(self.args["k"].shape[1:-1])
        if self.op not in ("linear", "conv", "upsample_conv"):
            return 0
        depth = math.prod(self.args["weight"].shape[-1 if self.op == "linear" else -3 :])
        depth += sum(extra.shape[-1] for extra in self.args.get("extras", ()))
        return 2 * outputs * depth * (2 if self.args.get("activation") == "geglu" else 1)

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
        notes += [self.args.get("activation") or "", "stride 2" * (self.args.get("stride") == 2)]
        return " ".join(filter(None, [self.op, *map(show, inputs), f"-> {self.out.shape[-1]}", *notes]))


def _layout(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    is_slice = value.ndim > 1 and value.stride(-1) == 1 and not value.is_contiguous()
    return Layout(tuple(value.shape), value.stride(-2) if is_slice else value.shape[-1], value.dtype)


def find_sites(program: Program, interface: Interface, dims: dict[str, int]) -> list[Site]:
    sites: dict[str, Site] = {}

    def call(node: Node, args: dict[str, Any]) -> Tensor:
        if node.op == "channels":
            return call_reference(node, args)
        layouts = map_leaves(_layout, args)
        if (key := repr((node.op, layouts))) not in sites:
            out = call_reference(node, args)
            sites[key] = Site(node.op, layouts, Layout(tuple(out.shape), out.shape[-1], out.dtype))
        sites[key].nodes.append(node)
        return sites[key].out.empty("meta")

    tensors = {
        name: torch.empty(spec.size(dims), dtype=getattr(torch, spec.dtype), device="meta")
        for name, spec in (interface.inputs | interface.weights).items()
    }
    program.run(tensors, tensors, call)
    return list(sites.values())
