"""The published architectures with seeded weights, for benchmarks and tests that download nothing."""

import inspect
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from torch import nn

from ait_diffusion.compile.vocabulary import END, POSITIONS, byte_tokenizer
from ait_diffusion.runtime.errors import CheckpointError

Arguments = dict[str, Any]

# Only the arguments that differ from the libraries' defaults.
NOISE: Arguments = dict(beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", steps_offset=1)
_DDIM = dict(NOISE, clip_sample=False, set_alpha_to_one=False)
_CLIP = dict(max_position_embeddings=POSITIONS, bos_token_id=0, eos_token_id=2)


def clip_arguments(width: int, layers: int, heads: int, **others: Any) -> Arguments:
    sizes = dict(hidden_size=width, intermediate_size=4 * width, projection_dim=width)
    return _CLIP | sizes | dict(num_hidden_layers=layers, num_attention_heads=heads) | others


def vae_arguments(pixels: int, **others: Any) -> Arguments:
    blocks = dict(down_block_types=["DownEncoderBlock2D"] * 4, up_block_types=["UpDecoderBlock2D"] * 4)
    sizes = dict(block_out_channels=[128, 256, 512, 512], layers_per_block=2, sample_size=pixels)
    return blocks | sizes | others


LAYOUTS: dict[str, Arguments] = {
    "sd-v1-5": dict(
        pipeline="StableDiffusionPipeline",
        scheduler=("PNDMScheduler", dict(NOISE, skip_prk_steps=True)),
        pad_tokens=dict(tokenizer=END),
        text_encoder=clip_arguments(768, 12, 12),
        unet=dict(sample_size=64, cross_attention_dim=768),
        vae=vae_arguments(512),
    ),
    "sd-v1-5-inpainting": dict(
        pipeline="StableDiffusionInpaintPipeline",
        scheduler=("DDIMScheduler", _DDIM),
        pad_tokens=dict(tokenizer=END),
        text_encoder=clip_arguments(768, 12, 12),
        unet=dict(sample_size=64, cross_attention_dim=768, in_channels=9),
        vae=vae_arguments(256),
    ),
    "sd-v2-1": dict(
        pipeline="StableDiffusionPipeline",
        scheduler=("DDIMScheduler", dict(_DDIM, prediction_type="v_prediction")),
        pad_tokens=dict(tokenizer="!"),
        text_encoder=clip_arguments(1024, 23, 16, hidden_act="gelu", projection_dim=512),
        unet=dict(
            sample_size=96,
            cross_attention_dim=1024,
            attention_head_dim=[5, 10, 20, 20],
            use_linear_projection=True,
            upcast_attention=True,
        ),
        vae=vae_arguments(768),
    ),
    "sdxl": dict(
        pipeline="StableDiffusionXLPipeline",
        scheduler=("EulerDiscreteScheduler", dict(NOISE, timestep_spacing="leading")),
        pad_tokens=dict(tokenizer=END, tokenizer_2="!"),
        text_encoder=clip_arguments(768, 12, 12),
        text_encoder_2=clip_arguments(1280, 32, 20, hidden_act="gelu"),
        unet=dict(
            sample_size=128,
            cross_attention_dim=2048,
            block_out_channels=[320, 640, 1280],
            down_block_types=["DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"],
            up_block_types=["CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
            attention_head_dim=[5, 10, 20],
            transformer_layers_per_block=[1, 2, 10],
            use_linear_projection=True,
            addition_embed_type="text_time",
            addition_time_embed_dim=256,
            projection_class_embeddings_input_dim=2816,
        ),
        vae=vae_arguments(1024, scaling_factor=0.13025),
    ),
}
LAYOUTS["lcm"] = LAYOUTS["sd-v1-5"] | dict(
    pipeline="LatentConsistencyModelPipeline",
    scheduler=("LCMScheduler", NOISE),
    unet=dict(sample_size=96, cross_attention_dim=768, time_cond_proj_dim=256),
)
_ENCODERS = {"text_encoder": "CLIPTextModel", "text_encoder_2": "CLIPTextModelWithProjection"}


def write_seeded(
    layout: str, out: Path, *, narrow: bool = False, seed: int = 0, dtype: torch.dtype = torch.float32
) -> Path:
    """Write `layout` to `out` as a diffusers folder. `narrow` gives a few MB and a native size of 128 px."""
    if layout not in LAYOUTS:
        raise CheckpointError(f"there is no layout {layout!r}", fix=f"choose one of {', '.join(LAYOUTS)}")
    spec = narrowed(LAYOUTS[layout]) if narrow else LAYOUTS[layout]
    parts = skeletons(spec)
    _fill(parts, seed, dtype)
    parts |= {name: byte_tokenizer(pad_token=token) for name, token in spec["pad_tokens"].items()}
    scheduler, arguments = spec["scheduler"]
    parts["scheduler"] = getattr(diffusers, scheduler)(**arguments)
    # Published even where the scheduler has no such arguments, for the sake of DDIM if it is swapped in.
    parts["scheduler"].register_to_config(clip_sample=False, set_alpha_to_one=False)
    if "text_encoder_2" not in spec:
        parts |= dict(safety_checker=None, feature_extractor=None, requires_safety_checker=False)
    getattr(diffusers, spec["pipeline"])(**parts).save_pretrained(out)
    return out


def write_seeded_controlnet(
    layout: str, out: Path, *, narrow: bool = False, seed: int = 0, dtype: torch.dtype = torch.float32
) -> Path:
    """Write a ControlNet that fits `layout` to `out`."""
    unet = skeletons(narrowed(LAYOUTS[layout]) if narrow else LAYOUTS[layout])["unet"]
    controlnet = controlnet_skeleton(unet.config)
    _fill({"controlnet": controlnet}, seed, dtype)
    controlnet.save_pretrained(out)
    return out


def controlnet_skeleton(unet: Arguments) -> Any:
    """The usual ControlNet, the first half of the UNet that is so configured, on the meta device."""
    shared = inspect.signature(diffusers.ControlNetModel).parameters.keys() & unet.keys()
    with torch.device("meta"):
        return diffusers.ControlNetModel(
            **{key: unet[key] for key in shared} | {"in_channels": unet["out_channels"]}
        )


def skeletons(spec: Arguments) -> dict[str, Any]:
    """A layout's networks on the meta device."""
    with torch.device("meta"):
        return {
            name: getattr(transformers, kind)(transformers.CLIPTextConfig(**spec[name]))
            for name, kind in _ENCODERS.items()
            if name in spec
        } | dict(
            unet=diffusers.UNet2DConditionModel(**spec["unet"]), vae=diffusers.AutoencoderKL(**spec["vae"])
        )


def narrowed(spec: Arguments) -> Arguments:
    """The same kinds of block on the same levels, with few channels and few repeats."""
    width, vocabulary = 32, len(byte_tokenizer())
    encoders = {
        name: spec[name] | clip_arguments(width, 2, 2, vocab_size=vocabulary)
        for name in _ENCODERS
        if name in spec
    }
    # With one channel to a group, a norm would cancel the time embedding and hide any fault in it.
    small = dict(layers_per_block=1, norm_num_groups=8)
    unet = spec["unet"] | small | dict(sample_size=16, cross_attention_dim=width * len(encoders))
    unet |= dict(block_out_channels=[32, 32, 64, 64], attention_head_dim=2)
    if "text_encoder_2" in spec:
        unet |= dict(block_out_channels=[32, 32, 64], transformer_layers_per_block=[1, 1, 2])
        unet |= dict(addition_time_embed_dim=8, projection_class_embeddings_input_dim=6 * 8 + width)
    vae = spec["vae"] | small | dict(sample_size=128, block_out_channels=[16, 32, 32, 32])
    return spec | encoders | dict(unet=unet, vae=vae)


def _fill(parts: dict[str, nn.Module], seed: int, dtype: torch.dtype) -> None:
    """Give each parameter torch's default magnitude, and move norms off 1 and 0 so that they matter."""

    def draw(path: str, layer: Any, name: str) -> None:
        # A generator for each tensor, so that the result does not depend on the order of the threads.
        generator = torch.Generator().manual_seed(zlib.crc32(f"{seed}/{path}/{name}".encode()))
        if isinstance(layer, nn.GroupNorm | nn.LayerNorm):
            centre, bound = float(name == "weight"), 0.2
        else:
            centre, bound = 0.0, layer.weight.shape[1:].numel() ** -0.5
        values = torch.empty(getattr(layer, name).shape)
        values.uniform_(centre - bound, centre + bound, generator=generator)
        setattr(layer, name, nn.Parameter(values.to(dtype), requires_grad=False))

    jobs = [
        (path, layer, name)
        for part, network in parts.items()
        for path, layer in network.named_modules(prefix=part)
        for name, _ in layer.named_parameters(recurse=False)
    ]
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(lambda job: draw(*job), jobs))
