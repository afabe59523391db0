"""The layer that a LoRA's key means, in each of the styles that trainers write."""

import re
from collections.abc import Collection

_PREFIXES = {
    "text_encoder_2": ("lora_te2_", "text_encoder_2_"),
    "text_encoder": ("lora_te1_", "lora_te_", "text_encoder_"),
    "unet": ("lora_unet_", "unet_", "diffusion_model_"),
}
_KEY = re.compile(
    r"(?P<layer>.+?)[._](?:(?P<alpha>alpha)"
    r"|(?:lora_linear_layer\.|lora[._])(?P<half>down|up|A|B)(?:\.\w+)?\.weight)"
)
_LDM_LAYERS = {
    "conv_in": "input_blocks.0.0",
    "conv_norm_out": "out.0",
    "conv_out": "out.2",
    "time_embedding.linear_1": "time_embed.0",
    "time_embedding.linear_2": "time_embed.2",
    "add_embedding.linear_1": "label_emb.0.0",
    "add_embedding.linear_2": "label_emb.0.2",
}
_LDM_RESNET = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "time_emb_proj": "emb_layers.1",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "conv_shortcut": "skip_connection",
}


def flatten(layer: str) -> str:
    """kohya's keys have underscores for dots, so every style is compared in that form."""
    return layer.replace(".", "_").replace("text_model_", "")


def parse_key(key: str) -> tuple[str, str, str] | None:
    """The checkpoint part, the flattened layer and "down", "up" or "alpha"; None for any other key."""
    if not (match := _KEY.fullmatch(key)):
        return None
    role = match["alpha"] or {"A": "down", "B": "up"}.get(match["half"], match["half"])
    layer = flatten(match["layer"].replace("base_model.model.", "").replace(".processor", ""))
    layer = re.sub(r"(attn\d_to_out)$", r"\1_0", layer)  # As diffusers' attention processors saved it.
    for part, prefixes in _PREFIXES.items():
        for prefix in prefixes:
            if layer.startswith(prefix):
                return part, layer.removeprefix(prefix), role
    return "text_encoder" if layer.startswith("encoder_layers_") else "unet", layer, role


def ldm_names(layers: Collection[str]) -> dict[str, str]:
    """The original Stable Diffusion code's name for each of a diffusers UNet's layers."""
    per_level = len({name.split(".")[3] for name in layers if name.startswith("up_blocks.0.resnets.")})
    attended = {name.split(".")[1] for name in layers if re.match(r"up_blocks\.\d+\.attentions", name)}
    names = {name: _LDM_LAYERS[name] for name in layers if name in _LDM_LAYERS}
    for name in layers:
        if not (match := re.fullmatch(r"(down|mid|up)_blocks?\.(?:(\d+)\.)?(\w+)\.(\d+)\.(.+)", name)):
            continue
        side, level, kind, index, rest = match.groups()
        start, attends = int(level or 0) * per_level, int(kind == "attentions")
        rest = _LDM_RESNET.get(rest, rest) if kind == "resnets" else rest
        if side == "mid":
            names[name] = f"middle_block.{attends or 2 * int(index)}.{rest}"
        elif kind == "downsamplers":
            names[name] = f"input_blocks.{start + per_level}.0.op"
        elif kind == "upsamplers":
            names[name] = f"output_blocks.{start + per_level - 1}.{1 + (level in attended)}.conv"
        elif side == "down":
            names[name] = f"input_blocks.{start + int(index) + 1}.{attends}.{rest}"
        else:
            names[name] = f"output_blocks.{start + int(index)}.{attends}.{rest}"
    return names
