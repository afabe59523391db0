"""What every stock network has in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ait_diffusion.compile.checkpoint import Checkpoint
from ait_diffusion.compile.graph.export import export
from ait_diffusion.compile.graph.lift import lift
from ait_diffusion.compile.graph.program import Program
from ait_diffusion.compile.graph.rewrites import rewrite
from ait_diffusion.compile.target import Target
from ait_diffusion.runtime.manifest import Interface, Range, TensorSpec
from ait_diffusion.runtime.options import MAX_PROMPT_CHUNKS

Dims = dict[str, int]
MAX_TIMESTEPS = 4096  # Some schedulers call the UNet more than once per step.


def _dimensions(specs: Mapping[str, TensorSpec]) -> set[str]:
    return {
        axis.rpartition("*")[2] for spec in specs.values() for axis in spec.shape if isinstance(axis, str)
    }


class Component(ABC):
    name: ClassVar[str]
    title: ClassVar[str]
    part: ClassVar[str]  # Its folder in a checkpoint.

    def __init__(self, checkpoint: Checkpoint, target: Target) -> None:
        self.checkpoint, self.target = checkpoint, target
        self.config = checkpoint.config(self.part)
        self.tokens: int = checkpoint.config("text_encoder")["max_position_embeddings"]
        self.ranges = {
            "texts": Range(min=1, max=2),
            "images": Range(min=1, max=target.max_batch),
            "rows": Range(min=1, max=2 * target.max_batch),
            "steps": Range(min=1, max=MAX_TIMESTEPS),
            "tokens": Range(min=self.tokens, max=self.tokens * MAX_PROMPT_CHUNKS),
            "height": Range(min=target.height.min // target.pixels, max=target.height.max // target.pixels),
            "width": Range(min=target.width.min // target.pixels, max=target.width.max // target.pixels),
        }

    @property
    def modules(self) -> tuple[str, ...]:
        """The names of its `programs`."""
        return (self.name,)

    def stock(self, get: Callable[[str], nn.Module]) -> nn.Module:
        """The network that `call` takes, from the checkpoint's parts as `get` makes them."""
        return get(self.part)

    def load(self) -> nn.Module:
        return self.stock(self.checkpoint.load)

    def skeleton(self) -> nn.Module:
        return self.stock(self.checkpoint.skeleton)

    @abstractmethod
    def inputs(self) -> dict[str, TensorSpec]:
        """The arguments of `call`."""

    @abstractmethod
    def call(self, model: Any, *args: Any, **inputs: Any) -> dict[str, Tensor]:
        """Run the stock module on channels-last tensors."""

    @abstractmethod
    def axes(self, module: str, tensor: str) -> list[int | str]:
        """All but the channel axis of a module's output, or of an input that another module makes."""

    def reference(self, model: Any, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """What the component's modules, run in order, must return for `example` inputs."""
        return self.call(model, **inputs)

    def example(self, dims: Dims) -> dict[str, Tensor]:
        """Seeded inputs of realistic magnitudes, rounded so that every precision sees the same numbers."""
        generator = torch.Generator().manual_seed(0)
        return {name: self._draw(name, spec.size(dims), generator) for name, spec in self.inputs().items()}

    def _draw(self, name: str, size: tuple[int, ...], generator: torch.Generator) -> Tensor:
        return torch.randn(size, generator=generator).to(self.target.dtype)

    def lifted(self) -> Program:
        """The stock module as ops, before any rewrite."""
        # Sizes that differ at every level. Odd ones make diffusers state the size of each upsampling.
        dims = dict.fromkeys(self.ranges, 3) | {"tokens": self.tokens, "height": 16, "width": 40}
        if self._is_ragged():
            dims |= {"height": 17, "width": 41}
        inputs = {
            name: torch.empty(
                spec.size(dims), device="meta", dtype=None if "float" in spec.dtype else torch.long
            )
            for name, spec in self.inputs().items()
        }
        exported = export(self.skeleton(), self.call, inputs)
        return lift(exported, list(inputs), self.target.dtype, self.title)

    def programs(self) -> dict[str, Program]:
        """The modules to build, in the order in which they run."""
        return {self.name: rewrite(self.lifted())}

    def interface(self, module: str, program: Program) -> Interface:
        known = self._known_inputs(module)
        inputs, outputs = (
            {
                name: known.get(name) or self._float(*self.axes(module, name), node.width)
                for name, node in nodes.items()
            }
            for nodes in (program.inputs(), program.outputs)
        )
        used = _dimensions(inputs)
        shapes = dict(self.skeleton().named_parameters())
        return Interface(
            dims={name: span for name, span in self.ranges.items() if name in used},
            inputs=inputs,
            outputs=outputs,
            weights={
                name: self._float(*weight.make(shapes.__getitem__, "meta").shape)
                for weight, name in program.weights().items()
            },
        )

    def native_dims(self, images: int = 1) -> Dims:
        """The shape that kernels are tuned for: the native size, with guidance."""
        target = self.target
        size = {
            "height": target.height.native // target.pixels,
            "width": target.width.native // target.pixels,
        }
        return {"texts": 2, "images": images, "rows": 2 * images, "steps": 50, "tokens": self.tokens} | size

    def cases(self) -> list[Dims]:
        """Shapes to verify at: native, the smallest, and a batch at a size that fills no tile."""
        smallest = {name: span.min for name, span in self.ranges.items()}
        images = min(self.target.max_batch, 4 if self.target.device.type == "cuda" else 2)
        ragged = self.native_dims(images) | {
            "rows": 2 * images - (images > 1),
            "tokens": self.ranges["tokens"].max,
        }
        for name, extent, extra in (("height", self.target.height, 1), ("width", self.target.width, 3)):
            ragged[name] = min(extent.max, extent.min + extra * extent.multiple) // self.target.pixels
        used = _dimensions(self.inputs())
        cases = [
            {k: v for k, v in case.items() if k in used} for case in (self.native_dims(), smallest, ragged)
        ]
        return [case for number, case in enumerate(cases) if case not in cases[:number]]

    def _float(self, *shape: int | str) -> TensorSpec:
        return TensorSpec(shape=list(shape), dtype=self.target.dtype_name)

    def _picture(self) -> TensorSpec:
        return self._float(1, f"{self.target.pixels}*height", f"{self.target.pixels}*width", 3)

    def _known_inputs(self, module: str) -> dict[str, TensorSpec]:
        return self.inputs()

    def _is_ragged(self) -> bool:
        return False
