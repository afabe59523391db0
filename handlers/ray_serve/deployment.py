"""The Ray Serve adapter: one replica per GPU, scaled by the requests that are waiting."""

import os
import threading
from pathlib import Path
from typing import Any

import ray
from pydantic import BaseModel, ConfigDict, Field
from ray import serve
from ray.serve import metrics as ray_metrics
from ray.serve._private import replica as ray_replica
from starlette.types import ASGIApp

from ait_diffusion.handlers import metrics
from ait_diffusion.handlers.http.app import create_app
from ait_diffusion.handlers.http.middleware import log_to_stderr
from ait_diffusion.handlers.packaging import check_name
from ait_diffusion.handlers.ports import LOOPBACK
from ait_diffusion.handlers.service.admission import MAX_REQUESTS
from ait_diffusion.handlers.service.reloading import ReloadingModel
from ait_diffusion.handlers.settings import API_KEY, DRAIN_SECONDS, FLUSH_SECONDS
from ait_diffusion.runtime.bundle.bundle import Bundle
from ait_diffusion.runtime.errors import AitDiffusionError


class Arguments(BaseModel):
    """The `args` of the application in a Ray Serve configuration file."""

    model_config = ConfigDict(extra="forbid")

    bundle: Path  # the same path on every node
    name: str = "sd"
    more_bundles: dict[str, Path] = {}  # by name; every replica loads them all
    auth: bool = True  # require the key in $AIT_DIFFUSION_API_KEY
    cors_origins: list[str] = []
    drain_seconds: float = Field(DRAIN_SECONDS, ge=0)
    min_replicas: int = Field(1, ge=0)
    max_replicas: int = Field(8, ge=1)


class Replica:
    def __init__(self, bundles: dict[str, Path], arguments: Arguments) -> None:
        self._models: dict[str, ReloadingModel] = {}
        key = os.environ.get(API_KEY, "") if arguments.auth else None
        if key == "":
            raise AitDiffusionError(f"{API_KEY} is not set", fix="set it on every node, or pass auth: false")
        _keep_to_loopback()
        log_to_stderr()
        self._metrics: dict[metrics.Metric, Any] = {}
        for metric in metrics.METRICS:
            buckets = {"boundaries": metrics.BUCKETS} if metric.kind == "histogram" else {}
            kind, tags = getattr(ray_metrics, metric.kind.title()), ("model", metric.label)
            self._metrics[metric] = kind(metric.name, metric.description, tag_keys=tags, **buckets)
        for name, bundle in bundles.items():  # Ray shows a replica only its own GPU
            self._models[name] = ReloadingModel(str(bundle), self._recorder(name))
            self._models[name].start()
        self._app = create_app(self._models, self._recorder, key=key, cors_origins=arguments.cors_origins)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._app

    def reload(self) -> None:
        for model in self._models.values():
            model.reload()

    def close_after(self, seconds: float) -> None:
        """Requests that are still open then get a 503. When Ray's own time is up, it just hangs up."""
        timer = threading.Timer(seconds, self._close)
        timer.daemon = True
        timer.start()

    def check_health(self) -> None:
        for model in self._models.values():
            if model.current.fault:
                raise model.current.fault

    def __del__(self) -> None:
        self._close()

    def _close(self) -> None:
        for model in self._models.values():
            model.close()

    def _recorder(self, model: str) -> metrics.Record:
        def record(metric: metrics.Metric, label: str, value: float) -> None:
            tags = {"model": model, metric.label: label}
            getattr(self._metrics[metric], metrics.METHODS[metric.kind])(value, tags)

        return record


def _keep_to_loopback() -> None:
    """Serve opens a replica's internal port on every interface, even when the node is on loopback."""
    if ray.util.get_node_ip_address() == LOOPBACK:
        bind = ray_replica.add_port_to_grpc_server
        ray_replica.add_port_to_grpc_server = lambda server, address: bind(server, f"{LOOPBACK}:0")


def build(arguments: Arguments) -> Any:
    """The application, for `serve.run` or as the `import_path` of a configuration file."""
    named = {arguments.name: arguments.bundle, **arguments.more_bundles}
    bundles = {check_name(name): path.expanduser().absolute() for name, path in named.items()}
    manifests = [Bundle.open(path).manifest for path in bundles.values()]
    deployment = serve.deployment(
        name=arguments.name,
        ray_actor_options={"num_cpus": 1, "num_gpus": int(any(m.device_type == "cuda" for m in manifests))},
        # More than the workers admit, so that they decide by a request's work and Ray's queue stays empty.
        max_ongoing_requests=(len(bundles) + 1) * MAX_REQUESTS,
        max_queued_requests=MAX_REQUESTS,
        max_constructor_retry_count=1,
        graceful_shutdown_timeout_s=arguments.drain_seconds + FLUSH_SECONDS,
        autoscaling_config={
            "min_replicas": arguments.min_replicas,
            "max_replicas": max(arguments.min_replicas, arguments.max_replicas),
            "target_ongoing_requests": 2 * manifests[0].max_batch,  # a full batch, and the next one waiting
        },
    )(serve.ingress()(Replica))
    return deployment.bind(bundles, arguments)
