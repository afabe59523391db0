"""The service on the real pipeline, seen through a wrapper that notes each step and can make it fail."""

import gc
import math
import threading
import uuid
import weakref
from collections import Counter
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ait_diffusion.handlers.protocol import BusyError, Result, ServedOptions, Ticket
from ait_diffusion.handlers.service import admission
from ait_diffusion.handlers.service import service as service_module
from ait_diffusion.handlers.service.batcher import BatchScheduler, QueuedImage
from ait_diffusion.handlers.service.gpu_claim import SHARE, GpuClaim
from ait_diffusion.handlers.service.readers import MAX_LARGE
from ait_diffusion.handlers.service.service import Service
from ait_diffusion.handlers.service.supervisor import Supervisor
from ait_diffusion.runtime.errors import DeviceError, DeviceMemoryError, ModuleError, RequestError
from ait_diffusion.runtime.sampling.preview import preview
from tests.support.servers import ENDLESS, PATIENCE, QUICK, assert_same, huge_image, pixels, until


class Watched:
    def __init__(self, pipe):
        self.pipe, self.batches, self.jobs, self.metrics = pipe, [], [], Counter()
        self.go = threading.Event()  # holds the first step, so that a test can queue its requests
        self.before_start = self.before_step = self.before_finish = lambda _: None
        self.service = Service(
            self, lambda metric, label, value: self.metrics.update({(metric.name, label): value})
        )

    def __getattr__(self, name):
        return getattr(self.pipe, name)

    def start(self, options, **limits):
        self.before_start(options)
        jobs = self.pipe.start(options, **limits)
        self.jobs += map(weakref.ref, jobs)
        return jobs

    def step(self, jobs):
        self.go.wait()
        self.before_step(jobs)
        self.pipe.step(jobs)
        self.batches.append([job.seed for job in jobs])

    def finish(self, job):
        self.before_finish(job)
        return self.pipe.finish(job)

    def close(self):
        """The pipeline is shared with other tests."""

    def submit(self, values):
        """Returns once the request is refused or has its jobs, so that they arrive in order."""
        ticket = self.service.submit(ServedOptions.parse(values))
        until(lambda: ticket.done() or ticket.progress[1])
        return ticket

    def run(self, *requests):
        tickets = [self.submit(values) for values in requests]
        self.go.set()
        return [ticket.exception(PATIENCE) or ticket.result() for ticket in tickets]


@pytest.fixture
def watched(local):
    watched = Watched(local)
    yield watched
    watched.go.set()
    watched.service.close()


def test_different_requests_share_steps_and_get_their_own_images(watched, mixed, expected):
    for result, values in zip(watched.run(*mixed), mixed, strict=True):
        assert_same(result.images, expected(values))
        assert result.seeds == [values["seed"] + i for i in range(len(result.images))]
    assert any(len({1, 2, 3} & set(batch)) > 1 for batch in watched.batches)
    assert max(map(len, watched.batches)) == watched.bundle.manifest.max_batch
    until(
        lambda: sum(n for (name, _), n in watched.metrics.items() if "steps" in name) == len(watched.batches)
    )
    assert watched.metrics["ait_images_total", "false"] == 12


def test_a_short_request_overtakes_and_a_cancelled_one_frees_its_jobs(watched):
    long = watched.submit(ENDLESS)
    watched.go.set()
    until(lambda: watched.batches)
    assert isinstance(watched.run(QUICK)[0], Result)
    assert long.cancel()
    until(lambda: gc.collect() is not None and not any(job() for job in watched.jobs))
    assert watched.metrics["ait_errors_total", "cancelled"] == 1


def test_an_answered_request_is_freed_without_a_collection(watched):
    gc.disable()
    try:
        result = weakref.ref(watched.run(QUICK)[0])
        until(lambda: result() is None and not any(job() for job in watched.jobs))
    finally:
        gc.enable()


def test_sizes_take_turns(watched, bundle):
    values = {**QUICK, "num_inference_steps": 6, "scheduler": "ddim"}
    watched.run(values, {**values, "seed": 2, "width": bundle.manifest.width.min})
    assert watched.batches == [[1], [2]] * 6


def test_out_of_memory_splits_the_batch_and_fails_only_what_cannot_fit(watched, expected):
    def limit(jobs):
        if len(jobs) > 2 or any(job.seed == 99 for job in jobs):
            raise DeviceMemoryError("no memory")

    watched.before_step = limit
    several = {**QUICK, "num_images_per_prompt": 5}
    fits, too_large = watched.run(several, {**QUICK, "seed": 99})
    assert_same(fits.images, expected(several))
    assert isinstance(too_large, DeviceMemoryError)


def test_a_decode_that_fits_only_alone_waits_for_the_others(watched):
    def limit(job):
        if job.seed == 1 and not all(other().done for other in watched.jobs if other()):
            raise DeviceMemoryError("no memory")

    watched.before_finish = limit
    outcomes = watched.run(QUICK, {**QUICK, "seed": 2, "num_inference_steps": 8})
    assert [type(outcome) for outcome in outcomes] == [Result, Result]


@pytest.mark.parametrize("error", [ModuleError("the VAE returned non-finite numbers"), KeyError("private")])
def test_a_late_failure_is_its_requests_alone(watched, error):
    def fail(job):
        if job.seed == 2:
            raise error

    watched.before_finish = fail
    good, bad = watched.run(QUICK, {**QUICK, "seed": 2})
    assert isinstance(good, Result)
    assert ("non-finite" if isinstance(error, ModuleError) else "internal error (KeyError)") in str(bad)
    assert "private" not in str(bad)


def test_a_sticky_fault_fails_everything_and_marks_the_service(watched, bundle):
    def fail(_):
        raise DeviceError("unet failed on cuda:0", cause="an illegal memory access")

    watched.before_step = fail
    outcomes = watched.run(QUICK, {**QUICK, "width": bundle.manifest.width.min}) + watched.run(QUICK)
    assert [(type(error), str(error)) for error in outcomes] == [
        (DeviceError, str(watched.service.fault))
    ] * 3
    assert "illegal memory access" in str(watched.service.fault)


def test_limits_are_refused_before_any_step(watched, monkeypatch):
    monkeypatch.setattr(admission, "MAX_REQUESTS", 1)
    monkeypatch.setattr(service_module, "MAX_PIXELS", watched.bundle.manifest.width.native**2)
    too_many_pixels = {**QUICK, "num_images_per_prompt": 2}
    assert "pixels of one request" in str(watched.submit(too_many_pixels).exception(0))
    assert isinstance(watched.submit({**QUICK, "width": 8_000}).exception(0), RequestError)
    assert not watched.submit(QUICK).done()
    assert isinstance(watched.submit(QUICK).exception(0), BusyError)


def test_huge_images_are_read_one_at_a_time_while_other_requests_go_on(watched, mixed):
    reading, release = [], threading.Event()

    def hold(options):
        if options.prompt == "huge":
            reading.append(options)
            release.wait()
            raise RequestError("not read")

    watched.before_start = hold
    options = ServedOptions.parse({**huge_image(), "prompt": "huge"})
    huge = [watched.service.submit(options) for _ in range(MAX_LARGE + 1)]
    try:
        assert [type(outcome) for outcome in watched.run(QUICK, mixed[-1])] == [Result, Result]
        until(lambda: reading and any(ticket.done() for ticket in huge))
        assert len(reading) == 1
    finally:
        release.set()
    assert Counter(type(t.exception(PATIENCE)) for t in huge) == {RequestError: MAX_LARGE, BusyError: 1}


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(101, 500), st.integers(1, 64)), min_size=1, max_size=4))
def test_no_flood_of_large_requests_locks_out_a_small_one(bundle, sizes):
    door = admission.Admission(bundle.manifest)
    for steps, images in sorted(sizes * admission.MAX_REQUESTS, key=math.prod, reverse=True):
        large = ServedOptions(prompt="", num_inference_steps=steps, num_images_per_prompt=images)
        door.admit(last := Ticket(), large)
    assert isinstance(last.exception(0), BusyError)
    assert door.admit(Ticket(), ServedOptions(prompt=""))


def test_a_supervisor_holds_a_bounded_queue_while_it_has_no_worker_and_answers_after_close(bundle):
    supervisor, options = Supervisor(bundle.path, None, lambda *_: None), ServedOptions.parse(QUICK)
    upload = ServedOptions(prompt="", image=bytes(10**7))
    uploads = [supervisor.submit(upload) for _ in range(24)]
    assert sum(not ticket.done() for ticket in uploads) == 1 + admission.MAX_UPLOAD_BYTES // 10**7
    tickets = uploads + [supervisor.submit(options) for _ in range(2 * admission.MAX_REQUESTS)]
    assert sum(not ticket.done() for ticket in tickets) == admission.MAX_REQUESTS

    freed = weakref.ref(upload)
    del upload
    assert all(ticket.cancel() or ticket.done() for ticket in uploads) and freed() is None
    supervisor.close()
    assert all(isinstance(t.exception(0), BusyError) for t in [*tickets[24:], supervisor.submit(options)])


def test_previews_approach_the_result(local):
    (job,) = local.start(ServedOptions.parse({**QUICK, "num_inference_steps": 8, "scheduler": "euler"}))
    previews = []
    while not job.done:
        local.step([job])
        previews.append(pixels(preview(local, job)))
    errors = [abs(each - pixels(local.finish(job).image)).mean() for each in previews]
    assert errors[0] > errors[5] > errors[-1] == 0


@pytest.mark.parametrize(
    ("size", "shown"), [((256, 192), (128, 96)), ((256, 72), (224, 64)), ((64, 72), (64, 72))]
)
def test_a_preview_is_small_passes_the_safety_checker_and_leaves_its_job_alone(
    local, monkeypatch, size, shown
):
    monkeypatch.setattr("ait_diffusion.runtime.sampling.preview.SIDE", 128)
    (job,) = local.start(ServedOptions.parse({**QUICK, "width": size[0], "height": size[1]}))
    local.step([job])
    latents, image = job.latents.clone(), preview(local, job)
    assert image.size == shown and pixels(image).any()
    assert job.step == 1 and job.latents.equal(latents)
    monkeypatch.setattr(local, "_is_flagged", lambda _: True)
    assert not pixels(preview(local, job)).any()


@settings(max_examples=30, derandomize=True, deadline=None)
@given(
    steps=st.integers(2, 40),
    key=st.integers(0, 6),
    rivals=st.lists(st.integers(0, 6), min_size=8, max_size=8),
)
def test_no_stream_of_short_requests_starves_a_long_one(steps, key, rivals):
    def add(steps, key):
        entry = QueuedImage(Ticket(), 0, SimpleNamespace(steps=steps, step=0, done=False, batch_key=key))
        batcher.add([entry])
        return entry

    batcher = BatchScheduler(max_batch=4)
    long = add(steps, key)
    for turn in range(20 * steps):
        while len(batcher.entries) < 9:
            add(1, rivals[(turn + len(batcher.entries)) % 8])
        batch = batcher.next_batch()
        assert 1 <= len(batch) <= 4 and len({entry.job.batch_key for entry in batch}) == 1
        for entry in batch:
            entry.job.step += 1
            if entry.job.step == entry.job.steps:
                batcher.entries.remove(entry)
        batcher.prune()
    assert long.job.step == steps


def test_images_that_need_other_weights_do_not_alternate():
    batcher, order = BatchScheduler(max_batch=4), []
    for lora_set in "aba":
        job = SimpleNamespace(steps=3, step=0, done=False, batch_key=lora_set)
        batcher.add([QueuedImage(Ticket(), 0, job, lora_set)])
    for _ in range(3):
        order.append([entry.lora_set for entry in batcher.next_batch()])
    assert order == [["a", "a"]] * 3


def test_a_second_worker_on_a_gpu_is_refused_unless_allowed(monkeypatch):
    name = str(uuid.uuid4())
    first = GpuClaim(name)
    with pytest.raises(DeviceError, match=f"(?s)already serves.*{SHARE}=1"):
        GpuClaim(name)
    GpuClaim(str(uuid.uuid4())).release()
    with monkeypatch.context() as allowed:
        allowed.setenv(SHARE, "1")
        GpuClaim(name).release()
    first.release()
    GpuClaim(name).release()


def test_the_pipeline_is_loaded_on_the_gpu_that_the_server_chose(monkeypatch):
    def load(_, device):
        raise LookupError(device)

    built_for_cuda = SimpleNamespace(manifest=SimpleNamespace(device_type="cuda"))
    monkeypatch.setattr(service_module.Bundle, "open", lambda _: built_for_cuda)
    monkeypatch.setattr(service_module.Pipeline, "load", load)
    with pytest.raises(LookupError, match="cuda:63"):
        Service.open("bundle", 63, print)
