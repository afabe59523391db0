"""Run the deployment on a Ray of its own, which listens on loopback and talks to no other host."""

import importlib.util
import logging
import os
import re
import secrets
from contextlib import ExitStack
from typing import Self

from ait_diffusion.handlers.packaging import check_name
from ait_diffusion.handlers.ports import LOOPBACK, free_ports
from ait_diffusion.runtime.bundle.bundle import Bundle
from ait_diffusion.runtime.errors import AitDiffusionError
from ait_diffusion.runtime.utils.patching import patched

ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",  # whoever can reach Ray's own ports can run code
    # Despite its name, on any system: every Ray process binds to loopback. Ray reads it at import.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


class RayServe:
    """Has the interface of the TorchServe launcher. It must be the first to import Ray in its process."""

    def __init__(self, bundle: Bundle, name: str | None, port: int, auth: bool, replicas: int | None) -> None:
        if not importlib.util.find_spec("ray"):
            raise AitDiffusionError(
                "Ray is not installed", fix="pip install '.[ray]' in the ait-diffusion checkout"
            )
        self.name = check_name(name or "sd")
        self._bundle, self._auth, self._replicas = bundle, auth, replicas
        self._port, self._metrics_port = free_ports(port, 2)
        self.url = f"http://{LOOPBACK}:{self._port}/predictions/{self.name}"
        self.metrics_url = f"http://{LOOPBACK}:{self._metrics_port}/metrics"

    def __enter__(self) -> Self:
        os.environ.update(ENVIRONMENT)
        import ray
        from ray import serve
        from ray._private.node import Node

        from ait_diffusion.handlers.ray_serve.deployment import API_KEY, Arguments, build

        self._bundle.check_host()
        self._key = os.environ[API_KEY] = os.environ.get(API_KEY) or secrets.token_urlsafe(24)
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
            self.log = f"{vars(context)['address_info']['session_dir']}/logs/serve"
            gpus = int(ray.cluster_resources().get("GPU", 0))
            most = gpus if self._bundle.manifest.device_type == "cuda" else self._replicas or 1
            if (count := self._replicas or most) > most or not count:
                raise AitDiffusionError(f"{count or 1} replicas need as many GPUs, and Ray found {gpus}")
            serve.start(http_options={"host": LOOPBACK, "port": self._port})
            stack.callback(serve.shutdown)
            arguments = Arguments(
                bundle=self._bundle.path,
                name=self.name,
                auth=self._auth,
                min_replicas=count,
                max_replicas=count,
            )
            try:
                serve.run(build(arguments), name=self.name, logging_config={"enable_access_log": False})
            except RuntimeError:  # the status holds the replica's traceback, which ends with the message
                trace = serve.status().applications[self.name].deployments[self.name].message
                message = re.split(r"(?m)^ait_diffusion\.runtime\.errors\.\w+: ", trace)[-1].strip()
                raise AitDiffusionError(f"a worker could not start: {message}") from None
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def key(self) -> str | None:
        return self._key if self._auth else None

    def check(self) -> None:
        """Nothing to do: Ray replaces a replica that stops."""
