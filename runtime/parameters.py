"""The parameters that reproduce an image, as its PNG stores them."""

import json
from pathlib import PurePath
from typing import IO, TYPE_CHECKING, Any

from PIL import Image
from PIL.PngImagePlugin import PngInfo
from pydantic import BaseModel

from ait_diffusion.runtime.adapters.lora_tags import escape_lora_tags
from ait_diffusion.runtime.bundle.manifest import Manifest
from ait_diffusion.runtime.options import FILE_OPTIONS, Options

if TYPE_CHECKING:
    from ait_diffusion.runtime.sampling.request import Job

KEY = "ait-diffusion"


class Parameters(BaseModel):
    model: dict[str, str]
    options: dict[str, Any]  # Of this one image.
    needs: list[str]  # The options that were files or Python objects, which are not stored.
    words: list[str]  # Of the textual inversions.
    has_weights: bool = (
        False  # Whether `(words:1.2)` in its prompts is a weight. In release 0.1.0 it was text.
    )


def model_names(manifest: Manifest) -> dict[str, str]:
    """Images get shared, so these leave out the folders of the build machine."""
    sources = {"source": manifest.source, **manifest.changes}
    names = {
        key: PurePath(text).name if PurePath(text).is_absolute() else text for key, text in sources.items()
    }
    return names | ({"revision": manifest.revision} if manifest.revision else {})


def describe(job: "Job", manifest: Manifest) -> str:
    request = job.request
    options = {name: getattr(request.options, name) for name in Options.model_fields}
    needs = [name for name in FILE_OPTIONS if options.pop(name) is not None] + list(job.needs)
    options |= vars(request.params) | dict(zip(("width", "height"), request.size, strict=True))
    options |= {
        "prompt": escape_lora_tags(request.options.prompt),
        "prompt_2": request.options.prompt_2 and escape_lora_tags(request.options.prompt_2),
        "seed": job.seed,
        "num_images_per_prompt": None,
    }
    options["loras"] = {adapter.name: scale for adapter, scale in request.loras} or None
    if "control_image" not in needs:
        del options["controlnet_conditioning_scale"]
    elif isinstance(images := request.options.control_image, list):  # So that one left out stays out.
        scale = options["controlnet_conditioning_scale"]
        scales = scale if isinstance(scale, list) else [scale] * len(images)
        options["controlnet_conditioning_scale"] = [
            0 if x is None else s for x, s in zip(images, scales, strict=True)
        ]

    given = {name: value for name, value in options.items() if value is not None}
    parameters = Parameters(
        model=model_names(manifest), options=given, needs=needs, words=request.prompts.words, has_weights=True
    )
    return json.dumps(parameters.model_dump())  # In ASCII, which a plain text chunk can hold.


def save_png(image: Image.Image, file: IO[bytes], **settings: Any) -> None:
    """Write a generated image, with its parameters."""
    text = PngInfo()
    if KEY in image.info:
        text.add_text(KEY, image.info[KEY])
    image.save(file, "PNG", pnginfo=text, **settings)
