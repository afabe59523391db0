"""An image gives the same pixels however it was saved, and a bad one says what is wrong."""

import base64
import io
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms, ImageOps

from ait_diffusion.runtime.errors import RequestError
from ait_diffusion.runtime.options import Options
from ait_diffusion.runtime.sampling.images import read_images
from tests.support.reference import distance
from tests.support.workflows import encoded, mask, photo


@pytest.fixture
def read(sd15):
    return lambda **options: read_images(Options.parse({"prompt": ""} | options), sd15.pipe.bundle)


def rotated_jpeg():
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(
        photo().transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif, quality=100, subsampling=0
    )


def half_transparent(colour):
    picture = photo()
    picture.paste(colour, mask().getbbox())
    return picture


def display_p3():
    """sRGB's profile with Display P3's primaries, for a D50 white. The two have the same curves."""
    profile = bytearray(ImageCms.ImageCmsProfile(SRGB).tobytes())
    primaries = {
        b"r": (0.5151, 0.2412, -0.0011),
        b"g": (0.2920, 0.6922, 0.0419),
        b"b": (0.1571, 0.0666, 0.7841),
    }
    for colour, xyz in primaries.items():
        (offset,) = struct.unpack_from(">I", profile, profile.index(colour + b"XYZ") + 4)
        struct.pack_into(">3i", profile, offset + 8, *(round(value * 65536) for value in xyz))
    return bytes(profile)


SRGB = ImageCms.createProfile("sRGB")
P3 = display_p3()
IN_P3 = ImageCms.profileToProfile(photo(), SRGB, io.BytesIO(P3))
GREY, PALETTE = photo().convert("L"), photo().quantize(64)
SAVED = {
    "exif": (rotated_jpeg(), photo()),
    "webp": (encoded(photo(), "WEBP", lossless=True), photo()),
    "avif": (encoded(photo(), "AVIF", quality=100, subsampling="4:4:4"), photo()),
    "mpo": (
        encoded(photo(), "MPO", save_all=True, append_images=[photo(1)], quality=100, subsampling=0),
        photo(),
    ),
    "jpeg 2000": (encoded(photo(), "JPEG2000"), photo()),
    "display p3": (encoded(IN_P3, icc_profile=P3), photo()),
    "display p3 with alpha": (encoded(IN_P3.convert("RGBA"), "WEBP", lossless=True, icc_profile=P3), photo()),
    "broken profile": (encoded(photo(), icc_profile=b"no profile"), photo()),
    "array": (np.asarray(photo(), np.float32) / 255, photo()),
    "tensor": (torch.from_numpy(np.array(photo())).permute(2, 0, 1)[None] / 255, photo()),
    "cmyk": (encoded(photo().convert("CMYK"), "JPEG", quality=100), photo()),
    "palette": (encoded(PALETTE), PALETTE.convert("RGB")),
    "grey": (encoded(GREY), GREY.convert("RGB")),
    "16-bit": (encoded(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)), GREY.convert("RGB")),
    "alpha": (
        encoded(Image.merge("RGBA", (*photo().split(), mask().point(lambda x: 255 - x)))),
        half_transparent("white"),
    ),
    "colour key": (encoded(half_transparent((1, 2, 3)), transparency=(1, 2, 3)), half_transparent("white")),
    "base64 lines": (base64.encodebytes(encoded(photo())).decode(), photo()),
    "data URL": ("data:image/png;base64," + base64.b64encode(encoded(photo())).decode(), photo()),
}


@pytest.mark.parametrize("name", SAVED)
def test_each_form_gives_the_upright_rgb_image(read, name):
    saved, expected = SAVED[name]
    assert distance(read(image=saved).image.numpy(), expected) < 1


def test_masks_in_each_form_agree(read):
    strokes = Image.merge("LA", (Image.new("L", (64, 48), 255), mask()))
    for form in (mask().convert("1"), mask().convert("RGB"), strokes):
        assert np.array_equal(
            read(image=photo(), mask_image=encoded(form)).mask[..., 0], np.asarray(mask()) > 0
        )
    assert "nothing is repainted" in read(image=photo(), mask_image=Image.new("L", (8, 8))).warnings[0]


def test_a_wide_gamut_matters_and_srgb_changes_nothing(read):
    assert distance(IN_P3, photo()) > 5
    tagged = encoded(photo(), icc_profile=ImageCms.ImageCmsProfile(SRGB).tobytes())
    assert np.array_equal(read(image=tagged).image, np.asarray(photo()))


def with_alpha(image, alpha):
    """As editors save it, with nothing left under what is transparent."""
    return Image.composite(image.convert("RGBA"), Image.new("RGBA", image.size), alpha)


@pytest.mark.parametrize("image", [photo(), GREY, photo().convert("1"), Image.new("RGB", (64, 48), "navy")])
def test_a_hole_erased_from_the_image_is_what_is_repainted(read, image):
    erased = with_alpha(image, ImageOps.invert(mask()))
    for given, form in ((image, encoded(erased)), (erased, erased), (image, erased.resize((128, 96), 0))):
        assert (
            read(image=given, mask_image=form).mask[..., 0].numpy() == (np.asarray(mask()) > 0)
        ).mean() > 0.999


def test_strokes_on_transparency_are_what_is_repainted_and_other_masks_are_refused(read):
    for image, colour in (
        (photo(), "white"),
        (Image.new("RGB", (64, 48), "white"), "white"),
        (photo(), "yellow"),
    ):
        strokes = with_alpha(Image.new("RGB", (64, 48), colour), mask())
        assert np.array_equal(read(image=image, mask_image=strokes).mask[..., 0], np.asarray(mask()) > 0)
    for unclear in (Image.new("RGB", (64, 48)), photo(1)):
        with pytest.raises(RequestError, match="repainted or kept"):
            read(image=photo(), mask_image=with_alpha(unclear, mask()))


@pytest.mark.parametrize(("lines", "background"), [("white", "black"), ("blue", "black"), ("black", "white")])
def test_a_control_images_lines_stay_visible(read, lines, background):
    drawn, blank = (Image.new("RGB", (64, 48), colour) for colour in (lines, background))
    control = read(control_image=encoded(with_alpha(drawn, mask()))).controls[0]
    assert np.array_equal(control, np.asarray(Image.composite(drawn, blank, mask())))


@pytest.mark.parametrize(
    ("size", "options", "drawn", "is_reported"),
    [
        ((70, 50), {}, (64, 48), False),
        ((400, 300), {}, (128, 96), True),
        ((8, 4), {}, (64, 32), True),
        ((2000, 1), {}, (128, 32), True),
        ((400, 300), dict(width=64), (64, 48), False),
        ((400, 300), dict(width=40, height=96), (40, 96), False),
    ],
)
def test_the_size_follows_the_image_within_the_built_range(read, size, options, drawn, is_reported):
    pictures = read(image=photo(0, size), **options)
    assert pictures.size == drawn == pictures.image.shape[1::-1]
    assert bool(pictures.warnings) == is_reported


def claiming(side):
    """A PNG whose header says that it is huge."""
    file = encoded(photo())
    header = b"IHDR" + struct.pack(">II", side, side) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (encoded(photo())[:-200], "cut short or damaged"),
        (encoded(photo().convert("F"), "TIFF"), "32-bit pixels"),
        (b"", "not a picture"),
        (encoded(photo(), "EPS"), "not a picture"),
        (claiming(8200), "more than 67,108,864 pixels"),
        (claiming(100_000), "more than 67,108,864 pixels"),
        ("pictures/cat.png", "not its name or URL"),
        ("https://example.com/cat.png", "not its name or URL"),
        (7, "base64"),
        (encoded(Image.new("1", (65537, 1))), "a side must be 1 to 65,536"),
        (b"\0\0\0\x18ftypheic" + bytes(99), "HEIC"),
        (torch.zeros(1, 5, 8, 8), r"shape \[1, 5, 8, 8\]"),
        (np.full((8, 8, 3), 255.0), "floats from 0 to 1"),
    ],
    ids=range(13),
)
def test_a_bad_image_is_named(read, value, message):
    with pytest.raises(RequestError, match=message):
        read(image=value)
