"""The device code of `gemm`: an implicit GEMM over NHWC tiles, and its split-K reduction.

    M = B * H * W pixels,   N = output channels,   K = KERNEL_SIZE * KERNEL_SIZE * C

A program's BLOCK_M rows are a box of TILE_B images x TILE_H rows x TILE_W columns. Each tap of the filter
reads the same box of the input, shifted. What falls outside reads as zero, which is the padding.

Its columns are BLOCK_N + BLOCK_N_TAIL channels, in two accumulators, because Triton's blocks are powers of
two and 128 + 32 divides Stable Diffusion's 320 channels. For GEGLU the two hold the value and the gate.
"""

import triton
import triton.language as tl

from ait_diffusion.compile.kernels.launch import pdl_wait

NO_ACTIVATION = tl.constexpr(0)
SILU = tl.constexpr(1)
GELU = tl.constexpr(2)
QUICK_GELU = tl.constexpr(3)
GEGLU = tl.constexpr(4)

# A folded upsampling has one filter for even outputs (phase 0), one for odd outputs (phase 1), and this one
# for the last output of an odd size.
EDGE_PHASE = tl.constexpr(2)


@triton.jit
def _gelu(x):
    return 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))


@triton.jit
def _add_bias(y, bias_ptr, offs_n, N):
    if bias_ptr is not None:
        bias_ptrs = bias_ptr + offs_n
        y += tl.load(bias_ptrs, mask=offs_n < N, other=0).to(tl.float32)[None, :]
    return y


@triton.jit
def _epilogue(
    y,  # [BLOCK_M, BLOCK_N], fp32
    out_ptr,
    bias_ptr,
    channel_bias_ptr,
    residual_ptr,
    rows,  # For each row: its offset along M, its image, and whether it is in bounds.
    tma_origin,  # The box's image, row and column if `out_ptr` and `residual_ptr` are descriptors, else None.
    n_start,
    N,
    channel_bias_stride,
    ACTIVATION: tl.constexpr,
):
    """Store activation(y + bias + channel_bias) + residual, for the channels from `n_start` on."""
    offs_m, offs_b, mask_m = rows
    offs_n = n_start + tl.arange(0, y.shape[1])
    offsets = offs_m[:, None] * N + offs_n[None, :]
    mask = mask_m[:, None] & (offs_n < N)[None, :]
    if residual_ptr is not None:
        if tma_origin is not None:
            box = residual_ptr.load([tma_origin[0], tma_origin[1], tma_origin[2], n_start])
            residual = box.reshape(y.shape)
        else:
            residual = tl.load(residual_ptr + offsets, mask=mask, other=0)
    y = _add_bias(y, bias_ptr, offs_n, N)
    if channel_bias_ptr is not None:
        channel_bias_ptrs = channel_bias_ptr + offs_b[:, None] * channel_bias_stride + offs_n[None, :]
        y += tl.load(channel_bias_ptrs, mask=mask, other=0).to(tl.float32)
    if ACTIVATION == SILU:
        y *= tl.sigmoid(y)
    elif ACTIVATION == GELU:
        y = _gelu(y)
    elif ACTIVATION == QUICK_GELU:
        y *= tl.sigmoid(1.702 * y)
    if residual_ptr is not None:
        y += residual.to(tl.float32)
    if tma_origin is not None:
        box = y.to(out_ptr.dtype).reshape(out_ptr.block_shape)
        out_ptr.store([tma_origin[0], tma_origin[1], tma_origin[2], n_start], box)
    else:
        tl.store(out_ptr + offsets, y, mask=mask)


@triton.jit
def _num_splits(num_tiles, SPLIT_K: tl.constexpr, NUM_SMS: tl.constexpr):
    """As many as fit in one wave. Shapes larger than the tuned one need fewer than SPLIT_K."""
    return tl.minimum(SPLIT_K, tl.maximum(1, NUM_SMS // tl.cast(num_tiles, tl.int32)))


@triton.jit
def _is_in_phase(offs, size, phase):
    """Whether these output rows, or columns, are in bounds and computed by `phase`."""
    in_bounds = offs < size
    is_odd_edge = (offs == size - 1) & (offs % 2 == 0)
    return in_bounds & (is_odd_edge == (phase == EDGE_PHASE))


@triton.jit
def _mainloop(
    acc, acc_tail,
    x_ptr,  # [B, H, W, C]
    weight_ptr, weight_tail_ptr,  # [weight_rows, KERNEL_SIZE * KERNEL_SIZE * C]
    C, b_start, h_start, w_start, n_start, n_tail_start, split, num_splits, B, H, W, weight_rows,
    KERNEL_SIZE: tl.constexpr, TILE_B: tl.constexpr, TILE_H: tl.constexpr, TILE_W: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_N_TAIL: tl.constexpr, BLOCK_K: tl.constexpr, USE_TMA: tl.constexpr,
):  # fmt: skip
    """Accumulate this split's range of K."""
    if USE_TMA:
        x_desc, weight_desc, weight_tail_desc = x_ptr, weight_ptr, weight_tail_ptr
    else:  # Triton lowers these descriptors to masked loads.
        K = KERNEL_SIZE * KERNEL_SIZE * C
        x_desc = tl.make_tensor_descriptor(
            x_ptr, [B, H, W, C], [H * W * C, W * C, C, 1], [TILE_B, TILE_H, TILE_W, BLOCK_K]
        )
        weight_desc = tl.make_tensor_descriptor(weight_ptr, [weight_rows, K], [K, 1], [BLOCK_N, BLOCK_K])
        if BLOCK_N_TAIL > 0:
            weight_tail_desc = tl.make_tensor_descriptor(
                weight_tail_ptr, [weight_rows, K], [K, 1], [BLOCK_N_TAIL, BLOCK_K]
            )
    # Unless it knows that the loop runs at least once, ptxas may serialize the wgmma instructions in it.
    blocks_per_tap = tl.maximum(tl.cdiv(C, BLOCK_K), 1)
    num_k_blocks = KERNEL_SIZE * KERNEL_SIZE * blocks_per_tap
    k_start = num_k_blocks * split // num_splits
    k_stop = num_k_blocks * (split + 1) // num_splits
    tap = k_start // blocks_per_tap
    c_start = k_start % blocks_per_tap * BLOCK_K
    for _ in range(k_start, k_stop):  # Channels are innermost, so the weights stream from DRAM in order.
        box = x_desc.load([b_start, h_start + tap // KERNEL_SIZE, w_start + tap % KERNEL_SIZE, c_start])
        x = box.reshape(TILE_B * TILE_H * TILE_W, BLOCK_K)
        k = tap * C + c_start
        acc = tl.dot(x, weight_desc.load([n_start, k]).T, acc)
        if BLOCK_N_TAIL > 0:
            acc_tail = tl.dot(x, weight_tail_desc.load([n_tail_start, k]).T, acc_tail)
        c_start += BLOCK_K
        if KERNEL_SIZE > 1:
            is_same_tap = c_start < C
            tap = tl.where(is_same_tap, tap, tap + 1)
            c_start = tl.where(is_same_tap, c_start, 0)
    return acc, acc_tail


@triton.jit(do_not_specialize=["B", "H", "W", "out_height", "out_width", "num_tiles"])
def aitd_implicit_gemm(
    out_ptr, out_tail_ptr,  # [B, out_height, out_width, N], or with split-K [splits, ...] in fp32
    x_ptr,  # [B, H, W, C]
    weight_ptr, weight_tail_ptr,  # [PHASES * PHASES * N, K], or [2 * N, K] for GEGLU
    skip0_ptr,  # [B, H, W, skip0_C] or None: the input of a 1x1 shortcut
    skip0_weight_ptr, skip0_weight_tail_ptr,  # [N, skip0_C]
    skip1_ptr,  # [B, H, W, skip1_C] or None: the other half of a concatenated skip connection
    skip1_weight_ptr, skip1_weight_tail_ptr,  # [N, skip1_C]
    bias_ptr,  # [N] or None
    channel_bias_ptr,  # [B, N] or None: the time embedding's projection
    residual_ptr, residual_tail_ptr,  # As the output, or None
    B, H, W, out_height, out_width, num_tiles, N, C, skip0_C, skip1_C, channel_bias_stride,
    KERNEL_SIZE: tl.constexpr, PHASES: tl.constexpr, ACTIVATION: tl.constexpr,
    SPLIT_K: tl.constexpr, NUM_SMS: tl.constexpr,
    TILE_B: tl.constexpr, TILE_H: tl.constexpr, TILE_W: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_N_TAIL: tl.constexpr, BLOCK_K: tl.constexpr,
    USE_TMA: tl.constexpr, TMA_EPILOGUE: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Grid: (output tiles, splits of K, upsampling phases).

    With USE_TMA the inputs and weights are TMA descriptors, and with TMA_EPILOGUE the output and the
    residual are too. A descriptor has one box, so a `_tail` argument is the same tensor with the tail's.
    """
    B, H, W = tl.cast(B, tl.int32), tl.cast(H, tl.int32), tl.cast(W, tl.int32)
    out_height, out_width = tl.cast(out_height, tl.int32), tl.cast(out_width, tl.int32)
    IS_GEGLU: tl.constexpr = ACTIVATION == GEGLU
    BLOCK_M: tl.constexpr = TILE_B * TILE_H * TILE_W
    TILE_N: tl.constexpr = BLOCK_N if IS_GEGLU else BLOCK_N + BLOCK_N_TAIL

    pid = tl.program_id(0)
    num_pid_n = tl.cdiv(N, TILE_N)
    pid_m = pid // num_pid_n
    n_start = pid % num_pid_n * TILE_N
    if TILE_B * TILE_H == 1:  # A plain GEMM: one row of pixels.
        b_start, h_start, w_start = 0, 0, pid_m * TILE_W
    else:
        num_pid_w = tl.cdiv(W, TILE_W)
        pid_bh = pid_m // num_pid_w
        w_start = pid_m % num_pid_w * TILE_W
        num_pid_h = tl.cdiv(H, TILE_H)
        b_start = pid_bh // num_pid_h * TILE_B
        h_start = pid_bh % num_pid_h * TILE_H

    split, num_splits = 0, 1
    if SPLIT_K > 1:
        split = tl.program_id(1)
        num_splits = _num_splits(num_tiles, SPLIT_K, NUM_SMS)
        if split >= num_splits:
            pdl_wait(USE_PDL)
            return

    row = tl.arange(0, BLOCK_M)
    offs_b = b_start + row // (TILE_H * TILE_W)
    offs_h = h_start + row // TILE_W % TILE_H
    offs_w = w_start + row % TILE_W
    mask_m = (offs_b < B) & (offs_h < H) & (offs_w < W)
    first_tap_h = h_start - KERNEL_SIZE // 2
    first_tap_w = w_start - KERNEL_SIZE // 2
    weight_start = n_start
    weight_rows = 2 * N if IS_GEGLU else N
    if PHASES > 1:
        pid_phase = tl.program_id(2)
        num_phases_w = 2 + out_width % 2
        phase_h = pid_phase // num_phases_w
        phase_w = pid_phase % num_phases_w
        first_tap_h += phase_h % 2
        first_tap_w += phase_w % 2
        weight_start = (phase_h * PHASES + phase_w) * N + n_start
        weight_rows = PHASES * PHASES * N
        offs_h = 2 * offs_h + phase_h % 2
        offs_w = 2 * offs_w + phase_w % 2
        mask_m &= _is_in_phase(offs_h, out_height, phase_h)
        mask_m &= _is_in_phase(offs_w, out_width, phase_w)
        misses_last_row = (phase_h == EDGE_PHASE) & (h_start + TILE_H < H)
        misses_last_column = (phase_w == EDGE_PHASE) & (w_start + TILE_W < W)
        if misses_last_row | misses_last_column:
            pdl_wait(USE_PDL)
            return
    weight_tail_start = weight_start + (N if IS_GEGLU else BLOCK_N)

    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    acc_tail = tl.zeros((BLOCK_M, max(BLOCK_N_TAIL, 16)), tl.float32)
    pdl_wait(USE_PDL)
    acc, acc_tail = _mainloop(
        acc, acc_tail, x_ptr, weight_ptr, weight_tail_ptr, C,
        b_start, first_tap_h, first_tap_w, weight_start, weight_tail_start, split, num_splits, B, H, W,
        weight_rows, KERNEL_SIZE, TILE_B, TILE_H, TILE_W, BLOCK_N, BLOCK_N_TAIL, BLOCK_K, USE_TMA,
    )  # fmt: skip
    if skip0_ptr is not None:
        acc, acc_tail = _mainloop(
            acc, acc_tail, skip0_ptr, skip0_weight_ptr, skip0_weight_tail_ptr, skip0_C,
            b_start, h_start, w_start, n_start, weight_tail_start, split, num_splits, B, H, W,
            N, 1, TILE_B, TILE_H, TILE_W, BLOCK_N, BLOCK_N_TAIL, BLOCK_K, USE_TMA,
        )  # fmt: skip
    if skip1_ptr is not None:
        acc, acc_tail = _mainloop(
            acc, acc_tail, skip1_ptr, skip1_weight_ptr, skip1_weight_tail_ptr, skip1_C,
            b_start, h_start, w_start, n_start, weight_tail_start, split, num_splits, B, H, W,
            N, 1, TILE_B, TILE_H, TILE_W, BLOCK_N, BLOCK_N_TAIL, BLOCK_K, USE_TMA,
        )  # fmt: skip

    offs_m = ((split * B + offs_b) * out_height + offs_h) * out_width + offs_w
    rows = offs_m, offs_b, mask_m
    tma_origin = (b_start, h_start, w_start) if TMA_EPILOGUE else None
    if IS_GEGLU:
        offs_n = n_start + tl.arange(0, BLOCK_N)
        value = _add_bias(acc, bias_ptr, offs_n, N)
        gate = _add_bias(acc_tail, bias_ptr, N + offs_n, 2 * N)
        _epilogue(
            value * _gelu(gate), out_ptr, None, None, None, rows, tma_origin, n_start, N, 0, NO_ACTIVATION
        )
    else:
        _epilogue(
            acc, out_ptr, bias_ptr, channel_bias_ptr, residual_ptr,
            rows, tma_origin, n_start, N, channel_bias_stride, ACTIVATION,
        )  # fmt: skip
        if BLOCK_N_TAIL > 0:
            if not TMA_EPILOGUE:
                out_tail_ptr, residual_tail_ptr = out_ptr, residual_ptr
            _epilogue(
                acc_tail, out_tail_ptr, bias_ptr, channel_bias_ptr, residual_tail_ptr,
                rows, tma_origin, n_start + BLOCK_N, N, channel_bias_stride, ACTIVATION,
            )  # fmt: skip


@triton.jit(do_not_specialize=["M", "pixels_per_image", "num_tiles"])
def aitd_split_k_reduce(
    out_ptr,  # [M, N]
    partials_ptr,  # [splits, M, N], fp32
    bias_ptr,  # [N] or None
    channel_bias_ptr,  # [M // pixels_per_image, N] or None
    residual_ptr,  # [M, N] or None
    M, pixels_per_image, num_tiles, N, channel_bias_stride,
    ACTIVATION: tl.constexpr, SPLIT_K: tl.constexpr, NUM_SMS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Sum the splits, then apply the epilogue. There are no atomics, so results are deterministic."""
    M = tl.cast(M, tl.int32)
    num_splits = _num_splits(num_tiles, SPLIT_K, NUM_SMS)
    offs_m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    n_start = tl.program_id(1) * BLOCK_N
    offs_n = n_start + tl.arange(0, BLOCK_N)[None, :]
    mask_m = offs_m < M
    mask = mask_m[:, None] & (offs_n < N)
    offs_b = offs_m // tl.cast(pixels_per_image, tl.int32)
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    pdl_wait(USE_PDL)
    for split in tl.static_range(SPLIT_K):
        partials_ptrs = partials_ptr + (split * M + offs_m[:, None]) * N + offs_n
        acc += tl.load(partials_ptrs, mask=mask & (split < num_splits), other=0)
    _epilogue(
        acc, out_ptr, bias_ptr, channel_bias_ptr, residual_ptr,
        (offs_m, offs_b, mask_m), None, n_start, N, channel_bias_stride, ACTIVATION,
    )  # fmt: skip
