"""GPU time, measured on CUDA graphs so that launch overhead is left out."""

from collections.abc import Callable

import torch

from ait_diffusion.runtime.device.cuda_graph import capture

REPLAYS = 3


class GraphTimer:
    """Times work on the current stream, starting each replay with a cold L2 cache."""

    def __init__(self, device: torch.device, *, pdl: bool) -> None:
        size = torch.cuda.get_device_properties(device).L2_cache_size
        self._pdl, self._filler = pdl, torch.zeros(size, dtype=torch.int32, device=device)
        self._flush_l2, _ = capture(self._filler.max)  # Reading leaves no dirty lines to write back later.

    def seconds(self, run: Callable[[], object]) -> float:
        graph, _ = capture(run, self._flush_l2.pool(), pdl=self._pdl)
        spans = []
        for _ in range(REPLAYS):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            self._flush_l2.replay()
            start.record()
            graph.replay()
            end.record()
            spans.append((start, end))
        spans[-1][1].synchronize()
        return min(start.elapsed_time(end) for start, end in spans) / 1e3
