"""What the UNet and a ControlNet share: one module for each request, and one for each step."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from ait_diffusion.compile.example_inputs import RandomTensors
from ait_diffusion.compile.graph.hoist import hoist, share_prefix
from ait_diffusion.compile.graph.program import Program
from ait_diffusion.compile.graph.rewrites import rewrite
from ait_diffusion.compile.models.component import Component, Dims
from ait_diffusion.runtime.bundle.manifest import CFG_BATCH, IMAGE_INDEX, RESIDUAL, Extent, TensorSpec


class StepNetwork(Component):
    time_inputs: ClassVar[tuple[str, ...]] = ("timestep", "guidance")  # What the time embedding is made from.
    time_axis = "images"  # Both rows of an image have the same time embedding.

    def inputs(self) -> dict[str, TensorSpec]:
        checkpoint = self.checkpoint
        encoders = [part for part in checkpoint.parts if part.startswith("text_encoder")]
        text_width = sum(checkpoint.config(part)["hidden_size"] for part in encoders)
        return {
            "sample": self._spec("images", "height", "width", checkpoint.config("vae")["latent_channels"]),
            "timestep": TensorSpec(shape=[self.time_axis], dtype="float32"),
            "text": self._spec(CFG_BATCH, "tokens", text_width),
        }

    def residuals(self) -> dict[str, TensorSpec]:
        """What a ControlNet adds to each skip connection, and last to the middle block's result."""
        config = self.checkpoint.config("unet")
        widths, layers = config["block_out_channels"], config["layers_per_block"]
        places = []  # Each one's level and width. A level starts with the one above, downsampled.
        for level, width in enumerate(widths):
            count = layers if isinstance(layers, int) else layers[level]
            places += [(level, widths[max(level - 1, 0)]), *[(level, width)] * count]
        return {
            f"{RESIDUAL}{number}": self._spec(CFG_BATCH, f"height/{2**level}", f"width/{2**level}", width)
            for number, (level, width) in enumerate([*places, places[-1]])
        }

    def programs(self) -> dict[str, Program]:
        step = rewrite(self.lifted())
        conditioning = hoist(step, dict.fromkeys(self.time_inputs, "time") | {"text": "context"})
        per_row = [name for name in conditioning.outputs if self.axes(self.name, name)[0] == CFG_BATCH]
        per_row += [name for name, spec in self.inputs().items() if spec.shape[0] == CFG_BATCH]
        share_prefix(step, per_row, IMAGE_INDEX)
        return dict(zip(self.modules, (conditioning, step), strict=True))

    def axes(self, module: str, tensor: str) -> list[int | str]:
        if tensor.startswith("time"):
            return [self.time_axis if module == self.name else "steps"]
        if tensor.startswith("context"):
            return [CFG_BATCH, "tokens"]
        if tensor.startswith(RESIDUAL):
            return self.residuals()[tensor].shape[:-1]
        return [CFG_BATCH, "height", "width"]

    def example(self, dims: Dims) -> dict[str, Tensor]:
        image_index = torch.arange(dims[CFG_BATCH]) * dims["images"] // dims[CFG_BATCH]
        return super().example(dims) | {IMAGE_INDEX: image_index}

    def reference(self, model: Any, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        per_row = {
            name: inputs[name][inputs[IMAGE_INDEX]] if spec.shape[0] == "images" else inputs[name]
            for name, spec in self.inputs().items()
        }
        return self.call(model, **per_row)

    def _added_conditioning(self, inputs: Mapping[str, Tensor]) -> dict[str, Any]:
        """The family's own `added_cond_kwargs`."""
        return {}

    def _known_inputs(self, module: str) -> dict[str, TensorSpec]:
        """The per-request module takes every step's time at once."""
        known = self.inputs() | {IMAGE_INDEX: TensorSpec(shape=[CFG_BATCH], dtype="int64")}
        if module != self.name:
            for name in known.keys() & set(self.time_inputs):
                known[name].shape[0] = "steps"
        return known

    def _example(self, name: str, shape: tuple[int, ...], random: RandomTensors) -> Tensor:
        if name == "timestep":
            return random.integers(shape, torch.float32, 1000)
        return super()._example(name, shape, random)

    def _has_odd_sizes(self) -> bool:
        """Whether any size in range has an odd side at some level."""
        stride = self.target.vae_scale_factor * 2 ** (len(self.config["block_out_channels"]) - 1)

        def sizes(extent: Extent) -> range:
            return range(extent.min, extent.max + 1, extent.multiple)

        return any(size % stride for size in (*sizes(self.target.width), *sizes(self.target.height)))
