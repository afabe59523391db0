"""One candidate at one call site, on the GPU: is it right, and how long does it take."""

from typing import Any

import torch
from torch import Tensor

from ait_diffusion.compile.graph.ops import OPS
from ait_diffusion.compile.graph.program import map_leaves
from ait_diffusion.compile.graph.sites import WEIGHT_ARGUMENTS, Site
from ait_diffusion.compile.kernels.candidates import Candidate
from ait_diffusion.compile.kernels.launch import Launch, launching_with
from ait_diffusion.compile.stock import exact_fp32
from ait_diffusion.runtime.cuda_graph import capture

CALLS = 8  # Per timed graph.
REPLAYS = 3


def _run_poisoned(launch: Launch) -> Tensor:
    """The allocator may hand out memory that still holds the last candidate's right answer."""
    launch.out.fill_(torch.nan)
    return launch.run()


def _each_tensor(function: Any, args: dict[str, Any]) -> dict[str, Any]:
    return map_leaves(lambda value: function(value) if isinstance(value, Tensor) else value, args)


class Trial:
    def __init__(self, site: Site, device: torch.device | str, args: dict[str, Any] | None = None) -> None:
        self.args = args or site.example(device)
        with exact_fp32():
            self.expected = OPS[site.op](**_each_tensor(Tensor.float, self.args))
        self._norms = torch.stack([self.expected.norm(), self.expected.abs().max()])
        self._copies: list[dict[str, Any]] = []

    def matches(self, candidate: Candidate) -> bool:
        """Within a few roundings of the reference in fp32, overall and in every element."""
        with launching_with(_run_poisoned):
            found = candidate(**self.args)
        if found.shape != self.expected.shape:
            return False
        difference = found.float() - self.expected
        overall, worst = (torch.stack([difference.norm(), difference.abs().max()]) / self._norms).tolist()
        return overall <= (rounding := torch.finfo(found.dtype).eps) and worst <= 4 * rounding

    def seconds(self, candidate: Candidate, stopwatch: "Stopwatch") -> float:
        """As in a real step: replayed from a graph, with activations in the L2 cache and weights not."""
        weights = {name: value for name, value in self.args.items() if name in WEIGHT_ARGUMENTS}
        self._copies = self._copies or [self.args | _each_tensor(Tensor.clone, weights) for _ in range(CALLS)]

        def run() -> None:
            for args in self._copies:
                candidate(**args)

        return stopwatch.seconds(run) / CALLS


class Stopwatch:
    """Times work as a CUDA graph on the current stream."""

    def __init__(self, device: torch.device) -> None:
        size = torch.cuda.get_device_properties(device).L2_cache_size
        self._filler = torch.zeros(size, dtype=torch.int32, device=device)
        self._flush, _ = capture(self._filler.max)  # Reading leaves no dirty lines to write back later.

    def seconds(self, run: Any) -> float:
        graph, _ = capture(run, self._flush.pool(), pdl=True)
        spans = []
        for _ in range(REPLAYS):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            self._flush.replay()
            start.record()
            graph.replay()
            end.record()
            spans.append((start, end))
        spans[-1][1].synchronize()
        return min(start.elapsed_time(end) for start, end in spans) / 1e3
