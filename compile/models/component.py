"""What every network of a checkpoint has in common."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ait_diffusion.compile.checkpoint.checkpoint import Checkpoint
from ait_diffusion.compile.example_inputs import RandomTensors
from ait_diffusion.compile.graph.export import export
from ait_diffusion.compile.graph.lift import lift
from ait_diffusion.compile.graph.program import Program
from ait_diffusion.compile.graph.rewrites import rewrite
from ait_diffusion.compile.target import Target
from ait_diffusion.runtime.bundle.limits import MAX_PROMPT_CHUNKS, MAX_TIMESTEPS
from ait_diffusion.runtime.bundle.manifest import CFG_BATCH, Interface, Range, TensorSpec, numbered

Dims = dict[str, int]


def _dimensions(specs: Mapping[str, TensorSpec]) -> set[str]:
    return {axis.dim for spec in specs.values() for axis in spec.axes if axis.dim}


class Component(ABC):
    """One network, which becomes one or more compiled modules."""

    name: str
    title: str
    part: str  # Its folder in a checkpoint.

    def __init__(self, checkpoint: Checkpoint, target: Target) -> None:
        self.checkpoint, self.target = checkpoint, target
        self.config = checkpoint.config(self.part)
        self.tokens: int = checkpoint.config("text_encoder")["max_position_embeddings"]
        self.ranges = {
            "texts": Range(min=1, max=2),
            "images": Range(min=1, max=target.max_batch),
            CFG_BATCH: Range(min=1, max=2 * target.max_batch),
            "steps": Range(min=1, max=MAX_TIMESTEPS),
            "tokens": Range(min=self.tokens, max=self.tokens * MAX_PROMPT_CHUNKS),
            "height": Range(
                min=target.height.min // target.vae_scale_factor,
                max=target.height.max // target.vae_scale_factor,
            ),
            "width": Range(
                min=target.width.min // target.vae_scale_factor,
                max=target.width.max // target.vae_scale_factor,
            ),
        }

    @property
    def modules(self) -> tuple[str, ...]:
        """The names of its `programs`."""
        return (self.name,)

    def variants(self) -> list["Component"]:
        """Itself, and the other forms of its network that are built with it, from the same weights."""
        return [self]

    def network(self, get: Callable[[str], nn.Module]) -> nn.Module:
        """The network that `call` takes, from the checkpoint's parts as `get` makes them."""
        return get(self.part)

    def load(self) -> nn.Module:
        return self.network(self.checkpoint.load)

    def meta_model(self) -> nn.Module:
        return self.network(self.checkpoint.meta_model)

    @abstractmethod
    def inputs(self) -> dict[str, TensorSpec]:
        """The arguments of `call`."""

    @abstractmethod
    def call(self, model: Any, *args: Any, **inputs: Any) -> dict[str, Tensor]:
        """Run the reference module on NHWC tensors."""

    @abstractmethod
    def axes(self, module: str, tensor: str) -> list[int | str]:
        """All but the channel axis of a module's output, or of an input that another module makes."""

    def reference(self, model: Any, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """What the component's modules, run in order, must return for `example` inputs."""
        return self.call(model, **inputs)

    def example(self, dims: Dims) -> dict[str, Tensor]:
        """Seeded inputs of realistic magnitudes."""
        random = RandomTensors()
        return {name: self._example(name, spec.size(dims), random) for name, spec in self.inputs().items()}

    def _example(self, name: str, shape: tuple[int, ...], random: RandomTensors) -> Tensor:
        return random.normal(shape, self.target.dtype)

    def lifted(self) -> Program:
        """The reference module as ops, before any rewrite."""
        # Sizes that differ at every level. Odd ones make diffusers state the size of each upsampling.
        dims = dict.fromkeys(self.ranges, 3) | {"tokens": self.tokens, "height": 16, "width": 40}
        if self._has_odd_sizes():
            dims |= {"height": 17, "width": 41}
        inputs = {
            name: torch.empty(
                spec.size(dims), device="meta", dtype=None if "float" in spec.dtype else torch.long
            )
            for name, spec in self.inputs().items()
        }
        exported = export(self.meta_model(), self.call, inputs)
        return lift(exported, list(inputs), self.target.dtype, self.title)

    def programs(self) -> dict[str, Program]:
        """The modules to build, in the order in which they run."""
        return {self.name: rewrite(self.lifted())}

    def interface(self, module: str, program: Program) -> Interface:
        known = self._known_inputs(module)
        inputs, outputs = (
            {
                name: known.get(name) or self._spec(*self.axes(module, name), node.width)
                for name, node in nodes.items()
            }
            for nodes in (program.inputs(), program.outputs)
        )
        used = _dimensions(inputs)
        shapes = {name: value.shape for name, value in self.meta_model().named_parameters()}
        return Interface(
            dims={name: span for name, span in self.ranges.items() if name in used},
            inputs=inputs,
            outputs=outputs,
            weights={name: self._spec(*weight.shape(shapes)) for weight, name in program.weights().items()},
        )

    def numbered(self, index: int) -> "Component":
        """As the one at `index` among several of its kind."""
        other = copy.copy(self)
        other.name, other.part = numbered(self.name, index), numbered(self.part, index)
        other.title = f"{self.title} {index + 1}" if index else self.title
        return other

    def native_dims(self, images: int = 1) -> Dims:
        """The shape that kernels are tuned for: the native size, with guidance."""
        target = self.target
        size = {
            "height": target.height.native // target.vae_scale_factor,
            "width": target.width.native // target.vae_scale_factor,
        }
        return {
            "texts": 2,
            "images": images,
            CFG_BATCH: 2 * images,
            "steps": 50,
            "tokens": self.tokens,
        } | size

    def cases(self) -> list[Dims]:
        """Shapes to verify at: native, the smallest, and a batch at a size that fills no tile."""
        smallest = {name: span.min for name, span in self.ranges.items()}
        images = min(self.target.max_batch, 4 if self.target.device.type == "cuda" else 2)
        odd = self.native_dims(images) | {
            CFG_BATCH: 2 * images - 1 if images > 1 else 2,  # One image of the batch goes without guidance.
            "tokens": self.ranges["tokens"].max,
        }
        for name, extent, extra in (("height", self.target.height, 1), ("width", self.target.width, 3)):
            odd[name] = min(extent.max, extent.min + extra * extent.multiple) // self.target.vae_scale_factor
        used = _dimensions(self.inputs())
        cases = [{k: v for k, v in case.items() if k in used} for case in (self.native_dims(), smallest, odd)]
        return [case for number, case in enumerate(cases) if case not in cases[:number]]

    def _spec(self, *shape: int | str) -> TensorSpec:
        return TensorSpec(shape=list(shape), dtype=self.target.dtype_name)

    def _image_spec(self) -> TensorSpec:
        return self._spec(
            1, f"{self.target.vae_scale_factor}*height", f"{self.target.vae_scale_factor}*width", 3
        )

    def _known_inputs(self, module: str) -> dict[str, TensorSpec]:
        return self.inputs()

    def _has_odd_sizes(self) -> bool:
        return False
