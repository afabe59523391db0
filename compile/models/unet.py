"""The UNet, and its variants that take ControlNets' residuals and an IP-Adapter's keys and values."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ait_diffusion.compile.checkpoint.checkpoint import Checkpoint
from ait_diffusion.compile.checkpoint.ip_adapter import cross_attention_widths
from ait_diffusion.compile.models.component import Component
from ait_diffusion.compile.models.step_network import StepNetwork
from ait_diffusion.compile.target import Target
from ait_diffusion.runtime.bundle.manifest import CFG_BATCH, IMAGE_CONTEXT, RESIDUAL, TensorSpec, unet_module


class UNet(StepNetwork):
    title, part = "UNet", "unet"

    def __init__(
        self, checkpoint: Checkpoint, target: Target, *, control: bool = False, image_prompt: bool = False
    ) -> None:
        super().__init__(checkpoint, target)
        self.name = unet_module(control=control, image_prompt=image_prompt)
        self._control, self._ip_adapter = control, checkpoint.ip_adapter if image_prompt else None

    @property
    def modules(self) -> tuple[str, ...]:
        return "conditioning", self.name

    def variants(self) -> list[Component]:
        """One for each combination, so that a request pays only for what it uses."""
        return [
            type(self)(self.checkpoint, self.target, control=control, image_prompt=image_prompt)
            for image_prompt in sorted({False, bool(self.checkpoint.ip_adapter)})
            for control in sorted({False, bool(self.checkpoint.controlnets)})
        ]

    def network(self, get: Callable[[str], nn.Module]) -> nn.Module:
        unet = get(self.part)
        if self._ip_adapter:
            _attend_to_image_context(unet)
        return unet

    def inputs(self) -> dict[str, TensorSpec]:
        inputs = super().inputs()
        if self.checkpoint.is_inpainting:
            channels = self.config["in_channels"] - inputs["sample"].shape[-1]
            inputs["inpaint"] = self._spec("images", "height", "width", channels)
        if self.config["time_cond_proj_dim"]:
            inputs["guidance"] = self._spec(self.time_axis, self.config["time_cond_proj_dim"])
        if self._ip_adapter:
            inputs[IMAGE_CONTEXT] = self._spec(CFG_BATCH, *self._ip_adapter.context_shape)
        return inputs | (self.residuals() if self._control else {})

    def call(
        self, model: Any, sample: Tensor, timestep: Tensor, text: Tensor, **more: Tensor
    ) -> dict[str, Tensor]:
        added, arguments = self._added_conditioning(more), {}
        if self._ip_adapter:
            added["image_embeds"] = [more[IMAGE_CONTEXT]]
        if self._control:
            *down, middle = (x.permute(0, 3, 1, 2) for name, x in more.items() if name.startswith(RESIDUAL))
            arguments = {"down_block_additional_residuals": down, "mid_block_additional_residual": middle}
        if "inpaint" in more:
            sample = torch.cat([sample, more["inpaint"]], dim=-1)
        output = model(
            sample.permute(0, 3, 1, 2),
            timestep,
            text,
            timestep_cond=more.get("guidance"),
            added_cond_kwargs=added,
            **arguments,
        )
        return {"prediction": output.sample.permute(0, 2, 3, 1)}


class _Channels(nn.Module):
    def __init__(self, start: int, stop: int) -> None:
        super().__init__()
        self.span = slice(start, stop)

    def forward(self, x: Tensor) -> Tensor:
        return x[..., self.span]


def _attend_to_image_context(unet: Any) -> None:
    """With diffusers' processors, whose projections the runtime computes once for a request."""
    from diffusers.models.attention_processor import IPAdapterAttnProcessor2_0

    start = 0
    for name, width in cross_attention_widths(unet).items():
        processor = IPAdapterAttnProcessor2_0(1, 1)
        processor.to_k_ip[0] = _Channels(start, start + width)
        processor.to_v_ip[0] = _Channels(start + width, start := start + 2 * width)
        unet.get_submodule(name).set_processor(processor)
    unet.encoder_hid_proj = nn.Identity()
    unet.register_to_config(encoder_hid_dim_type="ip_image_proj")
