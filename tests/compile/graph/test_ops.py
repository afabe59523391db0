"""References that take another route on the CPU, against PyTorch's plain operators."""

import pytest
import torch
import torch.nn.functional as F

from ait_diffusion.compile.graph import ops


@pytest.mark.parametrize(("taps", "padding", "size"), [(3, 1, (5, 7)), (3, 1, (1, 1)), (2, 0, (4, 3))])
def test_a_wide_convolution_is_the_same_as_a_product(taps, padding, size):
    generator = torch.Generator().manual_seed(0)
    shapes = (2, *size, 8), (ops.IM2COL_MIN_CHANNELS, taps, taps, 8), (ops.IM2COL_MIN_CHANNELS,)
    x, weight, bias = (torch.randn(shape, generator=generator) for shape in shapes)
    expected = F.conv2d(x.permute(0, 3, 1, 2), weight.permute(0, 3, 1, 2), bias, padding=padding)
    found = ops.conv(x, weight, bias, padding=padding)
    torch.testing.assert_close(found, expected.permute(0, 2, 3, 1), atol=1e-4, rtol=1e-4)
