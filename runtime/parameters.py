"""The parameters that reproduce a picture, as its PNG stores them."""

import json
from pathlib import PurePath
from typing import IO, TYPE_CHECKING, Any

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from ait_diffusion.runtime.manifest import Manifest
from ait_diffusion.runtime.options import EMBEDS, PICTURES, Options

if TYPE_CHECKING:
    from ait_diffusion.runtime.request import Job

KEY = "ait-diffusion"


def describe(job: "Job", manifest: Manifest) -> str:
    """JSON: the model, the `options` that draw this one image, and the files that it `needs` again."""
    request = job.request
    options = {name: getattr(request.options, name) for name in Options.model_fields}
    needs = [name for name in PICTURES + EMBEDS if options.pop(name) is not None]
    options |= vars(request.amounts) | dict(zip(("width", "height"), request.size, strict=True))
    options |= {"seed": job.seed, "num_images_per_prompt": None}
    options["loras"] = {adapter.name: scale for adapter, scale in request.loras} or None
    if "control_image" not in needs:
        del options["controlnet_conditioning_scale"]

    def public(source: str) -> str:  # Pictures get shared, and the folders of the build machine should not.
        return PurePath(source).name if PurePath(source).is_absolute() else source

    model = {name: public(source) for name, source in {"model": manifest.source, **manifest.changes}.items()}
    given = {name: value for name, value in options.items() if value is not None}
    return json.dumps(model | {"revision": manifest.revision, "options": given, "needs": needs})


def save_png(image: Image.Image, file: IO[bytes], **settings: Any) -> None:
    """Write a picture that the pipeline drew, with its parameters."""
    text = PngInfo()
    if KEY in image.info:
        text.add_text(KEY, image.info[KEY])
    image.save(file, "PNG", pnginfo=text, **settings)
