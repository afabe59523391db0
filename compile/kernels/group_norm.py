"""GroupNorm and SiLU in NHWC, over one input or two that are never concatenated."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ait_diffusion.compile.kernels.launch import GpuSpec, ceil_div, launch, pdl_wait

MAX_SINGLE_PASS_ELEMENTS = 1 << 16  # In one group of one image.
MAX_CHUNKS = 256
# block_size, num_warps
SINGLE_PASS_BLOCKS = ((4096, 8), (8192, 16), (16384, 16))
# block_c, programs for every two SMs, block_size, num_warps
TWO_PASS_BLOCKS = (
    (64, 2, 8192, 8),
    (64, 4, 4096, 4),
    (128, 2, 8192, 8),
    (128, 4, 4096, 8),
    (128, 8, 2048, 4),
)


@triton.jit
def _load_concat(x0_ptr, x1_ptr, offs_m, offs_c, mask, C: tl.constexpr, C0: tl.constexpr):
    """cat([x0, x1], -1)[offs_m, offs_c] in fp32."""
    x0_ptrs = x0_ptr + offs_m * C0 + offs_c
    x = tl.load(x0_ptrs, mask=mask & (offs_c < C0), other=0)
    if x1_ptr is not None:
        x1_ptrs = x1_ptr + offs_m * (C - C0) + (offs_c - C0)
        x += tl.load(x1_ptrs, mask=mask & (offs_c >= C0), other=0)
    return x.to(tl.float32)


@triton.jit
def _per_channel(per_group, BLOCK_G: tl.constexpr, PADDED_GROUP_SIZE: tl.constexpr):
    """[BLOCK_G] to [1, BLOCK_G * PADDED_GROUP_SIZE]."""
    repeated = tl.broadcast_to(per_group[:, None], (BLOCK_G, PADDED_GROUP_SIZE))
    return repeated.reshape(BLOCK_G * PADDED_GROUP_SIZE)[None, :]


@triton.jit(do_not_specialize=["pixels_per_image"])
def aitd_group_norm(
    out_ptr,  # [batch, pixels_per_image, C], or in the statistics pass as `stats_ptr`
    x0_ptr,  # [batch, pixels_per_image, C0]
    x1_ptr,  # [batch, pixels_per_image, C - C0] or None
    stats_ptr,  # [batch, groups // BLOCK_G, NUM_CHUNKS, 2, BLOCK_G]: sums and sums of squares, or None
    weight_ptr, bias_ptr,  # [C], or None in the statistics pass
    pixels_per_image,
    C: tl.constexpr, C0: tl.constexpr, GROUP_SIZE: tl.constexpr, PADDED_GROUP_SIZE: tl.constexpr,
    BLOCK_G: tl.constexpr, BLOCK_M: tl.constexpr, NUM_CHUNKS: tl.constexpr,
    EPS: tl.constexpr, APPLY_SILU: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Grid: (blocks of BLOCK_G groups, chunks of an image's pixels, batch).

    With several chunks, one launch writes each chunk's statistics and a second normalizes. With one chunk,
    one launch does both. Values are shifted by their group's first, so a large mean costs no precision.
    """
    BLOCK_C: tl.constexpr = BLOCK_G * PADDED_GROUP_SIZE
    pid_g, chunk, batch = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    num_pixels = tl.cast(pixels_per_image, tl.int32)
    chunk_size = tl.cdiv(num_pixels, NUM_CHUNKS)
    image_start = batch * num_pixels
    m_start = image_start + chunk * chunk_size
    m_stop = image_start + tl.minimum((chunk + 1) * chunk_size, num_pixels)
    offs_g = pid_g * BLOCK_G + tl.arange(0, BLOCK_G)
    lane = tl.arange(0, BLOCK_C)[None, :]
    if GROUP_SIZE == PADDED_GROUP_SIZE:
        offs_c = pid_g * BLOCK_G * GROUP_SIZE + lane
        mask_c = tl.full(lane.shape, True, tl.int1)
    else:
        offs_c = (pid_g * BLOCK_G + lane // PADDED_GROUP_SIZE) * GROUP_SIZE + lane % PADDED_GROUP_SIZE
        mask_c = lane % PADDED_GROUP_SIZE < GROUP_SIZE
    rows = tl.arange(0, BLOCK_M)[:, None]
    offs_stats = (batch * tl.num_programs(0) + pid_g) * NUM_CHUNKS * 2 * BLOCK_G + tl.arange(0, BLOCK_G)

    pdl_wait(USE_PDL)
    shift = _load_concat(x0_ptr, x1_ptr, image_start, offs_g * GROUP_SIZE, offs_g >= 0, C, C0)
    if weight_ptr is not None:
        weight = tl.load(weight_ptr + offs_c, mask=mask_c, other=0).to(tl.float32)
        bias = tl.load(bias_ptr + offs_c, mask=mask_c, other=0).to(tl.float32)
    if stats_ptr is None:
        sum_x = tl.zeros((BLOCK_M, BLOCK_C), tl.float32)
        sum_x2 = tl.zeros((BLOCK_M, BLOCK_C), tl.float32)
        channel_shift = _per_channel(shift, BLOCK_G, PADDED_GROUP_SIZE)
        for m in range(m_start, m_stop, BLOCK_M):
            offs_m = m + rows
            mask = (offs_m < m_stop) & mask_c
            x = _load_concat(x0_ptr, x1_ptr, offs_m, offs_c, mask, C, C0)
            shifted = tl.where(mask, x - channel_shift, 0)
            sum_x += shifted
            sum_x2 += shifted * shifted
        sum_x = tl.sum(tl.sum(sum_x, 0).reshape(BLOCK_G, PADDED_GROUP_SIZE), 1)
        sum_x2 = tl.sum(tl.sum(sum_x2, 0).reshape(BLOCK_G, PADDED_GROUP_SIZE), 1)
    else:
        stats_ptrs = stats_ptr + offs_stats[None, :] + tl.arange(0, NUM_CHUNKS)[:, None] * 2 * BLOCK_G
        sum_x = tl.sum(tl.load(stats_ptrs), 0)
        sum_x2 = tl.sum(tl.load(stats_ptrs + BLOCK_G), 0)

    if weight_ptr is None:
        out_ptrs = out_ptr + offs_stats + chunk * 2 * BLOCK_G
        tl.store(out_ptrs, sum_x)
        tl.store(out_ptrs + BLOCK_G, sum_x2)
    else:
        inv_count = 1 / (num_pixels.to(tl.float32) * GROUP_SIZE)
        mean_square = sum_x2 * inv_count
        shifted_mean = sum_x * inv_count
        variance = tl.maximum(mean_square - shifted_mean * shifted_mean, 0)
        mean = _per_channel(shift + shifted_mean, BLOCK_G, PADDED_GROUP_SIZE)
        scale = weight * _per_channel(tl.rsqrt(variance + EPS), BLOCK_G, PADDED_GROUP_SIZE)
        for m in range(m_start, m_stop, BLOCK_M):
            offs_m = m + rows
            mask = (offs_m < m_stop) & mask_c
            x = _load_concat(x0_ptr, x1_ptr, offs_m, offs_c, mask, C, C0)
            y = (x - mean) * scale + bias
            if APPLY_SILU:
                y *= tl.sigmoid(y)
            tl.store(out_ptr + offs_m * C + offs_c, y, mask=mask)


@dataclass(frozen=True)
class GroupNormConfig:
    gpu: GpuSpec
    block_g: int  # Groups per program.
    num_chunks: int  # Per image. More than one takes two launches.
    block_size: int  # Elements per iteration.
    num_warps: int

    kind = "triton"

    def __call__(
        self,
        sources: Sequence[Tensor],
        weight: Tensor,
        bias: Tensor,
        groups: int,
        eps: float,
        silu: bool = False,
    ) -> Tensor:
        x0 = sources[0].contiguous()
        x1 = sources[1].contiguous() if len(sources) > 1 else None
        batch, height, width, _ = x0.shape
        channels = len(weight)
        padded_group_size = triton.next_power_of_2(channels // groups)

        def run(out: Tensor, stats: Tensor | None, weight: Tensor | None, bias: Tensor | None) -> Tensor:
            return launch(
                aitd_group_norm, (groups // self.block_g, self.num_chunks, batch), num_warps=self.num_warps,
                out_ptr=out, x0_ptr=x0, x1_ptr=x1, stats_ptr=stats, weight_ptr=weight, bias_ptr=bias,
                pixels_per_image=height * width, C=channels, C0=x0.shape[-1],
                GROUP_SIZE=channels // groups, PADDED_GROUP_SIZE=padded_group_size, BLOCK_G=self.block_g,
                BLOCK_M=max(1, self.block_size // (self.block_g * padded_group_size)),
                NUM_CHUNKS=self.num_chunks, EPS=eps, APPLY_SILU=silu, USE_PDL=self.gpu.has_pdl,
            )  # fmt: skip

        stats = None
        if self.num_chunks > 1:
            buffer = x0.new_empty(batch * groups * self.num_chunks * 2, dtype=torch.float32)
            stats = run(buffer, stats=None, weight=None, bias=None)
        return run(x0.new_empty(batch, height, width, channels), stats, weight, bias)


def candidates(
    gpu: GpuSpec, sources: Sequence[Tensor], weight: Tensor, groups: int, **_: Any
) -> Iterator[GroupNormConfig]:
    if len(sources) > 2:
        return
    batch, height, width, _channels = sources[0].shape
    padded_group_size = triton.next_power_of_2(len(weight) // groups)
    group_elements = triton.next_power_of_2(height * width) * padded_group_size
    if group_elements <= MAX_SINGLE_PASS_ELEMENTS:
        for block_size, num_warps in SINGLE_PASS_BLOCKS:
            yield GroupNormConfig(gpu, 1, 1, min(block_size, group_elements), num_warps)
    max_block_g = groups & -groups  # The largest power of two that divides it.
    for block_c, occupancy, block_size, num_warps in TWO_PASS_BLOCKS:
        block_g = min(max(1, block_c // padded_group_size), max_block_g)
        min_programs = occupancy * gpu.num_sms // 2 + 1
        min_chunks = ceil_div(min_programs, batch * groups // block_g)
        num_chunks = max(2, min(triton.next_power_of_2(min_chunks), MAX_CHUNKS))
        chunk_elements = group_elements * block_g // num_chunks
        yield GroupNormConfig(gpu, block_g, num_chunks, max(512, min(block_size, chunk_elements)), num_warps)
