import base64
import io

import pytest
from PIL import Image

from ait_diffusion.runtime.bundle.bundle import Bundle
from ait_diffusion.runtime.pipeline import Pipeline

pytest.register_assert_rewrite("tests.handlers.application")


@pytest.fixture(scope="session")
def bundle(demo_bundle):
    return Bundle.open(demo_bundle)


@pytest.fixture(scope="package")
def local(demo_bundle):
    with Pipeline.load(demo_bundle) as pipe:
        yield pipe


@pytest.fixture(scope="package")
def expected(local):
    """The Python API's images for a request."""

    def generate(values):
        picture = {"image": base64.b64decode(values["image"])} if "image" in values else {}
        return local(**values | picture).images

    return generate


@pytest.fixture(scope="session")
def mixed(bundle):
    """Requests that differ in everything a batch may mix, one of another size, and one with an image."""
    picture = io.BytesIO()
    Image.radial_gradient("L").resize((bundle.manifest.width.native,) * 2).save(picture, "JPEG")
    image = base64.b64encode(picture.getvalue()).decode()
    return [
        {"prompt": "a red circle on blue", "num_inference_steps": 4, "seed": 1},
        {"prompt": "a green square", "num_inference_steps": 7, "seed": 2, "scheduler": "euler-a"},
        {
            "prompt": "żółć",
            "negative_prompt": "red",
            "num_inference_steps": 3,
            "seed": 3,
            "guidance_scale": 3.3,
        },
        {"prompt": "a blue triangle", "num_inference_steps": 2, "seed": 4, "guidance_scale": 1},
        {"prompt": "many", "num_inference_steps": 2, "seed": 5, "num_images_per_prompt": 6},
        {"prompt": "narrow", "num_inference_steps": 5, "seed": 6, "width": bundle.manifest.width.min},
        {"prompt": "a circle", "num_inference_steps": 6, "seed": 20, "image": image, "strength": 0.5},
    ]
