"""diffusers' own networks and pipeline, which builds are verified against and `bench` is timed against."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from ait_diffusion.compile.checkpoint import Checkpoint, resolve
from ait_diffusion.runtime.manifest import Manifest


def checkpoint_of(
    manifest: Manifest, model: str | None = None, *, safety_checker: bool = False
) -> Checkpoint:
    """What a bundle was built from, or `model` in place of that, with the build's changes to it."""
    revision = None if model else manifest.revision
    return resolve(
        model or manifest.source, revision=revision, safety_checker=safety_checker, **manifest.changes
    )


@contextmanager
def exact_fp32() -> Iterator[None]:
    """cuDNN rounds fp32 to TF32 by default, which is no more exact than fp16."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False), torch.no_grad():
        yield


def emulate(model: nn.Module, dtype: torch.dtype) -> None:
    """Round the weights and each layer's result to `dtype`, but go on computing in fp32."""

    def round_output(_: object, __: object, output: Any) -> Any:
        return output.to(dtype).to(output.dtype) if isinstance(output, Tensor) else output

    for precision in (dtype, torch.float32):
        nn.Module.to(model, precision)
    for layer in model.modules():
        layer.register_forward_hook(round_output)


def stock_pipeline(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    """The pipeline that runs the same networks in a step as the bundle does, given `example_images`.

    For LCM that is Stable Diffusion's, which embeds the guidance scale too, and takes any scheduler.
    """
    name = "StableDiffusionXL" if checkpoint.family == "sdxl" else "StableDiffusion"
    parts: dict[str, Any] = {"image_encoder": None}  # A model may list one, whose weights no build fetches.
    if checkpoint.has("controlnet"):
        name += "ControlNet"
        parts["controlnet"] = checkpoint.load("controlnet", dtype)
    name += "InpaintPipeline" if checkpoint.is_inpainting else "Pipeline"
    pipe = replace(checkpoint, pipeline_class=name).pipeline(dtype, **parts)
    pipe.watermark = None  # SDXL's adds one wherever the invisible-watermark package is installed.
    pipe.set_progress_bar_config(disable=True)
    return pipe


@lru_cache(maxsize=8)  # `bench` asks for it inside the calls that it times.
def seeded_photo(width: int, height: int) -> Image.Image:
    colours = np.random.default_rng(0).integers(0, 256, (8, 8, 3), dtype=np.uint8)
    return Image.fromarray(colours).resize((width, height), Image.Resampling.BICUBIC)


def example_images(manifest: Manifest, width: int, height: int) -> dict[str, Image.Image]:
    """Seeded values for the options that feed a ControlNet and an inpainting UNet, if the bundle has them."""
    photo = seeded_photo(width, height)
    images = {"control_image": photo} if "control" in manifest.modules else {}
    if "inpaint" in manifest.modules["unet"].inputs:
        mask = Image.new("L", photo.size)
        mask.paste(255, (width // 4, height // 4, width, height))
        images |= {"image": photo, "mask_image": mask}
    return images


def stock_arguments(options: Mapping[str, Any]) -> dict[str, Any]:
    """Our options for one prompt, as `stock_pipeline` takes them."""
    arguments = dict(options)
    first = arguments.pop("seed")
    seeds = range(first, first + arguments.get("num_images_per_prompt", 1))
    arguments["generator"] = [torch.Generator("cpu").manual_seed(seed) for seed in seeds]
    if "control_image" in arguments and "image" not in arguments:
        arguments["image"] = arguments.pop("control_image")
    return arguments
