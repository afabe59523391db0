"""The Ray Serve adapter: one replica per GPU, scaled by the requests that are waiting."""

import asyncio
import hmac
import os
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray
from pydantic import BaseModel, ConfigDict, Field
from ray import serve
from ray.serve import metrics as ray_metrics
from ray.serve._private import replica as ray_replica
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from ait_diffusion.handlers import metrics, protocol
from ait_diffusion.handlers.packaging import check_name
from ait_diffusion.handlers.ports import LOOPBACK
from ait_diffusion.handlers.protocol import HttpRequest, Reply, Result, Ticket
from ait_diffusion.handlers.ray_serve import openai_images
from ait_diffusion.handlers.service.supervisor import Supervisor
from ait_diffusion.runtime.bundle.bundle import Bundle
from ait_diffusion.runtime.errors import AitDiffusionError, RequestError
from ait_diffusion.runtime.options import Options

API_KEY = "AIT_DIFFUSION_API_KEY"
OPENAI_PATH = "/v1/images/generations"
PROGRESS_SECONDS = 0.05


class Arguments(BaseModel):
    """The `args` of the application in a Ray Serve configuration file."""

    model_config = ConfigDict(extra="forbid")

    bundle: Path  # the same path on every node
    name: str = "sd"
    auth: bool = True  # require the key in $AIT_DIFFUSION_API_KEY
    min_replicas: int = Field(1, ge=0)
    max_replicas: int = Field(8, ge=1)


class Replica:
    def __init__(self, arguments: Arguments) -> None:
        self._paths = (f"/predictions/{arguments.name}", OPENAI_PATH)
        self._key = os.environ.get(API_KEY, "") if arguments.auth else None
        if self._key == "":
            raise AitDiffusionError(f"{API_KEY} is not set", fix="set it on every node, or pass auth: false")
        _keep_to_loopback()
        self._metrics: dict[metrics.Metric, Any] = {}
        for metric in metrics.METRICS:
            buckets = {"boundaries": metrics.BUCKETS} if metric.kind == "histogram" else {}
            kind = getattr(ray_metrics, metric.kind.title())
            self._metrics[metric] = kind(metric.name, metric.description, tag_keys=(metric.label,), **buckets)
        self._service = Supervisor(arguments.bundle, 0, self._record)  # Ray shows a replica only its own GPU

    async def __call__(self, http: Request) -> Response:
        offered = http.headers.get("authorization", "").encode()
        if self._key and not hmac.compare_digest(offered, f"Bearer {self._key}".encode()):
            return _refusal(401, "send the API key as 'Authorization: Bearer KEY'")
        if http.url.path not in self._paths or http.method != "POST":
            status = 405 if http.url.path in self._paths else 404
            return _refusal(status, f"this server takes POST {' and POST '.join(self._paths)}")
        try:
            values = protocol.read_body(await _body(http), http.headers.get("content-type", ""))
            if http.url.path == OPENAI_PATH:
                return _response(openai_images.reply(await self._generate(openai_images.read(values))))
            if http.url.query:
                raise RequestError("options in the URL are not read", fix=protocol.HOW_TO_SEND)
            request = HttpRequest.parse(values)
        except RequestError as error:
            metrics.record_error(self._record, error)
            return _response(protocol.failure(error))
        if not request.stream:
            return _response(protocol.reply(request, await self._generate(request)))
        ticket = self._service.submit(request)
        try:
            while not (ticket.done() or ticket.progress[0]):  # so that a refusal keeps its status
                await asyncio.sleep(PROGRESS_SECONDS)
        except asyncio.CancelledError:
            ticket.cancel()
            raise
        if ticket.done():
            return _response(protocol.reply(request, ticket.outcome()))
        return StreamingResponse(_lines(request, ticket), media_type=protocol.JSON_LINES)

    def check_health(self) -> None:
        if self._service.fault:
            raise self._service.fault

    def __del__(self) -> None:
        if hasattr(self, "_service"):
            self._service.close()

    async def _generate(self, options: Options) -> Result | BaseException:
        ticket = self._service.submit(options)
        with suppress(AitDiffusionError):
            await asyncio.wrap_future(ticket)  # Ray cancels this, and so the ticket, when the client leaves
        return ticket.outcome()

    def _record(self, metric: metrics.Metric, label: str, value: float) -> None:
        method = {"counter": "inc", "gauge": "set", "histogram": "observe"}[metric.kind]
        getattr(self._metrics[metric], method)(value, {metric.label: label})


def _keep_to_loopback() -> None:
    """Serve opens a replica's internal port on every interface, even when the node is on loopback."""
    if ray.util.get_node_ip_address() == LOOPBACK:
        bind = ray_replica.add_port_to_grpc_server
        ray_replica.add_port_to_grpc_server = lambda server, address: bind(server, f"{LOOPBACK}:0")


async def _body(http: Request) -> bytes:
    protocol.check_size(int(http.headers.get("content-length", 0)))
    body = bytearray()
    async for chunk in http.stream():
        body += chunk
        protocol.check_size(len(body))
    return bytes(body)


async def _lines(request: HttpRequest, ticket: Ticket) -> AsyncIterator[bytes]:
    try:
        while not ticket.done():
            yield protocol.progress_line(ticket)
            await asyncio.sleep(PROGRESS_SECONDS)
        yield protocol.reply(request, ticket.outcome()).body
    finally:
        ticket.cancel()


def _response(reply: Reply) -> Response:
    return Response(reply.body, reply.status, reply.headers, reply.content_type)


def _refusal(status: int, message: str) -> Response:
    return JSONResponse(protocol.describe(RequestError(message)), status)


def build(arguments: Arguments) -> Any:
    """The application, for `serve.run` or as the `import_path` of a configuration file."""
    check_name(arguments.name)
    manifest = Bundle.open(arguments.bundle).manifest
    deployment = serve.deployment(
        name=arguments.name,
        ray_actor_options={"num_cpus": 1, "num_gpus": int(manifest.device_type == "cuda")},
        max_ongoing_requests=8 * manifest.max_batch,
        max_queued_requests=256,
        max_constructor_retry_count=1,
        graceful_shutdown_timeout_s=120,
        autoscaling_config={
            "min_replicas": arguments.min_replicas,
            "max_replicas": max(arguments.min_replicas, arguments.max_replicas),
            "target_ongoing_requests": 2 * manifest.max_batch,  # a full batch, and the next one waiting
        },
    )(Replica)
    return deployment.bind(arguments.model_copy(update={"bundle": arguments.bundle.resolve()}))
