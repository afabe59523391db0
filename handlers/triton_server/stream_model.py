"""The Triton model that holds the service. It is decoupled: progress first, then the result."""

import json
import os
import threading
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as pb

from ait_diffusion.handlers import metrics, protocol
from ait_diffusion.handlers.protocol import Result, ServedOptions, Ticket
from ait_diffusion.handlers.service.supervisor import Supervisor
from ait_diffusion.handlers.settings import API_KEY
from ait_diffusion.handlers.triton_server import model_config
from ait_diffusion.runtime.errors import AitDiffusionError, RequestError

_CODES = {
    "bad_request": "INVALID_ARG",
    "cancelled": "CANCELLED",
    "busy": "UNAVAILABLE",
    "device": "UNAVAILABLE",
}
_DTYPES = {"STRING": object, "INT64": np.int64, "BOOL": bool}


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        self._name = arguments["model_name"]
        if os.environ.get(API_KEY):
            pb.Logger.log_warn(f"{API_KEY} has no effect: Triton shows a model no headers to check")
        self._kinds = model_config.input_kinds()
        self._lock = threading.Lock()
        self._series: dict[tuple[metrics.Metric, str], Any] = {}
        self._families = {
            metric: pb.MetricFamily(
                metric.name, metric.description, getattr(pb.MetricFamily, metric.kind.upper())
            )
            for metric in metrics.METRICS
        }
        bundle = Path(arguments["model_repository"], arguments["model_version"], "bundle")
        on_gpu = arguments["model_instance_kind"] == "GPU"
        try:
            _check_numpy()
            self._service = Supervisor(
                bundle, int(arguments["model_instance_device_id"]) if on_gpu else None, self._record
            )
            self._service.start()
        except AitDiffusionError as error:
            raise pb.TritonModelException(str(error)) from None

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            self._start(request)

    def finalize(self) -> None:
        self._service.close()

    def _start(self, request: Any) -> None:
        sender = request.get_response_sender()
        forwarded = json.loads(request.parameters()).get("forwarded")  # by the plain model

        def advance(ticket: Ticket) -> None:
            if sender.is_cancelled():
                ticket.cancel()
            elif not forwarded and ticket.progress[0]:
                (step, steps), preview = ticket.progress, ticket.take_preview()
                outputs = {"step": step, "steps": steps, "preview": preview}
                sender.send(_response({name: [value] for name, value in outputs.items() if value}))

        def finish(outcome: Result | BaseException) -> None:
            if isinstance(outcome, Result):
                response = _response({**vars(outcome), "warnings": [w.encode() for w in outcome.warnings]})
            else:
                error = protocol.describe(outcome)["error"]
                code = _CODES.get(error["type"], "INTERNAL")
                message = f"{code}|{error['message']}" if forwarded else error["message"]
                response = pb.InferenceResponse(error=pb.TritonError(message, getattr(pb.TritonError, code)))
            sender.send(response, flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

        try:
            options = self._options(request)
        except RequestError as error:
            metrics.record_error(self._record, error)
            return finish(error)
        self._service.submit(options, advance).when_ended(lambda ticket: finish(ticket.outcome()))

    def _options(self, request: Any) -> ServedOptions:
        values = {tensor.name(): tensor.as_numpy().item() for tensor in request.inputs()}
        protocol.check_size(sum(len(value) for value in values.values() if isinstance(value, bytes)))
        for name, value in values.items():
            try:
                if isinstance(value, bytes):
                    text = value.decode()
                    values[name] = (
                        json.loads(text) if self._kinds.get(name) == model_config.JSON_TEXT else text
                    )
            except (ValueError, RecursionError) as error:
                raise RequestError(f"{name} cannot be read: {error}") from None
        try:
            return ServedOptions.parse(
                {k.removesuffix(model_config.JSON_SUFFIX): v for k, v in values.items()}
            )
        except RequestError as error:
            raise RequestError(
                error.what, fix=f"the inputs, each of shape [1], are {model_config.signature()}"
            ) from None

    def _record(self, metric: metrics.Metric, label: str, value: float) -> None:
        with self._lock:
            if (series := self._series.get((metric, label))) is None:
                buckets = {"buckets": metrics.BUCKETS} if metric.kind == "histogram" else {}
                labels = {"model": self._name, metric.label: label}
                series = self._series[metric, label] = self._families[metric].Metric(labels=labels, **buckets)
            getattr(series, {"counter": "increment", "gauge": "set", "histogram": "observe"}[metric.kind])(
                value
            )


def _response(outputs: dict[str, list[Any]]) -> Any:
    types = {**model_config.RESULTS, **model_config.PROGRESS}
    arrays = {name: np.array(values, _DTYPES[types[name]]) for name, values in outputs.items()}
    return pb.InferenceResponse([pb.Tensor(name, array) for name, array in arrays.items()])


def _check_numpy() -> None:
    """A Python backend that was built for NumPy 1 returns wrong tensors under NumPy 2, without an error."""
    sample = np.arange(1, 4)
    try:
        copy = pb.Tensor.from_dlpack("copy", pb.Tensor("sample", sample).to_dlpack()).as_numpy()
    except Exception:
        copy = None
    if not np.array_equal(copy, sample):
        raise AitDiffusionError(
            f"this Triton's Python backend corrupts tensors under NumPy {np.__version__}",
            fix="pip install 'numpy<2' in the server's environment",
        )
