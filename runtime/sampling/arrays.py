"""An image or its latents as an array, a tensor or a .npy file, in diffusers' layouts."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ait_diffusion.runtime.errors import RequestError
from ait_diffusion.runtime.sampling.image_files import MAX_IMAGE_PIXELS
from ait_diffusion.runtime.sampling.tensors import is_npy, to_tensor

OVERSHOOT = 0.5  # Beyond -1 and 1. Bicubic resizing leaves some, and levels of 255 far more.


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | Tensor) or is_npy(value)


def to_image(pixels: Tensor) -> Image.Image:
    levels = (pixels.clamp(0, 1) * 255).round().byte()
    return Image.fromarray(levels.movedim(0, -1).squeeze(-1).numpy()).convert("RGB")


def read_array(name: str, value: Any, latent_channels: int = 0) -> Image.Image | Tensor:
    """Bytes become an image. Floats are not rounded, and come back as [channels, height, width].

    Channels are last in an array, and first in a tensor or a .npy file.
    """
    values = given = to_tensor(name, value)
    if values.ndim == 4 and len(values) == 1:
        values = values[0]
    if values.ndim == 2:
        values = values[None]
    elif values.ndim == 3 and isinstance(value, np.ndarray) and values.shape[-1] in (1, 3):
        values = values.movedim(-1, 0)
    is_latents = name == "image" and values.shape[:1] == (latent_channels,)
    if (
        values.ndim != 3
        or not (is_latents or len(values) in (1, 3))
        or not 0 < values[0].numel() <= MAX_IMAGE_PIXELS
    ):
        raise RequestError(
            f"the {name} has shape {list(given.shape)}",
            fix="give one image: [height, width, 3] as an array, or [3, height, width] as a tensor",
        )
    if getattr(value, "dtype", None) in (np.uint8, torch.uint8) and not is_latents:
        return to_image(values / 255)
    if is_latents:
        return values
    if values.abs().max() > 1 + OVERSHOOT:
        raise RequestError(f"the {name} must hold bytes, or floats from 0 to 1")
    if name == "mask_image":
        return values.mean(0, keepdim=True)
    # To diffusers an image with a negative value is from -1 to 1. In a control image, -1 marks a hole.
    return (values / 2 + 0.5 if name == "image" and values.min() < 0 else values).expand(3, -1, -1)
