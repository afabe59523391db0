"""Loopback ports for the servers that this package starts."""

import socket
from contextlib import ExitStack

from ait_diffusion.runtime.errors import AitDiffusionError

LOOPBACK = "127.0.0.1"


def free_ports(first: int, count: int) -> list[int]:
    """`count` ports from `first` up, checked to be free, or any free ones if `first` is 0."""
    with ExitStack() as held:
        ports = []
        for port in range(first, first + count) if first else [0] * count:
            try:
                ports.append(held.enter_context(socket.create_server((LOOPBACK, port))).getsockname()[1])
            except (OSError, OverflowError) as error:
                raise AitDiffusionError(
                    f"cannot listen on port {port}",
                    cause=str(error),
                    fix=f"give --port the first of {count} free ports, or 0 for any",
                ) from None
        return ports
