"""Which requests a worker takes on. Imports no torch."""

import threading
from collections.abc import Iterable
from typing import NamedTuple

from ait_diffusion.handlers.protocol import BusyError, Ticket
from ait_diffusion.runtime.bundle.manifest import Manifest
from ait_diffusion.runtime.options import Options

MAX_REQUESTS = 128
MAX_STEPS_AHEAD = 100 * MAX_REQUESTS  # so only requests of 100 steps or fewer can take the last places
MAX_UPLOAD_BYTES = 64 * 2**20
USUAL_STEPS = 50


def uploads(options: Options) -> list[bytes]:
    values = (item for _, value in options for item in (value if isinstance(value, list) else [value]))
    return [value for value in values if isinstance(value, bytes)]


def fits(size: float, others: Iterable[float], limit: float) -> bool:
    """No other counts for more than the newcomer's own size, so large ones cannot lock out a small one.

    For steps, the sum is the work that fair queueing would do for the others before the newcomer ended.
    """
    return sum(min(other, size) for other in others) <= limit


class _Load(NamedTuple):
    steps: float  # of one image at the native size
    upload_bytes: int


class Admission:
    """Counts each ticket that it admits until that ends."""

    def __init__(self, manifest: Manifest, workers: int = 1) -> None:
        self.workers = workers
        self._native = manifest.width.native, manifest.height.native
        self._changed = threading.Condition()
        self._held: dict[Ticket, _Load] = {}
        self._closed = False

    def admit(self, ticket: Ticket, options: Options) -> bool:
        """True, or end the ticket with the reason."""
        width, height = self._native
        area = max((options.width or width) * (options.height or height) / (width * height), 1)
        count = len(options.timesteps or options.sigmas or ()) or options.num_inference_steps or USUAL_STEPS
        steps = count * options.num_images_per_prompt * area
        load = _Load(steps, sum(map(len, uploads(options))))
        with self._changed:
            if not (refusal := self._refusal(load)):
                self._held[ticket] = load
        if refusal:
            ticket.end(refusal)
        else:
            ticket.when_ended(self._release)
        return not refusal

    def wait_until_idle(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._held)

    def close(self) -> None:
        """Fail the requests that are held, and all later ones."""
        with self._changed:
            self._closed, held = True, list(self._held)
        for ticket in held:
            ticket.end(BusyError("the server shut down before this request ended", fix="send it again"))

    def _refusal(self, load: _Load) -> BusyError | None:
        if self._closed:
            return BusyError("the server is shutting down", fix="retry later")
        # A client hears that its ticket has ended just before `_release` does, and may be back already.
        others = {ticket: held for ticket, held in self._held.items() if not ticket.done()}
        if len(others) >= MAX_REQUESTS * self.workers:
            return BusyError(f"the server already holds {len(others)} requests", fix="retry later")
        remaining = (
            held.steps * (1 - ticket.progress[0] / max(ticket.progress[1], 1))
            for ticket, held in others.items()
        )
        if not fits(load.steps, remaining, MAX_STEPS_AHEAD * self.workers):
            return BusyError(
                "too much work is waiting for a request of this size",
                fix="retry later, or ask for fewer images or steps",
            )
        if not fits(load.upload_bytes, (held.upload_bytes for held in others.values()), MAX_UPLOAD_BYTES):
            return too_many_uploads()
        return None

    def _release(self, ticket: Ticket) -> None:
        with self._changed:
            del self._held[ticket]
            self._changed.notify_all()


def too_many_uploads() -> BusyError:
    return BusyError("too many uploads of this size are waiting", fix="retry later, or send smaller files")
