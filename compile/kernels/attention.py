"""Attention with an online softmax, reading Q, K and V in place from their packed projections.

A head is two powers of two side by side (40 = 32 + 16, 80 = 64 + 16, 160 = 128 + 32), so little of
each product is padding. Keys past the last whole block, which for a prompt may be all of them, go in
smaller, masked blocks.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ait_diffusion.compile.graph.ops import split_heads
from ait_diffusion.compile.kernels.launch import Gpu, await_inputs, ceil_div, launch
from ait_diffusion.compile.kernels.tiles import Tiled


@triton.jit
def _read(rows, valid, tiles, start, FIRST: tl.constexpr, COUNT: tl.constexpr, SIZE: tl.constexpr):
    """COUNT of a head's SIZE columns, padded with zeros: at the `rows` pointers, or in `tiles` at `start`."""
    columns = FIRST + tl.arange(0, COUNT)[None, :]
    if tiles is not None:
        block = tiles.load([tl.program_id(2), tl.program_id(1), start, FIRST]).reshape(rows.shape[0], COUNT)
    elif valid is not None:
        block = tl.load(rows[:, None] + columns, valid[:, None] & (columns < SIZE), 0)
    elif FIRST + COUNT > SIZE:
        block = tl.load(rows[:, None] + columns, columns < SIZE, 0)
    else:
        block = tl.load(rows[:, None] + columns)
    return block


@triton.jit
def _attend(
    acc, acc2, peak, total, q, q2, k, v, valid, k_tiles, k_tiles2, v_tiles, v_tiles2, start,
    SCALE: tl.constexpr, SIZE: tl.constexpr, D: tl.constexpr, D2: tl.constexpr, DV: tl.constexpr,
):  # fmt: skip
    scores = tl.dot(q, _read(k, valid, k_tiles, start, 0, D, SIZE).T)
    if D2 > 0:
        scores = tl.dot(q2, _read(k, valid, k_tiles2, start, D, D2, SIZE).T, scores)
    if valid is not None:
        scores = tl.where(valid[None, :], scores, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1) * SCALE)
    weights = tl.exp2(scores * SCALE - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    total = total * decay + tl.sum(weights, 1)
    weights = weights.to(q.dtype)
    acc = tl.dot(weights, _read(v, valid, v_tiles, start, 0, DV, SIZE), acc * decay[:, None])
    if D2 > 0:
        acc2 = tl.dot(weights, _read(v, valid, v_tiles2, start, D, D2, SIZE), acc2 * decay[:, None])
    return acc, acc2, new_peak, total


@triton.jit(do_not_specialize=["queries", "keys"])
def aitd_attention(
    out, q, k, v, k_tiles, k_tiles2, v_tiles, v_tiles2,
    queries, keys, q_stride, k_stride, v_stride, out_stride,
    SCALE: tl.constexpr, SIZE: tl.constexpr, D: tl.constexpr, D2: tl.constexpr, DV: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, TAIL: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    """A program takes BM queries of one head. If DV < D, it makes only DV of the head's outputs."""
    queries, keys, image = tl.cast(queries, tl.int32), tl.cast(keys, tl.int32), tl.program_id(2)
    head = tl.program_id(1) // (D // DV) * SIZE
    part = head + tl.program_id(1) % (D // DV) * DV
    rows = tl.program_id(0) * BM + tl.arange(0, BM)
    q_rows = q + (image * queries + rows) * q_stride + head
    k += image * keys * k_stride + head
    v += image * keys * v_stride + part
    acc, acc2 = tl.zeros((BM, DV), tl.float32), tl.zeros((BM, max(D2, 16)), tl.float32)
    peak, total = tl.full((BM,), float("-inf"), tl.float32), tl.zeros((BM,), tl.float32)

    await_inputs(HOPPER)
    query = _read(q_rows, rows < queries, None, 0, 0, D, SIZE)
    query2 = _read(q_rows, rows < queries, None, 0, D, D2, SIZE) if D2 > 0 else query
    whole = 0
    if BN > 0:
        whole = keys // BN * BN
        for start in range(0, whole, BN):
            index = start + tl.arange(0, BN)
            acc, acc2, peak, total = _attend(
                acc, acc2, peak, total, query, query2, k + index * k_stride, v + index * v_stride,
                None, k_tiles, k_tiles2, v_tiles, v_tiles2, start, SCALE, SIZE, D, D2, DV,
            )  # fmt: skip
    for start in tl.range(whole, keys, TAIL, num_stages=1 if BN > 0 else None):
        index = start + tl.arange(0, TAIL)
        acc, acc2, peak, total = _attend(
            acc, acc2, peak, total, query, query2, k + index * k_stride, v + index * v_stride,
            index < keys, None, None, None, None, start, SCALE, SIZE, D, D2, DV,
        )  # fmt: skip

    out_rows, valid = (out + (image * queries + rows) * out_stride + part)[:, None], (rows < queries)[:, None]
    columns, share = tl.arange(0, DV)[None, :], 1 / total[:, None]
    tl.store(out_rows + columns, acc * share, valid & (columns < SIZE))
    if D2 > 0:
        rest = D + tl.arange(0, D2)[None, :]
        tl.store(out_rows + rest, acc2 * share, valid & (rest < SIZE))


@dataclass(frozen=True)
class Attention:
    gpu: Gpu
    head: tuple[int, int]
    queries: int
    keys: int  # Per whole block; 0 to take all keys in masked blocks.
    tail: int
    warps: int
    stages: int

    tiled: bool = False  # Read whole blocks through the copy engine.

    kind = "triton"

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, heads: int, scale: float, causal: bool = False
    ) -> Tensor:
        out, (first, second) = q.new_empty(q.shape), self.head
        queries, outputs = math.prod(q.shape[1:-1]), min(first, 256)
        # The library's kernels may leave tokens in another order than ours read them in.
        q, k, v = (x if _has_plain_rows(x) else x.contiguous() for x in (q, k, v))
        tiles = {
            f"{name}_tiles{end}": Tiled(split_heads(x, heads), (1, 1, self.keys, size))
            if self.tiled and size
            else None
            for name, x in (("k", k), ("v", v))
            for end, size in (("", first), ("2", second))
        }
        programs = ceil_div(queries, self.queries), heads * first // outputs, q.shape[0]
        return launch(
            aitd_attention, programs, self.warps, self.stages,
            out=out, q=q, k=k, v=v, **tiles, queries=queries, keys=math.prod(k.shape[1:-1]),
            q_stride=q.stride(-2), k_stride=k.stride(-2), v_stride=v.stride(-2), out_stride=q.shape[-1],
            SCALE=scale * math.log2(math.e), SIZE=q.shape[-1] // heads, D=first, D2=second, DV=outputs,
            BM=self.queries, BN=self.keys, TAIL=self.tail, HOPPER=self.gpu.hopper,
        )  # fmt: skip


def _has_plain_rows(x: Tensor) -> bool:
    """Whether `x` is contiguous, or some channels of a tensor that is."""
    return x.stride(-1) == 1 and all(
        x.stride(i) == x.stride(i + 1) * x.shape[i + 1] for i in range(x.ndim - 2)
    )


def candidates(
    gpu: Gpu, q: Tensor, k: Tensor, heads: int, causal: bool = False, **_: Any
) -> Iterator[Attention]:
    size = q.shape[-1] // heads
    padded = max(16, triton.next_power_of_2(size))
    if causal or size % 8 or (padded > 256 and size != 512):
        return
    rest = max(16, triton.next_power_of_2(size - padded // 2))
    shapes = [(padded // 2, rest)] * (rest < padded // 2) + [(padded, 0)] * (
        padded <= 64 or rest == padded // 2
    )
    blocks: tuple[tuple[int, int, int, int, int], ...]
    if size == 512:
        blocks = ((64, 32, 16, 4, 3), (64, 32, 16, 4, 2), (64, 16, 16, 4, 2), (64, 64, 16, 8, 1))
    elif k.ndim == 3:  # A prompt.
        blocks = (
            (64, 0, 128, 4, 1),
            (128, 0, 128, 8, 1),
            (64, 64, 16, 4, 1),
            (128, 64, 16, 4, 1),
            (128, 64, 16, 8, 1),
            (64, 0, 32, 4, 3),
        )
    else:
        blocks = (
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
    for head in shapes:
        for queries, keys, tail, warps, stages in blocks:
            rows = queries * sum(head) + stages * max(keys, tail) * (sum(head) + min(sum(head), 256))
            if rows * q.element_size() < gpu.shared_memory and queries * min(sum(head), 256) <= 4096 * warps:
                yield Attention(gpu, head, queries, keys, tail, warps, stages)
                if gpu.hopper and k.ndim == 4 and size < 512:
                    yield Attention(gpu, head, queries, keys, tail, warps, stages, True)
