"""Pictures as users have them, to upright 8-bit pixels of the size that is drawn."""

import io
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from ait_diffusion.runtime.bundle import Bundle
from ait_diffusion.runtime.errors import RequestError
from ait_diffusion.runtime.manifest import Extent
from ait_diffusion.runtime.options import PICTURES, Options

MAX_PICTURE_PIXELS = 8192 * 8192
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # Pillow runs another program for some of the rest.


@dataclass(frozen=True)
class Pictures:
    size: tuple[int, int]  # Width and height to draw at.
    image: Tensor | None  # [height, width, 3], uint8
    mask: Tensor | None  # [height, width, 1], true where the image is repainted
    control: Tensor | None  # As `image`.
    warnings: list[str]


def read_pictures(options: Options, bundle: Bundle) -> Pictures:
    given = {name: _open(name, value) for name in PICTURES if (value := getattr(options, name)) is not None}
    width, height, notes = options.width, options.height, []
    if given and not (width and height):
        name, lead = next(iter(given.items()))
        width, height = _fit(lead.size, width, height, bundle.manifest.width, bundle.manifest.height)
        if (
            not (options.width or options.height)
            and max(abs(lead.width - width), abs(lead.height - height)) >= 8
        ):
            notes.append(f"the {name} was resized from {lead.width}x{lead.height} to {width}x{height}")
    size = bundle.check_size(width, height)
    resized = {name: picture.resize(size, Image.Resampling.LANCZOS) for name, picture in given.items()}
    pixels = {name: torch.from_numpy(np.array(picture)) for name, picture in resized.items()}
    mask = None
    if "mask_image" in given:
        mask = torch.from_numpy(np.array(resized["mask_image"].convert("L")) >= 128)[..., None]
        if not mask.any():
            notes.append("the mask_image has no white, so nothing is repainted")
    return Pictures(size, pixels.get("image"), mask, pixels.get("control_image"), notes)


def _open(name: str, source: Any) -> Image.Image:
    """`source`, a file's bytes or a PIL image, in RGB."""
    if not isinstance(source, bytes | Image.Image):
        raise RequestError(
            f"{name} must be a PIL image, a path or a file's bytes, not {type(source).__name__}"
        )
    too_large = RequestError(f"the {name} has more than {MAX_PICTURE_PIXELS:,} pixels", fix="scale it down")
    try:
        picture = Image.open(io.BytesIO(source), formats=FORMATS) if isinstance(source, bytes) else source
        if picture.width * picture.height > MAX_PICTURE_PIXELS:
            raise too_large
        picture = ImageOps.exif_transpose(picture)
        if picture.mode in ("I", "F"):
            raise RequestError(
                f"the {name} has 32-bit pixels, of no fixed range", fix="save it with 8 or 16 bits"
            )
        if picture.mode.startswith("I;16"):  # As in depth maps. Pillow would clip it to white.
            picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
        if picture.has_transparency_data:
            ground = Image.new("RGBA", picture.size, "black" if name == "mask_image" else "white")
            picture = Image.alpha_composite(ground, picture.convert("RGBA"))
        return picture.convert("RGB")
    except RequestError:
        raise
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise RequestError(f"the {name} is not a picture", fix=f"give a {', '.join(FORMATS)} file") from None
    except Exception as error:  # Pillow reports a bad file with any kind of exception.
        raise RequestError(f"the {name} is cut short or damaged", cause=str(error)) from None


def _fit(
    size: tuple[int, int], width: int | None, height: int | None, wide: Extent, high: Extent
) -> tuple[int, int]:
    """The size nearest to the picture's that keeps its proportions, as far as the built range allows."""
    if width or height:
        scale = width / size[0] if width else (height or 0) / size[1]
    else:
        scale = max(1, wide.min / size[0], high.min / size[1])
        scale = min(scale, wide.max / size[0], high.max / size[1])

    def side(pixels: int, extent: Extent) -> int:
        return min(max(round(pixels * scale) // extent.multiple * extent.multiple, extent.min), extent.max)

    return width or side(size[0], wide), height or side(size[1], high)
