"""Tensors that a kernel reads or writes in boxes, through Hopper's tensor copy engine."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

SWIZZLE_BYTES = 128  # Triton copies wider rows in pieces of this size.


@dataclass(frozen=True)
class Tiled:
    """The copy engine is told the real box. The kernel is told that it is a plain matrix.

    Both are the same bytes in shared memory. But Triton would pass a reshaped box through registers,
    and ptxas then waits for each tensor-core instruction before it issues the next.
    """

    tensor: Tensor
    box: tuple[int, ...]

    @property
    def kernel_block(self) -> tuple[int, ...]:
        return (*[1] * (len(self.box) - 2), math.prod(self.box[:-1]), self.box[-1])

    @property
    def engine_box(self) -> list[int]:
        return [*self.box[:-1], min(self.box[-1], SWIZZLE_BYTES // self.tensor.element_size())]

    def descriptor(self) -> Any:
        descriptor = TensorDescriptor.from_tensor(self.tensor, list(self.kernel_block))
        descriptor.engine_box = self.engine_box
        return descriptor


def plain(argument: Any) -> Any:
    return argument.tensor if isinstance(argument, Tiled) else argument
