"""Ports for the servers that this package starts."""

import socket
from contextlib import ExitStack

from ait_diffusion.runtime.errors import AitDiffusionError

LOOPBACK = "127.0.0.1"


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise AitDiffusionError(
            f"cannot listen on port {port} of {host}",
            cause=str(error),
            fix="give another --host or --port, or --port 0 for any",
        ) from None


def free_ports(first: int, count: int) -> list[int]:
    """`count` loopback ports from `first` up, checked to be free, or any free ones if `first` is 0."""
    with ExitStack() as held:
        wanted = range(first, first + count) if first else [0] * count
        return [held.enter_context(listen(LOOPBACK, port)).getsockname()[1] for port in wanted]


def root_url(host: str, port: int) -> str:
    """Where a client on this machine finds a server."""
    host = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
