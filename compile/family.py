"""Which checkpoints can be built, and why another cannot."""

import json
import re
from collections.abc import Iterator

from ait_diffusion.compile.checkpoint import Checkpoint
from ait_diffusion.runtime.errors import CheckpointError

_PIPELINES = r"(StableDiffusion(XL)?|LatentConsistencyModel)(Img2Img|Inpaint)?Pipeline"
_SHARED_WITH_CONTROLNET = ("block_out_channels", "layers_per_block")


def check_family(checkpoint: Checkpoint) -> None:
    if problem := next(_problems(checkpoint), None):
        raise CheckpointError(
            f"{checkpoint.source} is not supported",
            cause=problem,
            fix="use a model of the SD 1, SD 2, SDXL base or LCM families",
        )
    if checkpoint.has("controlnet") and (problem := next(_controlnet_problems(checkpoint), None)):
        raise CheckpointError(
            f"the ControlNet {checkpoint.changes['controlnet']} cannot be built with this model",
            cause=problem,
            fix="use a plain ControlNet that was trained on this model's family",
        )


def _problems(checkpoint: Checkpoint) -> Iterator[str]:
    if not re.fullmatch(_PIPELINES, checkpoint.pipeline_class):
        yield f"it is a {checkpoint.pipeline_class}"
    unet, vae = checkpoint.config("unet"), checkpoint.config("vae")
    if unet["in_channels"] not in (vae["latent_channels"], 2 * vae["latent_channels"] + 1):
        yield f"its UNet takes {unet['in_channels']} channels"
    if unet["class_embed_type"] or unet["num_class_embeds"]:
        yield "its UNet needs class labels"
    if unet["addition_embed_type"] != ("text_time" if checkpoint.family == "sdxl" else None):
        yield f"its UNet's addition_embed_type is {unet['addition_embed_type']}"
    if checkpoint.family == "sdxl" and (not unet["flip_sin_to_cos"] or unet["freq_shift"]):
        yield "its UNet embeds sizes in a way of its own"
    if vae.get("latents_mean") or vae.get("latents_std") or vae.get("shift_factor"):
        yield "its VAE shifts the latents, as Playground's does"
    if not unet["sample_size"]:
        yield "its UNet's config.json has no sample_size, so its native size is unknown"


def _controlnet_problems(checkpoint: Checkpoint) -> Iterator[str]:
    unet, control = checkpoint.config("unet"), checkpoint.config("controlnet")
    attends = any("Attn" in kind for kind in (*control["down_block_types"], control["mid_block_type"]))
    for key in _SHARED_WITH_CONTROLNET + ("cross_attention_dim",) * attends:
        if json.dumps(control[key]) != json.dumps(
            unet[key]
        ):  # A default is a tuple, where a file has a list.
            yield f"its {key} is {control[key]}, and the UNet's is {unet[key]}"
    if control["global_pool_conditions"]:
        yield "it pools its results (global_pool_conditions), as the shuffle model does"
    if control["conditioning_channels"] != 3 or control["controlnet_conditioning_channel_order"] != "rgb":
        yield "it does not take an RGB picture"
