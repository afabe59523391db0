"""The stock networks of a checkpoint: how each is called, which modules it becomes, and at what shapes."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from ait_diffusion.compile.checkpoint import Checkpoint
from ait_diffusion.compile.graph.export import export
from ait_diffusion.compile.graph.hoist import hoist, share_prefix
from ait_diffusion.compile.graph.lift import lift
from ait_diffusion.compile.graph.program import Program
from ait_diffusion.compile.graph.rewrites import rewrite
from ait_diffusion.compile.target import Target
from ait_diffusion.runtime.manifest import Extent, Interface, Range, TensorSpec

Dims = dict[str, int]
MAX_TIMESTEPS = 4096  # Some schedulers call the UNet more than once per step.


class Component(ABC):
    name: ClassVar[str]
    title: ClassVar[str]
    part: ClassVar[str]  # Its folder in a checkpoint.

    def __init__(self, checkpoint: Checkpoint, target: Target) -> None:
        self.checkpoint, self.target = checkpoint, target
        self.config = checkpoint.config(self.part)
        text = checkpoint.config("text_encoder")
        self.tokens: int = text["max_position_embeddings"]
        self.text_width: int = text["hidden_size"]
        self.ranges = {
            "texts": Range(min=1, max=2),
            "images": Range(min=1, max=target.max_batch),
            "rows": Range(min=1, max=2 * target.max_batch),
            "steps": Range(min=1, max=MAX_TIMESTEPS),
            "tokens": Range(min=self.tokens, max=self.tokens),
            "height": Range(min=target.height.min // target.pixels, max=target.height.max // target.pixels),
            "width": Range(min=target.width.min // target.pixels, max=target.width.max // target.pixels),
        }

    @property
    def modules(self) -> tuple[str, ...]:
        """The names of its `programs`."""
        return (self.name,)

    @abstractmethod
    def inputs(self) -> dict[str, TensorSpec]:
        """The arguments of `call`."""

    @staticmethod
    @abstractmethod
    def call(model: Any, *args: Any, **inputs: Any) -> dict[str, Tensor]:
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
        exported = export(self.checkpoint.skeleton(self.part), self.call, inputs)
        return lift(exported, list(inputs), self.target.dtype, self.title)

    def programs(self) -> dict[str, Program]:
        """The modules to build, in the order in which they run."""
        return {self.name: rewrite(self.lifted())}

    def interface(self, module: str, program: Program) -> Interface:
        known = self.inputs() | {"owner": TensorSpec(shape=["rows"], dtype="int64")}
        if module != self.name:
            known = {name: self._hoisted(spec) for name, spec in known.items()}
        inputs, outputs = (
            {
                name: known.get(name) or self._float(*self.axes(module, name), node.width)
                for name, node in nodes.items()
            }
            for nodes in (program.inputs(), program.outputs)
        )
        used = {
            axis.rpartition("*")[2]
            for spec in inputs.values()
            for axis in spec.shape
            if isinstance(axis, str)
        }
        shapes = dict(self.checkpoint.skeleton(self.part).named_parameters())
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
        used = {axis for spec in self.inputs().values() for axis in spec.shape}
        cases = [
            {k: v for k, v in case.items() if k in used} for case in (self.native_dims(), smallest, ragged)
        ]
        return [case for number, case in enumerate(cases) if case not in cases[:number]]

    def _float(self, *shape: int | str) -> TensorSpec:
        return TensorSpec(shape=list(shape), dtype=self.target.dtype_name)

    @staticmethod
    def _hoisted(spec: TensorSpec) -> TensorSpec:
        """The per-request module takes every step's timestep at once, where the UNet took each image's."""
        return TensorSpec(
            shape=["steps" if axis == "images" else axis for axis in spec.shape], dtype=spec.dtype
        )

    def _is_ragged(self) -> bool:
        return False


class Clip(Component):
    name, title, part = "clip", "CLIP", "text_encoder"

    def inputs(self) -> dict[str, TensorSpec]:
        return {"token_ids": TensorSpec(shape=["texts", self.tokens], dtype="int64")}

    @staticmethod
    def call(model: Any, token_ids: Tensor) -> dict[str, Tensor]:
        positions = torch.arange(token_ids.shape[1], device=token_ids.device)[None]
        return {"text": model(token_ids, position_ids=positions)[0]}

    def axes(self, module: str, tensor: str) -> list[int | str]:
        return ["texts", self.tokens]

    def _draw(self, name: str, size: tuple[int, ...], generator: torch.Generator) -> Tensor:
        return torch.randint(self.config["vocab_size"], size, generator=generator)


class Unet(Component):
    name, title, part = "unet", "UNet", "unet"
    modules = ("conditioning", "unet")

    def inputs(self) -> dict[str, TensorSpec]:
        return {
            "sample": self._float("images", "height", "width", self.config["in_channels"]),
            "timestep": TensorSpec(shape=["images"], dtype="float32"),
            "text": self._float("rows", "tokens", self.text_width),
        }

    @staticmethod
    def call(model: Any, sample: Tensor, timestep: Tensor, text: Tensor) -> dict[str, Tensor]:
        return {"prediction": model(sample.permute(0, 3, 1, 2), timestep, text).sample.permute(0, 2, 3, 1)}

    def programs(self) -> dict[str, Program]:
        step = rewrite(self.lifted())
        conditioning = hoist(step, {"timestep": "time", "text": "context"})
        share_prefix(step, {"context"}, "owner")
        return {"conditioning": conditioning, "unet": step}

    def axes(self, module: str, tensor: str) -> list[int | str]:
        if tensor == "time":
            return ["images" if module == self.name else "steps"]
        return ["rows", "tokens"] if tensor == "context" else ["rows", "height", "width"]

    def example(self, dims: Dims) -> dict[str, Tensor]:
        return super().example(dims) | {"owner": torch.arange(dims["rows"]) * dims["images"] // dims["rows"]}

    def reference(self, model: Any, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        owner = inputs["owner"]
        return self.call(model, inputs["sample"][owner], inputs["timestep"][owner], inputs["text"])

    def _draw(self, name: str, size: tuple[int, ...], generator: torch.Generator) -> Tensor:
        if name == "timestep":
            return torch.randint(1000, size, generator=generator).float()
        return super()._draw(name, size, generator)

    def _is_ragged(self) -> bool:
        """Whether any size in range has an odd side at some level."""
        stride = self.target.pixels * 2 ** (len(self.config["block_out_channels"]) - 1)

        def sizes(extent: Extent) -> range:
            return range(extent.min, extent.max + 1, extent.multiple)

        return any(size % stride for size in (*sizes(self.target.width), *sizes(self.target.height)))


class Vae(Component):
    """The decoder. It takes one image at a time, which fills a GPU and bounds its memory."""

    name, title, part = "vae", "VAE", "vae"

    def inputs(self) -> dict[str, TensorSpec]:
        return {"latents": self._float(1, "height", "width", self.config["latent_channels"])}

    @staticmethod
    def call(model: Any, latents: Tensor) -> dict[str, Tensor]:
        return {"image": model.decode(latents.permute(0, 3, 1, 2)).sample.permute(0, 2, 3, 1)}

    def axes(self, module: str, tensor: str) -> list[int | str]:
        return [1, f"{self.target.pixels}*height", f"{self.target.pixels}*width"]

    def _draw(self, name: str, size: tuple[int, ...], generator: torch.Generator) -> Tensor:
        return super()._draw(name, size, generator) / self.config["scaling_factor"]


COMPONENTS: tuple[type[Component], ...] = (Unet, Vae, Clip)  # The slowest to build first.
