"""The CUTLASS tile for each convolution: the fastest on this GPU that gives the right answer.

AITemplate's profilers time convolutions at the largest size only, in programs of their own. Here the
very objects that a module will link are timed at the native size, so nothing is compiled twice.
"""

import ctypes
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from string import Template
from typing import Any

import torch
from torch import Tensor

from ait_diffusion.compile.autotune.choices import ChoiceCache
from ait_diffusion.compile.autotune.timer import GraphTimer
from ait_diffusion.compile.autotune.trial import Trial
from ait_diffusion.compile.backends.aitemplate import kernels
from ait_diffusion.compile.backends.aitemplate.nvcc import Nvcc, progress
from ait_diffusion.compile.backends.base import CompileTask
from ait_diffusion.compile.graph.signatures import OpSignature, TensorMeta
from ait_diffusion.compile.orchestration.device_lock import device_lock
from ait_diffusion.runtime.errors import BuildError

LARGE, SMALL = "128x128_32x4", "64x64_64x5"  # Both fit in the shared memory of every supported GPU.
TILES = (LARGE, SMALL, "128x256_64x3", "256x128_32x3", "256x64_32x4", "128x128_64x3", "128x64_64x3")

_PROBE = Template("""
$declaration
extern "C" __attribute__((visibility("default")))
const char* probe_$name(void** tensors, int64_t* d, int stride, int padding, cudaStream_t stream) {
  static std::string message;
  try {
    $name($tensors, nullptr, d, d + 1, d + 2, d + 3, d + 4, d + 5, d + 6, d + 7, d + 8, d + 9,
          stride, 1, padding, stride, 1, padding, stream);
    return nullptr;
  } catch (const std::exception& error) {
    cudaGetLastError();
    return (message = error.what()).c_str();
  }
}
""")


@dataclass(frozen=True)
class ConvProblem:
    """A convolution at the size that it is tuned for."""

    pixels: tuple[int, ...]  # Batch, height and width of the input.
    weight: tuple[int, ...]
    stride: int
    padding: int
    has_residual: bool
    dtype: str

    @property
    def form(self) -> tuple[bool, str]:
        """Problems of one form share their kernels."""
        return self.has_residual, self.dtype

    @property
    def signature(self) -> OpSignature:
        def meta(*shape: int) -> TensorMeta:
            return TensorMeta(shape, shape[-1], getattr(torch, self.dtype))

        (batch, *sides), (out_channels, *kernel_size, in_channels) = self.pixels, self.weight
        out_sides = [
            (side + 2 * self.padding - size) // self.stride + 1
            for side, size in zip(sides, kernel_size, strict=True)
        ]
        out = meta(batch, *out_sides, out_channels)
        args = {
            "x": meta(*self.pixels, in_channels),
            "weight": meta(*self.weight),
            "bias": meta(out_channels),
        }
        residual = out if self.has_residual else None
        return OpSignature(
            "conv", args | {"stride": self.stride, "padding": self.padding, "residual": residual}, out
        )


def guess(problem: ConvProblem) -> str:
    """Without a GPU: large tiles where there are enough of them to occupy one."""
    outputs = math.prod(problem.pixels) // problem.stride**2 * problem.weight[0]
    return LARGE if outputs >= 100 * 128 * 128 and problem.weight[0] > 64 else SMALL


def _build_probes(forms: Iterable[tuple[bool, str]], nvcc: Nvcc, folder: Path) -> dict[Any, Any]:
    candidates = {(form, tile): kernels.conv(*form, tile) for form in forms for tile in TILES}
    objects = nvcc.compile(dict.fromkeys(candidates.values(), "profiling convolutions"))
    source = "#include <cstdint>\n#include <stdexcept>\n#include <cuda_runtime.h>\n" + "".join(
        _PROBE.substitute(
            name=kernel.name,
            declaration=kernel.declaration,
            tensors=", ".join(f"tensors[{number}]" for number in range(5 if has_residual else 4)),
        )
        for ((has_residual, _), _), kernel in candidates.items()
    )
    (folder / "probes.cpp").write_text(source)
    nvcc.link([folder / "probes.cpp", *objects], folder / "probes.so")
    library = ctypes.CDLL(str(folder / "probes.so"))
    probes = {key: library[f"probe_{kernel.name}"] for key, kernel in candidates.items()}
    for probe in probes.values():
        probe.restype = ctypes.c_char_p
    return probes


class _LaunchRefused(Exception):
    """CUTLASS cannot run a tile on this problem or this GPU."""


def _launch(
    probe: Any,
    out_shape: tuple[int, ...],
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    stride: int,
    padding: int,
    residual: Tensor | None,
) -> Tensor:
    out = x.new_empty(out_shape)
    (batch, height, width, in_channels), (out_channels, rows, columns, _) = x.shape, weight.shape
    tensors = [tensor.data_ptr() for tensor in (x, weight, out, bias, residual) if tensor is not None]
    sizes = (ctypes.c_int64 * 10)(batch, out_channels, in_channels, rows, columns, height, width)
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    if refusal := probe((ctypes.c_void_p * 5)(*tensors), sizes, stride, padding, stream):
        raise _LaunchRefused(refusal.decode(errors="replace"))
    return out


def fastest(problem: ConvProblem, purpose: str, probes: Mapping[str, Any], timer: GraphTimer) -> str:
    """Time each tile of `probes` on the current stream."""
    signature = problem.signature
    trial, times, failures = Trial(signature, "cuda"), {}, []
    for tile, probe in probes.items():
        candidate = partial(_launch, probe, signature.out.shape)
        try:
            if trial.matches(candidate):
                times[tile] = trial.seconds(candidate, timer)
            else:
                failures.append(f"{tile}: it does not match the reference")
        except _LaunchRefused as refusal:
            failures.append(f"{tile}: {refusal}")
    print(problem, {tile: f"{1e6 * seconds:.1f} us" for tile, seconds in times.items()}, *failures)
    if not times:
        raise no_kernel(purpose, failures)
    return min(times, key=times.__getitem__)


def no_kernel(purpose: str, failures: list[str]) -> BuildError:
    return BuildError(
        f"the profiler found no kernel for {purpose}\n  {failures[0]}",
        cause=f"all {len(failures)} of CUTLASS's candidates failed on this GPU",
        fix="check with `ait-diffusion doctor` that the driver is as new as nvcc, or use --backend inductor",
    )


def choose_tiles(
    problems: Mapping[ConvProblem, str], task: CompileTask, nvcc: Nvcc
) -> dict[ConvProblem, str]:
    """A tile for each problem, which maps to the op that it is for. Choices are kept on disk."""
    if not task.target.device_present:
        return {problem: guess(problem) for problem in problems}
    device = task.target.device
    tuned = ChoiceCache(torch.cuda.get_device_name(device), nvcc.key, TILES)
    tiles = {problem: tile for problem in problems if (tile := tuned.get(problem, TILES))}
    if missing := [problem for problem in problems if problem not in tiles]:
        probes = _build_probes({problem.form for problem in missing}, nvcc, task.scratch)
        with device_lock(device), torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream(device)):
            timer = GraphTimer(device, pdl=False)
            for number, problem in enumerate(missing):
                task.report(progress("profiling", number, len(missing)))
                candidates = {tile: probes[problem.form, tile] for tile in TILES}
                tiles[problem] = fastest(problem, problems[problem], candidates, timer)
                tuned.put(problem, tiles[problem])
    return tiles
