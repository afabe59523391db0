"""An image gives the same pixels however it was saved, and a bad one says what is wrong."""

import base64
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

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


GREY, PALETTE = photo().convert("L"), photo().quantize(64)
SAVED = {
    "exif": (rotated_jpeg(), photo()),
    "webp": (encoded(photo(), "WEBP", lossless=True), photo()),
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
    ],
    ids=range(9),
)
def test_a_bad_image_is_named(read, value, message):
    with pytest.raises(RequestError, match=message):
        read(image=value)
