"""LayerNorm, a few whole rows to a program."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ait_diffusion.compile.kernels.launch import Gpu, await_inputs, ceil_div, launch


@triton.jit(do_not_specialize=["M"])
def aitd_layer_norm(
    out, x, weight, bias, M,
    C: tl.constexpr, SLOTS: tl.constexpr, ROWS: tl.constexpr, EPS: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    rows, channels = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, SLOTS)[None, :]
    mask = (rows < M) & (channels < C)
    await_inputs(HOPPER)
    y = tl.load(x + rows * C + channels, mask, 0).to(tl.float32)
    y = tl.where(mask, y - tl.sum(y, 1, keep_dims=True) / C, 0)
    y *= tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) / C + EPS)
    if weight is not None:
        y *= tl.load(weight + channels, channels < C).to(tl.float32)
    if bias is not None:
        y += tl.load(bias + channels, channels < C).to(tl.float32)
    tl.store(out + rows * C + channels, y, mask)


@dataclass(frozen=True)
class LayerNorm:
    gpu: Gpu
    rows: int
    warps: int

    kind = "triton"

    def __call__(
        self, x: Tensor, eps: float, weight: Tensor | None = None, bias: Tensor | None = None
    ) -> Tensor:
        out, rows, width = x.new_empty(x.shape), math.prod(x.shape[:-1]), x.shape[-1]
        return launch(
            aitd_layer_norm, (ceil_div(rows, self.rows),), self.warps, 1,
            out=out, x=x.contiguous(), weight=weight, bias=bias, M=rows,
            C=width, SLOTS=triton.next_power_of_2(width), ROWS=self.rows, EPS=eps, HOPPER=self.gpu.hopper,
        )  # fmt: skip


def candidates(gpu: Gpu, x: Tensor, **_: Any) -> Iterator[LayerNorm]:
    for elements, warps in ((2048, 4), (2048, 1), (4096, 2), (8192, 4)):
        yield LayerNorm(gpu, max(1, elements // triton.next_power_of_2(x.shape[-1])), warps)
