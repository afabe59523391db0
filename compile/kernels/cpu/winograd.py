"""A 3x3 convolution as Winograd's F(4x4, 3x3), which needs a quarter of the multiplications.

Each 6x6 tile of the input and each filter is transformed, their 36 positions are multiplied as 36 GEMMs, and
the results are transformed back to 4x4 outputs. Filters are transformed at every call, so a bundle keeps
plain weights of a quarter of the size, and LoRAs merge into them as usual.

Each transform is two passes, one along each axis. `as_strided` makes Inductor store a pass in the layout
given, where it would otherwise compute it again for every use.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ait_diffusion.compile.internals import aten

OUT, TILE = 4, 6  # Sides of a tile's output and of its input.
POSITIONS = TILE * TILE
# Lavin and Gray's matrices, for the points 0, 1, -1, 2, -2 and infinity.
INPUT_TRANSFORM = (
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
FILTER_TRANSFORM = (
    (1 / 4, 0, 0),
    (-1 / 6, -1 / 6, -1 / 6),
    (-1 / 6, 1 / 6, -1 / 6),
    (1 / 24, 1 / 12, 1 / 6),
    (1 / 24, -1 / 12, 1 / 6),
    (0, 0, 1),
)
OUTPUT_TRANSFORM = ((1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 1))


def tile_count(pixels: int) -> int:
    return (pixels + OUT - 1) // OUT


def _transform(matrix: tuple[tuple[float, ...], ...], x: Tensor) -> Tensor:
    """`matrix @ x`, as a sum that Inductor unrolls and vectorises along the last axis."""
    return (torch.tensor(matrix, dtype=x.dtype)[:, :, None] * x.unsqueeze(-3)).sum(-2)


def _transform_input(x: Tensor) -> Tensor:
    """To [batch, tile rows, tile columns, 36 * channels]."""
    batch, height, width, channels = x.shape
    rows, columns = tile_count(height), tile_count(width)
    padded = F.pad(x, (0, 0, 1, OUT * columns + 1 - width, 1, OUT * rows + 1 - height)).contiguous()
    line = (OUT * columns + 2) * channels
    strips = padded.as_strided((batch, rows, TILE, line), ((OUT * rows + 2) * line, OUT * line, line, 1))
    tiles = _transform(INPUT_TRANSFORM, strips).as_strided(
        (batch, rows, columns, TILE, TILE, channels),
        (rows * TILE * line, TILE * line, OUT * channels, line, channels, 1),
    )
    return _transform(INPUT_TRANSFORM, tiles).flatten(3)


def _transform_filters(weight: Tensor) -> Tensor:
    """To [36 * out, in]."""
    outputs, _, _, channels = weight.shape
    along_width = _transform(FILTER_TRANSFORM, weight)  # [out, 3, 6, in]
    by_row = along_width.permute(1, 2, 0, 3).reshape(3, TILE * outputs * channels)
    return _transform(FILTER_TRANSFORM, by_row).view(POSITIONS * outputs, channels)


def multiply(tiles: Tensor, filters: Tensor) -> Tensor:
    """The 36 GEMMs in one call, as the groups of a 1x1 convolution."""
    as_1x1 = filters[:, None, None].permute(0, 3, 1, 2)
    return aten.onednn_grouped_1x1(tiles.permute(0, 3, 1, 2), as_1x1, POSITIONS).permute(0, 2, 3, 1)


def _transform_output(products: Tensor, height: int, width: int) -> Tensor:
    batch, rows, columns, _ = products.shape
    along_height = _transform(OUTPUT_TRANSFORM, products.unflatten(3, (TILE, -1)))
    channels = along_height.shape[-1] // TILE
    row = TILE * channels
    by_pixel_row = along_height.as_strided(
        (batch, rows, OUT, columns, TILE, channels),
        (rows * columns * OUT * row, columns * OUT * row, row, OUT * row, channels, 1),
    )
    tiles = _transform(OUTPUT_TRANSFORM, by_pixel_row)
    # A slice would make the export assume that no tile is cut short, if none is in its example.
    y, x = torch.arange(height)[:, None], torch.arange(width)
    return tiles[:, y // OUT, y % OUT, x // OUT, x % OUT]


def winograd(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int = 1, padding: int = 1) -> Tensor:
    assert weight.shape[1:3] == (3, 3) and (stride, padding) == (1, 1)
    y = _transform_output(multiply(_transform_input(x), _transform_filters(weight)), *x.shape[1:3])
    return y if bias is None else y + bias
