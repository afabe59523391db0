"""The published architectures with seeded weights, for benchmarks and tests that download nothing."""

import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import diffusers
import torch
from safetensors.torch import save_file
from torch import nn

from ait_diffusion.compile.checkpoint.configs import (
    MODEL_CONFIGS,
    TEXT_ENCODER_CLASSES,
    Arguments,
    clip_arguments,
    meta_controlnet,
    meta_models,
)
from ait_diffusion.compile.checkpoint.ip_adapter import BASE_TOKENS, cross_attention_widths, to_file_format
from ait_diffusion.compile.checkpoint.tokenizer import byte_tokenizer
from ait_diffusion.compile.example_inputs import RandomTensors
from ait_diffusion.runtime.errors import CheckpointError


def write_seeded(
    architecture: str, out: Path, *, narrow: bool = False, seed: int = 0, dtype: torch.dtype = torch.float32
) -> Path:
    """Write a diffusers folder to `out`. `narrow` gives a few MB and a native size of 128 px."""
    if architecture not in MODEL_CONFIGS:
        raise CheckpointError(
            f"there is no architecture {architecture!r}", fix=f"choose one of {', '.join(MODEL_CONFIGS)}"
        )
    config = narrowed(MODEL_CONFIGS[architecture]) if narrow else MODEL_CONFIGS[architecture]
    parts = meta_models(config)
    _fill(parts, seed, dtype)
    parts |= {name: byte_tokenizer(pad_token=token) for name, token in config["pad_tokens"].items()}
    scheduler, arguments = config["scheduler"]
    parts["scheduler"] = getattr(diffusers, scheduler)(**arguments)
    # Published even where the scheduler has no such arguments, for the sake of DDIM if it is swapped in.
    parts["scheduler"].register_to_config(clip_sample=False, set_alpha_to_one=False)
    if "text_encoder_2" not in config:
        parts |= dict(safety_checker=None, feature_extractor=None, requires_safety_checker=False)
    getattr(diffusers, config["pipeline"])(**parts).save_pretrained(out)
    return out


def write_seeded_controlnet(
    architecture: str, out: Path, *, narrow: bool = False, seed: int = 0, dtype: torch.dtype = torch.float32
) -> Path:
    """Write a ControlNet that fits `architecture` to `out`."""
    unet = meta_models(narrowed(MODEL_CONFIGS[architecture]) if narrow else MODEL_CONFIGS[architecture])[
        "unet"
    ]
    controlnet = meta_controlnet(unet.config)
    _fill({"controlnet": controlnet}, seed, dtype)
    controlnet.save_pretrained(out)
    return out


def write_seeded_ip_adapter(
    architecture: str, out: Path, *, plus: bool = False, narrow: bool = False, seed: int = 0
) -> Path:
    """Write an IP-Adapter that fits `architecture` to the file `out`, and an image encoder beside it."""
    from diffusers.models.embeddings import ImageProjection, IPAdapterPlusImageProjection
    from transformers import CLIPVisionConfig, CLIPVisionModelWithProjection

    unet = meta_models(narrowed(MODEL_CONFIGS[architecture]) if narrow else MODEL_CONFIGS[architecture])[
        "unet"
    ]
    width, layers, heads, side, embedding = (
        (48, 2, 2, 28, 24) if narrow else (1280, 32, 16, 224, 1024)
    )  # ViT-H.
    config = CLIPVisionConfig(
        hidden_size=width,
        intermediate_size=4 * width,
        projection_dim=embedding,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        image_size=side,
        patch_size=14,
    )
    context = unet.config.cross_attention_dim
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        CLIPVisionModelWithProjection(config).save_pretrained(out.with_name("image_encoder"))
        projection = (
            IPAdapterPlusImageProjection(width, context, context, heads=max(context // 64, 1), num_queries=16)
            if plus
            else ImageProjection(embedding, context, BASE_TOKENS)
        )
        matrices = [
            (torch.randn(rows, context) * context**-0.5, torch.randn(rows, context) * context**-0.5)
            for rows in cross_attention_widths(unet).values()
        ]
    save_file(to_file_format(projection, matrices), out)
    return out


def narrowed(config: Arguments) -> Arguments:
    """The same kinds of block on the same levels, with few channels and few repeats."""
    width, vocabulary = 32, len(byte_tokenizer())
    encoders = {
        name: config[name] | clip_arguments(width, 2, 2, vocab_size=vocabulary)
        for name in TEXT_ENCODER_CLASSES
        if name in config
    }
    # With one channel to a group, a norm would cancel the time embedding and hide any fault in it.
    small = dict(layers_per_block=1, norm_num_groups=8)
    unet = config["unet"] | small | dict(sample_size=16, cross_attention_dim=width * len(encoders))
    unet |= dict(block_out_channels=[32, 32, 64, 64], attention_head_dim=2)
    if "text_encoder_2" in config:
        unet |= dict(block_out_channels=[32, 32, 64], transformer_layers_per_block=[1, 1, 2])
        unet |= dict(addition_time_embed_dim=8, projection_class_embeddings_input_dim=6 * 8 + width)
    vae = config["vae"] | small | dict(sample_size=128, block_out_channels=[16, 32, 32, 32])
    return config | encoders | dict(unet=unet, vae=vae)


def _fill(parts: dict[str, nn.Module], seed: int, dtype: torch.dtype) -> None:
    """Give each parameter torch's default magnitude, and move norms off 1 and 0 so that they matter."""

    def initialize(path: str, layer: Any, name: str) -> None:
        # A generator for each tensor, so that the result does not depend on the order of the threads.
        random = RandomTensors(zlib.crc32(f"{seed}/{path}/{name}".encode()))
        if isinstance(layer, nn.GroupNorm | nn.LayerNorm):
            centre, bound = (1.0 if name == "weight" else 0.0), 0.2
        else:
            centre, bound = 0.0, layer.weight.shape[1:].numel() ** -0.5
        values = random.uniform(getattr(layer, name).shape, dtype, centre - bound, centre + bound)
        setattr(layer, name, nn.Parameter(values, requires_grad=False))

    jobs = [
        (path, layer, name)
        for part, network in parts.items()
        for path, layer in network.named_modules(prefix=part)
        for name, _ in layer.named_parameters(recurse=False)
    ]
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(lambda job: initialize(*job), jobs))
