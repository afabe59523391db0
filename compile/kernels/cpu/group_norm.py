"""GroupNorm's statistics, a row of pixels at a time."""

import torch
from torch import Tensor

from ait_diffusion.compile.graph.ops import group_mean


def moments_by_rows(x: Tensor, groups: int, eps: float) -> tuple[Tensor, Tensor]:
    """A row stays in the cache for both of its passes, and threads share out the rows.

    A group's variance is the mean of its rows' variances, plus the variance of their means.
    """
    row_means = x.mean(2, keepdim=True)
    row_variances = (x - row_means).square().mean(2, keepdim=True)
    mean = group_mean(row_means.mean((1, 2)), groups)
    variance = group_mean((row_variances + (row_means - mean).square()).mean((1, 2)), groups)
    return _stored(mean), _stored(torch.rsqrt(variance + eps))


def _stored(x: Tensor) -> Tensor:
    """Otherwise Inductor looks up each channel's group in the loop over pixels, and cannot vectorise it."""
    x = x.contiguous()
    return x.as_strided(x.shape, x.stride())
