"""The device code of `product`: an implicit GEMM over boxes of pixels.

A tile of the output is a box of TB images x TH rows x TW columns, by BN + BN2 channels. Each tap of a
filter is the same box of the input, shifted; what falls outside reads as zero, which is the padding.
Two accumulators make tiles such as 128 + 32, which divide Stable Diffusion's 320 channels. For GEGLU
they hold the value and the gate.
"""

import triton
import triton.language as tl

from ait_diffusion.compile.kernels.launch import await_inputs


@triton.jit
def _gelu(x):
    return 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))


@triton.jit
def _add_bias(y, bias, columns, N):
    if bias is not None:
        y += tl.load(bias + columns, columns < N, 0).to(tl.float32)[None, :]
    return y


@triton.jit
def _finish(y, out, bias, channel_bias, residual, rows, corner, n, N, bias_stride, ACTIVATION: tl.constexpr):
    """Store channels from `n` on. With the box's `corner`, `out` and `residual` are descriptors."""
    pixels, images, valid = rows
    columns = n + tl.arange(0, y.shape[1])
    places, mask = pixels[:, None] * N + columns[None, :], valid[:, None] & (columns < N)[None, :]
    if residual is not None:
        if corner is not None:
            skip = residual.load([corner[0], corner[1], corner[2], n]).reshape(y.shape)
        else:
            skip = tl.load(residual + places, mask, 0)
    y = _add_bias(y, bias, columns, N)
    if channel_bias is not None:
        y += tl.load(channel_bias + images[:, None] * bias_stride + columns[None, :], mask, 0).to(tl.float32)
    if ACTIVATION == 1:
        y *= tl.sigmoid(y)
    elif ACTIVATION == 2:
        y = _gelu(y)
    elif ACTIVATION == 3:
        y *= tl.sigmoid(1.702 * y)
    if residual is not None:
        y += skip.to(tl.float32)
    if corner is not None:
        out.store([corner[0], corner[1], corner[2], n], y.to(out.dtype).reshape(out.block_shape))
    else:
        tl.store(out + places, y, mask)


@triton.jit
def _count_splits(tiles, SPLITS: tl.constexpr, PROCESSORS: tl.constexpr):
    """As many as leave no processor with two programs. Shapes larger than the tuned one need fewer."""
    return tl.minimum(SPLITS, tl.maximum(1, PROCESSORS // tl.cast(tiles, tl.int32)))


@triton.jit
def _accumulate(
    acc, acc2, x, weight, weight2, C, image, row, column, n, n2, split, splits, B, H, W, weight_rows,
    TAPS: tl.constexpr, TB: tl.constexpr, TH: tl.constexpr, TW: tl.constexpr,
    BN: tl.constexpr, BN2: tl.constexpr, BK: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    """Add this split's share of x [B, H, W, C] times weight [weight_rows, TAPS * TAPS * C]."""
    if not HOPPER:  # Without the copy engine, Triton turns descriptors back into masked loads.
        K = TAPS * TAPS * C
        x = tl.make_tensor_descriptor(x, [B, H, W, C], [H * W * C, W * C, C, 1], [TB, TH, TW, BK])
        weight = tl.make_tensor_descriptor(weight, [weight_rows, K], [K, 1], [BN, BK])
        if BN2 > 0:
            weight2 = tl.make_tensor_descriptor(weight2, [weight_rows, K], [K, 1], [BN2, BK])
    # Unless it knows that the loop runs, ptxas may wait for each tensor-core instruction in it.
    blocks = tl.maximum(tl.cdiv(C, BK), 1)
    start, stop = TAPS * TAPS * blocks * split // splits, TAPS * TAPS * blocks * (split + 1) // splits
    tap, channel = start // blocks, start % blocks * BK
    for _ in range(start, stop):  # Along each row of the weights, which come from main memory.
        a = x.load([image, row + tap // TAPS, column + tap % TAPS, channel]).reshape(TB * TH * TW, BK)
        acc = tl.dot(a, weight.load([n, tap * C + channel]).T, acc)
        if BN2 > 0:
            acc2 = tl.dot(a, weight2.load([n2, tap * C + channel]).T, acc2)
        channel += BK
        if TAPS > 1:
            tap, channel = tl.where(channel < C, tap, tap + 1), tl.where(channel < C, channel, 0)
    return acc, acc2


@triton.jit(do_not_specialize=["B", "H", "W", "out_height", "out_width", "tiles"])
def aitd_product(
    out, out2, x, weight, weight2,
    first, first_weight, first_weight2, second, second_weight, second_weight2,
    bias, channel_bias, residual, residual2,
    B, H, W, out_height, out_width, tiles, N, C, first_C, second_C, bias_stride,
    TAPS: tl.constexpr, PHASES: tl.constexpr, ACTIVATION: tl.constexpr, TILED_OUT: tl.constexpr,
    SPLITS: tl.constexpr, PROCESSORS: tl.constexpr, TB: tl.constexpr, TH: tl.constexpr, TW: tl.constexpr,
    BN: tl.constexpr, BN2: tl.constexpr, BK: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    """Arguments that end in 2 are the same tensors again, for the second accumulator's channels."""
    B, H, W = tl.cast(B, tl.int32), tl.cast(H, tl.int32), tl.cast(W, tl.int32)
    out_height, out_width = tl.cast(out_height, tl.int32), tl.cast(out_width, tl.int32)
    GEGLU: tl.constexpr = ACTIVATION == 4
    TILE_N: tl.constexpr = BN if GEGLU else BN + BN2
    tile, n = tl.program_id(0) // tl.cdiv(N, TILE_N), tl.program_id(0) % tl.cdiv(N, TILE_N) * TILE_N
    if TB * TH == 1:  # A plain matrix: one row of pixels.
        image, row, column = 0, 0, tile * TW
    else:
        tile, column = tile // tl.cdiv(W, TW), tile % tl.cdiv(W, TW) * TW
        image, row = tile // tl.cdiv(H, TH) * TB, tile % tl.cdiv(H, TH) * TH
    split, splits = 0, 1
    if SPLITS > 1:
        split, splits = tl.program_id(1), _count_splits(tiles, SPLITS, PROCESSORS)
        if split >= splits:
            await_inputs(HOPPER)
            return

    index = tl.arange(0, TB * TH * TW)
    images, ys, xs = image + index // (TH * TW), row + index // TW % TH, column + index % TW
    valid = (images < B) & (ys < H) & (xs < W)
    top, left, weight_n, weight_rows = row - TAPS // 2, column - TAPS // 2, n, 2 * N if GEGLU else N
    if PHASES > 1:  # Upsampling: phases 0 and 1 are even and odd outputs, and 2 is the last of an odd size.
        phase_y, phase_x = tl.program_id(2) // (2 + out_width % 2), tl.program_id(2) % (2 + out_width % 2)
        top, left = top + phase_y % 2, left + phase_x % 2
        weight_n, weight_rows = (phase_y * PHASES + phase_x) * N + n, PHASES * PHASES * N
        ys, xs = 2 * ys + phase_y % 2, 2 * xs + phase_x % 2
        valid &= (ys < out_height) & (((ys == out_height - 1) & (ys % 2 == 0)) == (phase_y == 2))
        valid &= (xs < out_width) & (((xs == out_width - 1) & (xs % 2 == 0)) == (phase_x == 2))
        if ((phase_y == 2) & (row + TH < H)) | ((phase_x == 2) & (column + TW < W)):
            await_inputs(HOPPER)
            return
    n2 = weight_n + (N if GEGLU else BN)

    acc = tl.zeros((TB * TH * TW, BN), tl.float32)
    acc2 = tl.zeros((TB * TH * TW, max(BN2, 16)), tl.float32)
    await_inputs(HOPPER)
    acc, acc2 = _accumulate(
        acc, acc2, x, weight, weight2, C, image, top, left, weight_n, n2, split, splits,
        B, H, W, weight_rows, TAPS, TB, TH, TW, BN, BN2, BK, HOPPER,
    )  # fmt: skip
    if first is not None:
        acc, acc2 = _accumulate(
            acc, acc2, first, first_weight, first_weight2, first_C, image, row, column, n, n2,
            split, splits, B, H, W, N, 1, TB, TH, TW, BN, BN2, BK, HOPPER,
        )  # fmt: skip
    if second is not None:
        acc, acc2 = _accumulate(
            acc, acc2, second, second_weight, second_weight2, second_C, image, row, column, n, n2,
            split, splits, B, H, W, N, 1, TB, TH, TW, BN, BN2, BK, HOPPER,
        )  # fmt: skip

    rows = ((split * B + images) * out_height + ys) * out_width + xs, images, valid
    corner = (image, row, column) if TILED_OUT else None
    if GEGLU:
        columns = n + tl.arange(0, BN)
        y = _add_bias(acc, bias, columns, N) * _gelu(_add_bias(acc2, bias, N + columns, 2 * N))
        _finish(y, out, None, None, None, rows, corner, n, N, 0, 0)
    else:
        _finish(acc, out, bias, channel_bias, residual, rows, corner, n, N, bias_stride, ACTIVATION)
        if BN2 > 0:
            _finish(
                acc2, out2 if TILED_OUT else out, bias, channel_bias, residual2 if TILED_OUT else residual,
                rows, corner, n + BN, N, bias_stride, ACTIVATION,
            )  # fmt: skip


@triton.jit(do_not_specialize=["M", "image_pixels", "tiles"])
def aitd_sum_splits(
    out, parts, bias, channel_bias, residual, M, image_pixels, tiles, N, bias_stride,
    ACTIVATION: tl.constexpr, SPLITS: tl.constexpr, PROCESSORS: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    """out [M, N] from parts [splits, M, N]. The order of the sum is fixed, so results repeat exactly."""
    M, splits = tl.cast(M, tl.int32), _count_splits(tiles, SPLITS, PROCESSORS)
    pixels, n = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1) * BN
    columns = n + tl.arange(0, BN)[None, :]
    mask = (pixels < M)[:, None] & (columns < N)
    rows = pixels, pixels // tl.cast(image_pixels, tl.int32), pixels < M
    y = tl.zeros((BM, BN), tl.float32)
    await_inputs(HOPPER)
    for split in tl.static_range(SPLITS):
        y += tl.load(parts + (split * M + pixels[:, None]) * N + columns, mask & (split < splits), 0)
    _finish(y, out, bias, channel_bias, residual, rows, None, n, N, bias_stride, ACTIVATION)
