"""A convolution as one GEMM. oneDNN's own copies its weights at every call, and this copies the input."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor


def im2col(
    gemm: Callable[..., Tensor],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: int = 1,
    padding: int = 0,
) -> Tensor:
    assert stride == 1
    x = F.pad(x, (0, 0, *[padding] * 4))
    rows, columns = ([slice(i, i + 1 - n or None) for i in range(n)] for n in weight.shape[1:3])
    patches = torch.cat([x[:, row, column] for row in rows for column in columns], -1)
    return gemm(patches, weight.flatten(1), bias)
