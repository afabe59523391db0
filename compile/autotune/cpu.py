"""For each heavy op, the GEMM library and the convolution algorithm that are fastest on this processor."""

import math
import timeit
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ait_diffusion.compile import cache
from ait_diffusion.compile.autotune.choices import ChoiceCache
from ait_diffusion.compile.graph import ops
from ait_diffusion.compile.graph.signatures import OpSignature
from ait_diffusion.compile.internals import aten
from ait_diffusion.compile.kernels.cpu import winograd
from ait_diffusion.compile.kernels.cpu.group_norm import moments_by_rows
from ait_diffusion.compile.kernels.cpu.im2col import im2col
from ait_diffusion.runtime.device import host

HEAVY_OPS = ("linear", "conv")
GEMMS: dict[str, Callable[..., Tensor]] = {"onednn": aten.onednn_linear, "blas": F.linear}
MIN_CHANNELS = 128  # A narrower op is a small share of any call, and is not tuned.
MAX_PIXELS, MAX_ROWS = 128 * 128, 1024  # Of a timed convolution and GEMM. More would only take longer.
ROUNDS = 3
# A candidate that is this much faster than every other needs no more rounds, unless the times are so short
# that a first call's set-up could be the reason.
CLEAR_LEAD, MIN_SECONDS = 2.0, 0.1
# PyTorch would run Winograd's transforms unfused, so each is timed as this many copies of its tiles.
TRANSFORM_COPIES = 2.5
BAND_BYTES, MAX_BANDS = 400 << 20, 4  # Each band is compiled separately, which lengthens the build.

Timings = Mapping[str, Callable[[], float]]  # By candidate: a function that times it once.


def is_tuned(dtype: torch.dtype) -> bool:
    """PyTorch itself hands bf16 to oneDNN, and Winograd's transforms would lose too many of its digits."""
    return dtype == torch.float32 and torch.backends.mkldnn.is_available()


@dataclass(frozen=True)
class CpuKernel:
    """An op, made of the named primitives."""

    op: str
    gemm: str = "onednn"
    convolution: str = "direct"
    bands: int = 1  # Of Winograd.

    @property
    def kind(self) -> str:
        return self.gemm if self.op == "linear" else self.convolution

    def __call__(self, **args: Any) -> Tensor:
        return ops.OPS[self.op](**args, via=ops.Primitives(GEMMS[self.gemm], self.convolve, moments_by_rows))

    def convolve(self, *args: Any) -> Tensor:
        if self.convolution == "im2col":
            return im2col(GEMMS[self.gemm], *args)
        if self.convolution == "winograd":
            return winograd.winograd(self.bands, *args)
        return ops.convolve(*args)


class CpuTuner:
    """Choices are kept on disk, by processor, thread count, shape and versions."""

    def __init__(self) -> None:
        source = cache.source_digest("kernels/cpu/*.py", "autotune/cpu.py")
        self._tuned = ChoiceCache(host.cpu_name(), torch.get_num_threads(), str(torch.__version__), source)

    def choose(self, signature: OpSignature) -> CpuKernel:
        """`signature` is of one of `HEAVY_OPS`."""
        op, args = signature.op, signature.args
        weight = args["weight"].shape
        if not is_tuned(signature.out.dtype):
            return CpuKernel(op, "blas")
        if min(weight[0], weight[-1]) < MIN_CHANNELS:
            return CpuKernel(op)
        if op == "linear":
            return CpuKernel(op, self._gemm(args["x"].shape, weight))
        batch, height, width, channels = args["x"].shape
        x = batch, min(height, max(MAX_PIXELS // (batch * width), winograd.OUT)), width, channels
        gemm = self._gemm(x, (weight[0], channels))
        if args.get("stride", 1) != 1:
            return CpuKernel(op, gemm)
        problem = x, weight, args.get("padding", 0), gemm
        tiles = batch * winograd.tile_count(height) * winograd.tile_count(width)
        transformed_bytes = 4 * tiles * winograd.POSITIONS * (channels + weight[0])
        bands = min(math.ceil(transformed_bytes / BAND_BYTES), MAX_BANDS)
        return CpuKernel(op, gemm, self._fastest(problem, _convolution_timings), bands)

    def _gemm(self, x: tuple[int, ...], weight: tuple[int, ...]) -> str:
        return self._fastest((min(math.prod(x[:-1]), MAX_ROWS), *weight), _gemm_timings)

    def _fastest(self, problem: tuple[Any, ...], make_timings: Callable[..., Timings]) -> str:
        if winner := self._tuned.get(problem, [*GEMMS, "direct", "im2col", "winograd"]):
            return winner
        if len(timings := make_timings(*problem)) == 1:
            return next(iter(timings))
        seconds = _race(timings)
        print(f"timed {problem}:", ", ".join(f"{name} {1e3 * x:.1f} ms" for name, x in seconds.items()))
        self._tuned.put(problem, winner := min(seconds, key=seconds.__getitem__))
        return winner


def _race(timings: Timings) -> dict[str, float]:
    """Each candidate's best time, on half of the cores, because other modules are compiling meanwhile."""
    seconds, threads = dict.fromkeys(timings, math.inf), torch.get_num_threads()
    torch.set_num_threads(max(threads // 2, 1))
    try:
        for _ in range(ROUNDS):
            # In turns, so that a busy moment of the host costs every candidate alike.
            seconds = {name: min(seconds[name], time()) for name, time in timings.items()}
            best, second = sorted(seconds.values())[:2]
            if second > CLEAR_LEAD * best > MIN_SECONDS:
                break
    finally:
        torch.set_num_threads(threads)
    return seconds


def _timing(function: Callable[..., object], *args: Any) -> Callable[[], float]:
    return partial(timeit.timeit, partial(function, *args), number=1)


def _gemm_timings(rows: int, outputs: int, inputs: int) -> Timings:
    x, weight = torch.ones(rows, inputs), torch.ones(outputs, inputs)
    return {name: _timing(gemm, x, weight, None) for name, gemm in GEMMS.items()}


def _convolution_timings(
    shape: tuple[int, ...], filters: tuple[int, ...], padding: int, gemm: str
) -> Timings:
    x, weight = torch.ones(shape), torch.ones(filters)
    (batch, height, width, channels), outputs = shape, filters[0]
    # The other two each copy something at every call, which pays only where that is the smaller operand.
    names = ["direct", "im2col"] if batch * height * width <= 2 * outputs else ["direct"]
    timings = {
        name: _timing(CpuKernel("conv", gemm, name).convolve, x, weight, None, 1, padding) for name in names
    }
    if filters[1:3] == (3, 3) and padding == 1 and batch * height * width > outputs:
        grid = batch, winograd.tile_count(height), winograd.tile_count(width)
        tiles, products = (torch.ones(*grid, winograd.POSITIONS * size) for size in (channels, outputs))
        transformed = torch.ones(winograd.POSITIONS * outputs, channels)
        multiply = _timing(winograd.multiply, tiles, transformed)
        copies = [_timing(each.clone) for each in (tiles, products, transformed)]
        timings["winograd"] = lambda: multiply() + TRANSFORM_COPIES * sum(copy() for copy in copies)
    return timings
