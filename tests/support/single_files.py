"""Narrow checkpoints written as the original code names them."""

import re

import torch

from ait_diffusion.runtime.adapters.lora_keys import ldm_names

_VAE = [
    (r"conv_norm_out", "norm_out"),
    (r"conv_shortcut", "nin_shortcut"),
    (r"down_blocks\.(\d)\.resnets", r"down.\1.block"),
    (r"down_blocks\.(\d)\.downsamplers\.0", r"down.\1.downsample"),
    (r"up_blocks\.(\d)\.resnets", lambda match: f"up.{3 - int(match[1])}.block"),
    (r"up_blocks\.(\d)\.upsamplers\.0", lambda match: f"up.{3 - int(match[1])}.upsample"),
    (r"mid_block\.resnets\.(\d)", lambda match: f"mid.block_{int(match[1]) + 1}"),
    (r"mid_block\.attentions\.0", "mid.attn_1"),
    (r"group_norm", "norm"),
    (r"to_out\.0", "proj_out"),
    (r"to_([qkv])", r"\1"),
]
_OPEN_CLIP = [
    (r"text_model\.", ""),
    (r"embeddings\.position_embedding\.weight", "positional_embedding"),
    (r"embeddings\.", ""),
    (r"final_layer_norm", "ln_final"),
    (r"encoder\.layers", "transformer.resblocks"),
    (r"layer_norm(\d)", r"ln_\1"),
    (r"fc1", "c_fc"),
    (r"fc2", "c_proj"),
    (r"self_attn", "attn"),
]


def _renamed(network, rules):
    tensors = {}
    for key, tensor in network.state_dict().items():
        for pattern, replacement in rules:
            key = re.sub(pattern, replacement, key)
        tensors[key] = tensor
    return tensors


def vae_tensors(vae):
    return {key: x[..., None, None] if x.ndim == 2 else x for key, x in _renamed(vae, _VAE).items()}


def _unet_tensors(network, unet):
    names = ldm_names([key.rpartition(".")[0] for key in unet.state_dict()])
    split = {key.rpartition(".")[::2]: tensor for key, tensor in network.state_dict().items()}
    return {f"{names[layer]}.{kind}": tensor for (layer, kind), tensor in split.items() if layer in names}


def _open_clip(encoder):
    tensors = _renamed(encoder, _OPEN_CLIP)
    for key in [key for key in tensors if ".q_proj." in key]:
        packed = [tensors.pop(key.replace("q_proj", f"{name}_proj")) for name in "qkv"]
        tensors[key.replace("q_proj.", "in_proj_")] = torch.cat(packed)
    if "text_projection.weight" in tensors:
        tensors["text_projection"] = tensors.pop("text_projection.weight").T.contiguous()
    return tensors


def _flat(parts):
    return {prefix + key: tensor for prefix, part in parts.items() for key, tensor in part.items()}


def model_tensors(reference):
    parts = {
        "model.diffusion_model.": _unet_tensors(reference.unet, reference.unet),
        "first_stage_model.": vae_tensors(reference.vae),
    }
    if "text_encoder_2" in reference.components:
        parts["conditioner.embedders.0.transformer.text_model."] = reference.text_encoder.state_dict()
        parts["conditioner.embedders.1.model."] = _open_clip(reference.text_encoder_2)
    elif reference.text_encoder.config.hidden_act == "gelu":
        parts["cond_stage_model.model."] = _open_clip(reference.text_encoder)
    else:
        parts["cond_stage_model.transformer.text_model."] = reference.text_encoder.state_dict()
    return _flat(parts)


def controlnet_tensors(controlnet, unet):
    embedding = controlnet.controlnet_cond_embedding
    layers = {"middle_block_out.0.": controlnet.controlnet_mid_block}
    layers |= {f"zero_convs.{i}.0.": layer for i, layer in enumerate(controlnet.controlnet_down_blocks)}
    hints = [embedding.conv_in, *embedding.blocks, embedding.conv_out]
    layers |= {f"input_hint_block.{2 * i}.": layer for i, layer in enumerate(hints)}
    tensors = _flat({name: layer.state_dict() for name, layer in layers.items()})
    return _flat({"control_model.": tensors | _unet_tensors(controlnet, unet)})
