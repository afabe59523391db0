"""One image as a user has it, to upright 8-bit sRGB."""

import io
from typing import Any

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from ait_diffusion.runtime.errors import RequestError
from ait_diffusion.runtime.options import MAX_SIDE

MAX_IMAGE_PIXELS = 8192 * 8192
# Those of cameras, browsers and editors. Of the rest, Pillow runs another program for some.
FORMATS = (
    "PNG",
    "JPEG",
    "WEBP",
    "AVIF",
    "HEIF",
    "JXL",
    "JPEG2000",
    "GIF",
    "BMP",
    "TIFF",
    "ICO",
    "PPM",
    "QOI",
)
_PROFILE_MODES = {"RGB ": "RGB", "CMYK": "CMYK", "GRAY": "L"}


def open_image(name: str, source: Any) -> Image.Image:
    """`source` in RGB, or in RGBA if it has transparency. `name` is its option."""
    if not isinstance(source, bytes | Image.Image):
        raise RequestError(
            f"{name} must be a PIL image, an array, a tensor, a path or a file's bytes, "
            f"not {type(source).__name__}"
        )
    too_large = RequestError(f"the {name} has more than {MAX_IMAGE_PIXELS:,} pixels", fix="scale it down")
    try:
        image = _identify(name, source) if isinstance(source, bytes) else source
        if image.width * image.height > MAX_IMAGE_PIXELS:
            raise too_large
        if not 0 < min(image.size) <= max(image.size) <= MAX_SIDE:
            raise RequestError(
                f"the {name} is {image.width}x{image.height}, and a side must be 1 to {MAX_SIDE:,}"
            )
        return _to_srgb(name, ImageOps.exif_transpose(image))
    except RequestError:
        raise
    except Image.DecompressionBombError:
        raise too_large from None
    except Exception as error:  # Pillow reports a bad file with any kind of exception.
        raise RequestError(f"the {name} is cut short or damaged", cause=str(error)) from None


def count_pixels(content: bytes) -> int:
    """From the header alone. 0 for a file that `open_image` would refuse on reading its header."""
    try:
        image = _identify("image", content)
    except Exception:
        return 0
    return image.width * image.height


def _identify(name: str, content: bytes) -> Image.Image:
    Image.init()
    formats = [each for each in FORMATS if each in Image.OPEN]
    try:
        return Image.open(io.BytesIO(content), formats=formats)
    except UnidentifiedImageError:
        is_heic = content[4:11] in (b"ftyphei", b"ftyphev", b"ftypmif")
        raise RequestError(
            f"the {name} is HEIC, which this Pillow cannot read"
            if is_heic
            else f"the {name} is not a picture",
            fix=f"give a {', '.join(formats)} file",
        ) from None


def _to_srgb(name: str, image: Image.Image) -> Image.Image:
    profile = _colour_profile(name, image)
    if image.mode in ("I", "F"):
        raise RequestError(
            f"the {name} has 32-bit pixels, of no fixed range", fix="save it with 8 or 16 bits"
        )
    if image.mode.startswith("I;16"):  # As in depth maps. Pillow would clip it to white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    alpha = None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
    image = _convert(image, profile) if profile else image.convert("RGB")
    if alpha:
        image.putalpha(alpha)
    return image


def _colour_profile(name: str, image: Image.Image) -> ImageCms.ImageCmsProfile | None:
    """The profile to convert from. As in viewers, a broken or misplaced one does not count."""
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(image.info.get("icc_profile") or b""))
    except OSError:
        return None
    is_grey = image.mode != "P" and Image.getmodebase(image.mode) == "L"
    mode = "L" if is_grey else "CMYK" if image.mode == "CMYK" else "RGB"
    if is_grey and name != "image":  # The levels of a mask or a depth map are data.
        return None
    if _PROFILE_MODES.get(profile.profile.xcolor_space) != mode:
        return None
    return None if mode == "RGB" and _is_srgb(profile) else profile


def _is_srgb(profile: ImageCms.ImageCmsProfile) -> bool:
    """By its effect: linear profiles have that name too. Converting from sRGB would only add rounding."""
    levels = np.arange(0, 256, 51, dtype=np.uint8)
    cube = np.stack(np.meshgrid(levels, levels, levels), -1).reshape(1, -1, 3)
    return bool(np.abs(np.asarray(_convert(Image.fromarray(cube), profile), int) - cube).max() <= 1)


def _convert(image: Image.Image, profile: ImageCms.ImageCmsProfile) -> Image.Image:
    colours = image.convert(_PROFILE_MODES[profile.profile.xcolor_space])
    converted = ImageCms.profileToProfile(colours, profile, ImageCms.createProfile("sRGB"), outputMode="RGB")
    assert converted is not None
    return converted
