"""Whole pictures against the stock pipeline's: graph replay, batching, the scheduler and the decode."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch
from PIL import Image
from torch import Tensor

from ait_diffusion.runtime.manifest import PictureReference, Verification
from ait_diffusion.runtime.reference import load_reference, relative_error, save_reference

if TYPE_CHECKING:
    from ait_diffusion.runtime.pipeline import Pipeline


def picture_error(found: Tensor, expected: Tensor) -> float:
    """Of the worst image, with values from 0 to 1 centred on zero, as the VAE returns them."""
    errors = [
        relative_error(2 * ours - 1, 2 * stock - 1) for ours, stock in zip(found, expected, strict=True)
    ]
    return float(torch.tensor(errors).max())  # Unlike Python's max, this keeps a NaN.


@dataclass(frozen=True)
class PictureCase:
    options: dict[str, Any]  # Of one call, whose prompt is a list.
    inputs: dict[str, Tensor]  # The options that are images, as bytes.
    expected: Tensor  # [images, 3, height, width]
    bound: float

    @property
    def dims(self) -> dict[str, int]:
        images, _, height, width = self.expected.shape
        return {"images": images, "height": height, "width": width}

    def run(self, pipe: "Pipeline") -> Verification:
        """`pipe` must have no safety checker yet, and no textual inversions."""
        images = {name: Image.fromarray(pixels.numpy()) for name, pixels in self.inputs.items()}
        found = pipe(**self.options, **images, output_type="pt").images
        return Verification(dims=self.dims, error=picture_error(found, self.expected), bound=self.bound)

    def save(self, folder: Path, file: str) -> PictureReference:
        save_reference(folder / file, self.inputs, {"images": self.expected})
        return PictureReference(dims=self.dims, bound=self.bound, options=self.options, file=file)

    @classmethod
    def load(cls, folder: Path, reference: PictureReference) -> Self:
        inputs, expected = load_reference(folder / reference.file)
        return cls(reference.options, inputs, expected["images"], reference.bound)
