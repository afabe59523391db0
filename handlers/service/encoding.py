"""A generated image as the file that its request asks for."""

import io
import json
import zlib

from PIL import Image

from ait_diffusion.runtime.parameters import KEY, save_png

QUALITY = 90


def encode_image(image: Image.Image, file_format: str, store_prompt: bool = False) -> bytes:
    """Only a PNG stores the parameters."""
    file = io.BytesIO()
    if file_format == "png":
        if KEY in image.info and not store_prompt:
            image.info[KEY] = _without_prompts(image.info[KEY])
        # On images with grain, searching for repeats takes half as long again and finds none.
        save_png(image, file, compress_level=1, compress_type=zlib.Z_RLE)
    else:
        image.save(file, file_format, quality=QUALITY)
    return file.getvalue()


def _without_prompts(text: str) -> str:
    """The words of textual inversions go too, since they come from the prompt."""
    parameters = json.loads(text)
    options = {name: value for name, value in parameters["options"].items() if "prompt" not in name}
    return json.dumps(parameters | {"options": options, "words": []})
