"""Tensors that a kernel loads or stores through TMA, the tensor memory accelerator of Hopper and later."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

SWIZZLE_BYTES = 128  # Triton copies wider rows in pieces of this size.


@dataclass(frozen=True)
class TmaTensor:
    """The tensor map gets the real N-dimensional box, while the kernel is told that it is a 2D block.

    Both are the same bytes in shared memory. But Triton would pass a reshaped box through registers,
    and ptxas then serializes the wgmma instructions.
    """

    tensor: Tensor
    box: tuple[int, ...]

    @property
    def block_shape(self) -> tuple[int, ...]:
        """What the kernel is compiled for."""
        leading_ones = (1,) * (len(self.box) - 2)
        return (*leading_ones, math.prod(self.box[:-1]), self.box[-1])

    @property
    def tma_box(self) -> list[int]:
        """What the tensor map is encoded with."""
        return [*self.box[:-1], min(self.box[-1], SWIZZLE_BYTES // self.tensor.element_size())]

    def descriptor(self) -> Any:
        descriptor = TensorDescriptor.from_tensor(self.tensor, list(self.block_shape))
        descriptor.tma_box = self.tma_box
        return descriptor


def unwrap(argument: Any) -> Any:
    return argument.tensor if isinstance(argument, TmaTensor) else argument
