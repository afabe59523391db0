"""Which images take the next denoising step."""

import bisect
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ait_diffusion.handlers.protocol import Ticket

if TYPE_CHECKING:
    from ait_diffusion.runtime.request import Job

ACTIVE_SIZES = 4  # more sizes at once would push each other's CUDA graphs out of the runtime's cache


@dataclass(eq=False)
class Entry:
    """One image of a request."""

    ticket: Ticket
    index: int
    job: "Job"
    weights: object = None  # images that need other weights cost a swap to switch between
    due: float = 0.0
    started: float | None = None
    waits_for: set[Ticket] | None = field(default=None, repr=False)  # after running out of memory

    def ready(self) -> bool:
        return not self.waits_for or all(ticket.done() for ticket in self.waits_for)


class Turns:
    """Fair queueing: images run in the order in which they would end if requests shared the device evenly.

    A short request so overtakes a long one, equal ones run in order of arrival and hold no memory while
    they wait, and none starves. Images that cannot share a UNet call take steps in turn, unless they need
    other weights: a swap costs many steps, so those wait until they are first in the order.
    """

    def __init__(self, max_batch: int) -> None:
        self.entries: list[Entry] = []
        self._max_batch = max_batch
        self._limits: dict[Hashable, int] = {}
        self._last_turn: dict[Hashable, float] = {}
        self._turn = 0
        self._clock = 0.0  # steps that each request would have had

    def add(self, entries: list[Entry]) -> None:
        due = self._clock
        for entry in entries:
            entry.due = due = due + entry.job.steps
            bisect.insort(self.entries, entry, key=lambda other: other.due)

    def prune(self) -> None:
        """Drop the images of requests that failed or were cancelled, and with them their memory."""
        self.entries = [entry for entry in self.entries if not entry.ticket.done()]
        keys = {entry.job.batch_key for entry in self.entries}
        self._limits = {key: limit for key, limit in self._limits.items() if key in keys}
        self._last_turn = {key: turn for key, turn in self._last_turn.items() if key in keys}

    def next(self) -> list[Entry]:
        """One image that is ready to decode, else a batch to step, else nothing."""
        groups: dict[Hashable, list[Entry]] = {}
        ready = list(filter(Entry.ready, self.entries))
        for entry in ready:
            if entry.job.done:
                return [entry]
            if entry.weights == ready[0].weights:
                groups.setdefault(entry.job.batch_key, []).append(entry)
        if not groups:
            return []
        # A new size goes behind every other but the one that has just had its turn.
        key = min(
            list(groups)[:ACTIVE_SIZES], key=lambda key: self._last_turn.setdefault(key, self._turn - 0.5)
        )
        batch = groups[key][: self._limits.get(key, self._max_batch)]
        self._clock += len(batch) / len({entry.ticket for entry in self.entries})
        self._last_turn[key] = self._turn = self._turn + 1
        return batch

    def make_room(self, batch: list[Entry]) -> bool:
        """Arrange another try for a batch that ran out of memory. False if nothing is left to try."""
        entry = batch[0]
        if len(batch) > 1:
            self._limits[entry.job.batch_key] = len(batch) // 2
            return True
        if entry.waits_for is not None:
            return False
        # Requests that are waiting themselves are left out, so that two never wait for each other.
        waiting = {other.ticket for other in self.entries if not other.ready()} | {entry.ticket}
        entry.waits_for = {other.ticket for other in self.entries if other.job.step} - waiting
        return bool(entry.waits_for)
