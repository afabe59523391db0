"""Random numbers, taken from generators in diffusers' order, shapes and layout."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

IMAGE, INITIAL, MASKED_IMAGE = "image", "initial", "masked image"  # What is sampled before the first step.
Purpose = str | tuple[int, int]  # One of those, or a step and the number of the sample within it.


@dataclass(eq=False)
class Noise:
    """For `images` that take their steps together. Each sample is made once for them all, and kept until the
    next step's, so a step that is repeated gets the same.
    """

    generators: Sequence[torch.Generator]  # One for all the images, or one for each.
    images: int = 1
    rows: Mapping[Purpose, int] = field(default_factory=dict)  # Where images share the encoding of an input.
    _samples: dict[Purpose, Tensor] = field(default_factory=dict)

    @classmethod
    def seeded(cls, seed: int) -> "Noise":
        return cls([torch.Generator("cpu").manual_seed(seed)])

    def sample(self, purpose: Purpose, image: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """One image's, on the device of its generator."""
        rows = self.rows.get(purpose, self.images)
        if purpose not in self._samples:
            if isinstance(purpose, tuple) and purpose[0] > 0:  # In step 0, later batches have yet to begin.
                self._samples = {key: x for key, x in self._samples.items() if key[0] == purpose[0]}
            generators = self.generators[:rows]
            self._samples[purpose] = torch.cat(
                [
                    torch.randn(
                        rows // len(generators), *shape, generator=each, device=each.device, dtype=dtype
                    )
                    for each in generators
                ]
            )
        return self._samples[purpose][image * rows // self.images]


class SuppliedNoise(TorchFunctionMode):
    """Within it, diffusers' samples from `generator` come from `sample`, which gets each one's number."""

    def __init__(self, sample: Callable[[int], Tensor]) -> None:
        self.generator, self._sample, self._count = torch.Generator("cpu"), sample, 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not torch.randn or (kwargs or {}).get("generator") is not self.generator:
            return function(*args, **kwargs or {})
        self._count += 1
        return self._sample(self._count - 1).to(kwargs["dtype"])
