"""Matrix products and convolutions with their epilogues: `linear`, `conv` and `upsample_conv`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ait_diffusion.compile.graph.ops import upsampled_size
from ait_diffusion.compile.kernels.launch import Gpu, ceil_div, launch
from ait_diffusion.compile.kernels.product_kernel import aitd_product, aitd_sum_splits
from ait_diffusion.compile.kernels.tiles import Tiled

ACTIVATIONS = {None: 0, "silu": 1, "gelu": 2, "quick_gelu": 3, "geglu": 4}

# Pixels, channels, more channels, depth, warps and pipeline stages.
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
GATED_TILES = (
    (128, 128, 128, 64, 8, 4),
    (128, 64, 64, 64, 8, 3),
    (128, 64, 64, 64, 4, 3),
    (128, 64, 64, 32, 4, 4),
    (64, 64, 64, 64, 4, 3),
    (64, 128, 128, 32, 4, 4),
    (128, 32, 32, 64, 4, 3),
    (64, 32, 32, 128, 4, 3),
)
THIN_TILES = ((128, 16, 0, 64, 4, 4), (64, 16, 0, 64, 4, 6), (256, 16, 0, 64, 4, 3))


@dataclass(frozen=True)
class Product:
    gpu: Gpu
    box: tuple[int, int, int]  # Images, rows and columns of a tile.
    channels: tuple[int, int]
    depth: int
    warps: int
    stages: int
    splits: int = 1  # Of the depth, at the tuned shape. Larger shapes fill the GPU with fewer.

    tiled: bool = False  # Read the residual and write the output through the copy engine.

    kind = "triton"

    def __call__(self, x: Tensor, weight: Tensor, **args: Any) -> Tensor:
        args.pop("stride", None), args.pop("padding", None)
        if weight.ndim == 6:
            return self._run(x, weight, 2, len(weight), upsampled_size(x, args.pop("like", None)), **args)
        if weight.ndim == 4:
            return self._run(x, weight, weight.shape[1], 1, x.shape[1:3], **args)
        rows = math.prod(x.shape[:-1])
        args["extras"] = [extra.reshape(1, 1, rows, extra.shape[-1]) for extra in args.get("extras", ())]
        return self._run(x.reshape(1, 1, rows, x.shape[-1]), weight, 1, 1, (1, rows), x.shape[:-1], **args)

    def tiles(self, pixels: Sequence[Any], width: int) -> Any:
        return math.prod(map(ceil_div, pixels, self.box)) * ceil_div(width, sum(self.channels))

    def _operands(self, prefix: str, x: Tensor | None, weight: Tensor | None) -> dict[str, Any]:
        def tiled(tensor: Tensor | None, *block: int) -> Tiled | Tensor | None:
            if tensor is None or not all(block):
                return None
            return Tiled(tensor.contiguous(), block) if self.gpu.hopper else tensor.contiguous()

        return {
            prefix.rstrip("_") or "x": tiled(x, *self.box, self.depth),
            f"{prefix}weight": tiled(weight, self.channels[0], self.depth),
            f"{prefix}weight2": tiled(weight, self.channels[1], self.depth),
            f"{prefix}C": 0 if x is None else x.shape[-1],
        }

    def _run(
        self,
        x: Tensor,
        weight: Tensor,
        taps: int,
        phases: int,
        size: Sequence[Any],
        shape: Sequence[Any] | None = None,
        *,
        bias: Tensor | None = None,
        activation: str | None = None,
        channel_bias: Tensor | None = None,
        extras: Sequence[Tensor] = (),
        extra_weights: Sequence[Tensor] = (),
        residual: Tensor | None = None,
    ) -> Tensor:
        weight = weight.view(-1, taps * taps * x.shape[-1])
        weight_rows = len(weight) // phases**2
        width = weight_rows // 2 if activation == "geglu" else weight_rows
        out = x.new_empty(x.shape[0], *size, width)
        tiles = self.tiles(x.shape[:3], weight_rows)
        planes = 1 if phases == 1 else (2 + size[0] % 2) * (2 + size[1] % 2)
        epilogue = {
            "out": out,
            "bias": bias,
            "channel_bias": channel_bias,
            "residual": None if residual is None else residual.contiguous(),
            "N": width,
            "bias_stride": 0 if channel_bias is None else channel_bias.stride(0),
            "ACTIVATION": ACTIVATIONS[activation],
            "tiles": tiles * min(phases, 2) ** 2,
            "SPLITS": self.splits,
            "PROCESSORS": self.gpu.processors,
            "HOPPER": self.gpu.hopper,
        }
        first = epilogue
        if self.splits > 1:
            # Either there is one part, or there is at most one tile of one part for each processor.
            most = out.numel() + self.gpu.processors * math.prod(self.box) * sum(self.channels)
            parts = x.new_empty(most, dtype=torch.float32)
            first = epilogue | dict.fromkeys(("bias", "channel_bias", "residual"))
            first |= {"out": parts, "bias_stride": 0, "ACTIVATION": 0}
        operands = self._operands("", x, weight) | {"out2": None, "residual2": None, "TILED_OUT": self.tiled}
        if self.tiled:
            first = dict(first)
            for name in ("out", "residual"):
                if (tensor := first[name]) is not None:
                    tensor = tensor.view(*x.shape[:3], width)
                    first[name] = Tiled(tensor, (*self.box, self.channels[0]))
                    if self.channels[1] and activation != "geglu":
                        operands[name + "2"] = Tiled(tensor, (*self.box, self.channels[1]))
        for number, prefix in enumerate(("first_", "second_")):
            pair = (extras[number], extra_weights[number]) if number < len(extras) else (None, None)
            operands |= self._operands(prefix, *pair)
        out = launch(
            aitd_product, (tiles, self.splits, planes), self.warps, self.stages, **first, **operands,
            B=x.shape[0], H=x.shape[1], W=x.shape[2], out_height=size[0], out_width=size[1],
            TAPS=taps, PHASES=phases, TB=self.box[0], TH=self.box[1], TW=self.box[2],
            BN=self.channels[0], BN2=self.channels[1], BK=self.depth,
        )  # fmt: skip
        if self.splits > 1:
            rows = x.shape[0] * size[0] * size[1]
            out = launch(
                aitd_sum_splits, (ceil_div(rows, 8), ceil_div(width, 128)), 4, 1, **epilogue, parts=out,
                M=rows, image_pixels=size[0] * size[1], BM=8, BN=128,
            )  # fmt: skip
        return out if shape is None else out.view(*shape, width)


def _box(pixels: int, images: int, height: int) -> tuple[int, int, int]:
    """Boxes 8 pixels wide waste little at any size. Small images go several to a box."""
    rows = pixels // 8
    while rows > 8 and rows * (2 if images > 1 else 1) > height:
        rows //= 2
    return (pixels // 8 // rows, rows, 8) if pixels < 256 or height < 32 else (1, 16, 16)


def candidates(gpu: Gpu, x: Tensor, weight: Tensor, **args: Any) -> Iterator[Product]:
    """The configurations worth timing at these shapes."""
    sources = [x, *args.get("extras", ())]
    taps = weight.shape[-2] if weight.ndim > 2 else 1
    is_same_size = weight.ndim != 4 or (args["stride"], 2 * args["padding"] + 1, taps) == (
        1,
        taps,
        weight.shape[1],
    )
    # The copy engine wants rows that start at multiples of 16 bytes.
    if not is_same_size or len(sources) > 3 or any(source.shape[-1] % 8 for source in sources):
        return
    if (activation := args.get("activation")) not in ACTIVATIONS:
        return
    planes, width = (4, weight.shape[2]) if weight.ndim == 6 else (1, len(weight))
    pixels = x.shape[:3] if weight.ndim > 2 else (1, 1, math.prod(x.shape[:-1]))
    depth = taps * taps * x.shape[-1] + sum(source.shape[-1] for source in sources[1:])
    tiles = GATED_TILES if activation == "geglu" else THIN_TILES if width <= 16 else TILES
    for rows, first, second, step, warps, stages in tiles:
        # Leave room for the barriers and the epilogue's transposition.
        stages = min(
            stages, (gpu.shared_memory - 8192) // ((rows + first + second) * step * x.element_size())
        )
        box = _box(rows, *pixels[:2]) if weight.ndim > 2 else (1, 1, rows)
        if stages < 2:
            continue
        config = Product(gpu, box, (first, second), step, warps, stages)
        yield config
        if gpu.hopper and planes == 1 and width % 8 == 0:
            yield replace(config, tiled=True)
        most = min(gpu.processors // (config.tiles(pixels, width) * planes), depth // 256, 16)
        if most > 1 and activation != "geglu":
            yield replace(config, splits=most)
