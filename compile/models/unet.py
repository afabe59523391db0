"""The UNet, with its ControlNet if it has one, as one module for each request and one for each step."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ait_diffusion.compile.example_inputs import RandomTensors
from ait_diffusion.compile.graph.hoist import hoist, share_prefix
from ait_diffusion.compile.graph.program import Program
from ait_diffusion.compile.graph.rewrites import rewrite
from ait_diffusion.compile.models.component import Component, Dims
from ait_diffusion.runtime.bundle.manifest import CFG_BATCH, IMAGE_INDEX, Extent, TensorSpec


class UNet(Component):
    name, title, part = "unet", "UNet", "unet"
    modules = ("conditioning", "unet")
    time_inputs: ClassVar[tuple[str, ...]] = ("timestep", "guidance")  # What the time embedding is made from.
    time_axis = "images"  # Both rows of an image have the same time embedding.

    def network(self, get: Callable[[str], nn.Module]) -> nn.Module:
        unet = get("unet")
        if self.checkpoint.has("controlnet"):
            unet.controlnet = controlnet = get("controlnet")
            controlnet.controlnet_cond_embedding = nn.Identity()  # `ControlNetEmbedding` computes it, once.
        return unet

    def inputs(self) -> dict[str, TensorSpec]:
        checkpoint, channels = self.checkpoint, self.checkpoint.config("vae")["latent_channels"]
        encoders = [part for part in checkpoint.parts if part.startswith("text_encoder")]
        text_width = sum(checkpoint.config(part)["hidden_size"] for part in encoders)
        inputs = {
            "sample": self._spec("images", "height", "width", channels),
            "timestep": TensorSpec(shape=[self.time_axis], dtype="float32"),
            "text": self._spec(CFG_BATCH, "tokens", text_width),
        }
        if checkpoint.is_inpainting:
            inputs["inpaint"] = self._spec("images", "height", "width", self.config["in_channels"] - channels)
        if self.config["time_cond_proj_dim"]:
            inputs["guidance"] = self._spec(self.time_axis, self.config["time_cond_proj_dim"])
        if checkpoint.has("controlnet"):
            widths = checkpoint.config("controlnet")["block_out_channels"]
            inputs["control"] = self._spec("images", "height", "width", widths[0])
            inputs["control_scale"] = self._spec("images", 1, 1, max(widths))  # The same in every channel.
        return inputs

    def call(
        self, model: Any, sample: Tensor, timestep: Tensor, text: Tensor, **more: Tensor
    ) -> dict[str, Tensor]:
        arguments = self._added_arguments(more)
        if "control" in more:
            control, scale = (more[name].permute(0, 3, 1, 2) for name in ("control", "control_scale"))
            residuals = model.controlnet(sample.permute(0, 3, 1, 2), timestep, text, control, **arguments)
            *down, middle = (x * scale[:, : x.shape[1]] for x in (*residuals[0], residuals[1]))
            arguments |= {"down_block_additional_residuals": down, "mid_block_additional_residual": middle}
        if "inpaint" in more:
            sample = torch.cat([sample, more["inpaint"]], dim=-1)
        output = model(
            sample.permute(0, 3, 1, 2), timestep, text, timestep_cond=more.get("guidance"), **arguments
        )
        return {"prediction": output.sample.permute(0, 2, 3, 1)}

    def programs(self) -> dict[str, Program]:
        step = rewrite(self.lifted())
        conditioning = hoist(step, dict.fromkeys(self.time_inputs, "time") | {"text": "context"})
        per_row = [name for name in conditioning.outputs if self.axes(self.name, name)[0] == CFG_BATCH]
        share_prefix(step, per_row, IMAGE_INDEX)
        return {"conditioning": conditioning, "unet": step}

    def axes(self, module: str, tensor: str) -> list[int | str]:
        if tensor.startswith("time"):
            return [self.time_axis if module == self.name else "steps"]
        if tensor.startswith("context"):
            return [CFG_BATCH, "tokens"]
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

    def _added_arguments(self, inputs: Mapping[str, Tensor]) -> dict[str, Any]:
        """The family's own keyword arguments, for both the UNet and the ControlNet."""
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
