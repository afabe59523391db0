"""The service's metrics, declared once. Each adapter hands them to its server's Prometheus endpoint."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from ait_diffusion.handlers.protocol import classify

BUCKETS = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0]


class Metric(NamedTuple):
    name: str
    kind: Literal["counter", "gauge", "histogram"]
    label: str
    description: str


STAGE_SECONDS = Metric("ait_stage_seconds", "histogram", "stage", "Time in queue, denoise, decode or encode")
STEPS = Metric("ait_steps_total", "counter", "batch_size", "Denoising steps, by the images that shared each")
IMAGES = Metric("ait_images_total", "counter", "flagged", "Images made")
ERRORS = Metric("ait_errors_total", "counter", "kind", "Requests that failed or were cancelled")
IN_FLIGHT = Metric("ait_requests_in_flight", "gauge", "device", "Requests that the worker holds")
GPU_MEMORY = Metric("ait_gpu_memory_bytes", "gauge", "device", "Memory in use on the worker's GPU")
METRICS = [STAGE_SECONDS, STEPS, IMAGES, ERRORS, IN_FLIGHT, GPU_MEMORY]
METHODS = {"counter": "inc", "gauge": "set", "histogram": "observe"}  # in prometheus_client and in Ray

# Takes the metric, the value of its label, and a number. Called from any thread.
Record = Callable[[Metric, str, float], None]


def record_error(record: Record, error: BaseException) -> None:
    record(ERRORS, classify(error)[0], 1)
