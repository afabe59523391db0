"""The device owner on a real GPU: graphs, streams, memory and faults."""

import gc
import itertools
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from ait_diffusion import Pipeline
from ait_diffusion.runtime.device.device import MAX_CALLS
from ait_diffusion.runtime.errors import DeviceError, DeviceMemoryError
from ait_diffusion.runtime.options import Options
from tests.support.commands import build, python
from tests.support.reference import SCHEDULERS, DiffusersReference, distance

pytestmark = pytest.mark.gpu
QUICK = dict(seed=3, num_inference_steps=4, output_type="np")


@pytest.fixture(scope="module")
def bundle(narrow_checkpoint, tmp_path_factory):
    return build(narrow_checkpoint, tmp_path_factory.mktemp("cuda") / "narrow", device="cuda:0")


@pytest.fixture(scope="module")
def reference(narrow_checkpoint):
    return DiffusersReference(narrow_checkpoint, "cuda:0", torch.float16)


@pytest.fixture
def pipe(bundle):
    with Pipeline.load(bundle) as loaded:
        yield loaded


def reserved():
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


def live_graphs():
    gc.collect()
    return sum(type(thing) is torch.cuda.CUDAGraph for thing in gc.get_objects())


@pytest.mark.parametrize(
    "options",
    [
        *({"scheduler": name} for name in SCHEDULERS),
        dict(width=192, height=64),
        dict(width=72, height=104, num_images_per_prompt=5),
        dict(guidance_scale=1.0),
    ],
    ids=str,
)
def test_images_are_close_to_those_of_diffusers_in_fp16(pipe, reference, options):
    assert distance(pipe("a cat", **QUICK, **options).images, reference("a cat", **QUICK, **options)) < 2


def test_steps_never_wait_for_the_device(pipe):
    pipe("capture the graphs", **QUICK)
    for scheduler in SCHEDULERS:
        jobs = pipe.start(Options(prompt="a cat", num_inference_steps=6, scheduler=scheduler))
        torch.cuda.set_sync_debug_mode("error")
        try:
            while not jobs[0].done:
                pipe.step(jobs)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert np.asarray(pipe.finish(jobs[0]).image).std() > 5


def test_a_replay_gives_what_the_first_run_gave_whatever_ran_between(pipe):
    first = pipe("a cat", **QUICK).images
    other = pipe("two dogs", **QUICK).images
    pipe("two dogs", width=64, num_images_per_prompt=3, **QUICK)
    assert distance(pipe("a cat", **QUICK).images, first) < 0.05
    assert distance(other, first) > 1


def test_graphs_are_bounded_and_memory_is_flat_over_mixed_requests(pipe):
    shapes = list(itertools.product((64, 72, 96, 128, 160), (64, 104, 128), (1, 3)))
    assert len(shapes) > MAX_CALLS
    before, sizes = live_graphs(), []
    for _ in range(7):
        for width, height, count in shapes:
            pipe("a cat", width=width, height=height, num_images_per_prompt=count, num_inference_steps=2)
        sizes.append(reserved())
    assert 0 < live_graphs() - before <= MAX_CALLS
    assert sizes[-1] <= max(sizes[:3]) + (8 << 20), sizes


def test_memory_is_flat_over_ten_loads_and_closes(bundle):
    sizes = []
    for _ in range(10):
        with Pipeline.load(bundle) as pipe:
            pipe("a cat", **QUICK)
        sizes.append(reserved())
    assert sizes[-1] <= sizes[1] + (2 << 20), sizes


def test_threads_get_their_own_images(pipe):
    def generate(number):
        return pipe(f"cat {number}", **QUICK | dict(seed=number, width=64 + 32 * (number % 3))).images

    with ThreadPoolExecutor(4) as pool:  # First, so that graphs are captured while other threads run.
        together = list(pool.map(generate, range(12)))
    assert max(distance(image, generate(number)) for number, image in enumerate(together)) < 0.05


def test_a_fork_after_loading_is_explained(pipe, bundle):
    def child():
        for use in (lambda: pipe("a cat", **QUICK), lambda: Pipeline.load(bundle)):
            with pytest.raises(DeviceError, match="forked"):
                use()

    expected = pipe("a cat", **QUICK).images
    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(120)
    assert process.exitcode == 0
    assert distance(pipe("a cat", **QUICK).images, expected) < 0.05


def test_running_out_of_memory_is_named_and_survived(pipe):
    expected = pipe("a cat", **QUICK).images
    # The allocator can then take nothing more from the driver.
    torch.cuda.set_per_process_memory_fraction(reserved() / 2 / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(DeviceMemoryError, match=r"out of memory in .* on cuda:0"):
            pipe("a cat", width=256, height=256, num_images_per_prompt=4, **QUICK)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert distance(pipe("a cat", **QUICK).images, expected) < 0.05


def test_a_sticky_fault_names_the_module_and_the_device_every_time(bundle):
    code = """
        import os, sys
        from ait_diffusion import Pipeline
        from ait_diffusion.runtime.errors import DeviceError

        def fault():
            with pipe.executor.use():
                call = pipe.executor.prepare(pipe.modules["clip"], {"texts": 2})
                call.inputs["token_ids"].fill_(2**30)
                pipe.executor.replay(call)
            pipe.executor.record_event().synchronize()

        pipe = Pipeline.load(sys.argv[1])
        pipe("a cat", num_inference_steps=2)
        for attempt in (fault, lambda: pipe("a cat", num_inference_steps=2)):
            try:
                attempt()
            except DeviceError as error:
                print(error, flush=True)
        pipe.close()
        os._exit(0)  # CUDA's own destructors may abort after a fault.
    """
    printed = python(code, bundle)
    assert printed.count("CUDA failed in clip on cuda:0") == printed.count("restart the process") == 2, (
        printed
    )


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_bundle_built_on_gpu_0_runs_on_gpu_1_and_leaves_gpu_0_alone(pipe, bundle, tmp_path):
    code = """
        import sys, numpy, torch
        from ait_diffusion import Pipeline

        with Pipeline.load(sys.argv[1], "cuda:1") as pipe:
            numpy.save(sys.argv[2], pipe("a cat", seed=3, num_inference_steps=4, output_type="np").images)
        assert torch.cuda.max_memory_allocated(1) and not torch._C._cuda_hasPrimaryContext(0)
    """
    python(code, bundle, tmp_path / "images.npy")
    assert distance(np.load(tmp_path / "images.npy"), pipe("a cat", **QUICK).images) < 0.5
