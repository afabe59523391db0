"""Shared cores, in a process that imported torch before this package could shorten OpenMP's spinning.

libgomp has no call for that. But while it manages more threads than there are cores, it spins only 100 times.
"""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

MIN_SECONDS = 0.25  # A shorter call can lose its core by chance.
MIN_SHARE = 0.75  # Of its core. A thread that spins while it waits has all of it, unless it is preempted.
LIMITED_SECONDS = 60  # Short spins slow small models, so after this the cores are assumed to be free again.
PARALLEL_ELEMENTS = 1 << 17  # Enough for torch to use every thread.


class SpinLimiter:
    """Keeps idle teams of OpenMP threads for a while, whenever a call had to share its core."""

    def __init__(self) -> None:
        self.teams: list[threading.Thread] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        start, cpu_start = time.monotonic(), time.thread_time()
        yield
        seconds, workers = time.monotonic() - start, torch.get_num_threads() - 1
        is_shared = seconds > MIN_SECONDS and time.thread_time() - cpu_start < MIN_SHARE * seconds
        if is_shared and workers and not any(team.is_alive() for team in self.teams):
            count = max((len(os.sched_getaffinity(0)) - 1) // workers, 1)
            self.teams = [threading.Thread(target=_idle_team, daemon=True) for _ in range(count)]
            for team in self.teams:
                team.start()


def _idle_team() -> None:
    """A team lasts as long as the thread that started it."""
    torch.ones(PARALLEL_ELEMENTS)
    time.sleep(LIMITED_SECONDS)
