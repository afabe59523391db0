"""What a request's steps share, computed once on the device: its text, times and encoded pictures."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from ait_diffusion.runtime.device import Device
from ait_diffusion.runtime.manifest import Manifest
from ait_diffusion.runtime.modules.base import Module
from ait_diffusion.runtime.prompts import Prompts
from ait_diffusion.runtime.request import Request


def weight_from(module: Module, parameter: str) -> Tensor:
    """The module's weight whose recipe starts with the parameter whose name ends so."""
    return next(
        weight for name, weight in module.weights.items() if name.endswith(parameter.replace(".", "_"))
    )


class Conditioner:
    def __init__(self, manifest: Manifest, modules: Mapping[str, Module], device: Device) -> None:
        self.manifest, self.modules, self.device = manifest, modules, device
        self.dtype = getattr(torch, manifest.dtype)
        inputs = manifest.modules["unet"].inputs
        self.times = [name for name in inputs if name.startswith("time")]  # A ControlNet has its own.
        self.time_per_row = inputs["time"].shape[0] == "rows"  # SDXL mixes the prompt into the time.
        self.takes_mask = "inpaint" in inputs

    def condition(self, request: Request) -> dict[str, Tensor]:
        return self._pictures(request) | self._text_and_time(request)

    def _text_and_time(self, request: Request) -> dict[str, Tensor]:
        module, timesteps = self.modules["conditioning"], request.schedule.timesteps
        inputs = self._encode(request.prompts)
        rows = request.rows if self.time_per_row else 1
        inputs["timestep"] = self.device.upload(timesteps.repeat_interleave(rows))
        if "pooled" in inputs:
            options, size = request.options, request.size[::-1]
            numbers = [*(options.original_size or size), *(options.crops_coords_top_left or (0, 0))]
            sizes = self._sinusoid("sizes", [*numbers, *(options.target_size or size)], True, 0)
            inputs["sizes"] = sizes.repeat(len(timesteps) * rows, 1)
            inputs["pooled"] = inputs["pooled"].repeat(len(timesteps), 1)
        if "guidance" in module.spec.inputs:
            guidance = self._sinusoid("guidance", [(request.amounts.guidance_scale - 1) * 1000], False, 1)
            inputs["guidance"] = guidance.repeat(len(timesteps) * rows, 1)
        outputs = self.device.run(module, **inputs)
        return outputs | {name: outputs[name].unflatten(0, (-1, rows)) for name in self.times}

    def _sinusoid(self, name: str, numbers: list[float], flip: bool, shift: float) -> Tensor:
        """The features of `numbers`, side by side, for the conditioning module's input `name`."""
        from diffusers.models.embeddings import get_timestep_embedding

        size = int(self.modules["conditioning"].spec.inputs[name].shape[-1]) // len(numbers)
        features = get_timestep_embedding(torch.tensor(numbers), size, flip, shift)
        return self.device.upload(features.view(1, -1).to(self.dtype))

    def _encode(self, prompts: Prompts) -> dict[str, Tensor]:
        # A graph's outputs last only until the next replay.
        is_one_call = len(prompts.token_ids) == len(prompts.token_ids["clip"]) == 1
        texts = []
        results: dict[str, Tensor] = {}
        for name, chunks in prompts.token_ids.items():
            call, parts = self.device.prepare(self.modules[name], {"texts": prompts.rows}), []
            for token_ids in chunks:
                call.inputs["token_ids"].copy_(self.device.upload(token_ids))
                outputs = self.device.replay(call)
                parts.append(outputs["text"] if is_one_call else outputs["text"].clone())
                if prompts.clip_skip:  # As in diffusers, the negative prompt skips nothing.
                    parts[-1][-1] = self._finish_early(call.module, outputs[f"skip{prompts.clip_skip}"][-1])
                if "pooled" in outputs and not results:
                    ends = enumerate(prompts.ends)
                    results["pooled"] = torch.stack([outputs["pooled"][row, end] for row, end in ends])
            texts.append(parts[0] if is_one_call else torch.cat(parts, 1))
        results["text"] = texts[0] if is_one_call else torch.cat(texts, 2)
        for row, given in prompts.given.items():
            for name, tensor in given.items():
                results[name][row, : len(tensor)] = self.device.upload(tensor)
        return results

    def _finish_early(self, clip: Module, hidden: Tensor) -> Tensor:
        if self.manifest.family == "sdxl":
            return hidden
        weight, bias = (weight_from(clip, f"final_layer_norm.{name}") for name in ("weight", "bias"))
        return F.layer_norm(hidden, weight.shape, weight, bias, self.manifest.text.norm_eps)

    def _pictures(self, request: Request) -> dict[str, Tensor]:
        pictures, results = request.pictures, {}
        width, height = request.size
        if pictures.image is not None or self.takes_mask:
            # An inpainting UNet that is given no mask repaints everything.
            mask = torch.ones(height, width, 1, dtype=torch.bool) if pictures.mask is None else pictures.mask
            mask, stride = self.device.upload(mask), self.manifest.latents.pixels
            results["mask"] = mask[::stride, ::stride].float()
            image = torch.zeros_like(mask).expand(-1, -1, 3)
            if pictures.image is not None:
                image = self.device.upload(pictures.image) / 255 * 2 - 1
                if not self.takes_mask or request.amounts.strength != 1 or pictures.mask is None:
                    results["picture"] = self._run("vae_encoder", image)["moments"][0]
            if self.takes_mask:
                results["masked"] = self._run("vae_encoder", image * ~mask)["moments"][0]
        if "control" in self.manifest.modules:
            control, scale = pictures.control, request.amounts.controlnet_conditioning_scale
            if control is None:
                control, scale = torch.zeros(height, width, 3, dtype=torch.uint8), 0
            results["control"] = self._run("control", self.device.upload(control) / 255)["control"]
            shape = self.modules["unet"].spec.inputs["control_scale"].size({"images": 1})
            results["control_scale"] = results["control"].new_full(shape, scale)
        return results

    def _run(self, name: str, image: Tensor) -> dict[str, Tensor]:
        dtype = getattr(torch, self.modules[name].spec.inputs["image"].dtype)
        return self.device.run(self.modules[name], image=image.to(dtype).contiguous()[None])
