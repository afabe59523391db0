"""Images as users have them, to upright 8-bit pixels of the size that is generated."""

import io
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from ait_diffusion.runtime.bundle.bundle import Bundle
from ait_diffusion.runtime.bundle.manifest import Extent
from ait_diffusion.runtime.errors import RequestError
from ait_diffusion.runtime.options import IMAGE_OPTIONS, Options

MAX_IMAGE_PIXELS = 8192 * 8192
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # Pillow runs another program for some of the rest.


@dataclass(frozen=True)
class InputImages:
    size: tuple[int, int]  # Width and height to generate at.
    image: Tensor | None  # [height, width, 3], uint8
    mask: Tensor | None  # [height, width, 1], true where the image is repainted
    control: Tensor | None  # As `image`.
    warnings: list[str]


def read_images(options: Options, bundle: Bundle) -> InputImages:
    given = {
        name: _open(name, value) for name in IMAGE_OPTIONS if (value := getattr(options, name)) is not None
    }
    width, height, notes = options.width, options.height, []
    if given and not (width and height):
        name, first = next(iter(given.items()))
        width, height = _fit(first.size, width, height, bundle.manifest.width, bundle.manifest.height)
        is_only_rounded = max(abs(first.width - width), abs(first.height - height)) < 8
        if not (options.width or options.height or is_only_rounded):
            notes.append(f"the {name} was resized from {first.width}x{first.height} to {width}x{height}")
    size = bundle.check_size(width, height)
    resized = {name: image.resize(size, Image.Resampling.LANCZOS) for name, image in given.items()}
    pixels = {name: torch.from_numpy(np.array(image)) for name, image in resized.items()}
    mask = None
    if "mask_image" in given:
        mask = torch.from_numpy(np.array(resized["mask_image"].convert("L")) >= 128)[..., None]
        if not mask.any():
            notes.append("the mask_image has no white, so nothing is repainted")
    return InputImages(size, pixels.get("image"), mask, pixels.get("control_image"), notes)


def _open(name: str, source: Any) -> Image.Image:
    """`source`, a file's bytes or a PIL image, in RGB."""
    if not isinstance(source, bytes | Image.Image):
        raise RequestError(
            f"{name} must be a PIL image, a path or a file's bytes, not {type(source).__name__}"
        )
    too_large = RequestError(f"the {name} has more than {MAX_IMAGE_PIXELS:,} pixels", fix="scale it down")
    try:
        image = Image.open(io.BytesIO(source), formats=FORMATS) if isinstance(source, bytes) else source
        if image.width * image.height > MAX_IMAGE_PIXELS:
            raise too_large
        image = ImageOps.exif_transpose(image)
        if image.mode in ("I", "F"):
            raise RequestError(
                f"the {name} has 32-bit pixels, of no fixed range", fix="save it with 8 or 16 bits"
            )
        if image.mode.startswith("I;16"):  # As in depth maps. Pillow would clip it to white.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            background = Image.new("RGBA", image.size, "black" if name == "mask_image" else "white")
            image = Image.alpha_composite(background, image.convert("RGBA"))
        return image.convert("RGB")
    except RequestError:
        raise
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise RequestError(f"the {name} is not a picture", fix=f"give a {', '.join(FORMATS)} file") from None
    except Exception as error:  # Pillow reports a bad file with any kind of exception.
        raise RequestError(f"the {name} is cut short or damaged", cause=str(error)) from None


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
