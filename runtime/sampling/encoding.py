"""A request's texts and images through their encoders, once, on the device."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ait_diffusion.runtime.adapters.ip_adapter import IpAdapter
from ait_diffusion.runtime.bundle.limits import SPARE_TOKENS
from ait_diffusion.runtime.bundle.manifest import numbered
from ait_diffusion.runtime.device.device import Device
from ait_diffusion.runtime.families.sd import StableDiffusion
from ait_diffusion.runtime.modules.base import Module
from ait_diffusion.runtime.sampling.prompts import Prompts
from ait_diffusion.runtime.sampling.request import Request


class Encoders:
    def __init__(
        self,
        family: StableDiffusion,
        modules: Mapping[str, Module],
        device: Device,
        ip_adapter: IpAdapter | None,
    ) -> None:
        self.family, self.modules, self.device, self.ip_adapter = family, modules, device, ip_adapter
        self.manifest = family.manifest

    def encode(self, request: Request) -> dict[str, Tensor]:
        encoded = self._encode_images(request) | self._encode_controls(request)
        if request.image_prompt and self.ip_adapter:
            encoded["image_tokens"] = self.ip_adapter.tokens(request.image_prompt, request.cfg_batch)
        return encoded | self.encode_prompts(request.prompts)

    def encode_prompts(self, prompts: Prompts) -> dict[str, Tensor]:
        """The text embeddings, [cfg_batch, tokens, width], and any pooled ones, [cfg_batch, width]."""
        per_encoder = []
        results: dict[str, Tensor] = {}
        for name, chunks in prompts.token_ids.items():
            call = self.device.prepare(self.modules[name], {"texts": prompts.cfg_batch})
            if (vectors := prompts.word_vectors.get(name)) is not None:
                spare_rows = call.module.weight_from("token_embedding.weight")[-SPARE_TOKENS:]
                spare_rows[: len(vectors)] = self.device.upload(vectors)
            per_chunk = []
            for number, token_ids in enumerate(chunks):
                call.inputs["token_ids"].copy_(self.device.upload(token_ids))
                outputs = self.device.replay(call)
                embeds = outputs["text"].clone()  # A graph's outputs last only until the next replay.
                if prompts.clip_skip:  # As in diffusers, the negative prompt skips nothing.
                    hidden_states = outputs[f"skip{prompts.clip_skip}"][-1]
                    embeds[-1] = self.family.clip_skip_embeds(call.module, hidden_states)
                if name in prompts.weights:
                    embeds = _apply_weights(embeds, self.device.upload(prompts.weights[name][number]))
                if "pooled" in outputs and "pooled" not in results:
                    positions = enumerate(prompts.pooled_positions)
                    results["pooled"] = torch.stack([outputs["pooled"][row, at] for row, at in positions])
                per_chunk.append(embeds)
            per_encoder.append(_join(per_chunk, 1))
        results["text"] = _join(per_encoder, 2)
        for row, given in prompts.given_embeds.items():
            for name, tensor in given.items():
                results[name][row, : len(tensor)] = self.device.upload(tensor)
        return results

    def _encode_images(self, request: Request) -> dict[str, Tensor]:
        """The mask at the latents' size, and the VAE's distributions for the image and the masked image."""
        images, (width, height) = request.images, request.size
        is_inpainting_unet = "inpaint" in self.manifest.modules["unet"].inputs
        if request.options.image is None and not is_inpainting_unet:
            return {}
        # An inpainting UNet that is given no mask repaints everything.
        mask = torch.ones(height, width, 1, dtype=torch.bool) if images.mask is None else images.mask
        mask, stride = self.device.upload(mask), self.manifest.latents.vae_scale_factor
        results = {"mask": mask[::stride, ::stride].float()}
        image = torch.zeros_like(mask).expand(-1, -1, 3)
        if images.image is not None:
            image = self._from_0_to_1(images.image) * 2 - 1
            blends = images.mask is not None and not is_inpainting_unet
            if blends or request.starts_from_image:
                results["image_moments"] = self._run("vae_encoder", image)["moments"][0]
        if is_inpainting_unet and images.masked_image_latents is None:
            results["masked_image_moments"] = self._run("vae_encoder", image * ~mask)["moments"][0]
        return results

    def _encode_controls(self, request: Request) -> dict[str, Tensor]:
        images = {index: request.images.controls[index] for index in request.controls}
        if self.manifest.has_fused_controlnet and not images:  # It always runs, if only at a scale of 0.
            images[0] = torch.zeros(*request.size[::-1], 3, dtype=torch.uint8)
        names = {numbered("control", index): image for index, image in images.items()}
        return {name: self._run(name, self._from_0_to_1(image))["control"] for name, image in names.items()}

    def _from_0_to_1(self, pixels: Tensor) -> Tensor:
        pixels = self.device.upload(pixels)
        return pixels if pixels.is_floating_point() else pixels / 255

    def _run(self, name: str, image: Tensor) -> dict[str, Tensor]:
        dtype = getattr(torch, self.modules[name].spec.inputs["image"].dtype)
        return self.device.run(self.modules[name], image=image.to(dtype).contiguous()[None])


def _apply_weights(embeds: Tensor, weights: Tensor) -> Tensor:
    """Scale the tokens of one chunk, [rows, tokens, width], and restore each row's mean, like the WebUI."""
    plain = embeds.float()
    weighted = plain * weights[..., None]
    ratio = plain.mean((1, 2), keepdim=True) / weighted.mean((1, 2), keepdim=True)
    return (weighted * ratio.nan_to_num(1, 1, 1)).to(embeds.dtype)


def _join(tensors: list[Tensor], axis: int) -> Tensor:
    return torch.cat(tensors, axis) if len(tensors) > 1 else tensors[0]
