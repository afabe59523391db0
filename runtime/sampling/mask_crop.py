"""`padding_mask_crop`: repaint only the surroundings of the mask, enlarged, and paste them back."""

from dataclasses import dataclass
from typing import Any

from PIL import Image

from ait_diffusion.runtime.errors import RequestError
from ait_diffusion.runtime.utils.imports import lazy_imports


def _processor() -> Any:
    with lazy_imports:
        from diffusers.image_processor import VaeImageProcessor
    return VaeImageProcessor()


@dataclass(frozen=True)
class MaskCrop:
    original: Image.Image
    mask: Image.Image
    box: tuple[int, int, int, int]

    @classmethod
    def around(cls, image: object, mask: object, size: tuple[int, int], padding: int) -> "MaskCrop":
        if not (isinstance(image, Image.Image) and isinstance(mask, Image.Image) and image.size == mask.size):
            raise RequestError("padding_mask_crop needs an image and a mask_image of one size, not floats")
        if not mask.convert("L").getbbox():
            raise RequestError("the mask_image has no white for padding_mask_crop to crop to")
        return cls(image, mask, _processor().get_crop_region(mask, *size, pad=padding))

    def cut(self, picture: object, size: tuple[int, int]) -> Image.Image:
        if not isinstance(picture, Image.Image) or picture.size != self.original.size:
            raise RequestError("padding_mask_crop needs a control_image of the image's size, not floats")
        return _processor().resize(picture.crop(self.box), size[1], size[0], resize_mode="fill")

    def paste(self, generated: Image.Image) -> Image.Image:
        return _processor().apply_overlay(self.mask, self.original, generated, self.box)
