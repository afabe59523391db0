"""Run the application under uvicorn, on a thread of this process, in front of its models."""

import threading
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Protocol, Self

import uvicorn

from ait_diffusion.handlers import ports
from ait_diffusion.handlers.http.app import create_app
from ait_diffusion.handlers.http.prometheus import Prometheus
from ait_diffusion.handlers.service.model import Model
from ait_diffusion.handlers.service.reloading import ReloadingModel
from ait_diffusion.handlers.settings import FLUSH_SECONDS, Settings
from ait_diffusion.runtime.errors import AitDiffusionError

KEEP_ALIVE_SECONDS = 75  # longer than a load balancer's usual 60, which must be the one to hang up


class OwnedModel(Model, Protocol):
    def start(self) -> None: ...
    def check(self) -> None: ...
    def close(self) -> None: ...


class Uvicorn:
    """Entering listens at once, and returns when every model is ready. Leaving drains and stops them."""

    log: Path | None = None  # of the workers, if that is not this process's standard error

    def __init__(self, models: Mapping[str, OwnedModel], prometheus: Prometheus, settings: Settings) -> None:
        self.settings, self._models = settings, models
        app = create_app(
            models,
            prometheus.recorder,
            key=settings.key,
            cors_origins=settings.cors_origins,
            scrape=prometheus.scrape,
        )
        config = uvicorn.Config(
            app,
            ws="none",
            log_config=None,
            access_log=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
        )
        self._server = uvicorn.Server(config)

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            listener = stack.enter_context(ports.listen(self.settings.host, self.settings.port))
            self.root = ports.root_url(self.settings.host, listener.getsockname()[1])
            self.url = f"{self.root}/predictions/{next(iter(self._models))}"
            self.metrics_url = f"{self.root}/metrics"
            self._thread = threading.Thread(target=self._server.run, args=[[listener]], daemon=True)
            self._thread.start()
            stack.callback(self._thread.join, FLUSH_SECONDS)
            for model in self._models.values():
                stack.callback(model.close)  # what is still open then gets a 503
            stack.callback(setattr, self._server, "should_exit", True)
            for model in self._models.values():
                model.start()
            stack.callback(self._drain)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def check(self) -> None:
        """Raise if the server cannot go on."""
        if not self._thread.is_alive():
            raise AitDiffusionError("the HTTP server stopped")
        for model in self._models.values():
            model.check()

    def _drain(self) -> None:
        self._server.should_exit = True  # uvicorn closes its port, and ends when its requests have
        self._thread.join(self.settings.drain_seconds)


class HttpServer(Uvicorn):
    """Each bundle, by its model's name, in a worker process of its own."""

    def __init__(self, bundles: Mapping[str, str], settings: Settings) -> None:
        prometheus = Prometheus()
        self._reloading = {n: ReloadingModel(bundle, prometheus.recorder(n)) for n, bundle in bundles.items()}
        super().__init__(self._reloading, prometheus, settings)

    def reload(self) -> None:
        for model in self._reloading.values():
            model.reload()
