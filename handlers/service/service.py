"""The request service: one device, one thread that steps it, and requests that come and go between steps."""

import itertools
import logging
import os
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self

import torch

from ait_diffusion.handlers import metrics
from ait_diffusion.handlers.protocol import MAX_PIXELS, Result, ServedOptions, Ticket
from ait_diffusion.handlers.service import gpu_claim
from ait_diffusion.handlers.service.admission import Admission
from ait_diffusion.handlers.service.batcher import BatchScheduler, QueuedImage
from ait_diffusion.handlers.service.encoding import encode_image
from ait_diffusion.handlers.service.readers import Readers
from ait_diffusion.runtime.bundle.bundle import Bundle
from ait_diffusion.runtime.device.device import Event
from ait_diffusion.runtime.device.host_memory import return_free_memory
from ait_diffusion.runtime.engine import WARM_UP_SCHEDULER, GeneratedImage
from ait_diffusion.runtime.errors import DeviceError, DeviceMemoryError, ModuleError, RequestError
from ait_diffusion.runtime.pipeline import Pipeline
from ait_diffusion.runtime.sampling.preview import preview
from ait_diffusion.runtime.sampling.request import Job

STEPS_AHEAD = 2  # queued on the GPU: enough to hide the host, few enough that a new request joins soon
ENCODERS = 4
TRIM_IMAGES = 50  # after each so many, free memory goes back, because mixed sizes fragment the heap
PREVIEW_SECONDS, PREVIEW_SHARE = 0.1, 0.1  # the least time between two, and the most of the device's time

log = logging.getLogger(__name__)


@dataclass
class _Request:
    options: ServedOptions
    arrived: float | None  # None once its first step has begun
    steps: int = 0
    step: int = 0
    preview_due: float = 0.0
    warnings: list[str] = field(default_factory=list)
    results: dict[int, tuple[bytes, int | None, bool]] = field(default_factory=dict)


class Service:
    """Owns a pipeline and answers requests from any thread.

    `fault` is set once the device is lost. Every request then fails with it, and only a new process helps.
    """

    def __init__(
        self, pipe: Pipeline, record: metrics.Record, gpu_uuid: str | None = None, threads: int = 0
    ) -> None:
        """`threads` is how many torch uses for a step, if not its default."""
        self.fault: DeviceError | None = None
        self.manifest = pipe.bundle.manifest
        self._pipe, self._record, self._gpu_uuid, self._threads = pipe, record, gpu_uuid, threads
        self._admission = Admission(self.manifest)
        self._changed = threading.Condition()  # guards the four below
        self._requests: dict[Ticket, _Request] = {}
        self._arrivals: list[list[QueuedImage]] = []
        self._steps: Counter[int] = Counter()  # by batch size, since they were last recorded
        self._closed = False
        self._batcher = BatchScheduler(self.manifest.max_batch)
        self._decoded = itertools.count(1)
        self._events: deque[Event] = deque()
        self._readers = Readers(self._read, lambda: self._use_threads(1))
        self._encoders = ThreadPoolExecutor(ENCODERS, "ait-encode")
        self._thread = threading.Thread(target=self._run, name="ait-step", daemon=True)
        self._thread.start()

    @classmethod
    def open(
        cls,
        bundle: str | os.PathLike[str],
        gpu_index: int | None,
        record: metrics.Record,
        claim: Callable[[str], object] = gpu_claim.hold,
    ) -> Self:
        """Load a bundle, on the GPU that the server chose if it is built for one, and warm it up.

        On a CPU every thread but the stepping one has one torch thread until `close`. With a second OpenMP
        team, the threads of both would sleep between parallel regions, which can double a small step's time.
        """
        device, uuid = "cpu", None
        if Bundle.open(bundle).manifest.device_type == "cuda":
            device = f"cuda:{gpu_index or 0}"
            if (gpu_index or 0) < torch.cuda.device_count():  # otherwise loading says what is missing
                claim(uuid := str(torch.cuda.get_device_properties(device).uuid))
        threads = 0
        if device == "cpu":
            threads = torch.get_num_threads()
            torch.set_num_threads(1)
        pipe = Pipeline.load(bundle, device=device)
        if device != "cpu":
            pipe.warm_up()
        service = cls(pipe, record, uuid, threads)
        # cuBLAS and cuDNN keep state per thread, so the stepping thread needs a request of its own.
        service._record = lambda *_: None
        service.submit(ServedOptions(prompt="", num_inference_steps=2, scheduler=WARM_UP_SCHEDULER)).result()
        service._record = record
        return service

    def submit(self, options: ServedOptions, on_progress: Callable[[Ticket], object] | None = None) -> Ticket:
        """Start a request, and return at once. Every failure, a refusal too, arrives through the ticket."""
        ticket = Ticket(on_progress)
        ticket.when_ended(self._ended)
        with self._changed:
            if self.fault:
                ticket.end(self.fault)
            elif self._admission.admit(ticket, options):
                self._requests[ticket] = _Request(options, time.monotonic())
                self._record(metrics.IN_FLIGHT, self._pipe.executor.name, len(self._requests))
                self._readers.submit(ticket, options)
        return ticket

    def close(self) -> None:
        """Fail what is in flight and free the device."""
        with self._changed:
            self._admission.close()
            self._closed = True
            self._changed.notify()
        self._thread.join()
        self._readers.shutdown()
        self._encoders.shutdown()
        self._pipe.close()
        self._use_threads(self._threads)

    def _read(self, ticket: Ticket) -> None:
        """Check a request, decode its files and plan its steps."""
        if (request := self._requests.get(ticket)) is None:
            return
        try:
            jobs = self._pipe.start(request.options, max_pixels=MAX_PIXELS)
        except Exception as error:
            return self._fail([ticket], error)
        request.steps, loras = sum(job.steps for job in jobs), jobs[0].request.loras
        ticket.advance(0, request.steps)
        with self._changed:
            self._arrivals.append([QueuedImage(ticket, index, job, loras) for index, job in enumerate(jobs)])
            self._changed.notify()

    def _use_threads(self, count: int) -> None:
        if self._threads:
            torch.get_num_threads()  # A thread's first use of torch resets it to what any thread set last.
            torch.set_num_threads(count)

    def _run(self) -> None:
        self._use_threads(self._threads)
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
            own = [entry for entry in batch if entry.ticket is ticket]
            request.step += len(own)
            ticket.advance(request.step, request.steps, self._preview(request, own[0].job))
        while len(self._events) > STEPS_AHEAD:
            self._events.popleft().synchronize()

    def _preview(self, request: _Request, job: Job) -> bytes | None:
        """Streams share one allowance of the device's time, so more of them get fewer previews each."""
        if not request.options.previews or (start := time.monotonic()) < request.preview_due:
            return None
        jpeg = None
        with suppress(DeviceMemoryError, ModuleError):  # the finished image may still decode
            jpeg = encode_image(preview(self._pipe, job), "jpeg")
        end, streams = time.monotonic(), sum(r.options.previews for r in list(self._requests.values()))
        request.preview_due = end + max(PREVIEW_SECONDS, (end - start) * streams / PREVIEW_SHARE)
        return jpeg

    def _decode(self, entry: QueuedImage) -> None:
        start = time.monotonic()
        result = self._pipe.finish(entry.job)
        self._batcher.entries.remove(entry)
        times = {"denoise": start - (entry.started or start), "decode": time.monotonic() - start}
        self._encoders.submit(self._encode, entry.ticket, entry.index, result, entry.job.warnings, times)
        if next(self._decoded) % TRIM_IMAGES == 0:
            return_free_memory()

    def _encode(
        self, ticket: Ticket, index: int, result: GeneratedImage, warnings: list[str], times: dict[str, float]
    ) -> None:
        if (request := self._requests.get(ticket)) is None:
            return
        try:
            start, count = time.monotonic(), request.options.num_images_per_prompt
            file = encode_image(result.image, request.options.output_format, request.options.store_prompt)
            for stage, seconds in {**times, "encode": time.monotonic() - start}.items():
                self._record(metrics.STAGE_SECONDS, stage, seconds)
            self._record(metrics.IMAGES, str(result.flagged).lower(), 1)
            with self._changed:
                request.results[index] = (file, result.seed, result.flagged)
                request.warnings += [warning for warning in warnings if warning not in request.warnings]
                if len(request.results) < count:
                    return
            images, seeds, flagged = zip(*(request.results[i] for i in range(count)), strict=True)
            ticket.end(Result(list(images), list(seeds), list(flagged), request.warnings))
        except Exception as error:
            self._fail([ticket], error)

    def _fail(self, tickets: list[Ticket], error: Exception) -> None:
        if isinstance(error, DeviceError) and not self._closed:
            with self._changed:
                if not self.fault:
                    log.error("the device is lost: %s", error)
                    fix = "the worker is being replaced; send the request again"
                    self.fault = DeviceError(error.what, cause=error.cause, fix=fix)
                tickets, error = [*tickets, *self._requests], self.fault
                self._changed.notify()
        elif not isinstance(error, RequestError):  # whose message can quote the request
            log.error("a request failed", exc_info=error)
        for ticket in tickets:
            ticket.end(error)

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
        if self._gpu_uuid and (used := gpu_claim.memory_used(self._gpu_uuid)) is not None:
            self._record(metrics.GPU_MEMORY, self._pipe.executor.name, used)
