"""What a worker must do so that TorchServe 0.12's Java front end never loses a request.

With `continuousBatching`, the front end keeps a worker's open requests and calls the handler again
as soon as it returns. Between the two calls those requests are at risk in two ways, handled here.
"""

import fcntl
import logging
import os
import socket
import subprocess
import tempfile
from pathlib import Path


class IdleLock:
    """Lets a worker return with requests still open only while no other worker of the model is idle.

    The front end's thread for an idle worker waits for a request while it holds the queue's lock
    (Model.pollInferJob). A busy worker's thread needs that lock before each call, so its requests would
    hang until another arrived. Idle workers share this file lock, and a returning one holds it alone.
    """

    def __init__(self, model_dir: Path) -> None:
        # The front end makes a folder of a random name for each model, and all its workers get that one.
        folder = model_dir if os.access(model_dir, os.W_OK) else Path(tempfile.gettempdir())
        self._file = os.open(folder / f".idle-{os.getppid()}", os.O_RDWR | os.O_CREAT, 0o600)

    def busy(self) -> None:
        fcntl.lockf(self._file, fcntl.LOCK_UN)

    def idle(self) -> None:
        fcntl.lockf(self._file, fcntl.LOCK_SH)

    def may_return(self) -> bool:
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return False
        return True


def outlive(connection: socket.socket) -> subprocess.Popen[bytes]:
    """Keep the connection to the front end open for a moment after this process dies.

    If it closes between two calls, the front end forgets the open requests without answering them
    (WorkerThread.run). A moment later it is waiting for a reply, and fails them properly.
    """
    command = ["/bin/sh", "-c", "read _; sleep 0.25"]
    quiet = subprocess.DEVNULL
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, pass_fds=[connection.fileno()]
    )


def silence_calls() -> None:
    """Drop the two lines that TorchServe logs for each call: calls are polls here, not predictions."""
    noise = ("Backend received inference", "[METRICS]PredictionTime")
    for handler in logging.getLogger().handlers:
        handler.addFilter(lambda record: not str(record.msg).startswith(noise))
