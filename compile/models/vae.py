"""The VAE's decoder and encoder. Each takes one image at a time, which fills a GPU and bounds its memory."""

from typing import Any

from torch import Tensor

from ait_diffusion.compile.example_inputs import RandomTensors
from ait_diffusion.compile.models.component import Component
from ait_diffusion.runtime.bundle.manifest import TensorSpec


class VaeDecoder(Component):
    name, title, part = "vae", "VAE", "vae"

    def inputs(self) -> dict[str, TensorSpec]:
        return {"latents": self._spec(1, "height", "width", self.config["latent_channels"])}

    def call(self, model: Any, latents: Tensor) -> dict[str, Tensor]:
        return {"image": model.decode(latents.permute(0, 3, 1, 2)).sample.permute(0, 2, 3, 1)}

    def axes(self, module: str, tensor: str) -> list[int | str]:
        return self._image_spec().shape[:-1]

    def _example(self, name: str, shape: tuple[int, ...], random: RandomTensors) -> Tensor:
        return super()._example(name, shape, random) / self.config["scaling_factor"]


class VaeEncoder(Component):
    """Returns the mean and the log variance of the latents, for the runtime to sample from."""

    name, title, part = "vae_encoder", "VAE encoder", "vae"

    def inputs(self) -> dict[str, TensorSpec]:
        return {"image": self._image_spec()}

    def call(self, model: Any, image: Tensor) -> dict[str, Tensor]:
        return {"moments": model.encode(image.permute(0, 3, 1, 2)).latent_dist.parameters.permute(0, 2, 3, 1)}

    def axes(self, module: str, tensor: str) -> list[int | str]:
        return [1, "height", "width"]

    def _example(self, name: str, shape: tuple[int, ...], random: RandomTensors) -> Tensor:
        return random.uniform(shape, self.target.dtype, -1, 1)
