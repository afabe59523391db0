"""The LoRAs that PEFT holds in a pipeline's networks, apart from the weights that they change."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from ait_diffusion.runtime.adapters.lora import LORA_PARTS
from ait_diffusion.runtime.errors import UnsupportedError


@dataclass
class HeldLora:
    tensors: dict[str, Tensor] = field(default_factory=dict)  # As a LoRA's file has them.
    weight: float = 1
    is_active: bool = False


@dataclass
class HeldLoras:
    by_name: dict[str, HeldLora] = field(default_factory=dict)
    is_enabled: bool = True
    has_fused: bool = False  # Those are part of the weights, and not in `by_name`.


def base_weights(network: nn.Module) -> dict[str, Tensor]:
    """Without LoRAs' and IP-Adapters' tensors, and those that `fuse_qkv_projections` copies."""
    added = r"\.(lora_\w+|to_qkv|to_kv|processor)\.|^encoder_hid_proj\.image_projection_layers\."
    weights = network.state_dict().items()
    return {key.replace(".base_layer.", "."): value for key, value in weights if not re.search(added, key)}


def held_loras(networks: Mapping[str, nn.Module]) -> HeldLoras:
    held = HeldLoras()
    scales: dict[str, dict[str, tuple[float, float]]] = {}  # By LoRA and layer: at a weight of 1, and now.
    for part, network in networks.items():
        for path, layer in network.named_modules(prefix=part):
            if not hasattr(layer, "base_layer"):
                continue
            if layer.merged:  # PEFT then runs the base layer alone.
                held.has_fused = True
                continue
            if part not in LORA_PARTS or not hasattr(layer, "lora_A") or layer.lora_embedding_A:
                raise UnsupportedError(
                    f"{path} has an adapter that cannot be carried over", fix="fuse it first"
                )
            held.is_enabled = not layer.disable_adapters
            for name in layer.lora_A:
                lora = held.by_name.setdefault(name, HeldLora())
                lora.is_active |= name in layer.active_adapters
                lora.tensors |= {
                    f"{path}.down": layer.lora_A[name].weight,
                    f"{path}.up": layer.lora_B[name].weight,
                }
                if (bias := layer.lora_B[name].bias) is not None:
                    lora.tensors[f"{path}.lora_B.bias"] = bias
                rank = math.sqrt(layer.r[name]) if layer.use_rslora.get(name) else layer.r[name]
                plain = layer.lora_alpha[name] / rank
                if name in layer.lora_magnitude_vector:  # DoRA is not linear in its scale.
                    lora.tensors[f"{path}.magnitude"] = layer.lora_magnitude_vector[name].weight
                    plain = layer.scaling[name]
                scales.setdefault(name, {})[path] = plain, layer.scaling[name]
    for name, lora in held.by_name.items():
        weights = {round(now / plain, 9) if plain else 1 for plain, now in scales[name].values()}
        is_uniform = len(weights) == 1  # Weights by block stay in its tensors.
        lora.weight = weights.pop() if is_uniform else 1
        for path, (plain, now) in scales[name].items():
            lora.tensors[f"{path}.scale"] = torch.tensor(plain if is_uniform else now, dtype=torch.float64)
        lora.tensors = {key: value.detach().cpu() for key, value in lora.tensors.items()}
    return held
