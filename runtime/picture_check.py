"""Whole pictures against the stock pipeline's: graph replay, batching, the scheduler and the decode."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch
from PIL import Image
from torch import Tensor

from ait_diffusion.runtime.manifest import PictureReference, Verification
from ait_diffusion.runtime.options import Options
from ait_diffusion.runtime.reference import load_reference, save_reference, worst_error

if TYPE_CHECKING:
    from ait_diffusion.runtime.pipeline import Pipeline


Drawn = dict[str, Tensor]  # "images" from 0 to 1 and "latents", as [images, height, width, channels].


def picture_error(found: Drawn, expected: Drawn) -> float:
    """The worst of any image. Its latents count too, because a saturated picture hides what went wrong."""

    def each_image(drawn: Drawn) -> dict[str, Tensor]:
        centred = drawn | {"images": 2 * drawn["images"] - 1}
        return {f"{name} {n}": one for name, batch in centred.items() for n, one in enumerate(batch)}

    return worst_error(each_image(found), each_image(expected))


@dataclass(frozen=True)
class PictureCase:
    requests: list[dict[str, Any]]  # The options of each image. They are drawn as one batch.
    inputs: dict[str, Tensor]  # The options that are images, as bytes, which all of them get.
    expected: Drawn
    bound: float

    @property
    def dims(self) -> dict[str, int]:
        images, height, width, _ = self.expected["images"].shape
        return {"images": images, "height": height, "width": width}

    def run(self, pipe: "Pipeline") -> Verification:
        """`pipe` must have no safety checker yet, and no textual inversions."""
        images = {name: Image.fromarray(pixels.numpy()) for name, pixels in self.inputs.items()}
        jobs = [job for options in self.requests for job in pipe.start(Options.parse(options | images))]
        pictures = {
            "images": list(pipe.draw(jobs, output_type="pt")),
            "latents": [pipe.finish(job, "latent") for job in jobs],
        }
        found = {
            name: torch.stack([picture.tensor for picture in batch if picture.tensor is not None])
            for name, batch in pictures.items()
        }
        return Verification(dims=self.dims, error=picture_error(found, self.expected), bound=self.bound)

    def save(self, folder: Path, file: str) -> PictureReference:
        save_reference(folder / file, self.inputs, self.expected)
        return PictureReference(dims=self.dims, bound=self.bound, requests=self.requests, file=file)

    @classmethod
    def load(cls, folder: Path, reference: PictureReference) -> Self:
        return cls(reference.requests, *load_reference(folder / reference.file), reference.bound)
