"""The service in a child process that is replaced when it dies or loses its device.

Triton does not restart a model's process, and Ray keeps routing to a replica until its next health
check. With the device in a child, requests that arrive after a fault wait for the new one instead.
"""

import itertools
import logging
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from ait_diffusion.handlers import metrics
from ait_diffusion.handlers.protocol import Ticket
from ait_diffusion.runtime.errors import AitDiffusionError, DeviceError
from ait_diffusion.runtime.options import Options
from ait_diffusion.runtime.utils.child import start_module

RETRY_SECONDS = 10

log = logging.getLogger(__name__)


@dataclass
class _WorkerSession:
    """The requests of one child. They collect here while it loads."""

    tickets: dict[int, Ticket] = field(default_factory=dict)
    outbox: queue.SimpleQueue[tuple[int, Options | None] | None] = field(default_factory=queue.SimpleQueue)


class Supervisor:
    """Has the service's `submit` and `close`. `fault` is set while no replacement can be started."""

    def __init__(self, bundle: Path, gpu_index: int | None, record: metrics.Record) -> None:
        self.fault: AitDiffusionError | None = None
        self._arguments, self._record = (bundle, gpu_index), record
        self._lock = threading.Lock()
        self._session = _WorkerSession()
        self._numbers = itertools.count()
        self._closed = threading.Event()
        started: Future[None] = Future()
        self._thread = threading.Thread(target=self._run, args=[started], name="ait-supervise", daemon=True)
        self._thread.start()
        started.result()

    def submit(self, options: Options, on_progress: Callable[[Ticket], object] | None = None) -> Ticket:
        ticket = Ticket(on_progress)
        with self._lock:
            session, number = self._session, next(self._numbers)
            session.tickets[number] = ticket
            session.outbox.put((number, options))

        def forget(_: object) -> None:
            session.tickets.pop(number, None)
            session.outbox.put((number, None))  # cancels it, if the child still has it

        ticket.when_ended(forget)
        return ticket

    def close(self) -> None:
        self._closed.set()
        self._child.kill()
        self._thread.join()

    def _run(self, started: Future[None]) -> None:
        while not self._closed.is_set():
            connection, theirs = Pipe()
            with theirs:
                descriptor = theirs.fileno()
                self._child = start_module(f"{__package__}.worker", str(descriptor), pass_fds=[descriptor])
            if self._closed.is_set():  # `close` may have killed the previous child instead
                self._child.kill()
            session = self._session
            writer = threading.Thread(target=_write, args=[session, connection], daemon=True)
            try:
                connection.send(self._arguments)
                error = self.fault = connection.recv()
                if error is None:
                    if not started.done():
                        started.set_result(None)
                    writer.start()
                    error = self._read(session, connection)
            except (EOFError, OSError):
                error = DeviceError(
                    f"the worker's process ended with status {self._child.wait()}",
                    fix="it is being replaced; send the request again",
                )
                self.fault = error if writer.ident is None else None
                for _ in list(session.tickets):
                    metrics.record_error(self._record, error)
            with self._lock:  # before any client hears of the fault, so that its next request waits
                self._session = _WorkerSession()
            for ticket in list(session.tickets.values()):
                ticket.end(error)
            session.outbox.put(None)
            self._child.kill()
            self._child.wait()
            if writer.ident is not None:
                writer.join()
            connection.close()
            if not started.done():
                return started.set_exception(error)
            if self.fault and not self._closed.is_set():
                log.error("a worker could not start: %s", error)
                self._closed.wait(RETRY_SECONDS)

    def _read(self, session: _WorkerSession, connection: Connection) -> DeviceError:
        """Pass on what the child says, until it reports that its device is lost."""
        while True:
            kind, number, content = connection.recv()
            if kind == "metric":
                self._record(*content)
            elif isinstance(content, DeviceError):
                for _ in list(session.tickets):
                    metrics.record_error(self._record, content)
                return content
            elif ticket := session.tickets.get(number):
                if kind == "progress":
                    ticket.advance(*content)
                else:
                    ticket.end(content)


def _write(session: _WorkerSession, connection: Connection) -> None:
    with suppress(OSError):  # the reader sees that the child is gone
        while message := session.outbox.get():
            connection.send(message)
