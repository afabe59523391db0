"""The service in a child process that is replaced when it dies or loses its device.

Triton does not restart a model's process, and Ray keeps routing to a replica until its next health
check. With the device in a child, requests that arrive after a fault wait for the new one instead.
"""

import itertools
import logging
import subprocess
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from ait_diffusion.handlers import metrics
from ait_diffusion.handlers.protocol import ServedOptions, Ticket
from ait_diffusion.handlers.service import gpu_claim
from ait_diffusion.handlers.service.admission import Admission
from ait_diffusion.runtime.bundle.bundle import Bundle
from ait_diffusion.runtime.errors import AitDiffusionError, DeviceError
from ait_diffusion.runtime.utils.child import start_module

RETRY_SECONDS = 10

log = logging.getLogger(__name__)


class _WorkerSession:
    """The requests of one child. They collect here while it loads."""

    def __init__(self) -> None:
        self.ready = False
        self.tickets: dict[int, Ticket] = {}
        self._numbers = itertools.count()
        self._changed = threading.Condition()
        self._unsent: dict[int, ServedOptions | None] = {}  # None cancels a request that the child has
        self._over = False

    def add(self, ticket: Ticket, options: ServedOptions) -> None:
        with self._changed:
            number = next(self._numbers)
            self.tickets[number], self._unsent[number] = ticket, options
            self._changed.notify()
        ticket.when_ended(lambda _: self._forget(number))

    def write(self, connection: Connection) -> None:
        with suppress(OSError):  # the reader sees that the child is gone
            while message := self._next_message():
                connection.send(message)

    def end(self, error: AitDiffusionError) -> None:
        with self._changed:
            self._over, tickets = True, list(self.tickets.values())
            self._changed.notify()
        for ticket in tickets:
            ticket.end(error)

    def _next_message(self) -> tuple[int, ServedOptions | None] | None:
        with self._changed:
            self._changed.wait_for(lambda: self._unsent or self._over)
            if self._over:
                return None
            number = next(iter(self._unsent))
            return number, self._unsent.pop(number)

    def _forget(self, number: int) -> None:
        with self._changed:
            del self.tickets[number]
            if self._unsent.pop(number, None) is None:
                self._unsent[number] = None
                self._changed.notify()


class Supervisor:
    """Has the service's `submit` and `close`. `fault` is set while no replacement can be started."""

    def __init__(self, bundle: Path, gpu_index: int | None, record: metrics.Record) -> None:
        self.fault: AitDiffusionError | None = None
        self.description: dict[str, Any] | None = None
        self.admission = Admission(Bundle.open(bundle).manifest)
        self._arguments, self._record = (bundle, gpu_index), record
        self._lock = threading.Lock()  # guards the two below
        self._session = _WorkerSession()
        self._child: subprocess.Popen[bytes] | None = None
        self._closed = threading.Event()
        self._started: Future[None] = Future()

    def start(self) -> None:
        """Return once the first child has loaded the bundle, or raise the reason that it could not."""
        threading.Thread(target=self._run, name="ait-supervise", daemon=True).start()
        self._started.result()

    def is_ready(self) -> bool:
        return self._session.ready and not self._closed.is_set()

    def submit(self, options: ServedOptions, on_progress: Callable[[Ticket], object] | None = None) -> Ticket:
        ticket = Ticket(on_progress)
        if self.admission.admit(ticket, options):
            with self._lock:
                self._session.add(ticket, options)
        else:
            self._record(metrics.ERRORS, "busy", 1)
        return ticket

    def close(self) -> None:
        self.admission.close()
        with self._lock:
            self._closed.set()
        if self._child:
            self._child.kill()
            self._child.wait()

    def _run(self) -> None:
        while True:
            error = self._run_child()
            if not self._started.done():
                self.close()
                return self._started.set_exception(error)
            if self._closed.is_set():
                return
            if self.fault:
                log.error("a worker could not start: %s", error)
                self._closed.wait(RETRY_SECONDS)
            else:
                log.error("a worker was lost: %s", error)

    def _run_child(self) -> AitDiffusionError:
        """Serve from one child until it is lost, and return why."""
        connection, theirs = Pipe()
        with self._lock, theirs:
            if self._closed.is_set():
                return DeviceError("the server is shutting down")
            session, descriptor = self._session, theirs.fileno()
            child = self._child = start_module(
                f"{__package__}.worker", str(descriptor), pass_fds=[descriptor]
            )
        writer = threading.Thread(target=session.write, args=[connection], daemon=True)
        try:
            connection.send(self._arguments)
            error = self._read(session, connection, writer)
        except (EOFError, OSError):
            error = DeviceError(
                f"the worker's process ended with status {child.wait()}",
                fix="it is being replaced; send the request again",
            )
        except DeviceError as refusal:  # of the claim
            error = refusal
        self.fault = None if session.ready else error
        with self._lock:  # before any client hears of the fault, so that its next request waits
            self._session = _WorkerSession()
        failure = error if session.ready else DeviceError("no worker could start", fix="see the server's log")
        for _ in range(len(session.tickets)):
            metrics.record_error(self._record, failure)
        session.end(failure)
        child.kill()
        child.wait()
        if session.ready:
            writer.join()
        connection.close()
        return error

    def _read(
        self, session: _WorkerSession, connection: Connection, writer: threading.Thread
    ) -> AitDiffusionError:
        """Pass on what the child says, until it reports that it cannot load or has lost its device."""
        while True:
            kind, number, content = connection.recv()
            if kind == "claim":
                gpu_claim.hold(content)
            elif kind == "ready":
                self.description, self.fault, session.ready = content, None, True
                writer.start()
                if not self._started.done():
                    self._started.set_result(None)
            elif kind == "metric":
                self._record(*content)
            elif kind == "failed" or isinstance(content, DeviceError):
                return content
            elif ticket := session.tickets.get(number):
                if kind == "progress":
                    ticket.advance(*content)
                else:
                    ticket.end(content)
