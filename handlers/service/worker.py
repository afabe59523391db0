"""The child of a Supervisor: the service, on the connection whose descriptor is the argument."""

import logging
import os
import sys
import threading
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection

from ait_diffusion.handlers import metrics
from ait_diffusion.handlers.protocol import Ticket
from ait_diffusion.runtime.errors import AitDiffusionError
from ait_diffusion.runtime.options import Options


def main(connection: Connection) -> None:
    lock = threading.Lock()
    tickets: dict[int, Ticket] = {}

    def send(message: object) -> None:
        with lock, suppress(OSError):
            connection.send(message)

    def record(metric: metrics.Metric, label: str, value: float) -> None:
        if (metric, label) != (metrics.ERRORS, "device"):  # the parent counts these: it ends this process
            send(("metric", None, (metric, label, value)))

    def start(number: int, options: Options) -> None:
        def finish(_: object) -> None:
            send(("outcome", number, tickets.pop(number).outcome()))

        tickets[number] = service.submit(options, lambda ticket: send(("progress", number, ticket.progress)))
        tickets[number].when_ended(finish)

    bundle, gpu_index = connection.recv()
    try:
        from ait_diffusion.handlers.service.service import Service

        service = Service.open(bundle, gpu_index, record)
    except AitDiffusionError as error:
        return send(error)
    except Exception as error:
        traceback.print_exc()
        return send(AitDiffusionError(f"{type(error).__name__}: {error}"))
    send(None)
    while True:
        number, options = connection.recv()
        if options is not None:
            start(number, options)
        elif ticket := tickets.get(number):
            ticket.cancel()


if __name__ == "__main__":
    logging.basicConfig(level=logging.WARNING)
    with suppress(EOFError, ConnectionError):
        main(Connection(int(sys.argv[1])))
    os._exit(0)  # the parent is gone, and nothing is left to save
