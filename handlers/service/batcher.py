"""Continuous batching: which images take the next denoising step."""

import bisect
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ait_diffusion.handlers.protocol import Ticket

if TYPE_CHECKING:
    from ait_diffusion.runtime.sampling.request import Job

MAX_ACTIVE_SHAPES = 4  # more sizes at once would push each other's CUDA graphs out of the runtime's cache


@dataclass(eq=False)
class QueuedImage:
    """One image of a request."""

    ticket: Ticket
    index: int
    job: "Job"
    lora_set: object = None  # switching to another costs a weight swap
    virtual_finish: float = 0.0
    started: float | None = None
    waits_for: set[Ticket] | None = field(default=None, repr=False)  # after running out of memory

    def ready(self) -> bool:
        return not self.waits_for or all(ticket.done() for ticket in self.waits_for)


class BatchScheduler:
    """Fair queueing: images run in the order in which they would end if requests shared the device evenly.

    A short request so overtakes a long one, equal ones run in order of arrival and hold no memory while
    they wait, and none starves. Images that cannot share a UNet call take steps round-robin, unless they need
    other LoRAs: a swap costs many steps, so those wait until they are first in the order.
    """

    def __init__(self, max_batch: int) -> None:
        self.entries: list[QueuedImage] = []
        self._max_batch = max_batch
        self._batch_limits: dict[Hashable, int] = {}
        self._last_served: dict[Hashable, float] = {}
        self._batches_served = 0
        self._virtual_time = 0.0  # steps that each request would have had

    def add(self, entries: list[QueuedImage]) -> None:
        virtual_finish = self._virtual_time
        for entry in entries:
            virtual_finish += entry.job.steps
            entry.virtual_finish = virtual_finish
            bisect.insort(self.entries, entry, key=lambda other: other.virtual_finish)

    def prune(self) -> None:
        """Drop the images of requests that failed or were cancelled, and with them their memory."""
        self.entries = [entry for entry in self.entries if not entry.ticket.done()]
        keys = {entry.job.batch_key for entry in self.entries}
        self._batch_limits = {key: limit for key, limit in self._batch_limits.items() if key in keys}
        self._last_served = {key: served for key, served in self._last_served.items() if key in keys}

    def next_batch(self) -> list[QueuedImage]:
        """One image that is ready to decode, else a batch to step, else nothing."""
        groups: dict[Hashable, list[QueuedImage]] = {}
        ready = list(filter(QueuedImage.ready, self.entries))
        for entry in ready:
            if entry.job.done:
                return [entry]
            if entry.lora_set == ready[0].lora_set:
                groups.setdefault(entry.job.batch_key, []).append(entry)
        if not groups:
            return []
        # A new size goes behind every other but the one that has just been served.
        key = min(
            list(groups)[:MAX_ACTIVE_SHAPES],
            key=lambda key: self._last_served.setdefault(key, self._batches_served - 0.5),
        )
        batch = groups[key][: self._batch_limits.get(key, self._max_batch)]
        self._virtual_time += len(batch) / len({entry.ticket for entry in self.entries})
        self._batches_served += 1
        self._last_served[key] = self._batches_served
        return batch

    def retry_after_oom(self, batch: list[QueuedImage]) -> bool:
        """Arrange another try for a batch that ran out of memory. False if nothing is left to try."""
        entry = batch[0]
        if len(batch) > 1:
            self._batch_limits[entry.job.batch_key] = len(batch) // 2
            return True
        if entry.waits_for is not None:
            return False
        # Requests that are waiting themselves are left out, so that two never wait for each other.
        waiting = {other.ticket for other in self.entries if not other.ready()} | {entry.ticket}
        entry.waits_for = {other.ticket for other in self.entries if other.job.step} - waiting
        return bool(entry.waits_for)
