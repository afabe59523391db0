"""The layer that a LoRA's key means, and its tensor's role, in each of the styles that trainers write."""

import re
from collections.abc import Collection, Iterable

_PREFIXES = {
    "text_encoder_2": "lora_te2|text_encoder_2|(text_encoders_)?clip_g(_transformer)?",
    "text_encoder": "lora_te1?|(text_encoders_)?clip_[lh](_transformer)?|text_encoder",
    "unet": "(lora_|oft_)?unet|(model_)?diffusion_model",
}
# What a tensor is for, by how its key ends. PEFT may put an adapter's name after its own endings.
_ROLES = {
    r"(lora_linear_layer\.|lora[._])(up|B)(\.\w+)?\.weight": "up",
    r"(lora_linear_layer\.|lora[._])(down|A)(\.\w+)?\.weight": "down",
    r"lora_mid\.weight": "mid",
    r"lora_B(\.\w+)?\.bias": "up_bias",
    r"lora_magnitude_vector(\.\w+)*": "magnitude",
    r"w_norm": "diff",
    r"b_norm": "diff_b",
    r"oft_R\.weight": "oft_upper",
    r"oft_R\.scaled_oft": "oft_is_scaled",
    **{rf"{name}\.weight": name for name in ("a1", "a2", "b1", "b2", "bm")},
}
_OWN_NAMES = (  # Endings that are the role's name.
    "up|down|mid|magnitude|residual|alpha|scale|dora_scale|diff|diff_b|bias_(indices|values|size)"
    "|hada_(w[12]_[ab]|t[12])|lokr_(w[12](_[ab])?|t2)|[ab][12]|bm|oft_(blocks|constraint|upper|is_scaled)"
    "|rescale|(in|out)put_gains|on_input|weight"
)
_KEY = re.compile(
    r"(?P<layer>.+?)(?:"
    + "".join(rf"[._](?P<role{number}>{pattern})|" for number, pattern in enumerate(_ROLES))
    + rf"\.(?P<own>{_OWN_NAMES})(?:\.default)?)"
)
_ROLE_GROUPS = {f"role{number}": role for number, role in enumerate(_ROLES.values())}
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
    """The checkpoint part, the flattened layer and the tensor's role; None for any other key."""
    if not (match := _KEY.fullmatch(key)):
        return None
    role = match["own"] or _ROLE_GROUPS[str(match.lastgroup)]
    layer = flatten(match["layer"].replace("base_model.model.", "").replace(".processor", ""))
    layer = re.sub(r"(attn\d_to_out)$", r"\1_0", layer)  # As diffusers' attention processors saved it.
    layer = layer.removeprefix("lycoris_")
    for part, prefix in _PREFIXES.items():
        if prefixed := re.match(f"({prefix})_", layer):
            return part, layer[prefixed.end() :], role
    return "text_encoder" if layer.startswith("encoder_layers_") else "unet", layer, role


def is_lora(keys: Iterable[str]) -> bool:
    """A plain checkpoint's keys end in "weight" too, as those of (IA)^3 do."""
    return any(parsed and parsed[2] != "weight" for parsed in map(parse_key, keys))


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
