"""The CUTLASS tile for each convolution: the fastest on this GPU that gives the right answer.

AITemplate's profilers time convolutions at the largest size only, in programs of their own. Here the
very objects that a module will link are timed at the native size, so nothing is compiled twice.
"""

import ctypes
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from string import Template
from typing import Any

import torch

from ait_diffusion.compile import cache
from ait_diffusion.compile.backends import Task
from ait_diffusion.compile.backends.aitemplate import kernels
from ait_diffusion.compile.backends.aitemplate.nvcc import Nvcc, progress
from ait_diffusion.compile.gpu_lock import gpu_lock
from ait_diffusion.compile.graph import ops
from ait_diffusion.compile.stock import exact_fp32
from ait_diffusion.runtime import paths
from ait_diffusion.runtime.cuda_graph import capture
from ait_diffusion.runtime.errors import BuildError
from ait_diffusion.runtime.reference import relative_error

LARGE, SMALL = "128x128_32x4", "64x64_64x5"  # Both fit in the shared memory of every supported GPU.
TILES = (LARGE, SMALL, "128x256_64x3", "256x128_32x3", "256x64_32x4", "128x128_64x3", "128x64_64x3")
LAUNCHES = 8  # Each with its own weights, which in a model never come from the cache.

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
class Problem:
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


def guess(problem: Problem) -> str:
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
            tensors=", ".join(f"tensors[{number}]" for number in range(4 + has_residual)),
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


def _milliseconds(run: Callable[[], object]) -> float:
    graph, _ = capture(run)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(5)]
    for event in events:
        graph.replay()
        event.record()
    events[-1].synchronize()
    return min(before.elapsed_time(after) for before, after in pairwise(events))


def fastest(problem: Problem, purpose: str, probes: Mapping[str, Any]) -> str:
    """Time each tile of `probes` on the current stream."""

    def draw(*size: int) -> torch.Tensor:
        return torch.randn(size, device="cuda", dtype=getattr(torch, problem.dtype))

    (batch, height, width), (outputs, rows, columns, inputs) = problem.pixels, problem.weight
    x, bias = draw(*problem.pixels, inputs), draw(outputs)
    weights = draw(LAUNCHES, *problem.weight).div_(math.sqrt(rows * columns * inputs))
    with exact_fp32():
        expected = ops.conv(x.float(), weights[0].float(), bias.float(), problem.stride, problem.padding)
    y, residual = draw(*expected.shape), draw(*expected.shape)
    expected = expected + residual if problem.has_residual else expected
    sizes = (ctypes.c_int64 * 10)(batch, outputs, inputs, rows, columns, height, width)
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)

    def launch(probe: Any, weight: torch.Tensor) -> bytes | None:
        tensors = (ctypes.c_void_p * 5)(*(tensor.data_ptr() for tensor in (x, weight, y, bias, residual)))
        return probe(tensors, sizes, problem.stride, problem.padding, stream)

    times, failures = {}, []
    for tile, probe in probes.items():
        y.zero_()
        if refusal := launch(probe, weights[0]):
            failures.append(f"{tile}: {refusal.decode(errors='replace')}")
        elif not (error := relative_error(y, expected)) <= torch.finfo(y.dtype).eps:
            failures.append(f"{tile}: its relative error is {error:.1e}")
        else:
            times[tile] = _milliseconds(lambda probe=probe: [launch(probe, weight) for weight in weights])  # type: ignore[misc]
    print(problem, {tile: f"{1000 * time / LAUNCHES:.1f} us" for tile, time in times.items()}, *failures)
    if not times:
        raise no_kernel(purpose, failures)
    return min(times, key=times.__getitem__)


def no_kernel(purpose: str, failures: list[str]) -> BuildError:
    return BuildError(
        f"the profiler found no kernel for {purpose}\n  {failures[0]}",
        cause=f"all {len(failures)} of CUTLASS's candidates failed on this GPU",
        fix="check with `ait-diffusion doctor` that the driver is as new as nvcc, or use --backend inductor",
    )


def choose_tiles(problems: Mapping[Problem, str], task: Task, nvcc: Nvcc) -> dict[Problem, str]:
    """A tile for each problem, which maps to the op that it is for. Profiles are kept in the cache."""
    if not task.target.has_device:
        return {problem: guess(problem) for problem in problems}
    device = task.target.device
    folder = (
        paths.cache()
        / "aitemplate/profiles"
        / cache.make_key(torch.cuda.get_device_name(device), nvcc.key, TILES)
    )
    files = {problem: folder / cache.make_key(problem) for problem in problems}
    tiles = {problem: file.read_text(errors="replace") for problem, file in files.items() if file.exists()}
    if missing := [problem for problem in problems if tiles.get(problem) not in TILES]:
        probes = _build_probes({problem.form for problem in missing}, nvcc, task.scratch)
        with gpu_lock(device), torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream(device)):
            for number, problem in enumerate(missing):
                task.report(progress("profiling", number, len(missing)))
                candidates = {tile: probes[problem.form, tile] for tile in TILES}
                tiles[problem] = fastest(problem, problems[problem], candidates)
                cache.write_atomically(files[problem], tiles[problem].encode())
    return tiles
