"""`linear`, `conv` and `upsample_conv` as one implicit GEMM: its launch, and the configurations to tune."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from ait_diffusion.compile.graph.ops import upsampled_size
from ait_diffusion.compile.kernels import gemm_kernel
from ait_diffusion.compile.kernels.launch import GpuSpec, ceil_div, launch
from ait_diffusion.compile.kernels.tma import TmaTensor

ACTIVATIONS = {
    None: gemm_kernel.NO_ACTIVATION.value,
    "silu": gemm_kernel.SILU.value,
    "gelu": gemm_kernel.GELU.value,
    "quick_gelu": gemm_kernel.QUICK_GELU.value,
    "geglu": gemm_kernel.GEGLU.value,
}
SKIPS = ("skip0", "skip1")  # The kernel's names for an op's `extras`.
LINEAR_RANK, CONV_RANK, UPSAMPLE_RANK = 2, 4, 6  # A weight's rank tells which op it is for.
RESERVED_SHARED_MEMORY = 8192  # For the barriers and the epilogue's transposition.
REDUCE_BLOCK_M, REDUCE_BLOCK_N = 8, 128

# block_m, block_n, block_n_tail, block_k, num_warps, num_stages
TILES = (
    (128, 128, 32, 64, 8, 5),
    (128, 128, 32, 64, 8, 3),
    (128, 128, 32, 64, 4, 3),
    (256, 128, 32, 64, 8, 4),
    (128, 256, 0, 64, 8, 4),
    (256, 128, 0, 64, 8, 4),
    (128, 128, 0, 64, 8, 5),
    (128, 128, 0, 64, 4, 3),
    (128, 128, 0, 64, 8, 3),
    (128, 64, 16, 64, 8, 6),
    (128, 64, 0, 64, 4, 4),
    (64, 128, 32, 64, 4, 4),
    (64, 128, 0, 64, 4, 4),
    (64, 64, 16, 128, 4, 5),
    (64, 64, 0, 128, 4, 3),
    (64, 64, 0, 64, 4, 4),
    (64, 32, 0, 128, 4, 4),
)
GEGLU_TILES = (
    (128, 128, 128, 64, 8, 4),
    (128, 64, 64, 64, 8, 3),
    (128, 64, 64, 64, 4, 3),
    (128, 64, 64, 32, 4, 4),
    (64, 64, 64, 64, 4, 3),
    (64, 128, 128, 32, 4, 4),
    (128, 32, 32, 64, 4, 3),
    (64, 32, 32, 128, 4, 3),
)
NARROW_TILES = ((128, 16, 0, 64, 4, 4), (64, 16, 0, 64, 4, 6), (256, 16, 0, 64, 4, 3))


@dataclass(frozen=True)
class GemmConfig:
    gpu: GpuSpec
    tile: tuple[int, int, int]  # Images, rows and columns, whose product is BLOCK_M.
    block_n: int
    block_n_tail: int
    block_k: int
    num_warps: int
    num_stages: int
    split_k: int = 1  # At the tuned shape. Larger shapes fill the GPU with fewer splits.
    tma_epilogue: bool = False  # Load the residual and store the output through TMA too.

    kind = "triton"

    def __call__(self, x: Tensor, weight: Tensor, **args: Any) -> Tensor:
        for name in ("stride", "padding"):  # `candidates` admits only stride 1 with "same" padding.
            args.pop(name, None)
        if weight.ndim == UPSAMPLE_RANK:
            out_size = upsampled_size(x, args.pop("like", None))
            return self._run(x, weight, kernel_size=2, phases=len(weight), out_size=out_size, **args)
        if weight.ndim == CONV_RANK:
            return self._run(x, weight, kernel_size=weight.shape[1], phases=1, out_size=x.shape[1:3], **args)
        # A linear layer is a 1x1 convolution of one row of M pixels.
        m = math.prod(x.shape[:-1])
        args["extras"] = [extra.reshape(1, 1, m, extra.shape[-1]) for extra in args.get("extras", ())]
        row = x.reshape(1, 1, m, x.shape[-1])
        out = self._run(row, weight, kernel_size=1, phases=1, out_size=(1, m), **args)
        return out.view(*x.shape[:-1], out.shape[-1])

    def num_tiles(self, pixels: Sequence[Any], weight_rows: int) -> Any:
        tiles_m = math.prod(map(ceil_div, pixels, self.tile))
        return tiles_m * ceil_div(weight_rows, self.block_n + self.block_n_tail)

    def _run(
        self,
        x: Tensor,
        weight: Tensor,
        *,
        kernel_size: int,
        phases: int,
        out_size: Sequence[Any],
        bias: Tensor | None = None,
        activation: str | None = None,
        channel_bias: Tensor | None = None,
        extras: Sequence[Tensor] = (),
        extra_weights: Sequence[Tensor] = (),
        residual: Tensor | None = None,
    ) -> Tensor:
        batch, height, width, channels = x.shape
        out_height, out_width = out_size
        weight = weight.view(-1, kernel_size * kernel_size * channels)
        rows_per_phase = len(weight) // phases**2
        n = rows_per_phase // 2 if activation == "geglu" else rows_per_phase
        out = x.new_empty(batch, out_height, out_width, n)
        tiles_per_phase = self.num_tiles(x.shape[:3], rows_per_phase)
        num_phases = 1 if phases == 1 else (2 + out_height % 2) * (2 + out_width % 2)
        common = {
            "N": n,
            "num_tiles": tiles_per_phase * min(phases, 2) ** 2,  # An edge phase has next to no work.
            "SPLIT_K": self.split_k,
            "NUM_SMS": self.gpu.num_sms,
            "USE_PDL": self.gpu.has_pdl,
        }
        operands = self._operands(x, weight, extras, extra_weights)

        def gemm(epilogue: dict[str, Any]) -> Tensor:
            return launch(
                gemm_kernel.aitd_implicit_gemm, (tiles_per_phase, self.split_k, num_phases),
                num_warps=self.num_warps, num_stages=self.num_stages,
                **self._with_tails(epilogue), **operands, **common,
                B=batch, H=height, W=width, out_height=out_height, out_width=out_width,
                KERNEL_SIZE=kernel_size, PHASES=phases,
                TILE_B=self.tile[0], TILE_H=self.tile[1], TILE_W=self.tile[2],
                BLOCK_N=self.block_n, BLOCK_N_TAIL=self.block_n_tail, BLOCK_K=self.block_k,
                USE_TMA=self.gpu.has_tma, TMA_EPILOGUE=self.tma_epilogue,
            )  # fmt: skip

        epilogue = _epilogue(out, bias, channel_bias, residual, activation)
        if self.split_k == 1:
            return gemm(epilogue)
        # At run time there is either one split, or at most one tile of one split for each SM.
        tile_elements = math.prod(self.tile) * (self.block_n + self.block_n_tail)
        partials = x.new_empty(out.numel() + self.gpu.num_sms * tile_elements, dtype=torch.float32)
        m = batch * out_height * out_width
        return launch(
            gemm_kernel.aitd_split_k_reduce, (ceil_div(m, REDUCE_BLOCK_M), ceil_div(n, REDUCE_BLOCK_N)),
            num_warps=4, **epilogue, **common, partials_ptr=gemm(_epilogue(partials)),
            M=m, pixels_per_image=out_height * out_width, BLOCK_M=REDUCE_BLOCK_M, BLOCK_N=REDUCE_BLOCK_N,
        )  # fmt: skip

    def _operands(
        self, x: Tensor, weight: Tensor, extras: Sequence[Tensor], extra_weights: Sequence[Tensor]
    ) -> dict[str, Any]:
        def operand(tensor: Tensor | None, *box: int) -> TmaTensor | Tensor | None:
            if tensor is None or 0 in box:
                return None
            return TmaTensor(tensor.contiguous(), box) if self.gpu.has_tma else tensor.contiguous()

        args = {
            "x_ptr": operand(x, *self.tile, self.block_k),
            "weight_ptr": operand(weight, self.block_n, self.block_k),
            "weight_tail_ptr": operand(weight, self.block_n_tail, self.block_k),
            "C": x.shape[-1],
        }
        for name, skip, skip_weight in zip_longest(SKIPS, extras, extra_weights):
            args[f"{name}_ptr"] = operand(skip, *self.tile, self.block_k)
            args[f"{name}_weight_ptr"] = operand(skip_weight, self.block_n, self.block_k)
            args[f"{name}_weight_tail_ptr"] = operand(skip_weight, self.block_n_tail, self.block_k)
            args[f"{name}_C"] = 0 if skip is None else skip.shape[-1]
        return args

    def _with_tails(self, epilogue: dict[str, Any]) -> dict[str, Any]:
        """With a TMA epilogue, the output and the residual need a descriptor for each accumulator."""
        args = epilogue | {"out_tail_ptr": None, "residual_tail_ptr": None}
        if not self.tma_epilogue:
            return args
        stores_tail = self.block_n_tail > 0 and epilogue["ACTIVATION"] != ACTIVATIONS["geglu"]
        for name in ("out", "residual"):
            if (tensor := epilogue[f"{name}_ptr"]) is not None:
                tensor = tensor.view(epilogue["out_ptr"].shape)
                args[f"{name}_ptr"] = TmaTensor(tensor, (*self.tile, self.block_n))
                if stores_tail:
                    args[f"{name}_tail_ptr"] = TmaTensor(tensor, (*self.tile, self.block_n_tail))
        return args


def _epilogue(
    out: Tensor,
    bias: Tensor | None = None,
    channel_bias: Tensor | None = None,
    residual: Tensor | None = None,
    activation: str | None = None,
) -> dict[str, Any]:
    """The arguments that both kernels take for their epilogue."""
    return {
        "out_ptr": out,
        "bias_ptr": bias,
        "channel_bias_ptr": channel_bias,
        "channel_bias_stride": 0 if channel_bias is None else channel_bias.stride(0),
        "residual_ptr": None if residual is None else residual.contiguous(),
        "ACTIVATION": ACTIVATIONS[activation],
    }


def _conv_tile(block_m: int, batch: int, height: int) -> tuple[int, int, int]:
    """Tiles 8 pixels wide waste little at any size. Small images go several to a tile."""
    if block_m >= 256 and height >= 32:
        return (1, 16, 16)
    max_rows = height // 2 if batch > 1 else height
    rows = block_m // 8
    while rows > max(8, max_rows):
        rows //= 2
    return (block_m // 8 // rows, rows, 8)


def _is_supported(x: Tensor, weight: Tensor, args: dict[str, Any]) -> bool:
    extras = args.get("extras", ())
    if weight.ndim == CONV_RANK:
        has_same_padding = weight.shape[1] == weight.shape[2] == 2 * args["padding"] + 1
        if args["stride"] != 1 or not has_same_padding:
            return False
    is_aligned = all(source.shape[-1] % 8 == 0 for source in (x, *extras))  # TMA needs 16-byte strides.
    return is_aligned and len(extras) <= len(SKIPS) and args.get("activation") in ACTIVATIONS


def candidates(gpu: GpuSpec, x: Tensor, weight: Tensor, **args: Any) -> Iterator[GemmConfig]:
    """The configurations worth timing at these shapes."""
    if not _is_supported(x, weight, args):
        return
    is_linear, is_geglu = weight.ndim == LINEAR_RANK, args.get("activation") == "geglu"
    num_phases, weight_rows = (4, weight.shape[2]) if weight.ndim == UPSAMPLE_RANK else (1, len(weight))
    pixels = (1, 1, math.prod(x.shape[:-1])) if is_linear else x.shape[:3]
    kernel_size = 1 if is_linear else weight.shape[-2]
    k = kernel_size**2 * x.shape[-1] + sum(extra.shape[-1] for extra in args.get("extras", ()))
    tiles: Sequence[tuple[int, ...]] = TILES
    if is_geglu:
        tiles = GEGLU_TILES
    elif weight_rows <= 16:
        tiles = NARROW_TILES

    for block_m, block_n, block_n_tail, block_k, num_warps, max_stages in tiles:
        stage_bytes = (block_m + block_n + block_n_tail) * block_k * x.element_size()
        num_stages = min(max_stages, (gpu.shared_memory - RESERVED_SHARED_MEMORY) // stage_bytes)
        if num_stages < 2:
            continue
        tile = (1, 1, block_m) if is_linear else _conv_tile(block_m, *pixels[:2])
        config = GemmConfig(gpu, tile, block_n, block_n_tail, block_k, num_warps, num_stages)
        yield config
        if gpu.has_tma and num_phases == 1 and weight_rows % 8 == 0:
            yield replace(config, tma_epilogue=True)
        sms_per_tile = gpu.num_sms // (config.num_tiles(pixels, weight_rows) * num_phases)
        split_k = min(sms_per_tile, k // 256, 16)
        if split_k > 1 and not is_geglu:
            yield replace(config, split_k=split_k)
