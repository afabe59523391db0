"""The VAE's two halves. Each takes one image at a time, which fills a GPU and bounds its memory."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ait_diffusion.compile.checkpoint import Checkpoint
from ait_diffusion.compile.components.base import Component
from ait_diffusion.compile.target import Target
from ait_diffusion.runtime.manifest import TensorSpec


class _Half(Component):
    part = "vae"

    def __init__(self, checkpoint: Checkpoint, target: Target) -> None:
        super().__init__(checkpoint, replace(target, wide_range=checkpoint.vae_overflows_fp16))


class Vae(_Half):
    name, title = "vae", "VAE"

    def inputs(self) -> dict[str, TensorSpec]:
        return {"latents": self._float(1, "height", "width", self.config["latent_channels"])}

    def call(self, model: Any, latents: Tensor) -> dict[str, Tensor]:
        return {"image": model.decode(latents.permute(0, 3, 1, 2)).sample.permute(0, 2, 3, 1)}

    def axes(self, module: str, tensor: str) -> list[int | str]:
        return self._picture().shape[:-1]

    def _draw(self, name: str, size: tuple[int, ...], generator: torch.Generator) -> Tensor:
        return super()._draw(name, size, generator) / self.config["scaling_factor"]


class VaeEncoder(_Half):
    """Returns the mean and the log variance of the latents, for the runtime to draw from."""

    name, title = "vae_encoder", "VAE encoder"

    def inputs(self) -> dict[str, TensorSpec]:
        return {"image": self._picture()}

    def call(self, model: Any, image: Tensor) -> dict[str, Tensor]:
        return {"moments": model.encode(image.permute(0, 3, 1, 2)).latent_dist.parameters.permute(0, 2, 3, 1)}

    def axes(self, module: str, tensor: str) -> list[int | str]:
        return [1, "height", "width"]

    def _draw(self, name: str, size: tuple[int, ...], generator: torch.Generator) -> Tensor:
        return (torch.rand(size, generator=generator) * 2 - 1).to(self.target.dtype)
