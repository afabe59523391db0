"""A file's tensors under the names that a network has, whichever code or version saved them."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

SD2_TEXT, SDXL_TEXT = "cond_stage_model.model.", "conditioner.embedders.1.model."
TURBO_TEXT = "conditioner.embedders.0.model."  # SD 2's encoder in SD Turbo, and the SDXL refiner's only one.
# A VAE's attention layers, by diffusers' name, its former name and the original code's. Files mix them.
_VAE_ATTENTION = (
    ("to_q", "query", "q"),
    ("to_k", "key", "k"),
    ("to_v", "value", "v"),
    ("to_out.0", "proj_attn", "proj_out"),
    ("group_norm", "group_norm", "norm"),
)
_WRAPPERS = r"^(module\.|_orig_mod\.)+"  # What DDP and torch.compile add.


class Misfit(Exception):
    """The tensors are not this network's. The message says which."""


def has_prefix(tensors: Mapping[str, Any], prefix: str | tuple[str, ...]) -> bool:
    return any(key.startswith(prefix) for key in tensors)


def state_dict_for(
    meta_model: Any, part: str, content: Mapping[str, Any], config: dict[str, Any]
) -> dict[str, Tensor]:
    """`content` is mapped, so this reads little."""
    tensors = {
        re.sub(_WRAPPERS, "", key): value for key, value in content.items() if isinstance(value, Tensor)
    }
    wanted = meta_model.state_dict()
    try:
        tensors = _convert(tensors, part, meta_model, config)
    except KeyError as error:
        raise Misfit(f"there is no {error.args[0]}") from None
    if wrong := [
        key
        for key in wanted
        if key not in tensors or tensors[key].squeeze().shape != wanted[key].squeeze().shape
    ]:
        raise Misfit(f"{len(wrong)} are missing or of another shape: {', '.join(wrong[:3])}")
    return {key: tensors[key].reshape(x.shape) for key, x in wanted.items()}


def fill(meta_model: Any, weights: dict[str, Tensor], dtype: torch.dtype) -> nn.Module:
    meta_model.load_state_dict({key: x.to(dtype) for key, x in weights.items()}, assign=True)
    for layer in meta_model.modules():
        if hasattr(layer, "position_ids"):  # The one buffer, which no file holds.
            layer.position_ids = torch.arange(layer.position_ids.shape[-1])[None]
    return meta_model


def _convert(
    tensors: dict[str, Tensor], part: str, meta_model: Any, config: dict[str, Any]
) -> dict[str, Tensor]:
    from diffusers.loaders import single_file_utils as converters

    if part == "unet":
        is_original = has_prefix(tensors, "model.diffusion_model.")
        return converters.convert_ldm_unet_checkpoint(tensors, config) if is_original else tensors
    if part.startswith("controlnet"):
        is_original = has_prefix(tensors, ("control_model.", "input_hint_block."))
        return converters.convert_controlnet_checkpoint(tensors, config) if is_original else tensors
    if part == "vae":
        tensors = {_with_one_style_of_attention(key): value for key, value in tensors.items()}
        is_original = any(".mid.attn_1." in key for key in tensors)
        return converters.convert_ldm_vae_checkpoint(tensors, config) if is_original else tensors
    prefixes = [SDXL_TEXT] if part == "text_encoder_2" else [SD2_TEXT, TURBO_TEXT]
    if prefix := next((prefix for prefix in prefixes if has_prefix(tensors, prefix)), None):
        tensors = converters.convert_open_clip_checkpoint(meta_model, tensors, prefix)
    else:
        tensors = converters.convert_ldm_clip_checkpoint(tensors) or tensors
    # Old files have no "text_model." in their names, and nor does the class without a projection.
    tensors = {key.removeprefix("text_model."): value for key, value in tensors.items()}
    return tensors | {f"text_model.{key}": value for key, value in tensors.items()}


def _with_one_style_of_attention(key: str) -> str:
    """The original code's names in a block that has its name, and diffusers' in one that has diffusers'."""
    if found := re.fullmatch(r"(.*\.(mid\.attn_1|mid_block\.attentions\.0))\.(.+)\.(weight|bias)", key):
        block, style, layer, kind = found.groups()
        for names in _VAE_ATTENTION:
            if layer in names:
                return f"{block}.{names[-1] if style == 'mid.attn_1' else names[0]}.{kind}"
    return key
