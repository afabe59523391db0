"""What torch names only privately about its operators."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def parameters_of(operator: Any) -> list[Any]:
    """Each has a `name` and a `default_value`."""
    return list(operator._schema.arguments)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def onednn_grouped_1x1(x: Tensor, weight: Tensor, groups: int) -> Tensor:
    """Of NCHW views. On one thread, `conv2d` would leave a 1x1 convolution to MKL."""
    no_padding, ones = [0, 0], [1, 1]
    return torch.ops.mkldnn._convolution_pointwise(
        x, weight, None, no_padding, ones, ones, groups, "none", [], ""
    )


def attention(backend: str, qkv: Sequence[Tensor], scale: float, causal: bool) -> Tensor:
    """`backend` is "efficient", "flash" or "cudnn". Tensors are [batch, heads, tokens, head size]."""
    kernel = getattr(torch.ops.aten, f"_scaled_dot_product_{backend}_attention")
    no_bias = () if backend == "flash" else (None, False)
    return kernel(*qkv, *no_bias, is_causal=causal, scale=scale)[0]
