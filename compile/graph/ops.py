"""The ops that every back end builds from, each defined by its PyTorch reference.

Channels are always last (NHWC): [batch, height, width, channels], [batch, tokens, channels] or
[batch, channels]. Pixels and tokens are the same memory, so every op but the spatial ones takes either.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

OPS: dict[str, Callable[..., Tensor]] = {}


def op(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    OPS[function.__name__] = function
    return function


@op
def activate(x: Tensor, activation: str | None) -> Tensor:
    match activation:
        case None:
            return x
        case "quick_gelu":
            return x * torch.sigmoid(1.702 * x)
        case "geglu":
            value, gate = x.chunk(2, dim=-1)
            return value * F.gelu(gate)
        case _:
            return getattr(F, activation)(x)


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int = 1, padding: int = 0) -> Tensor:
    y = F.conv2d(x.permute(0, 3, 1, 2), weight.permute(0, 3, 1, 2), bias, stride, padding)
    return y.permute(0, 2, 3, 1)


def group_mean(means: Tensor, groups: int) -> Tensor:
    """From the [batch, channels] mean of each channel, that of its group, as [batch, 1, 1, channels]."""
    means = means.unflatten(1, (groups, -1))
    return means.mean(2, keepdim=True).expand_as(means).flatten(1)[:, None, None]


def group_moments(x: Tensor, groups: int, eps: float) -> tuple[Tensor, Tensor]:
    """The mean, and 1 over the standard deviation. Reducing over pixels first reads memory in order."""
    mean = group_mean(x.mean((1, 2)), groups)
    centred = x - mean
    return mean, torch.rsqrt(group_mean((centred * centred).mean((1, 2)), groups) + eps)


class Primitives(NamedTuple):
    """What the heavy ops are made of. A CPU build swaps in the fastest of each, and keeps the rest."""

    gemm: Callable[..., Tensor] = F.linear
    convolve: Callable[..., Tensor] = convolve
    group_moments: Callable[[Tensor, int, float], tuple[Tensor, Tensor]] = group_moments


PLAIN = Primitives()


def _add_terms(
    y: Tensor, extras: Sequence[Tensor], weights: Sequence[Tensor], residual: Tensor | None, via: Primitives
) -> Tensor:
    for extra, weight in zip(extras, weights, strict=True):
        y = y + via.gemm(extra, weight, None)
    return y if residual is None else y + residual


@op
def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    extras: Sequence[Tensor] = (),
    extra_weights: Sequence[Tensor] = (),
    residual: Tensor | None = None,
    via: Primitives = PLAIN,
) -> Tensor:
    """x @ weight.T + bias, then either an activation, or more GEMMs and a residual added on."""
    return _add_terms(activate(via.gemm(x, weight, bias), activation), extras, extra_weights, residual, via)


@op
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int = 1,
    padding: int = 0,
    channel_bias: Tensor | None = None,
    extras: Sequence[Tensor] = (),
    extra_weights: Sequence[Tensor] = (),
    residual: Tensor | None = None,
    via: Primitives = PLAIN,
) -> Tensor:
    """A convolution plus a [batch, channels] bias, 1x1 convolutions of `extras`, and a residual."""
    y = via.convolve(x, weight, bias, stride, padding)
    if channel_bias is not None:
        y = y + channel_bias[:, None, None]
    return _add_terms(y, extras, extra_weights, residual, via)


def upsampled_size(x: Tensor, like: Tensor | None) -> Sequence[int]:
    """Twice the size of `x`, or the size of `like`, which is that or one less."""
    return (2 * x.shape[1], 2 * x.shape[2]) if like is None else like.shape[1:3]


@op
def upsample(x: Tensor, like: Tensor | None = None) -> Tensor:
    """Nearest-neighbour upsampling."""
    rows, columns = (torch.arange(size, device=x.device) // 2 for size in upsampled_size(x, like))
    return x[:, rows[:, None], columns]


@op
def upsample_conv(x: Tensor, weight: Tensor, bias: Tensor, like: Tensor | None = None) -> Tensor:
    """`upsample` and a 3x3 convolution, as one 2x2 convolution of `x` for each phase of the output.

    `weight` is [phases, phases, out, 2, 2, in]. The phases are even, odd and, only with `like`, the
    last row or column of an odd size, whose padding hides a tap that other even outputs see.
    """
    padded = F.pad(x, (0, 0, 1, 1, 1, 1))
    spans = list(enumerate([slice(0, -1), slice(1, None), slice(-3, -1)][: len(weight)]))
    phases = [
        torch.cat([convolve(padded[:, rows, columns], weight[i, j], None) for j, columns in spans], 2)
        for i, rows in spans
    ]

    def order(small: int, large: int) -> Tensor:
        index = torch.arange(large, device=x.device)
        is_edge = (index == large - 1) & (index % 2 == 0)
        return torch.where(is_edge, 2 * small, index % 2 * small + index // 2)

    height, width = upsampled_size(x, like)
    return torch.cat(phases, 1)[:, order(x.shape[1], height)[:, None], order(x.shape[2], width)] + bias


@op
def group_norm(
    sources: Sequence[Tensor],
    weight: Tensor,
    bias: Tensor,
    groups: int,
    eps: float,
    silu: bool = False,
    via: Primitives = PLAIN,
) -> Tensor:
    """Group norm of the concatenated `sources`, with statistics in fp32."""
    x = concat(sources)
    x_fp32 = x.to(torch.promote_types(x.dtype, torch.float32))
    mean, rstd = via.group_moments(x_fp32, groups, eps)
    y = (x_fp32 - mean) * (rstd * weight) + bias
    return (F.silu(y) if silu else y).to(x.dtype)


@op
def layer_norm(x: Tensor, eps: float, weight: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


def split_heads(x: Tensor, heads: int) -> Tensor:
    return x.flatten(1, -2).unflatten(-1, (heads, -1)).transpose(1, 2)


@op
def attention(q: Tensor, k: Tensor, v: Tensor, heads: int, scale: float, causal: bool = False) -> Tensor:
    y = F.scaled_dot_product_attention(
        split_heads(q, heads), split_heads(k, heads), split_heads(v, heads), is_causal=causal, scale=scale
    )
    return y.transpose(1, 2).reshape(q.shape)


@op
def channels(x: Tensor, start: int, stop: int) -> Tensor:
    """A view, which attention and a convolution's `channel_bias` read in place."""
    return x[..., start:stop]


@op
def concat(sources: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(sources), dim=-1) if len(sources) > 1 else sources[0]


@op
def gather(x: Tensor, index: Tensor) -> Tensor:
    """Rows of `x`: a token embedding, or each image's activations repeated for its rows of the CFG batch."""
    return x[index]


@op
def add(x: Tensor, y: Tensor) -> Tensor:
    return x + y


@op
def add_channels(x: Tensor, y: Tensor) -> Tensor:
    """Add [batch, channels] to every pixel."""
    return x + y[:, None, None]


@op
def multiply(x: Tensor, y: Tensor | float) -> Tensor:
    return x * y


@op
def sinusoid(x: Tensor, size: int, flip: bool, shift: float, dtype: torch.dtype) -> Tensor:
    """[batch] timesteps to [batch, size] features, computed in fp32."""
    from diffusers.models.embeddings import get_timestep_embedding

    return get_timestep_embedding(x, size, flip, shift).to(dtype)
