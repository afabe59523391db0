"""The UNet, with its ControlNet if it has one, as one module for each request and one for each step."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ait_diffusion.compile.components.base import Component, Dims
from ait_diffusion.compile.graph.hoist import hoist, share_prefix
from ait_diffusion.compile.graph.program import Program
from ait_diffusion.compile.graph.rewrites import rewrite
from ait_diffusion.runtime.manifest import Extent, TensorSpec

TIME_INPUTS = ("timestep", "guidance", "pooled", "sizes")  # What the time embedding is made from.
SIZE_NUMBERS = 6  # SDXL's original size, crop and target size.


class Unet(Component):
    name, title, part = "unet", "UNet", "unet"
    modules = ("conditioning", "unet")

    def stock(self, get: Callable[[str], nn.Module]) -> nn.Module:
        unet = get("unet")
        if self.checkpoint.has("controlnet"):
            unet.controlnet = controlnet = get("controlnet")
            controlnet.controlnet_cond_embedding = nn.Identity()  # `Control` computes it, once.
        for network in list(unet.modules()):
            if hasattr(network, "add_time_proj"):
                network.add_time_proj = nn.Identity()  # The runtime computes these sinusoids.
        return unet

    def inputs(self) -> dict[str, TensorSpec]:
        config, channels = self.config, self.checkpoint.config("vae")["latent_channels"]
        encoders = [part for part in ("text_encoder", "text_encoder_2") if self.checkpoint.has(part)]
        inputs = {
            "sample": self._float("images", "height", "width", channels),
            "timestep": TensorSpec(shape=[self._time_axis], dtype="float32"),
            "text": self._float(
                "rows", "tokens", sum(self.checkpoint.config(p)["hidden_size"] for p in encoders)
            ),
        }
        if self.checkpoint.is_inpainting:
            inputs["inpaint"] = self._float("images", "height", "width", config["in_channels"] - channels)
        if config["time_cond_proj_dim"]:
            inputs["guidance"] = self._float(self._time_axis, config["time_cond_proj_dim"])
        if self.checkpoint.family == "sdxl":
            inputs["pooled"] = self._float("rows", self.checkpoint.config("text_encoder_2")["projection_dim"])
            inputs["sizes"] = self._float("rows", SIZE_NUMBERS * config["addition_time_embed_dim"])
        if self.checkpoint.has("controlnet"):
            widths = self.checkpoint.config("controlnet")["block_out_channels"]
            inputs["control"] = self._float("images", "height", "width", widths[0])
            inputs["control_scale"] = self._float("images", 1, 1, max(widths))  # The same in every channel.
        return inputs

    def call(
        self, model: Any, sample: Tensor, timestep: Tensor, text: Tensor, **more: Tensor
    ) -> dict[str, Tensor]:
        arguments: dict[str, Any] = {}
        if "pooled" in more:
            arguments["added_cond_kwargs"] = {"text_embeds": more["pooled"], "time_ids": more["sizes"]}
        if "control" in more:
            control, scale = (more[name].permute(0, 3, 1, 2) for name in ("control", "control_scale"))
            found = model.controlnet(sample.permute(0, 3, 1, 2), timestep, text, control, **arguments)
            *down, middle = (x * scale[:, : x.shape[1]] for x in (*found[0], found[1]))
            arguments |= {"down_block_additional_residuals": down, "mid_block_additional_residual": middle}
        if "inpaint" in more:
            sample = torch.cat([sample, more["inpaint"]], dim=-1)
        output = model(
            sample.permute(0, 3, 1, 2), timestep, text, timestep_cond=more.get("guidance"), **arguments
        )
        return {"prediction": output.sample.permute(0, 2, 3, 1)}

    def programs(self) -> dict[str, Program]:
        step = rewrite(self.lifted())
        conditioning = hoist(step, dict.fromkeys(TIME_INPUTS, "time") | {"text": "context"})
        per_prompt = [name for name in conditioning.outputs if self.axes(self.name, name)[0] == "rows"]
        share_prefix(step, per_prompt, "owner")
        return {"conditioning": conditioning, "unet": step}

    def axes(self, module: str, tensor: str) -> list[int | str]:
        if tensor.startswith("time"):
            return [self._time_axis if module == self.name else "steps"]
        return ["rows", "tokens"] if tensor == "context" else ["rows", "height", "width"]

    def example(self, dims: Dims) -> dict[str, Tensor]:
        return super().example(dims) | {"owner": torch.arange(dims["rows"]) * dims["images"] // dims["rows"]}

    def reference(self, model: Any, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        rows = {
            name: inputs[name][inputs["owner"]] if spec.shape[0] == "images" else inputs[name]
            for name, spec in self.inputs().items()
        }
        return self.call(model, **rows)

    @property
    def _time_axis(self) -> str:
        """SDXL mixes the prompt into the time embedding, so the rows of one image differ in it."""
        return "rows" if self.checkpoint.family == "sdxl" else "images"

    def _known_inputs(self, module: str) -> dict[str, TensorSpec]:
        """The per-request module takes every step's time at once."""
        known = self.inputs() | {"owner": TensorSpec(shape=["rows"], dtype="int64")}
        if module != self.name:
            for name in known.keys() & set(TIME_INPUTS):
                known[name].shape[0] = "steps"
        return known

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


class Control(Component):
    """The part of a ControlNet that reads the control image, which no step changes."""

    name, title, part = "control", "ControlNet input", "controlnet"

    def stock(self, get: Callable[[str], nn.Module]) -> nn.Module:
        return get(self.part).get_submodule("controlnet_cond_embedding")

    def inputs(self) -> dict[str, TensorSpec]:
        return {"image": self._picture()}

    def call(self, model: Any, image: Tensor) -> dict[str, Tensor]:
        return {"control": model(image.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)}

    def axes(self, module: str, tensor: str) -> list[int | str]:
        return [1, "height", "width"]
