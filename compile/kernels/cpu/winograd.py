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


def _strips(x: Tensor, bands: int) -> Tensor:
    """The padded rows of each row of tiles, as a view: [bands, batch, tile rows, 6, width * channels]."""
    batch, height, width, channels = x.shape
    rows, columns = (tile_count(height) + bands - 1) // bands, tile_count(width)
    padded = F.pad(x, (0, 0, 1, OUT * columns + 1 - width, 1, OUT * rows * bands + 1 - height)).contiguous()
    line = (OUT * columns + 2) * channels
    return padded.as_strided(
        (bands, batch, rows, TILE, line),
        (OUT * rows * line, (OUT * rows * bands + 2) * line, OUT * line, line, 1),
    )


def _transform_input(strips: Tensor, columns: int, channels: int) -> Tensor:
    """To [batch, tile rows, tile columns, 36 * channels]."""
    batch, rows, _, line = strips.shape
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


def _transform_output(products: Tensor) -> Tensor:
    """To [batch, tile rows, 4, tile columns, 4, channels]."""
    batch, rows, columns, _ = products.shape
    along_height = _transform(OUTPUT_TRANSFORM, products.unflatten(3, (TILE, -1)))
    channels = along_height.shape[-1] // TILE
    row = TILE * channels
    by_pixel_row = along_height.as_strided(
        (batch, rows, OUT, columns, TILE, channels),
        (rows * columns * OUT * row, columns * OUT * row, row, OUT * row, channels, 1),
    )
    return _transform(OUTPUT_TRANSFORM, by_pixel_row)


def winograd(
    bands: int, x: Tensor, weight: Tensor, bias: Tensor | None, stride: int = 1, padding: int = 1
) -> Tensor:
    """The transformed tiles are 2.25 times the size of the image, so a large one goes in `bands` of rows."""
    assert weight.shape[1:3] == (3, 3) and (stride, padding) == (1, 1)
    _, height, width, channels = x.shape
    filters, strips = _transform_filters(weight), _strips(x, bands)
    done = [
        _transform_output(multiply(_transform_input(strips[band], tile_count(width), channels), filters))
        for band in range(bands)
    ]
    tiles = torch.cat(done, 1) if bands > 1 else done[0]
    # A slice would make the trace assume that no tile is cut short, if none is in its example.
    row, column = torch.arange(height)[:, None], torch.arange(width)
    y = tiles[:, row // OUT, row % OUT, column // OUT, column % OUT]
    return y if bias is None else y + bias
