"""FlashAttention's forward pass, reading Q, K and V in place from their packed projections.

The head dimension is two powers of two side by side, BLOCK_D + BLOCK_D_TAIL (40 = 32 + 16, 80 = 64 + 16,
160 = 128 + 32), so little of each matmul is padding. Keys past the last full block, which in
cross-attention may be all of them, go in smaller, masked blocks.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ait_diffusion.compile.graph.ops import split_heads
from ait_diffusion.compile.kernels.launch import GpuSpec, ceil_div, launch, pdl_wait
from ait_diffusion.compile.kernels.tma import TmaTensor

MAX_BLOCK_DV = 256  # A wider head's output is split over programs, for want of registers.
VAE_HEAD_DIM = 512
MAX_ACCUMULATORS_PER_WARP = 4096

# block_m, block_n, block_n_masked, num_warps, num_stages
SELF_ATTENTION_BLOCKS = (
    (64, 64, 32, 4, 3),
    (64, 128, 32, 4, 2),
    (128, 64, 32, 4, 3),
    (128, 64, 32, 8, 3),
    (128, 128, 32, 8, 3),
    (128, 128, 32, 8, 2),
    (256, 64, 32, 8, 3),
    (64, 128, 32, 4, 3),
    (128, 32, 32, 4, 3),
)
CROSS_ATTENTION_BLOCKS = (
    (64, 0, 128, 4, 1),
    (128, 0, 128, 8, 1),
    (64, 64, 16, 4, 1),
    (128, 64, 16, 4, 1),
    (128, 64, 16, 8, 1),
    (64, 0, 32, 4, 3),
)
VAE_BLOCKS = ((64, 32, 16, 4, 3), (64, 32, 16, 4, 2), (64, 16, 16, 4, 2), (64, 64, 16, 8, 1))


@triton.jit
def _load_block(
    row_ptrs, row_mask, desc, row_start, D_START: tl.constexpr, BLOCK_D: tl.constexpr, HEAD_DIM: tl.constexpr
):
    """[rows, BLOCK_D] of one head, zero-padded: from `row_start` on in `desc`, or else at `row_ptrs`."""
    offs_d = D_START + tl.arange(0, BLOCK_D)[None, :]
    if desc is not None:
        box = desc.load([tl.program_id(2), tl.program_id(1), row_start, D_START])
        block = box.reshape(row_ptrs.shape[0], BLOCK_D)
    else:
        ptrs = row_ptrs[:, None] + offs_d
        if row_mask is not None:
            block = tl.load(ptrs, mask=row_mask[:, None] & (offs_d < HEAD_DIM), other=0)
        elif D_START + BLOCK_D > HEAD_DIM:
            block = tl.load(ptrs, mask=offs_d < HEAD_DIM, other=0)
        else:
            block = tl.load(ptrs)
    return block


@triton.jit
def _online_softmax_step(
    acc, acc_tail, m_i, l_i, q, q_tail,
    k_ptrs, v_ptrs, mask_n, k_desc, k_tail_desc, v_desc, v_tail_desc, n_start,
    QK_SCALE: tl.constexpr, HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr, BLOCK_D_TAIL: tl.constexpr, BLOCK_DV: tl.constexpr,
):  # fmt: skip
    """One block of keys. `m_i` is each query's running maximum, and `l_i` its running sum."""
    k = _load_block(k_ptrs, mask_n, k_desc, n_start, 0, BLOCK_D, HEAD_DIM)
    qk = tl.dot(q, k.T)
    if BLOCK_D_TAIL > 0:
        k_tail = _load_block(k_ptrs, mask_n, k_tail_desc, n_start, BLOCK_D, BLOCK_D_TAIL, HEAD_DIM)
        qk = tl.dot(q_tail, k_tail.T, qk)
    if mask_n is not None:
        qk = tl.where(mask_n[None, :], qk, float("-inf"))
    m_ij = tl.maximum(m_i, tl.max(qk, 1) * QK_SCALE)
    p = tl.exp2(qk * QK_SCALE - m_ij[:, None])
    alpha = tl.exp2(m_i - m_ij)
    l_i = l_i * alpha + tl.sum(p, 1)
    p = p.to(q.dtype)
    v = _load_block(v_ptrs, mask_n, v_desc, n_start, 0, BLOCK_DV, HEAD_DIM)
    acc = tl.dot(p, v, acc * alpha[:, None])
    if BLOCK_D_TAIL > 0:
        v_tail = _load_block(v_ptrs, mask_n, v_tail_desc, n_start, BLOCK_D, BLOCK_D_TAIL, HEAD_DIM)
        acc_tail = tl.dot(p, v_tail, acc_tail * alpha[:, None])
    return acc, acc_tail, m_ij, l_i


@triton.jit(do_not_specialize=["seq_len_q", "seq_len_kv"])
def aitd_attention(
    out_ptr, q_ptr,  # [batch, seq_len_q, heads * HEAD_DIM]
    k_ptr, v_ptr,  # [batch, seq_len_kv, heads * HEAD_DIM]
    k_desc, k_tail_desc, v_desc, v_tail_desc,  # For TMA: [batch, heads, seq_len_kv, HEAD_DIM], or None
    seq_len_q, seq_len_kv,
    q_stride, k_stride, v_stride, out_stride,  # Between tokens.
    QK_SCALE: tl.constexpr,  # The softmax scale times log2(e).
    HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_D_TAIL: tl.constexpr, BLOCK_DV: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_N_MASKED: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Grid: (blocks of queries, heads * V_SPLITS, batch). A program makes BLOCK_DV of a head's outputs."""
    V_SPLITS: tl.constexpr = BLOCK_D // BLOCK_DV
    seq_len_q, seq_len_kv = tl.cast(seq_len_q, tl.int32), tl.cast(seq_len_kv, tl.int32)
    batch = tl.program_id(2)
    qk_offset = tl.program_id(1) // V_SPLITS * HEAD_DIM
    v_offset = qk_offset + tl.program_id(1) % V_SPLITS * BLOCK_DV
    offs_m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    q_rows = batch * seq_len_q + offs_m
    q_ptrs = q_ptr + q_rows * q_stride + qk_offset
    k_ptr += batch * seq_len_kv * k_stride + qk_offset
    v_ptr += batch * seq_len_kv * v_stride + v_offset
    acc = tl.zeros((BLOCK_M, BLOCK_DV), tl.float32)
    acc_tail = tl.zeros((BLOCK_M, max(BLOCK_D_TAIL, 16)), tl.float32)
    m_i = tl.full((BLOCK_M,), float("-inf"), tl.float32)
    l_i = tl.zeros((BLOCK_M,), tl.float32)

    pdl_wait(USE_PDL)
    mask_m = offs_m < seq_len_q
    q = _load_block(q_ptrs, mask_m, None, 0, 0, BLOCK_D, HEAD_DIM)
    q_tail = _load_block(q_ptrs, mask_m, None, 0, BLOCK_D, BLOCK_D_TAIL, HEAD_DIM) if BLOCK_D_TAIL > 0 else q
    unmasked_end = 0
    if BLOCK_N > 0:
        unmasked_end = seq_len_kv // BLOCK_N * BLOCK_N
        for n_start in range(0, unmasked_end, BLOCK_N):
            offs_n = n_start + tl.arange(0, BLOCK_N)
            acc, acc_tail, m_i, l_i = _online_softmax_step(
                acc, acc_tail, m_i, l_i, q, q_tail, k_ptr + offs_n * k_stride, v_ptr + offs_n * v_stride,
                None, k_desc, k_tail_desc, v_desc, v_tail_desc, n_start,
                QK_SCALE, HEAD_DIM, BLOCK_D, BLOCK_D_TAIL, BLOCK_DV,
            )  # fmt: skip
    for n_start in tl.range(unmasked_end, seq_len_kv, BLOCK_N_MASKED, num_stages=1 if BLOCK_N > 0 else None):
        offs_n = n_start + tl.arange(0, BLOCK_N_MASKED)
        acc, acc_tail, m_i, l_i = _online_softmax_step(
            acc, acc_tail, m_i, l_i, q, q_tail, k_ptr + offs_n * k_stride, v_ptr + offs_n * v_stride,
            offs_n < seq_len_kv, None, None, None, None, n_start,
            QK_SCALE, HEAD_DIM, BLOCK_D, BLOCK_D_TAIL, BLOCK_DV,
        )  # fmt: skip

    out_row_ptrs = (out_ptr + q_rows * out_stride + v_offset)[:, None]
    out_mask = mask_m[:, None]
    offs_d = tl.arange(0, BLOCK_DV)[None, :]
    inv_l = 1 / l_i[:, None]
    out_ptrs = out_row_ptrs + offs_d
    out = acc * inv_l
    tl.store(out_ptrs, out, mask=out_mask & (offs_d < HEAD_DIM))
    if BLOCK_D_TAIL > 0:
        offs_d_tail = BLOCK_D + tl.arange(0, BLOCK_D_TAIL)[None, :]
        out_tail_ptrs = out_row_ptrs + offs_d_tail
        out_tail = acc_tail * inv_l
        tl.store(out_tail_ptrs, out_tail, mask=out_mask & (offs_d_tail < HEAD_DIM))


@dataclass(frozen=True)
class AttentionConfig:
    gpu: GpuSpec
    block_d: int
    block_d_tail: int
    block_m: int
    block_n: int  # 0 takes all keys in masked blocks.
    block_n_masked: int
    num_warps: int
    num_stages: int
    use_tma: bool = False  # For the full blocks of K and V.

    kind = "triton"

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, heads: int, scale: float, causal: bool = False
    ) -> Tensor:
        out = q.new_empty(q.shape)
        seq_len_q, seq_len_kv = math.prod(q.shape[1:-1]), math.prod(k.shape[1:-1])
        block_dv = min(self.block_d, MAX_BLOCK_DV)
        # The library's kernels may leave tokens in another order than ours read them in.
        q, k, v = (x if _has_one_token_stride(x) else x.contiguous() for x in (q, k, v))

        def descriptor(x: Tensor, block_d: int) -> TmaTensor | None:
            if not self.use_tma or not block_d:
                return None
            return TmaTensor(split_heads(x, heads), (1, 1, self.block_n, block_d))

        grid = ceil_div(seq_len_q, self.block_m), heads * self.block_d // block_dv, q.shape[0]
        return launch(
            aitd_attention, grid, num_warps=self.num_warps, num_stages=self.num_stages,
            out_ptr=out, q_ptr=q, k_ptr=k, v_ptr=v,
            k_desc=descriptor(k, self.block_d), k_tail_desc=descriptor(k, self.block_d_tail),
            v_desc=descriptor(v, self.block_d), v_tail_desc=descriptor(v, self.block_d_tail),
            seq_len_q=seq_len_q, seq_len_kv=seq_len_kv,
            q_stride=q.stride(-2), k_stride=k.stride(-2), v_stride=v.stride(-2), out_stride=q.shape[-1],
            QK_SCALE=scale * math.log2(math.e), HEAD_DIM=q.shape[-1] // heads,
            BLOCK_D=self.block_d, BLOCK_D_TAIL=self.block_d_tail, BLOCK_DV=block_dv,
            BLOCK_M=self.block_m, BLOCK_N=self.block_n, BLOCK_N_MASKED=self.block_n_masked,
            USE_PDL=self.gpu.has_pdl,
        )  # fmt: skip


def _has_one_token_stride(x: Tensor) -> bool:
    """Whether `x` is contiguous, or a slice of the channels of a tensor that is."""
    return x.stride(-1) == 1 and all(
        x.stride(i) == x.stride(i + 1) * x.shape[i + 1] for i in range(x.ndim - 2)
    )


def _head_blocks(head_dim: int) -> Iterator[tuple[int, int]]:
    """The ways to cover a head with BLOCK_D + BLOCK_D_TAIL that are worth timing."""
    padded = max(16, triton.next_power_of_2(head_dim))
    tail = max(16, triton.next_power_of_2(head_dim - padded // 2))
    if tail < padded // 2:
        yield padded // 2, tail
    if padded <= 64 or tail == padded // 2:
        yield padded, 0


def candidates(
    gpu: GpuSpec, q: Tensor, k: Tensor, heads: int, causal: bool = False, **_: Any
) -> Iterator[AttentionConfig]:
    head_dim = q.shape[-1] // heads
    if causal or head_dim % 8 or (head_dim > MAX_BLOCK_DV and head_dim != VAE_HEAD_DIM):
        return
    blocks: tuple[tuple[int, int, int, int, int], ...] = SELF_ATTENTION_BLOCKS
    if head_dim == VAE_HEAD_DIM:
        blocks = VAE_BLOCKS
    elif k.ndim == 3:  # Tokens of a prompt, not pixels.
        blocks = CROSS_ATTENTION_BLOCKS
    for block_d, block_d_tail in _head_blocks(head_dim):
        qk_width = block_d + block_d_tail
        v_width = min(qk_width, MAX_BLOCK_DV)
        for block_m, block_n, block_n_masked, num_warps, num_stages in blocks:
            kv_elements = num_stages * max(block_n, block_n_masked) * (qk_width + v_width)
            fits_shared_memory = (block_m * qk_width + kv_elements) * q.element_size() < gpu.shared_memory
            fits_registers = block_m * v_width <= MAX_ACCUMULATORS_PER_WARP * num_warps
            if fits_shared_memory and fits_registers:
                config = AttentionConfig(
                    gpu, block_d, block_d_tail, block_m, block_n, block_n_masked, num_warps, num_stages
                )
                yield config
                if gpu.has_tma and blocks is SELF_ATTENTION_BLOCKS:
                    yield replace(config, use_tma=True)
