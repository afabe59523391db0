"""What a request's steps share, computed once on the device from its encoded texts and images."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ait_diffusion.runtime.adapters.ip_adapter import IpAdapter
from ait_diffusion.runtime.bundle.manifest import CFG_BATCH, IMAGE_CONTEXT, numbered
from ait_diffusion.runtime.device.device import Device
from ait_diffusion.runtime.families.sd import StableDiffusion
from ait_diffusion.runtime.modules.base import Module
from ait_diffusion.runtime.sampling.request import Request


class Conditioner:
    def __init__(
        self,
        family: StableDiffusion,
        modules: Mapping[str, Module],
        device: Device,
        ip_adapter: IpAdapter | None,
    ) -> None:
        self.family, self.modules, self.device, self.ip_adapter = family, modules, device, ip_adapter
        self.manifest = manifest = family.manifest
        self.dtype = getattr(torch, manifest.dtype)
        self._module_for = {"unet": "conditioning"}
        for index in range(0 if manifest.has_fused_controlnet else manifest.controlnets):
            self._module_for[numbered("controlnet", index)] = numbered("controlnet_conditioning", index)
        # Each network's inputs that are computed ahead for every step: the time embedding's projections.
        self.per_step = {
            network: [key for key, spec in manifest.modules[name].outputs.items() if spec.shape[0] == "steps"]
            for network, name in self._module_for.items()
        }
        if manifest.has_fused_controlnet:
            self.per_step["unet"].append("control_scale")

    def condition(self, request: Request) -> dict[str, dict[str, Tensor]]:
        """The inputs of each network that it uses. Those in `per_step` have a leading axis of steps."""
        encoded, prompt = request.encoded, request.image_prompt
        networks = {"unet": self._text_and_time("unet", request)}
        if self.ip_adapter and prompt and any(prompt.scales):
            networks["unet"][IMAGE_CONTEXT] = self.ip_adapter.context(encoded["image_tokens"], prompt.scales)
        if self.manifest.has_fused_controlnet:
            networks["unet"] |= {"control": encoded["control"], "control_scale": self._fused_scales(request)}
            return networks
        for index in request.controls:
            name, control = numbered("controlnet", index), encoded[numbered("control", index)]
            networks[name] = self._text_and_time(name, request) | {"control": control}
        return networks

    def _text_and_time(self, network: str, request: Request) -> dict[str, Tensor]:
        module, timesteps = self.modules[self._module_for[network]], request.schedule.timesteps.float()
        per_step = [name for name in self.per_step[network] if name in module.spec.outputs]
        # Where the prompt is mixed into the time embedding, the rows of one image differ in that too.
        is_per_row = any(
            self.manifest.modules[network].inputs[name].shape[0] == CFG_BATCH for name in per_step
        )
        rows = request.cfg_batch if is_per_row else 1
        added = self.family.added_conditioning(request)
        inputs = {"timestep": self.device.upload(timesteps.repeat_interleave(rows))}
        for name, spec in module.spec.inputs.items():
            if name != "timestep":
                value = (
                    self.device.upload(added[name].to(self.dtype)) if name in added else request.encoded[name]
                )
                inputs[name] = (
                    value.expand(rows, -1).repeat(len(timesteps), 1) if spec.shape[0] == "steps" else value
                )
        outputs = self.device.run(module, **inputs)
        return outputs | {name: outputs[name].unflatten(0, (-1, rows)) for name in per_step}

    def _fused_scales(self, request: Request) -> Tensor:
        scales = torch.tensor(
            request.controls.get(0, [0] * len(request.schedule.timesteps)), dtype=self.dtype
        )
        shape = self.manifest.modules["unet"].inputs["control_scale"].size({"images": 1})
        return self.device.upload(scales).view(-1, *[1] * len(shape)).expand(-1, *shape)
