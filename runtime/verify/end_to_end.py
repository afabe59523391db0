"""Whole images against the reference pipeline's: graph replay, batching, the scheduler and the decode."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from ait_diffusion.runtime.bundle.manifest import EndToEndReference, Verification
from ait_diffusion.runtime.options import Options
from ait_diffusion.runtime.verify.modules import load_reference, save_reference, worst_error

if TYPE_CHECKING:
    from ait_diffusion.runtime.engine import Engine


Generated = dict[str, Tensor]  # "images" from 0 to 1 and "latents", as [images, height, width, channels].


def worst_image_error(found: Generated, expected: Generated) -> float:
    """The worst of any image. Its latents count too, because a saturated image hides what went wrong."""

    def each_image(generated: Generated) -> dict[str, Tensor]:
        centred = generated | {"images": 2 * generated["images"] - 1}
        return {f"{name} {n}": one for name, batch in centred.items() for n, one in enumerate(batch)}

    return worst_error(each_image(found), each_image(expected))


@dataclass(frozen=True)
class EndToEndCase:
    requests: list[dict[str, Any]]  # The options of each image. They are generated as one batch.
    inputs: dict[
        str, Tensor
    ]  # The options that are images, as bytes, which all of them get. Lists are stacked.
    expected: Generated
    bound: float

    @property
    def dims(self) -> dict[str, int]:
        images, height, width, _ = self.expected["images"].shape
        return {"images": images, "height": height, "width": width}

    def run(self, pipe: "Engine") -> Verification:
        """`pipe` must have no safety checker yet, and no textual inversions."""
        images = {name: x.numpy() if x.ndim < 4 else list(x.numpy()) for name, x in self.inputs.items()}
        jobs = [job for options in self.requests for job in pipe.start(Options.parse(options | images))]
        results = {
            "images": list(pipe.generate(jobs, output_type="pt")),
            "latents": [pipe.finish(job, "latent") for job in jobs],
        }
        found = {
            name: torch.stack([result.tensor for result in batch if result.tensor is not None])
            for name, batch in results.items()
        }
        return Verification(dims=self.dims, error=worst_image_error(found, self.expected), bound=self.bound)

    def save(self, folder: Path, file: str) -> EndToEndReference:
        save_reference(folder / file, self.inputs, self.expected)
        return EndToEndReference(dims=self.dims, bound=self.bound, requests=self.requests, file=file)

    @classmethod
    def load(cls, folder: Path, reference: EndToEndReference) -> Self:
        return cls(reference.requests, *load_reference(folder / reference.file), reference.bound)
