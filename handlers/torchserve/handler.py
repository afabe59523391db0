"""The TorchServe adapter.

The front end calls `handle` again and again with a row for each open request, while the service runs
on its own thread. A request that is not finished is left out of the reply, so its client is sent
nothing, not even a status, until the outcome is known.
"""

import logging
import os
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ts.context import RequestProcessor
from ts.metrics.metric_type_enum import MetricTypes

from ait_diffusion.handlers import metrics, protocol
from ait_diffusion.handlers.protocol import HttpRequest, Reply, Ticket
from ait_diffusion.handlers.service.service import Service
from ait_diffusion.handlers.settings import API_KEY, HEARTBEAT
from ait_diffusion.handlers.torchserve import frontend

# New requests come only with a call, so a call lasts at most a few times what the last one cost.
POLL_SECONDS = (0.01, 0.2)
POLL_COST_RATIO = 5
IDLE_SECONDS, ABANDONED_SECONDS = 1.0, 5.0
HEARTBEAT_SECONDS = 1.0
MORE = "ts_stream_next"


@dataclass
class _Open:
    request: HttpRequest
    ticket: Ticket
    pause: float  # seconds before each line of progress
    last_line: float = field(default_factory=time.monotonic)
    streaming: bool = False  # the status line has been sent


class Handler:
    def __init__(self, context: Any) -> None:
        self._context = context
        os.environ["TS_DECODE_INPUT_REQUEST"] = "false"  # bodies as bytes, whatever the configuration
        frontend.silence_calls()
        if os.environ.get(API_KEY):
            logging.warning(
                "%s has no effect: TorchServe makes its own keys. For a fixed one: ait-diffusion serve --mar",
                API_KEY,
            )
        self._metrics = {
            metric: context.metrics.add_metric_to_cache(
                metric.name, metric.name.rpartition("_")[2], ["model", metric.label], MetricTypes(metric.kind)
            )
            for metric in metrics.METRICS
        }
        folder = Path(context.system_properties["model_dir"])
        self._service = Service.open(folder / "bundle", context.system_properties["gpu_id"], self._record)
        self._open: dict[str, _Open] = {}
        self._ended = threading.Event()
        self._returned: float | None = None
        self._keeper: object = None
        self._called = threading.Event()
        self._watchdog: threading.Thread | None = None
        self._lock = frontend.IdleLock(folder)
        self._lock.idle()

    def handle(self, rows: list[dict[str, Any]]) -> list[bytes]:
        called = time.monotonic()
        if self._watchdog:
            self._called.set()
            self._watchdog.join()
        self._lock.busy()
        self._keeper = self._keeper or frontend.outlive(self._context.cl_socket)
        ids: dict[int, str] = self._context.request_ids
        for gone in self._open.keys() - ids.values():
            self._open.pop(gone).ticket.cancel()
        replies: dict[int, Reply] = {}
        for index, row in enumerate(rows):
            if ids[index] not in self._open and (refusal := self._accept(index, row)):
                replies[index] = refusal

        cost = called - (self._returned or called)
        self._wait(0 if replies else min(max(POLL_COST_RATIO * cost, POLL_SECONDS[0]), POLL_SECONDS[1]))
        fault = self._service.fault
        for index, key in ids.items():
            if key in self._open:
                if fault:
                    self._open[key].ticket.end(fault)
                if reply := self._reply(key):
                    replies[index] = reply

        if not self._open:
            self._lock.idle()
        elif all(entry.streaming for entry in self._open.values()):
            self._called.clear()
            self._watchdog = threading.Thread(target=self._watch, daemon=True)
            self._watchdog.start()
        self._returned = time.monotonic() if self._open else None
        return self._send(rows, replies, replace_worker=fault is not None)

    def _accept(self, index: int, row: dict[str, Any]) -> Reply | None:
        headers = {name.lower(): text for name, text in self._context.get_all_request_header(index).items()}
        try:
            # HTTP calls the payload "body", and gRPC clients call it "data".
            body = bytes(row.get("body") or row.get("data", b""))
            request = HttpRequest.parse(protocol.read_body(body, str(headers.get("content-type", ""))))
        except Exception as error:  # one that escaped would fail every open request
            metrics.record_error(self._record, error)
            return protocol.failure(error)
        ticket = self._service.submit(request)
        ticket.when_ended(lambda _: self._ended.set())
        self._open[self._context.request_ids[index]] = _Open(
            request, ticket, HEARTBEAT_SECONDS if HEARTBEAT in headers else 0
        )
        return None

    def _wait(self, seconds: float) -> None:
        """Until a request ends or the time is up, and then for as long as returning would strand one."""
        while True:
            self._ended.clear()
            done = [entry.ticket.done() for entry in self._open.values()]
            if all(done) or ((any(done) or not seconds) and self._lock.may_return()):
                return
            self._ended.wait(seconds or POLL_SECONDS[0])
            seconds = 0

    def _reply(self, key: str) -> Reply | None:
        entry = self._open[key]
        if entry.ticket.done():
            del self._open[key]
            reply = protocol.reply(entry.request, entry.ticket.outcome())
            return Reply(200, protocol.JSON_LINES, reply.body, {MORE: "false"}) if entry.streaming else reply
        is_due = time.monotonic() >= entry.last_line + entry.pause
        if (
            entry.request.stream and is_due and entry.ticket.progress[1]
        ):  # accepted: a refusal keeps its status
            entry.streaming, entry.last_line = True, time.monotonic()
            return Reply(200, protocol.JSON_LINES, protocol.progress_line(entry.ticket), {MORE: "true"})
        return None

    def _send(self, rows: list[Any], replies: dict[int, Reply], replace_worker: bool) -> list[bytes]:
        context = self._context
        for index in context.request_ids.keys() - replies.keys():
            del context.request_ids[index]  # TorchServe encodes its reply from this dictionary
        for index, reply in replies.items():
            context.set_response_status(reply.status, "", index)
            for name, text in {"content-type": reply.content_type, **reply.headers}.items():
                context.set_response_header(index, name, text)
        if replace_worker:
            # At a row that it does not know, the front end kills the worker, having delivered the rows
            # before it. Exiting instead would race with the next request, and could lose it.
            context.request_ids[len(rows)] = "replace-this-worker"
            context.request_processor.append(RequestProcessor({}))
            rows.append({})
        # Without a criterion, TorchServe would turn the MORE header of every row to "false".
        context.stopping_criteria = [lambda _: None] * len(rows)
        return [replies[index].body if index in replies else b"" for index in range(len(rows))]

    def _watch(self) -> None:
        """When the last open stream loses its client, the only sign is that no call comes."""
        if not self._called.wait(IDLE_SECONDS):
            self._lock.idle()
        if not self._called.wait(ABANDONED_SECONDS - IDLE_SECONDS):
            for entry in self._open.values():
                entry.ticket.cancel()

    def _record(self, metric: metrics.Metric, label: str, value: float) -> None:
        self._metrics[metric].add_or_update(value, [self._context.model_name, label])
