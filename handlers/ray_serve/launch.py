"""Run the deployment on a Ray of its own, whose own ports are on loopback and which calls no other host."""

import logging
import os
import re
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from ait_diffusion.handlers.ports import LOOPBACK, free_ports, root_url
from ait_diffusion.handlers.settings import API_KEY, Settings
from ait_diffusion.runtime.bundle.bundle import Bundle
from ait_diffusion.runtime.errors import AitDiffusionError
from ait_diffusion.runtime.paths import find_bundle
from ait_diffusion.runtime.utils.patching import patched

ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",  # whoever can reach Ray's own ports can run code
    # Despite its name, on any system: every Ray process binds to loopback. Ray reads it at import.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


class RayServe:
    """Has the interface of `HttpServer`. It must be the first to import Ray in its process."""

    def __init__(self, bundles: Mapping[str, str], settings: Settings, replicas: int | None) -> None:
        self.settings, self._replicas = settings, replicas
        # Not resolved, so that a reload follows a link that has moved.
        self._paths = {
            n: Path(b).absolute() if Path(b).exists() else find_bundle(b) for n, b in bundles.items()
        }
        self._bundles = [Bundle.open(path) for path in self._paths.values()]
        self.name = next(iter(bundles))
        self._port, self._metrics_port = free_ports(settings.port, 2)
        self.root = root_url(settings.host, self._port)
        self.url = f"{self.root}/predictions/{self.name}"
        self.metrics_url = f"{root_url(LOOPBACK, self._metrics_port)}/metrics"

    def __enter__(self) -> Self:
        os.environ.update(ENVIRONMENT)
        import ray
        from ray import serve
        from ray._private.node import Node

        from ait_diffusion.handlers.ray_serve.deployment import Arguments, build

        devices = {bundle.check_host().type for bundle in self._bundles}
        os.environ[API_KEY] = self.settings.key or ""
        with ExitStack() as stack:
            # Even with reporting and the dashboard off, Ray's API server asks cloud metadata addresses
            # where it runs. Serve does not need that process, and Ray has no option to leave it out.
            with patched(Node, "start_api_server", lambda *_, **__: None):
                context = ray.init(
                    address="local",
                    include_dashboard=False,
                    num_cpus=max(os.cpu_count() or 1, self._replicas or 1),
                    object_store_memory=2**29,
                    logging_level=logging.WARNING,
                    log_to_driver=False,
                    _node_ip_address=LOOPBACK,
                    _metrics_export_port=self._metrics_port,
                )
            stack.callback(ray.shutdown)
            self.log = f"{vars(context)['address_info']['session_dir']}/logs"
            gpus = int(ray.cluster_resources().get("GPU", 0))
            most = gpus if "cuda" in devices else self._replicas or 1
            if (count := self._replicas or most) > most or not count:
                raise AitDiffusionError(f"{count or 1} replicas need as many GPUs, and Ray found {gpus}")
            serve.start(http_options={"host": self.settings.host, "port": self._port})
            stack.callback(serve.shutdown)
            arguments = Arguments(
                bundle=self._paths[self.name],
                name=self.name,
                more_bundles={name: path for name, path in self._paths.items() if name != self.name},
                auth=bool(self.settings.key),
                cors_origins=list(self.settings.cors_origins),
                drain_seconds=self.settings.drain_seconds,
                min_replicas=count,
                max_replicas=count,
            )
            try:
                quiet = {"enable_access_log": False}
                self._handle = serve.run(build(arguments), name=self.name, logging_config=quiet)
            except RuntimeError:  # the status holds the replica's traceback, which ends with the message
                trace = serve.status().applications[self.name].deployments[self.name].message
                message = re.split(r"(?m)^ait_diffusion\.runtime\.errors\.\w+: ", trace)[-1].strip()
                raise AitDiffusionError(f"a worker could not start: {message}") from None
            stack.callback(self._drain)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def reload(self) -> None:
        self._handle.broadcast("reload").results(return_exceptions=True)

    def check(self) -> None:
        """Nothing to do: Ray replaces a replica that stops."""

    def _drain(self) -> None:
        """`serve.shutdown` alone would stop the proxy at once, and the open requests with it."""
        from ray import serve

        self._handle.broadcast("close_after", self.settings.drain_seconds).results(return_exceptions=True)
        serve.delete(self.name)
