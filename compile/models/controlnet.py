"""A ControlNet: the part that reads its image once, and the part that runs in every step."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from ait_diffusion.compile.checkpoint.checkpoint import Checkpoint
from ait_diffusion.compile.models.component import Component
from ait_diffusion.compile.models.step_network import StepNetwork
from ait_diffusion.runtime.bundle.manifest import RESIDUAL, TensorSpec


class ControlNet(StepNetwork):
    name, title, part = "controlnet", "ControlNet", "controlnet"

    @property
    def modules(self) -> tuple[str, ...]:
        return self.name.replace("controlnet", "controlnet_conditioning"), self.name

    def network(self, get: Callable[[str], nn.Module]) -> nn.Module:
        controlnet = get(self.part)
        controlnet.controlnet_cond_embedding = nn.Identity()  # `ControlNetEmbedding` computes it.
        return controlnet

    def inputs(self) -> dict[str, TensorSpec]:
        width = self.config["block_out_channels"][0]  # The same in every ControlNet that fits the UNet.
        return super().inputs() | {"control": self._spec("images", "height", "width", width)}

    def call(
        self, model: Any, sample: Tensor, timestep: Tensor, text: Tensor, control: Tensor, **more: Tensor
    ) -> dict[str, Tensor]:
        sample, control = (x.permute(0, 3, 1, 2) for x in (sample, control))
        added = self._added_conditioning(more)
        down, middle = model(sample, timestep, text, control, added_cond_kwargs=added, return_dict=False)
        return {f"{RESIDUAL}{number}": x.permute(0, 2, 3, 1) for number, x in enumerate([*down, middle])}


class ControlNetEmbedding(Component):
    name, title, part = "control", "ControlNet input", "controlnet"

    def network(self, get: Callable[[str], nn.Module]) -> nn.Module:
        return get(self.part).get_submodule("controlnet_cond_embedding")

    def inputs(self) -> dict[str, TensorSpec]:
        return {"image": self._image_spec()}

    def call(self, model: Any, image: Tensor) -> dict[str, Tensor]:
        return {"control": model(image.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)}

    def axes(self, module: str, tensor: str) -> list[int | str]:
        return [1, "height", "width"]


def controlnet_problems(checkpoint: Checkpoint, part: str) -> Iterator[str]:
    """Why one of the checkpoint's ControlNets cannot be built with its UNet."""
    unet, control = checkpoint.config("unet"), checkpoint.config(part)
    has_cross_attention = any(
        "Attn" in kind for kind in (*control["down_block_types"], control["mid_block_type"])
    )
    shared = ["block_out_channels", "layers_per_block"]
    if has_cross_attention:
        shared.append("cross_attention_dim")
    for key in shared:
        # As JSON, because a default is a tuple where a file has a list.
        if json.dumps(control[key]) != json.dumps(unet[key]):
            yield f"its {key} is {control[key]}, and the UNet's is {unet[key]}"
    if control["global_pool_conditions"]:
        yield "it pools its results (global_pool_conditions), as the shuffle model does"
    if control["conditioning_channels"] != 3 or control["controlnet_conditioning_channel_order"] != "rgb":
        yield "it does not take an RGB picture"
