"""The HTTP application in front of a private TorchServe, which is how `serve` runs it.

TorchServe's own front end cannot be given a key, drained, limited in the uploads that it buffers, or kept
from parsing forms. It also notices that a client has left only in a stream, so every request goes as one.
"""

import base64
import json
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import httpx

from ait_diffusion.handlers import metrics, protocol
from ait_diffusion.handlers.http.launch import Uvicorn
from ait_diffusion.handlers.http.prometheus import Prometheus
from ait_diffusion.handlers.protocol import BusyError, Result, ServedOptions, Ticket, TooLargeError
from ait_diffusion.handlers.service.admission import Admission
from ait_diffusion.handlers.service.model import describe_model
from ait_diffusion.handlers.settings import HEARTBEAT, Settings
from ait_diffusion.handlers.torchserve.launch import TorchServe
from ait_diffusion.runtime.bundle.bundle import Bundle
from ait_diffusion.runtime.errors import DeviceError


class TorchServeGateway(Uvicorn):
    def __init__(self, model: Bundle | Path, name: str | None, settings: Settings) -> None:
        self.torchserve = TorchServe(model, name, settings.port, auth=bool(settings.key), private=True)
        self.log, name, prometheus = self.torchserve.log, self.torchserve.name, Prometheus()
        remote = _RemoteModel(self.torchserve, prometheus.recorder(name))
        prometheus.relayed = remote.metrics
        super().__init__({name: remote}, prometheus, settings)


class _RemoteModel:
    def __init__(self, server: TorchServe, record: metrics.Record) -> None:
        self._server, self._record = server, record
        self._admission = Admission(server.manifest)
        self._started = threading.Event()
        self._stack = ExitStack()
        # A connection is not used again, because TorchServe closes some without saying so.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self._client = httpx.Client(trust_env=False, timeout=None, limits=limits)
        self.check = server.check

    def start(self) -> None:
        self._stack.enter_context(self._server)
        self._admission.workers = len(self._server.workers())
        if key := self._server.key():
            self._client.headers["Authorization"] = f"Bearer {key}"
        self._started.set()

    def close(self) -> None:
        self._admission.close()
        self._stack.close()

    def is_ready(self) -> bool:
        with suppress(httpx.TransportError):
            return self._started.is_set() and any(w["status"] == "READY" for w in self._server.workers())
        return False

    def describe(self) -> dict[str, Any]:
        return describe_model(self._server.manifest)

    def metrics(self) -> str:
        return self._client.get(self._server.metrics_url).text if self._started.is_set() else ""

    def submit(self, options: ServedOptions, on_progress: Callable[[Ticket], object] | None = None) -> Ticket:
        ticket = Ticket(on_progress)
        if not self._started.is_set():
            ticket.end(BusyError("the model is loading", fix="retry later"))
        elif self._admission.admit(ticket, options):
            threading.Thread(target=self._forward, args=[ticket, options], daemon=True).start()
            return ticket
        self._record(metrics.ERRORS, "busy", 1)
        return ticket

    def _forward(self, ticket: Ticket, options: ServedOptions) -> None:
        # Only what the client sent, because an archive has the options of the release that made it.
        fields = {name: getattr(options, name) for name in options.model_fields_set - {"response_format"}}
        body, headers = protocol.json_line(fields | {"stream": True}), {"Content-Type": protocol.JSON}
        if not fields.get("stream"):
            headers[HEARTBEAT] = "true"
        try:
            protocol.check_size(len(body))
            with self._client.stream("POST", self._server.url, content=body, headers=headers) as response:
                if response.is_success:
                    for line in response.iter_lines():
                        _relay(json.loads(line), ticket)
                        if ticket.done():
                            break
                else:
                    _relay(json.loads(response.read()), ticket)
        except TooLargeError as error:
            ticket.end(error)
        except (httpx.TransportError, json.JSONDecodeError):
            pass
        finally:
            if not ticket.done():
                self._record(metrics.ERRORS, "device", 1)
                ticket.end(DeviceError("TorchServe lost its worker, or has none free", fix="retry later"))


def _relay(line: dict[str, Any], ticket: Ticket) -> None:
    if "step" in line:
        ticket.advance(line["step"], line["steps"], base64.b64decode(line.get("preview", "")))
    elif "images" in line:
        line["images"] = list(map(base64.b64decode, line["images"]))
        ticket.end(Result(**line))
    elif "error" in line:
        ticket.end(protocol.error_of_kind(line["error"]["type"], line["error"]["message"]))
