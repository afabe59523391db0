"""LayerNorm, a few whole rows to a program."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ait_diffusion.compile.kernels.launch import GpuSpec, ceil_div, launch, pdl_wait

# Elements per program, num_warps
BLOCKS = ((2048, 4), (2048, 1), (4096, 2), (8192, 4))


@triton.jit(do_not_specialize=["M"])
def aitd_layer_norm(
    out_ptr, x_ptr,  # [M, C]
    weight_ptr, bias_ptr,  # [C] or None
    M,
    C: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_C: tl.constexpr, EPS: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    offs_m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    offs_c = tl.arange(0, BLOCK_C)[None, :]
    mask = (offs_m < M) & (offs_c < C)
    pdl_wait(USE_PDL)
    x = tl.load(x_ptr + offs_m * C + offs_c, mask=mask, other=0).to(tl.float32)
    mean = tl.sum(x, 1, keep_dims=True) / C
    centered = tl.where(mask, x - mean, 0)
    variance = tl.sum(centered * centered, 1, keep_dims=True) / C
    y = centered * tl.rsqrt(variance + EPS)
    if weight_ptr is not None:
        y *= tl.load(weight_ptr + offs_c, mask=offs_c < C).to(tl.float32)
    if bias_ptr is not None:
        y += tl.load(bias_ptr + offs_c, mask=offs_c < C).to(tl.float32)
    tl.store(out_ptr + offs_m * C + offs_c, y, mask=mask)


@dataclass(frozen=True)
class LayerNormConfig:
    gpu: GpuSpec
    block_m: int
    num_warps: int

    kind = "triton"

    def __call__(
        self, x: Tensor, eps: float, weight: Tensor | None = None, bias: Tensor | None = None
    ) -> Tensor:
        m, channels = math.prod(x.shape[:-1]), x.shape[-1]
        return launch(
            aitd_layer_norm, (ceil_div(m, self.block_m),), num_warps=self.num_warps,
            out_ptr=x.new_empty(x.shape), x_ptr=x.contiguous(), weight_ptr=weight, bias_ptr=bias,
            M=m, C=channels, BLOCK_M=self.block_m, BLOCK_C=triton.next_power_of_2(channels),
            EPS=eps, USE_PDL=self.gpu.has_pdl,
        )  # fmt: skip


def candidates(gpu: GpuSpec, x: Tensor, **_: Any) -> Iterator[LayerNormConfig]:
    for elements, num_warps in BLOCKS:
        yield LayerNormConfig(gpu, max(1, elements // triton.next_power_of_2(x.shape[-1])), num_warps)
