"""An IP-Adapter: a picture to the keys and values that every cross-attention layer also attends to.

Its image encoder and projection run once for a request, as diffusers' and transformers' own modules.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from ait_diffusion.runtime.bundle.bundle import Bundle
from ait_diffusion.runtime.bundle.manifest import IpAdapterSpec
from ait_diffusion.runtime.bundle.reading import TensorFile
from ait_diffusion.runtime.device.device import Device
from ait_diffusion.runtime.errors import RequestError
from ait_diffusion.runtime.options import Options
from ait_diffusion.runtime.sampling.images import open_opaque
from ait_diffusion.runtime.sampling.tensors import read_tensor
from ait_diffusion.runtime.utils.imports import lazy_imports
from ait_diffusion.runtime.utils.quiet import no_loading_bars

ADAPTER_FILE, ENCODER_FOLDER = "ip_adapter.safetensors", "image_encoder"
KEYS_AND_VALUES = (
    "keys_and_values"  # Every layer's two matrices, stacked. The other tensors are the projection's.
)
MAX_ASPECT = 64
HEAD_WIDTH = 64  # Of the plus adapters' resampler.


@dataclass(frozen=True)
class ImagePrompt:
    pixels: Tensor | None  # As the image encoder takes them.
    embeds: Tensor | None  # In their place: [cfg_batch, *embedding_shape].
    scales: tuple[float, ...]  # For each layer.


def layer_scales(scale: Any, spec: IpAdapterSpec) -> tuple[float, ...]:
    """A number, or diffusers' form such as {"up": {"block_0": [0, 1, 0]}}, which gives other layers 0."""
    if not isinstance(scale, dict):
        return (float(scale),) * len(spec.layers)
    places = []  # Of each layer: its side, its block, and its transformer within that.
    for name in spec.layers:
        side, *numbers = name.partition(".transformer_blocks")[0].replace(".attentions", "").split(".")
        places.append((side.partition("_")[0], f"block_{numbers[0]}", int(numbers[-1])))
    for side, blocks in scale.items():
        for block, given in blocks.items() if isinstance(blocks, dict) else ():
            count = len({place for place in places if place[:2] == (side, block)})
            if not count or (isinstance(given, list) and len(given) not in (1, count)):
                raise RequestError(
                    f"ip_adapter_scale: this UNet has {count} transformers in {side} {block[:20]}"
                )
    scales = []
    for side, block, number in places:
        given = scale.get(side, 0)
        given = given.get(block, 0) if isinstance(given, dict) else given
        scales.append(float(given[number % len(given)] if isinstance(given, list) else given))
    return tuple(scales)


class IpAdapter:
    """It stays in host memory until a request uses it."""

    def __init__(
        self, bundle: Bundle, spec: IpAdapterSpec, files: Mapping[str, TensorFile], device: Device
    ) -> None:
        self.spec, self._device, self._dtype = spec, device, getattr(torch, bundle.manifest.dtype)
        self._weights = files[ADAPTER_FILE].tensors
        self._encoder_weights = files[f"{ENCODER_FOLDER}/model.safetensors"].tensors
        self._encoder_config, self._processor_config = (
            json.loads((bundle.path / ENCODER_FOLDER / name).read_bytes())
            for name in ("config.json", "preprocessor_config.json")
        )

    def read(self, options: Options, cfg_batch: int, scales: tuple[float, ...]) -> ImagePrompt | None:
        """`scales` stand unless the request has its own. Host work only."""
        if options.ip_adapter_scale is not None:
            scales = layer_scales(options.ip_adapter_scale, self.spec)
        if (given := options.ip_adapter_image_embeds) is not None:
            shape = self.spec.embedding_shape
            embeds = read_tensor(
                "ip_adapter_image_embeds", given, [(cfg_batch, 1, *shape), (cfg_batch, *shape)]
            )
            return ImagePrompt(None, embeds.view(cfg_batch, *shape), scales)
        if options.ip_adapter_image is None:
            return None
        return ImagePrompt(
            self._preprocess(open_opaque("ip_adapter_image", options.ip_adapter_image)), None, scales
        )

    def tokens(self, prompt: ImagePrompt, cfg_batch: int) -> Tensor:
        """[cfg_batch, tokens, width]. With the device held."""
        if prompt.pixels is None:
            assert prompt.embeds is not None
            return self._projection(self._device.upload(prompt.embeds).to(self._dtype))
        embeds = self._embed(self._device.upload(prompt.pixels).to(self._dtype))
        return self._projection(torch.cat([self._blank_embeds, embeds]) if cfg_batch == 2 else embeds)

    def context(self, tokens: Tensor, scales: tuple[float, ...]) -> Tensor:
        """Attention is linear in its values, so they take the scale."""
        widths = torch.tensor(list(self.spec.layers.values())).repeat_interleave(2)
        gains = torch.tensor([gain for scale in scales for gain in (1, scale)]).repeat_interleave(widths)
        return F.linear(tokens, self._keys_and_values).mul_(self._device.upload(gains.to(self._dtype)))

    def close(self) -> None:
        self._weights = self._encoder_weights = {}
        for name in ("_encoder", "_projection", "_keys_and_values", "_blank_embeds"):
            vars(self).pop(name, None)

    def _preprocess(self, image: Image.Image) -> Tensor:
        if max(image.size) > MAX_ASPECT * min(image.size):  # It is enlarged before its middle is cropped.
            raise RequestError(
                f"the ip_adapter_image is over {MAX_ASPECT} times as long as wide", fix="crop it"
            )
        with lazy_imports:
            from transformers import CLIPImageProcessorPil
        return CLIPImageProcessorPil.from_dict(self._processor_config)(
            image, return_tensors="pt"
        ).pixel_values

    def _embed(self, pixels: Tensor) -> Tensor:
        output = self._encoder(pixels, output_hidden_states=self.spec.is_plus)
        return output.hidden_states[-2] if self.spec.is_plus else output.image_embeds

    @cached_property
    def _blank_embeds(self) -> Tensor:
        """The negative row's: zeros, or what the encoder makes of zeros."""
        side, where = self._encoder.config.image_size, self._device.torch_device
        shape = [3, side, side] if self.spec.is_plus else self.spec.embedding_shape
        zeros = torch.zeros(1, *shape, dtype=self._dtype, device=where)
        return self._embed(zeros) if self.spec.is_plus else zeros

    @cached_property
    def _encoder(self) -> Any:
        with lazy_imports, no_loading_bars():
            from transformers import CLIPVisionConfig, CLIPVisionModelWithProjection

            config = CLIPVisionConfig.from_dict(self._encoder_config)
            encoder = CLIPVisionModelWithProjection.from_pretrained(
                None, config=config, state_dict=dict(self._encoder_weights), dtype=self._dtype
            )
        return encoder.to(self._device.torch_device)

    @cached_property
    def _projection(self) -> Any:
        with lazy_imports:
            from diffusers.models.embeddings import ImageProjection, IPAdapterPlusImageProjection

        weights = {name: value for name, value in self._weights.items() if name != KEYS_AND_VALUES}
        width, embedding_width = self._weights[KEYS_AND_VALUES].shape[1], self.spec.embedding_shape[-1]
        with torch.device("meta"):
            if self.spec.is_plus:
                _, queries, hidden = weights["latents"].shape
                heads = len(weights["layers.0.attn.to_q.weight"]) // HEAD_WIDTH
                projection = IPAdapterPlusImageProjection(
                    embed_dims=embedding_width,
                    output_dims=width,
                    hidden_dims=hidden,
                    heads=heads,
                    num_queries=queries,
                )
            else:
                projection = ImageProjection(
                    embedding_width, width, len(weights["image_embeds.bias"]) // width
                )
        projection.load_state_dict(weights, assign=True)
        return projection.to(self._device.torch_device).eval()

    @cached_property
    def _keys_and_values(self) -> Tensor:
        return self._weights[KEYS_AND_VALUES].to(self._device.torch_device)
