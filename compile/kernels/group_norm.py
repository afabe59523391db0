"""GroupNorm and SiLU in channels-last, over one source or two that are never concatenated."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ait_diffusion.compile.kernels.launch import Gpu, await_inputs, ceil_div, launch


@triton.jit
def _read(first, second, pixels, channels, mask, C: tl.constexpr, FIRST_C: tl.constexpr):
    x = tl.load(first + pixels * FIRST_C + channels, mask & (channels < FIRST_C), 0)
    if second is not None:
        x += tl.load(second + pixels * (C - FIRST_C) + (channels - FIRST_C), mask & (channels >= FIRST_C), 0)
    return x.to(tl.float32)


@triton.jit
def _spread(values, GROUPS: tl.constexpr, SLOTS: tl.constexpr):
    """[GROUPS] to [1, GROUPS * SLOTS]."""
    return tl.broadcast_to(values[:, None], (GROUPS, SLOTS)).reshape(GROUPS * SLOTS)[None, :]


@triton.jit(do_not_specialize=["image_pixels"])
def aitd_group_norm(
    out, first, second, sums, weight, bias, image_pixels,
    C: tl.constexpr, FIRST_C: tl.constexpr, SIZE: tl.constexpr, SLOTS: tl.constexpr, GROUPS: tl.constexpr,
    CHUNKS: tl.constexpr, ROWS: tl.constexpr, EPS: tl.constexpr, SILU: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    """A program takes GROUPS groups of SIZE channels, each padded to SLOTS, in one chunk of one image.

    Without `weight` it writes its chunk's sums to `out`. With `sums` it normalises by every chunk's.
    With one chunk it does both. Sums are of the distance from the group's first value, so a large
    mean costs no digits.
    """
    block, chunk, image = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    count = tl.cast(image_pixels, tl.int32)
    span = tl.cdiv(count, CHUNKS)
    start, stop = image * count + chunk * span, image * count + tl.minimum((chunk + 1) * span, count)
    groups, slots = block * GROUPS + tl.arange(0, GROUPS), tl.arange(0, GROUPS * SLOTS)[None, :]
    if SIZE == SLOTS:
        channels, real = block * GROUPS * SIZE + slots, tl.full(slots.shape, True, tl.int1)
    else:
        channels, real = (block * GROUPS + slots // SLOTS) * SIZE + slots % SLOTS, slots % SLOTS < SIZE
    rows = tl.arange(0, ROWS)[:, None]
    place = (image * tl.num_programs(0) + block) * CHUNKS * 2 * GROUPS + tl.arange(0, GROUPS)

    await_inputs(HOPPER)
    origin = _read(first, second, image * count, groups * SIZE, groups >= 0, C, FIRST_C)
    if weight is not None:
        scale = tl.load(weight + channels, real, 0).to(tl.float32)
        shift = tl.load(bias + channels, real, 0).to(tl.float32)
    if sums is None:
        total = tl.zeros((ROWS, GROUPS * SLOTS), tl.float32)
        squares = tl.zeros((ROWS, GROUPS * SLOTS), tl.float32)
        origins = _spread(origin, GROUPS, SLOTS)
        for pixel in range(start, stop, ROWS):
            mask = (pixel + rows < stop) & real
            d = tl.where(mask, _read(first, second, pixel + rows, channels, mask, C, FIRST_C) - origins, 0)
            total += d
            squares += d * d
        total = tl.sum(tl.sum(total, 0).reshape(GROUPS, SLOTS), 1)
        squares = tl.sum(tl.sum(squares, 0).reshape(GROUPS, SLOTS), 1)
    else:
        every = sums + place[None, :] + tl.arange(0, CHUNKS)[:, None] * 2 * GROUPS
        total, squares = tl.sum(tl.load(every), 0), tl.sum(tl.load(every + GROUPS), 0)

    if weight is None:
        tl.store(out + place + chunk * 2 * GROUPS, total)
        tl.store(out + place + chunk * 2 * GROUPS + GROUPS, squares)
    else:
        share = 1 / (count.to(tl.float32) * SIZE)
        variance = tl.maximum(squares * share - (total * share) * (total * share), 0)
        mean = _spread(origin + total * share, GROUPS, SLOTS)
        scale *= _spread(tl.rsqrt(variance + EPS), GROUPS, SLOTS)
        for pixel in range(start, stop, ROWS):
            mask = (pixel + rows < stop) & real
            y = (_read(first, second, pixel + rows, channels, mask, C, FIRST_C) - mean) * scale + shift
            if SILU:
                y *= tl.sigmoid(y)
            tl.store(out + (pixel + rows) * C + channels, y, mask)


@dataclass(frozen=True)
class GroupNorm:
    gpu: Gpu
    groups: int  # Per program.
    chunks: int  # Per image. More than one takes two launches.
    elements: int  # Per iteration.
    warps: int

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
        first, width = sources[0].contiguous(), len(weight)
        images, rows, columns, _ = first.shape
        slots = triton.next_power_of_2(width // groups)

        def run(out: Tensor, sums: Tensor | None, weight: Tensor | None, bias: Tensor | None) -> Tensor:
            return launch(
                aitd_group_norm, (groups // self.groups, self.chunks, images), self.warps, 1,
                out=out, first=first, second=sources[1].contiguous() if sources[1:] else None, sums=sums,
                weight=weight, bias=bias, image_pixels=rows * columns, C=width, FIRST_C=first.shape[-1],
                SIZE=width // groups, SLOTS=slots, GROUPS=self.groups, CHUNKS=self.chunks,
                ROWS=max(1, self.elements // (self.groups * slots)),
                EPS=eps, SILU=silu, HOPPER=self.gpu.hopper,
            )  # fmt: skip

        sums = None
        if self.chunks > 1:
            sums = run(
                first.new_empty(images * groups * self.chunks * 2, dtype=torch.float32), None, None, None
            )
        return run(first.new_empty(images, rows, columns, width), sums, weight, bias)


def candidates(
    gpu: Gpu, sources: Sequence[Tensor], weight: Tensor, groups: int, **_: Any
) -> Iterator[GroupNorm]:
    if len(sources) > 2:
        return
    images, rows, columns, _width = sources[0].shape
    slots = triton.next_power_of_2(len(weight) // groups)
    group_elements = triton.next_power_of_2(rows * columns) * slots
    if group_elements <= 1 << 16:
        for elements, warps in ((4096, 8), (8192, 16), (16384, 16)):
            yield GroupNorm(gpu, 1, 1, min(elements, group_elements), warps)
    for row_slots, waves, elements, warps in (
        (64, 2, 8192, 8),
        (64, 4, 4096, 4),
        (128, 2, 8192, 8),
        (128, 4, 4096, 8),
        (128, 8, 2048, 4),
    ):
        together = min(max(1, row_slots // slots), groups & -groups)
        wanted = ceil_div(waves * gpu.processors // 2 + 1, images * groups // together)
        chunks = max(2, min(triton.next_power_of_2(wanted), 256))
        yield GroupNorm(
            gpu, together, chunks, max(512, min(elements, group_elements * together // chunks)), warps
        )
