"""The configurations of the published models, which a single file does not state."""

import inspect
from typing import Any

import diffusers
import torch
import transformers

from ait_diffusion.compile.checkpoint.tokenizer import END, POSITIONS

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


MODEL_CONFIGS: dict[str, Arguments] = {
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
MODEL_CONFIGS["lcm"] = MODEL_CONFIGS["sd-v1-5"] | dict(
    pipeline="LatentConsistencyModelPipeline",
    scheduler=("LCMScheduler", NOISE),
    unet=dict(sample_size=96, cross_attention_dim=768, time_cond_proj_dim=256),
)
TEXT_ENCODER_CLASSES = {"text_encoder": "CLIPTextModel", "text_encoder_2": "CLIPTextModelWithProjection"}


def meta_controlnet(unet: Arguments) -> Any:
    """The usual ControlNet, the first half of the UNet that is so configured, on the meta device."""
    shared = inspect.signature(diffusers.ControlNetModel).parameters.keys() & unet.keys()
    with torch.device("meta"):
        return diffusers.ControlNetModel(
            **{key: unet[key] for key in shared} | {"in_channels": unet["out_channels"]}
        )


def meta_models(config: Arguments) -> dict[str, Any]:
    """A configuration's networks on the meta device."""
    with torch.device("meta"):
        return {
            name: getattr(transformers, kind)(transformers.CLIPTextConfig(**config[name]))
            for name, kind in TEXT_ENCODER_CLASSES.items()
            if name in config
        } | dict(
            unet=diffusers.UNet2DConditionModel(**config["unet"]),
            vae=diffusers.AutoencoderKL(**config["vae"]),
        )
