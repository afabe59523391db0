"""A model that can take up a rebuilt bundle without losing a request."""

import logging
import threading
from collections.abc import Callable
from typing import Any

from ait_diffusion.handlers import metrics
from ait_diffusion.handlers.protocol import ServedOptions, Ticket
from ait_diffusion.handlers.service.supervisor import Supervisor
from ait_diffusion.runtime.errors import AitDiffusionError
from ait_diffusion.runtime.paths import find_bundle

log = logging.getLogger(__name__)


class ReloadingModel:
    """The old worker serves until the new one is warm, and then finishes the requests that it has."""

    def __init__(self, bundle: str, record: metrics.Record) -> None:
        """`bundle` is looked up again at each reload, so it can be a link that is moved."""
        self._bundle, self._record = bundle, record
        self._lock = threading.Lock()  # guards `current`
        self._loading = threading.Lock()
        self._open: list[Supervisor] = []  # the current one, one that loads and those that are finishing
        self.current = self._add()

    def start(self) -> None:
        with self._loading:
            self.current.start()

    def submit(self, options: ServedOptions, on_progress: Callable[[Ticket], object] | None = None) -> Ticket:
        with self._lock:
            return self.current.submit(options, on_progress)

    def is_ready(self) -> bool:
        return self.current.is_ready()

    def describe(self) -> dict[str, Any] | None:
        return self.current.description

    def reload(self) -> None:
        """Return at once. The outcome is logged."""
        threading.Thread(target=self._reload, name="ait-reload", daemon=True).start()

    def check(self) -> None:
        """Nothing to do: the supervisor replaces a worker that stops."""

    def close(self) -> None:
        for supervisor in list(self._open):
            supervisor.close()

    def _add(self) -> Supervisor:
        self._open.append(supervisor := Supervisor(find_bundle(self._bundle), 0, self._record))
        return supervisor

    def _reload(self) -> None:
        unused = None
        with self._loading:
            try:
                unused = self._add()
                unused.start()
            except AitDiffusionError as error:
                log.error("could not reload %s, so the old bundle goes on: %s", self._bundle, error)
            else:
                with self._lock:
                    self.current, unused = unused, self.current
                log.info("reloaded %s", self._bundle)
        if unused:
            unused.admission.wait_until_idle()
            unused.close()
            self._open.remove(unused)
