"""The child of a Supervisor: the service, on the connection whose descriptor is the argument."""

import logging
import os
import signal
import sys
import threading
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection

from ait_diffusion.handlers import metrics
from ait_diffusion.handlers.protocol import ServedOptions, Ticket
from ait_diffusion.handlers.service.model import describe_model
from ait_diffusion.runtime.errors import AitDiffusionError


def main(connection: Connection) -> None:
    lock = threading.Lock()
    tickets: dict[int, Ticket] = {}

    def send(kind: str, content: object, number: int | None = None) -> None:
        with lock, suppress(OSError):
            connection.send((kind, number, content))

    def record(metric: metrics.Metric, label: str, value: float) -> None:
        if (metric, label) != (metrics.ERRORS, "device"):  # the parent counts these: it ends this process
            send("metric", (metric, label, value))

    def start(number: int, options: ServedOptions) -> None:
        def finish(_: object) -> None:
            send("outcome", tickets.pop(number).outcome(), number)

        def advance(ticket: Ticket) -> None:
            send("progress", (*ticket.progress, ticket.take_preview()), number)

        tickets[number] = service.submit(options, advance)
        tickets[number].when_ended(finish)

    bundle, gpu_index = connection.recv()
    try:
        from ait_diffusion.handlers.service.service import Service

        service = Service.open(bundle, gpu_index, record, lambda uuid: send("claim", uuid))
    except AitDiffusionError as error:
        return send("failed", error)
    except Exception as error:
        traceback.print_exc()
        return send("failed", AitDiffusionError(f"{type(error).__name__}: {error}"))
    send("ready", describe_model(service.manifest))
    while True:
        number, options = connection.recv()
        if options is not None:
            start(number, options)
        elif ticket := tickets.get(number):
            ticket.cancel()


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # systemd signals every process, and the parent drains
    logging.basicConfig(level=logging.WARNING)
    with suppress(EOFError, ConnectionError):
        main(Connection(int(sys.argv[1])))
    os._exit(0)  # the parent is gone, and nothing is left to save
