"""What a request's steps share, computed once on the device: its text, timesteps and input images."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ait_diffusion.runtime.bundle.limits import SPARE_TOKENS
from ait_diffusion.runtime.bundle.manifest import CFG_BATCH
from ait_diffusion.runtime.device.device import Device
from ait_diffusion.runtime.families.sd import StableDiffusion
from ait_diffusion.runtime.modules.base import Module
from ait_diffusion.runtime.sampling.prompts import Prompts
from ait_diffusion.runtime.sampling.request import Request


class Conditioner:
    def __init__(self, family: StableDiffusion, modules: Mapping[str, Module], device: Device) -> None:
        self.family, self.modules, self.device = family, modules, device
        self.manifest = family.manifest
        self.dtype = getattr(torch, self.manifest.dtype)
        self._unet_inputs = self.manifest.modules["unet"].inputs
        outputs = self.manifest.modules["conditioning"].outputs
        # The UNet's inputs that are computed ahead for every step: the time embedding's projections.
        self.per_step = [name for name, spec in outputs.items() if spec.shape[0] == "steps"]

    def condition(self, request: Request) -> dict[str, Tensor]:
        """By name: inputs of the UNet, with a leading axis of steps for those in `per_step`, and images."""
        return self._encode_images(request) | self._control(request) | self._text_and_time(request)

    def _rows_per_step(self, request: Request) -> int:
        """Where the prompt is mixed into the time embedding, the rows of one image differ in that too."""
        is_per_row = any(self._unet_inputs[name].shape[0] == CFG_BATCH for name in self.per_step)
        return request.cfg_batch if is_per_row else 1

    def _text_and_time(self, request: Request) -> dict[str, Tensor]:
        module, timesteps = self.modules["conditioning"], request.schedule.timesteps.float()
        rows = self._rows_per_step(request)
        inputs = self._encode_prompts(request.prompts)
        for name, value in self.family.added_conditioning(request).items():
            inputs[name] = self.device.upload(value.to(self.dtype))
        for name, value in inputs.items():
            if module.spec.inputs[name].shape[0] == "steps":
                inputs[name] = value.expand(rows, -1).repeat(len(timesteps), 1)
        inputs["timestep"] = self.device.upload(timesteps.repeat_interleave(rows))
        outputs = self.device.run(module, **inputs)
        return outputs | {name: outputs[name].unflatten(0, (-1, rows)) for name in self.per_step}

    def _encode_prompts(self, prompts: Prompts) -> dict[str, Tensor]:
        """The text embeddings, [cfg_batch, tokens, width], and any pooled ones, [cfg_batch, width]."""
        # A graph's outputs last only until the next replay, so they are cloned if there is another.
        is_one_call = len(prompts.token_ids) == len(prompts.token_ids["clip"]) == 1
        per_encoder = []
        results: dict[str, Tensor] = {}
        for name, chunks in prompts.token_ids.items():
            call = self.device.prepare(self.modules[name], {"texts": prompts.cfg_batch})
            if (vectors := prompts.word_vectors.get(name)) is not None:
                spare_rows = call.module.weight_from("token_embedding.weight")[-SPARE_TOKENS:]
                spare_rows[: len(vectors)] = self.device.upload(vectors)
            per_chunk = []
            for token_ids in chunks:
                call.inputs["token_ids"].copy_(self.device.upload(token_ids))
                outputs = self.device.replay(call)
                embeds = outputs["text"] if is_one_call else outputs["text"].clone()
                if prompts.clip_skip:  # As in diffusers, the negative prompt skips nothing.
                    hidden_states = outputs[f"skip{prompts.clip_skip}"][-1]
                    embeds[-1] = self.family.clip_skip_embeds(call.module, hidden_states)
                if "pooled" in outputs and "pooled" not in results:
                    positions = enumerate(prompts.pooled_positions)
                    results["pooled"] = torch.stack([outputs["pooled"][row, at] for row, at in positions])
                per_chunk.append(embeds)
            per_encoder.append(per_chunk[0] if is_one_call else torch.cat(per_chunk, 1))
        results["text"] = per_encoder[0] if is_one_call else torch.cat(per_encoder, 2)
        for row, given in prompts.given_embeds.items():
            for name, tensor in given.items():
                results[name][row, : len(tensor)] = self.device.upload(tensor)
        return results

    def _encode_images(self, request: Request) -> dict[str, Tensor]:
        """The mask at the latents' size, and the VAE's distributions for the image and the masked image."""
        images, (width, height) = request.images, request.size
        is_inpainting_unet = "inpaint" in self._unet_inputs
        if images.image is None and not is_inpainting_unet:
            return {}
        # An inpainting UNet that is given no mask repaints everything.
        mask = torch.ones(height, width, 1, dtype=torch.bool) if images.mask is None else images.mask
        mask, stride = self.device.upload(mask), self.manifest.latents.vae_scale_factor
        results = {"mask": mask[::stride, ::stride].float()}
        image = torch.zeros_like(mask).expand(-1, -1, 3)
        if images.image is not None:
            image = self.device.upload(images.image) / 255 * 2 - 1
            starts_from_noise = images.mask is not None and request.params.strength == 1
            if not (is_inpainting_unet and starts_from_noise):
                results["image_moments"] = self._run("vae_encoder", image)["moments"][0]
        if is_inpainting_unet:
            results["masked_image_moments"] = self._run("vae_encoder", image * ~mask)["moments"][0]
        return results

    def _control(self, request: Request) -> dict[str, Tensor]:
        if "control" not in self.manifest.modules:
            return {}
        image, scale = request.images.control, request.params.controlnet_conditioning_scale
        if image is None:
            width, height = request.size
            image, scale = torch.zeros(height, width, 3, dtype=torch.uint8), 0
        control = self._run("control", self.device.upload(image) / 255)["control"]
        scale_shape = self._unet_inputs["control_scale"].size({"images": 1})
        return {"control": control, "control_scale": control.new_full(scale_shape, scale)}

    def _run(self, name: str, image: Tensor) -> dict[str, Tensor]:
        dtype = getattr(torch, self.modules[name].spec.inputs["image"].dtype)
        return self.device.run(self.modules[name], image=image.to(dtype).contiguous()[None])
