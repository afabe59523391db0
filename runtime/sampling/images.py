"""A request's image, mask and control image, as opaque pixels of the size that is generated."""

from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from ait_diffusion.runtime.bundle.bundle import Bundle
from ait_diffusion.runtime.bundle.manifest import Extent
from ait_diffusion.runtime.errors import RequestError
from ait_diffusion.runtime.options import IMAGE_OPTIONS, Options
from ait_diffusion.runtime.sampling.image_files import open_image

MID_GREY, NEARLY_WHITE = 128, 240
SAME_LEVELS = 10  # Of 255: what saving again as JPEG or WebP can change, on average.
SAMPLE_SIDE = 256


@dataclass(frozen=True)
class InputImages:
    size: tuple[int, int]  # Width and height to generate at.
    image: Tensor | None  # [height, width, 3], uint8
    mask: Tensor | None  # [height, width, 1], true where the image is repainted
    control: Tensor | None  # As `image`.
    warnings: list[str]


def read_images(options: Options, bundle: Bundle) -> InputImages:
    width, height, notes = options.width, options.height, []
    bundle.check_size(width, height)  # Before any image is decoded.
    given = {
        name: open_image(name, value)
        for name in IMAGE_OPTIONS
        if (value := getattr(options, name)) is not None
    }
    if given and not (width and height):
        name, first = next(iter(given.items()))
        width, height = _fit(first.size, width, height, bundle.manifest.width, bundle.manifest.height)
        is_only_rounded = max(abs(first.width - width), abs(first.height - height)) < 8
        if not (options.width or options.height or is_only_rounded):
            notes.append(f"the {name} was resized from {first.width}x{first.height} to {width}x{height}")
    size = bundle.check_size(width, height)

    def pixels(opaque: Image.Image, mode: str = "RGB") -> Tensor:
        return torch.from_numpy(np.array(opaque.resize(size, Image.Resampling.LANCZOS).convert(mode)))

    image = mask = control = None
    if "image" in given:
        image = pixels(_over("white", given["image"]))
    if "mask_image" in given:
        mask = (pixels(_opaque_mask(given["mask_image"], given["image"]), "L") >= MID_GREY)[..., None]
        if not mask.any():
            notes.append("the mask_image has no white, so nothing is repainted")
    if "control_image" in given:
        control = pixels(_opaque_control(given["control_image"]))
    return InputImages(size, image, mask, control, notes)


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


def _opaque_mask(mask: Image.Image, image: Image.Image) -> Image.Image:
    """Transparency is either a hole erased from the image, to repaint, or the blank around strokes."""
    if mask.mode != "RGBA" or mask.getchannel("A").getextrema() == (255, 255):
        return mask
    size = min(mask.width, SAMPLE_SIDE), min(mask.height, SAMPLE_SIDE)
    sample, photo = (np.asarray(x.resize(size, Image.Resampling.BOX), int) for x in (mask, image))
    is_visible = sample[..., 3] >= MID_GREY
    colours = sample[is_visible, :3]
    if not len(colours) or (colours >= NEARLY_WHITE).all(1).mean() > 0.98:
        return _over("black", mask)
    if np.abs(colours - photo[is_visible, :3]).mean() < SAME_LEVELS:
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
