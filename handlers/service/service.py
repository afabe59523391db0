"""The request service: one device, one thread that steps it, and requests that come and go between steps."""

import io
import logging
import os
import threading
import time
import zlib
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Self

import torch

from ait_diffusion.handlers import metrics
from ait_diffusion.handlers.protocol import MAX_PIXELS, BusyError, Result, Ticket
from ait_diffusion.handlers.service.batcher import BatchScheduler, QueuedImage
from ait_diffusion.handlers.service.gpu_claim import GpuClaim
from ait_diffusion.runtime.bundle.bundle import Bundle
from ait_diffusion.runtime.device.device import Event
from ait_diffusion.runtime.engine import WARM_UP_SCHEDULER, GeneratedImage
from ait_diffusion.runtime.errors import AitDiffusionError, DeviceError, DeviceMemoryError
from ait_diffusion.runtime.options import Options
from ait_diffusion.runtime.parameters import save_png
from ait_diffusion.runtime.pipeline import Pipeline

MAX_REQUESTS = 128
STEPS_AHEAD = 2  # queued on the GPU: enough to hide the host, few enough that a new request joins soon
ENCODERS = 4

log = logging.getLogger(__name__)


@dataclass
class _Request:
    arrived: float | None  # None once its first step has begun
    steps: int
    count: int
    step: int = 0
    warnings: list[str] = field(default_factory=list)
    results: dict[int, tuple[bytes, int, bool]] = field(default_factory=dict)


class Service:
    """Owns a pipeline and answers requests from any thread.

    `fault` is set once the device is lost. Every request then fails with it, and only a new process helps.
    """

    def __init__(
        self, pipe: Pipeline, record: metrics.Record, gpu: GpuClaim | None = None, threads: int = 0
    ) -> None:
        """`threads` is how many torch uses for a step, if not its default."""
        self.fault: DeviceError | None = None
        self._pipe, self._record, self._gpu, self._threads = pipe, record, gpu, threads
        self._changed = threading.Condition()  # guards the four below
        self._requests: dict[Ticket, _Request] = {}
        self._arrivals: list[list[QueuedImage]] = []
        self._steps: Counter[int] = Counter()  # by batch size, since they were last recorded
        self._closed = False
        self._batcher = BatchScheduler(pipe.bundle.manifest.max_batch)
        self._events: deque[Event] = deque()
        self._encoders = ThreadPoolExecutor(ENCODERS, "ait-encode")
        self._thread = threading.Thread(target=self._run, name="ait-step", daemon=True)
        self._thread.start()

    @classmethod
    def open(cls, bundle: str | os.PathLike[str], gpu_index: int | None, record: metrics.Record) -> Self:
        """Load a bundle, on the GPU that the server chose if it is built for one, and warm it up.

        On a CPU the calling thread has one torch thread until `close`. With a second OpenMP team, the threads
        of both would sleep between parallel regions, which can double the time of a small step.
        """
        device, gpu = "cpu", None
        if Bundle.open(bundle).manifest.device_type == "cuda":
            device = f"cuda:{gpu_index or 0}"
            if (gpu_index or 0) < torch.cuda.device_count():  # otherwise loading says what is missing
                gpu = GpuClaim(str(torch.cuda.get_device_properties(device).uuid))
        threads = 0
        if device == "cpu":
            threads = torch.get_num_threads()
            torch.set_num_threads(1)
        pipe = Pipeline.load(bundle, device=device)
        if device != "cpu":
            pipe.warm_up()
        service = cls(pipe, record, gpu, threads)
        # cuBLAS and cuDNN keep state per thread, so the stepping thread needs a request of its own.
        service._record = lambda *_: None
        service.submit(
            Options.parse({"prompt": "", "num_inference_steps": 2, "scheduler": WARM_UP_SCHEDULER})
        ).result()
        service._record = record
        return service

    def submit(self, options: Options, on_progress: Callable[[Ticket], object] | None = None) -> Ticket:
        """Start a request. Every failure, a refusal included, arrives through the ticket."""
        ticket = Ticket(on_progress)
        ticket.when_ended(self._ended)
        try:
            self._check_room()  # Before any work for it, and again once it has the lock.
            jobs = self._pipe.start(options, max_pixels=MAX_PIXELS)
            loras = jobs[0].request.loras
            request = _Request(time.monotonic(), sum(job.steps for job in jobs), len(jobs))
            ticket.progress = (0, request.steps)
            with self._changed:
                self._check_room()
                self._requests[ticket] = request
                self._arrivals.append(
                    [QueuedImage(ticket, index, job, loras) for index, job in enumerate(jobs)]
                )
                self._record(metrics.IN_FLIGHT, self._pipe.executor.name, len(self._requests))
                self._changed.notify()
        except Exception as error:
            self._fail([ticket], error)
        return ticket

    def close(self) -> None:
        """Fail what is in flight and free the device."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()
        self._encoders.shutdown()
        self._fail(list(self._requests), DeviceError("the worker is shutting down"))
        self._pipe.close()
        self._take_threads()
        if self._gpu:
            self._gpu.release()

    def _check_room(self) -> None:
        if self.fault or self._closed:
            raise self.fault or DeviceError("the worker is shutting down")
        if len(self._requests) >= MAX_REQUESTS:
            raise BusyError(f"the worker already holds {MAX_REQUESTS} requests", fix="retry later")

    def _take_threads(self) -> None:
        if self._threads:
            torch.set_num_threads(self._threads)

    def _run(self) -> None:
        self._take_threads()
        while not self.fault and self._run_one_batch():
            pass

    def _run_one_batch(self) -> bool:
        with self._changed:
            if self._closed:
                return False
            while self._arrivals:
                self._batcher.add(self._arrivals.pop(0))
            self._batcher.prune()
            if not (batch := self._batcher.next_batch()):
                self._changed.wait()
                return True
        try:
            if batch[0].job.done:
                self._decode(batch[0])
            else:
                self._step(batch)
        except Exception as error:
            if not (isinstance(error, DeviceMemoryError) and self._batcher.retry_after_oom(batch)):
                self._fail([entry.ticket for entry in batch], error)
        return True

    def _step(self, batch: list[QueuedImage]) -> None:
        now = time.monotonic()
        self._pipe.step([entry.job for entry in batch])
        self._events.append(self._pipe.executor.record_event())
        with self._changed:
            self._steps[len(batch)] += 1
            requests = {e.ticket: self._requests[e.ticket] for e in batch if e.ticket in self._requests}
        for entry in batch:
            entry.started = entry.started or now
        for ticket, request in requests.items():
            if request.arrived:
                self._record(metrics.STAGE_SECONDS, "queue", max(now - request.arrived, 0))
                request.arrived = None
            request.step += sum(entry.ticket is ticket for entry in batch)
            ticket.advance(request.step, request.steps)
        while len(self._events) > STEPS_AHEAD:
            self._events.popleft().synchronize()

    def _decode(self, entry: QueuedImage) -> None:
        start = time.monotonic()
        result = self._pipe.finish(entry.job)
        self._batcher.entries.remove(entry)
        times = {"denoise": start - (entry.started or start), "decode": time.monotonic() - start}
        self._encoders.submit(self._encode, entry.ticket, entry.index, result, entry.job.warnings, times)

    def _encode(
        self, ticket: Ticket, index: int, result: GeneratedImage, warnings: list[str], times: dict[str, float]
    ) -> None:
        try:
            start, png = time.monotonic(), io.BytesIO()
            # On images with grain, searching for repeats takes half as long again and finds none.
            save_png(result.image, png, compress_level=1, compress_type=zlib.Z_RLE)
            for stage, seconds in {**times, "encode": time.monotonic() - start}.items():
                self._record(metrics.STAGE_SECONDS, stage, seconds)
            self._record(metrics.IMAGES, str(result.flagged).lower(), 1)
            with self._changed:
                if (request := self._requests.get(ticket)) is None:
                    return
                request.results[index] = (png.getvalue(), result.seed, result.flagged)
                request.warnings += [warning for warning in warnings if warning not in request.warnings]
                if len(request.results) < request.count:
                    return
            images, seeds, flagged = zip(*(request.results[i] for i in range(request.count)), strict=True)
            ticket.end(Result(list(images), list(seeds), list(flagged), request.warnings))
        except Exception as error:
            self._fail([ticket], error)

    def _fail(self, tickets: list[Ticket], error: Exception) -> None:
        # Tickets get a new error each time: the traceback of the raised one keeps device memory alive.
        if isinstance(error, DeviceError) and not self._closed:
            with self._changed:
                if not self.fault:
                    log.error("the device is lost: %s", error)
                    fix = "the worker is being replaced; send the request again"
                    self.fault = DeviceError(error.what, cause=error.cause, fix=fix)
                tickets = [*tickets, *self._requests]
                failure: AitDiffusionError = self.fault
                self._changed.notify()
        elif isinstance(error, AitDiffusionError):
            failure = type(error)(error.what, cause=error.cause, fix=error.fix)
        else:
            log.error("a request failed", exc_info=error)
            failure = AitDiffusionError(f"internal error ({type(error).__name__}); see the worker's log")
        for ticket in tickets:
            ticket.end(failure)

    def _ended(self, ticket: Ticket) -> None:
        with self._changed:
            self._requests.pop(ticket, None)
            steps, self._steps = self._steps, Counter()
            self._record(metrics.IN_FLIGHT, self._pipe.executor.name, len(self._requests))
            self._changed.notify()
        if not isinstance(outcome := ticket.outcome(), Result):
            metrics.record_error(self._record, outcome)
        for size, count in steps.items():
            self._record(metrics.STEPS, str(size), count)
        if self._gpu and (used := self._gpu.memory_used()) is not None:
            self._record(metrics.GPU_MEMORY, self._pipe.executor.name, used)
