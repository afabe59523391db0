"""A build step in a child process, which contains a compiler's output, crashes and memory."""

import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ait_diffusion.compile import cache
from ait_diffusion.compile.orchestration.diagnostics import explain
from ait_diffusion.compile.orchestration.progress import Report
from ait_diffusion.runtime.errors import AitDiffusionError, BuildError, CheckpointError
from ait_diffusion.runtime.utils.child import start_module


class Worker:
    """A child process for one call."""

    def __init__(self, title: str, log: Path) -> None:
        self.title, self.log = title, log
        self._reaping = threading.Lock()
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("wb") as output:
            self._process = start_module(
                __name__, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=output
            )

    def call(
        self,
        function: Callable[..., Any],
        *args: Any,
        report: Report,
        timeout: float | None = None,
    ) -> Any:
        """Return `function(*args, report)` from the child, or raise what explains its failure."""
        requests, replies = self._process.stdin, self._process.stdout
        assert requests and replies
        kind, value, stage = "died", None, "starting"
        late = threading.Event()

        def give_up() -> None:
            late.set()
            self.stop()

        timer = threading.Timer(min(timeout or threading.TIMEOUT_MAX, threading.TIMEOUT_MAX), give_up)
        timer.daemon = True
        timer.start()
        with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
            pickle.dump((function, args), requests)
            requests.flush()
            while (message := pickle.load(replies))[0] == "stage":
                report(stage := message[1])
            kind, value = message
        timer.cancel()
        if kind == "result":
            return value
        if late.is_set():
            raise BuildError(
                f"{self.title} build timed out after {timeout:g} s",
                cause=f"it was still {stage}",
                fix="allow more time with --timeout, or more compilers with --jobs",
                log=self.log,
            )
        if isinstance(value, AitDiffusionError):
            value.log = value.log or (None if isinstance(value, CheckpointError) else self.log)
            raise value
        # The traceback also comes by pipe, because a full disk leaves the log empty.
        output = value or self.log.read_text(errors="replace")
        raise explain(self.title, output, self.log, exit_code=None if value else self._exit_code())

    def stop(self) -> None:
        """Kill its process group, once: as soon as the child is reaped, its id may be another group's."""
        with self._reaping:
            if self._process.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(self._process.pid, signal.SIGKILL)
                self._process.wait()

    def _exit_code(self) -> int:
        with suppress(ChildProcessError):  # Another thread has stopped it.
            os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOWAIT)  # This does not reap it.
        self.stop()
        return self._process.returncode


class Workers:
    """A build's child processes. Each lives only for its call, so one that is queued takes no memory."""

    def __init__(self, logs: Path, timeout: float | None) -> None:
        self.stopped = False
        self._logs, self._timeout = logs, timeout
        self._started: list[Worker] = []
        self._lock = threading.Lock()

    def call(self, title: str, log: str, function: Callable[..., Any], *args: Any, report: Report) -> Any:
        with self._lock:
            if self.stopped:
                raise BuildError(f"{title} was not built, because the build has stopped")
            worker = Worker(title, self._logs / f"{log}.log")
            self._started.append(worker)
        try:
            return worker.call(function, *args, report=report, timeout=self._timeout)
        finally:
            worker.stop()

    def stop(self) -> None:
        """End the calls in progress, from any thread, and refuse later ones."""
        with self._lock:
            self.stopped = True
            for worker in self._started:
                worker.stop()


def _serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)

    def send(*message: object) -> None:
        pickle.dump(message, replies)
        replies.flush()

    def die_with_parent() -> None:
        os.read(0, 1)
        os.killpg(0, signal.SIGKILL)

    def report(stage: str) -> None:
        send("stage", stage)
        print(f"--- {stage}", flush=True)

    try:
        cache.use_compiler_folder()  # Before unpickling imports torch.
        function, args = pickle.load(sys.stdin.buffer)
        threading.Thread(target=die_with_parent, daemon=True).start()
        send("result", function(*args, report))
    except Exception as error:
        with suppress(OSError):
            traceback.print_exc()
        send("error", error if isinstance(error, AitDiffusionError) else traceback.format_exc())


if __name__ == "__main__":
    _serve()
