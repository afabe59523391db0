"""An IP-Adapter's file and its image encoder, checked against a UNet and written into a bundle."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from ait_diffusion.compile.checkpoint.folder import find_weights, read_json
from ait_diffusion.runtime.adapters.ip_adapter import ADAPTER_FILE, ENCODER_FOLDER, KEYS_AND_VALUES
from ait_diffusion.runtime.adapters.weight_files import read_weights
from ait_diffusion.runtime.bundle.manifest import IpAdapterSpec
from ait_diffusion.runtime.errors import CheckpointError
from ait_diffusion.runtime.utils.quiet import no_loading_bars

BASE_TOKENS = 4
# The projection's layers, by the files' names and by diffusers'. A plus adapter's follow "layers.N.".
_BASE_NAMES = {"proj": "image_embeds"}
_PLUS_NAMES = {
    "0.norm1": "ln0",
    "0.norm2": "ln1",
    "0.to_q": "attn.to_q",
    "0.to_kv": "attn.to_kv",
    "0.to_out": "attn.to_out.0",
    "1.0": "ff.0",
    "1.1": "ff.1.net.0.proj",
    "1.3": "ff.1.net.2",
}


def cross_attention_widths(unet: Any) -> dict[str, int]:
    """By layer, in the order that an adapter's file numbers them."""
    names = [name.removesuffix(".processor") for name in unet.attn_processors if ".attn2." in name]
    return {name: unet.get_submodule(name).inner_dim for name in names}


def _renamed(weights: dict[str, Tensor], names: dict[str, str]) -> dict[str, Tensor]:
    def rename(key: str) -> str:
        start, layer, end = re.fullmatch(r"(layers\.\d+\.|)(.*?)(\.weight|\.bias|)", key).groups()  # type: ignore[union-attr]
        return start + names.get(layer, layer) + end

    return {rename(key): value for key, value in weights.items()}


def to_file_format(projection: Any, keys_and_values: list[tuple[Tensor, Tensor]]) -> dict[str, Tensor]:
    """From diffusers' projection module, and each cross-attention layer's two matrices."""
    weights = dict(projection.state_dict())
    for key in [key for key in weights if ".to_k." in key]:
        weights[key.replace("to_k", "to_kv")] = torch.cat(
            [weights.pop(key), weights.pop(key.replace("to_k", "to_v"))]
        )
    weights = _renamed(weights, {theirs: ours for ours, theirs in (_BASE_NAMES | _PLUS_NAMES).items()})
    tensors = {f"image_proj.{key}": value for key, value in weights.items()}
    for number, pair in enumerate(keys_and_values):
        tensors |= {
            f"ip_adapter.{2 * number + 1}.to_{x}_ip.weight": w for x, w in zip("kv", pair, strict=True)
        }
    return tensors


@dataclass(frozen=True)
class IpAdapterFiles:
    file: Path
    encoder: Path
    processor: Path | None  # The checkpoint's settings for the encoder's input, if it has any.

    def section(self, name: str) -> dict[str, Tensor]:
        """ "image_proj" or "ip_adapter". The tensors are mapped, so this reads little."""
        tensors = read_weights(self.file)[0].items()
        return {key.removeprefix(f"{name}."): value for key, value in tensors if key.startswith(f"{name}.")}

    @property
    def is_plus(self) -> bool:
        return "latents" in self.section("image_proj")

    @property
    def context_shape(self) -> tuple[int, int]:
        """The tokens of an image, and the channels of all the layers' keys and values."""
        tokens = self.section("image_proj")["latents"].shape[1] if self.is_plus else BASE_TOKENS
        return tokens, sum(map(len, self.section("ip_adapter").values()))

    def check(self, unet: Any) -> None:
        projection, layers = self.section("image_proj"), self.section("ip_adapter")
        if not (projection and layers):
            raise CheckpointError(
                f"{self.file.name} is not an IP-Adapter", cause="it has no image_proj and ip_adapter"
            )
        first = projection.get("proj_in.weight" if self.is_plus else "proj.weight")
        if first is None or any("lora" in key for key in layers):
            raise CheckpointError(
                f"the IP-Adapter {self.file.name} is not supported",
                cause="it is of another kind than base and plus, such as FaceID or full face",
            )
        wanted = {
            key: (width, unet.config.cross_attention_dim)
            for key, width in self._keys(cross_attention_widths(unet)).items()
        }
        if {key: tuple(value.shape) for key, value in layers.items()} != wanted:
            raise CheckpointError(
                f"the IP-Adapter {self.file.name} does not fit this model",
                cause="its keys and values are not those of the UNet's cross-attention layers",
                fix="use one that was trained on this model's family",
            )
        find_weights(self.encoder)
        if (found := self._embedding_shape()[-1]) != first.shape[1]:
            raise CheckpointError(
                f"the image encoder {self.encoder} does not fit the IP-Adapter {self.file.name}",
                cause=f"its embeddings have width {found}, and the adapter takes {first.shape[1]}",
                fix="name the right one with --image-encoder; a file with vit-h in its name takes SD 1.5's",
            )

    def load_into(self, pipe: Any) -> None:
        """For the reference pipeline, through diffusers' own loader."""
        pipe.register_modules(
            image_encoder=self._load_encoder(pipe.dtype), feature_extractor=self._processor()
        )
        content = {name: self.section(name) for name in ("image_proj", "ip_adapter")}
        pipe.load_ip_adapter(content, subfolder="", weight_name="", low_cpu_mem_usage=False)
        pipe.unet.eval().requires_grad_(False)

    def write(self, folder: Path, unet: Any, dtype: torch.dtype) -> None:
        tensors = _renamed(self.section("image_proj"), _PLUS_NAMES if self.is_plus else _BASE_NAMES)
        for key in [key for key in tensors if ".to_kv." in key]:
            tensors |= {
                key.replace("to_kv", f"to_{x}"): half
                for x, half in zip("kv", tensors.pop(key).chunk(2), strict=True)
            }
        layers = self.section("ip_adapter")
        tensors[KEYS_AND_VALUES] = torch.cat(
            [layers[key] for key in self._keys(cross_attention_widths(unet))]
        )
        save_file(
            {key: value.to(dtype, copy=True).contiguous() for key, value in tensors.items()},
            folder / ADAPTER_FILE,
        )
        self._load_encoder(dtype).save_pretrained(folder / ENCODER_FOLDER, max_shard_size="100GB")
        self._processor().save_pretrained(folder / ENCODER_FOLDER)

    def spec(self, unet: Any) -> IpAdapterSpec:
        layers = cross_attention_widths(unet)
        return IpAdapterSpec(is_plus=self.is_plus, embedding_shape=self._embedding_shape(), layers=layers)

    @staticmethod
    def _keys(widths: dict[str, int]) -> dict[str, int]:
        return {
            f"{2 * n + 1}.to_{x}_ip.weight": width for n, width in enumerate(widths.values()) for x in "kv"
        }

    def _config(self) -> Any:
        from transformers import CLIPVisionConfig

        return CLIPVisionConfig.from_dict(read_json(self.encoder / "config.json"))

    def _embedding_shape(self) -> list[int]:
        config = self._config()
        patches = (config.image_size // config.patch_size) ** 2
        return [patches + 1, config.hidden_size] if self.is_plus else [config.projection_dim]

    def _load_encoder(self, dtype: torch.dtype) -> Any:
        from transformers import CLIPVisionModelWithProjection

        weights = {key: x for file in find_weights(self.encoder) for key, x in read_weights(file)[0].items()}
        with no_loading_bars():
            encoder, report = CLIPVisionModelWithProjection.from_pretrained(
                None,
                config=self._config(),
                state_dict=weights,
                dtype=dtype,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
            )
        if report["missing_keys"] or report["mismatched_keys"]:
            raise CheckpointError(
                f"the weights in {self.encoder} are not those of a CLIP image encoder of its config.json"
            )
        return encoder.eval().requires_grad_(False)

    def _processor(self) -> Any:
        from transformers import CLIPImageProcessorPil

        side = self._config().image_size
        settings = read_json(self.processor) if self.processor else {"size": side, "crop_size": side}
        return CLIPImageProcessorPil.from_dict(settings)
