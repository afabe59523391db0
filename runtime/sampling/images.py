"""A request's image, mask, control images and latents, at the size that is generated."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor

from ait_diffusion.runtime.bundle.bundle import Bundle
from ait_diffusion.runtime.bundle.manifest import Extent, Manifest
from ait_diffusion.runtime.errors import RequestError
from ait_diffusion.runtime.options import Options
from ait_diffusion.runtime.sampling.arrays import is_array, read_array, to_image
from ait_diffusion.runtime.sampling.image_files import open_image
from ait_diffusion.runtime.sampling.mask_crop import MaskCrop
from ait_diffusion.runtime.sampling.tensors import read_tensor, to_tensor

MID_GREY, NEARLY_WHITE = 128, 240
SAME_LEVELS = 10  # Of 255: what saving again as JPEG or WebP can change, on average.
SAMPLE_SIDE = 256

Picture = Image.Image | Tensor  # A tensor is [channels, height, width]: pixels from 0 to 1, or latents.


@dataclass
class InputImages:
    """Tensors are channels-last. Pixels are bytes, or floats from 0 to 1."""

    size: tuple[int, int]  # Width and height to generate at.
    warnings: list[str]
    image: Tensor | None = None
    mask: Tensor | None = None  # [height, width, 1], true where the image is repainted
    controls: dict[int, Tensor] = field(default_factory=dict)  # By the ControlNet's index.
    crop: MaskCrop | None = None
    image_latents: Tensor | None = None  # In place of `image`.
    latents: Tensor | None = None  # This and the next have a row for each image that is generated.
    masked_image_latents: Tensor | None = None


def read_images(options: Options, bundle: Bundle) -> InputImages:
    bundle.check_size(options.width, options.height)  # Before any image is decoded.
    manifest = bundle.manifest
    image, mask = _open("image", options.image, manifest), _open("mask_image", options.mask_image, manifest)
    given = options.control_image if isinstance(options.control_image, list) else [options.control_image]
    controls = {
        n: x for n, value in enumerate(given) if (x := _open("control_image", value, manifest)) is not None
    }
    size, notes = _choose_size(options, bundle, image, list(controls.values()))
    result = InputImages(size, notes)
    if isinstance(mask, Image.Image):
        mask = _opaque_mask(mask, image)
    if isinstance(image, Image.Image):
        image = _over("white", image)
    if options.padding_mask_crop is not None:
        result.crop = MaskCrop.around(image, mask, size, options.padding_mask_crop)

    def pixels(picture: Picture, mode: str = "RGB") -> Tensor:
        if result.crop:
            picture = result.crop.cut(picture, size)
        if isinstance(picture, Tensor):  # As in diffusers, by the nearest pixel.
            return F.interpolate(picture[None], size[::-1])[0].permute(1, 2, 0).contiguous()
        resized = picture.resize(size, Image.Resampling.LANCZOS).convert(mode)
        return torch.from_numpy(np.atleast_3d(np.array(resized)))

    factor, channels = manifest.latents.vae_scale_factor, manifest.latents.channels

    def latents(name: str, value: Any, count: int) -> Tensor:
        shape = channels, size[1] // factor, size[0] // factor
        rows = read_tensor(name, value, [(n, *shape) for n in dict.fromkeys([count, 1])])
        return rows.permute(0, 2, 3, 1).contiguous().expand(count, -1, -1, -1)

    if _is_latents(image, manifest):
        if "inpaint" in manifest.modules["unet"].inputs and options.masked_image_latents is None:
            raise RequestError("an inpainting model needs pixels as its image, or masked_image_latents too")
        result.image_latents = latents("image", image, 1)[0]
    elif image is not None:
        result.image = pixels(image)
    if mask is not None:
        levels = pixels(mask, "L")
        result.mask = levels >= (0.5 if levels.is_floating_point() else MID_GREY)
        if not result.mask.any():
            notes.append("the mask_image has no white, so nothing is repainted")
    for index, control in controls.items():
        result.controls[index] = pixels(control if isinstance(control, Tensor) else _opaque_control(control))
    for name in ("latents", "masked_image_latents"):
        if (value := getattr(options, name)) is not None:
            setattr(result, name, latents(name, value, options.num_images_per_prompt))
    return result


def open_opaque(name: str, value: Any) -> Image.Image:
    picture = read_array(name, value) if is_array(value) else open_image(name, value)
    return to_image(picture) if isinstance(picture, Tensor) else _over("white", picture)


def _open(name: str, value: Any, manifest: Manifest) -> Picture | None:
    if value is None:
        return None
    return read_array(name, value, manifest.latents.channels) if is_array(value) else open_image(name, value)


def _is_latents(picture: Picture | None, manifest: Manifest) -> bool:
    return isinstance(picture, Tensor) and len(picture) == manifest.latents.channels


def _choose_size(
    options: Options, bundle: Bundle, image: Picture | None, controls: list[Picture]
) -> tuple[tuple[int, int], list[str]]:
    """The size to generate at, and any warning about it."""
    manifest, width, height = bundle.manifest, options.width, options.height
    latents = image if _is_latents(image, manifest) else options.latents
    if latents is not None and len(shape := to_tensor("latents", latents).shape) > 2:
        rows, columns = (max(side, 1) * manifest.latents.vae_scale_factor for side in shape[-2:])
        return bundle.check_size(width or columns, height or rows), []
    name, first = ("image", image) if image is not None else ("control_image", next(iter(controls), None))
    if first is None or (width and height) or options.padding_mask_crop is not None:
        return bundle.check_size(width, height), []
    own = (first.shape[2], first.shape[1]) if isinstance(first, Tensor) else first.size
    size = bundle.check_size(*_fit(own, width, height, manifest.width, manifest.height))
    if width or height or max(abs(own[0] - size[0]), abs(own[1] - size[1])) < 8:
        return size, []
    return size, [f"the {name} was resized from {own[0]}x{own[1]} to {size[0]}x{size[1]}"]


def _over(background: str, image: Image.Image) -> Image.Image:
    if image.mode != "RGBA":
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, background), image).convert("RGB")


def _brightest(image: Image.Image) -> int:
    """The highest level of any channel, with what is transparent counted as black."""
    return int(np.max(_over("black", image).getextrema()))


def _opaque_control(control: Image.Image) -> Image.Image:
    """Edges, poses and depth are drawn on black. Dark lines would vanish there."""
    return _over("black" if _brightest(control) >= MID_GREY else "white", control)


def _opaque_mask(mask: Image.Image, image: Picture | None) -> Image.Image:
    """Transparency is either a hole erased from the image, to repaint, or the blank around strokes."""
    if mask.mode != "RGBA" or mask.getchannel("A").getextrema() == (255, 255):
        return mask
    size = min(mask.width, SAMPLE_SIDE), min(mask.height, SAMPLE_SIDE)

    def sampled(picture: Image.Image) -> np.ndarray:
        return np.asarray(picture.resize(size, Image.Resampling.BOX), int)

    sample = sampled(mask)
    is_visible = sample[..., 3] >= MID_GREY
    colours = sample[is_visible, :3]
    if not len(colours) or (colours >= NEARLY_WHITE).all(1).mean() > 0.98:
        return _over("black", mask)
    if (
        isinstance(image, Image.Image)
        and np.abs(colours - sampled(image)[is_visible, :3]).mean() < SAME_LEVELS
    ):
        return ImageOps.invert(mask.getchannel("A"))
    is_grey = np.ptp(colours, axis=1).mean() < SAME_LEVELS
    is_one_colour = colours.std(0).max() < SAME_LEVELS
    strokes = _over("black", mask)
    if (is_grey or is_one_colour) and _brightest(strokes.convert("L")) >= MID_GREY:
        return strokes
    raise RequestError(
        "the mask_image does not show whether its transparent part is to be repainted or kept",
        cause="the rest of it is neither white nor a copy of the image",
        fix="paint what is to be repainted in white, or erase it from a copy of the image",
    )


def _fit(
    size: tuple[int, int], width: int | None, height: int | None, widths: Extent, heights: Extent
) -> tuple[int, int]:
    """The size nearest to the image's that keeps its proportions, as far as the built range allows."""
    if width or height:
        scale = width / size[0] if width else (height or 0) / size[1]
    else:
        scale = max(1, widths.min / size[0], heights.min / size[1])
        scale = min(scale, widths.max / size[0], heights.max / size[1])

    def side(pixels: int, extent: Extent) -> int:
        return min(max(round(pixels * scale) // extent.multiple * extent.multiple, extent.min), extent.max)

    return width or side(size[0], widths), height or side(size[1], heights)
