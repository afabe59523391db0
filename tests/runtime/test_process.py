"""The runtime inside a process: what it imports, and threads, forks, closing and memory."""

import gc
import itertools
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

from ait_diffusion import Pipeline, run_pipeline
from ait_diffusion.runtime.errors import DeviceError
from tests.support.commands import python
from tests.support.editing import edit_weights
from tests.support.reference import distance
from tests.support.workflows import save_kohya

SMALL = dict(seed=7, num_inference_steps=2, width=64, height=64)


def test_a_moved_bundle_runs_with_no_compiler_triton_network_or_checkpoint(
    bundle_copy, narrow_checkpoint, tmp_path
):
    code = """
        import sys

        def watch(event, args):
            reads_checkpoint = event == "open" and str(args[0]).startswith(sys.argv[2])
            if reads_checkpoint or event in ("socket.connect", "socket.getaddrinfo"):
                print(event, args)

        sys.addaudithook(watch)
        sys.modules.update(dict.fromkeys(["triton", "aitemplate", "ait_diffusion.compile"]))
        from ait_diffusion import run_pipeline

        run_pipeline("a cat", seed=7, num_inference_steps=2, width=64, height=64).save(sys.argv[1])
    """
    bare = dict(PATH="", CXX="none", HF_HUB_OFFLINE="0", AIT_DIFFUSION_HOME=str(tmp_path / "empty"))
    bare["AIT_DIFFUSION_BUNDLE"] = str(bundle_copy)
    assert python(code, tmp_path / "cat.png", narrow_checkpoint, env=bare) == ""
    with Pipeline.load(bundle_copy) as pipe:
        assert distance(Image.open(tmp_path / "cat.png"), pipe("a cat", **SMALL).images[0]) < 0.05


def test_an_image_needs_neither_dynamo_nor_transformers_and_diffusers_is_left_whole(narrow_bundle):
    code = """
        import sys
        from ait_diffusion import run_pipeline

        run_pipeline("a cat", bundle=sys.argv[1], num_inference_steps=2, width=64, height=64)
        print(sorted({"torch._dynamo", "transformers"} & sys.modules.keys()))

        from diffusers.utils.torch_utils import maybe_allow_in_graph

        marked = maybe_allow_in_graph(lambda x: x)
        from torch._dynamo.trace_rules import is_callable_allowed

        print(is_callable_allowed(marked))
    """
    assert python(code, narrow_bundle).splitlines() == ["[]", "True"]


@pytest.mark.parametrize(("given", "spins"), [({}, "1000"), ({"OMP_WAIT_POLICY": "passive"}, "0")])
def test_openmp_threads_soon_yield_their_cores_unless_the_user_has_chosen(given, spins):
    code = f"""
        import os

        os.environ.pop("GOMP_SPINCOUNT", None)
        os.environ.update({given}, OMP_DISPLAY_ENV="verbose")
        os.dup2(1, 2)
        from ait_diffusion import Pipeline
    """
    assert f"GOMP_SPINCOUNT = '{spins}'" in python(code)


def test_a_program_that_imported_torch_first_gets_idle_openmp_threads_once_it_loses_its_core():
    """They make libgomp spin briefly. A sleep stands for being preempted."""
    code = """
        import os, time
        os.environ.pop("GOMP_SPINCOUNT", None)
        os.environ["OMP_NUM_THREADS"] = "2"
        import psutil, torch
        import ait_diffusion
        from ait_diffusion.runtime.device.openmp import SpinLimiter

        limiter, me = SpinLimiter(), psutil.Process()
        with limiter.watching():
            pass
        before = me.num_threads()
        print(ait_diffusion.OPENMP_SPINS_LONG, len(limiter.teams))
        with limiter.watching():
            time.sleep(0.3)
        while me.num_threads() < before + 2 * len(limiter.teams):
            time.sleep(0.01)
        print(len(limiter.teams) + 2 > len(os.sched_getaffinity(0)))
    """
    assert python(code).split() == ["True", "0", "True"]


def test_import_then_fork_works_and_load_then_fork_is_explained(narrow_bundle):
    code = """
        import multiprocessing, sys, torch
        from ait_diffusion import Pipeline
        from ait_diffusion.runtime.errors import DeviceError

        def draw(pipe):
            try:
                pipe = pipe or Pipeline.load(sys.argv[1])
                print(pipe("a cat", num_inference_steps=1, width=64, height=64).images[0].size, flush=True)
            except DeviceError as error:
                print("forked" if "forked" in error.cause and "spawn" in error.fix else error, flush=True)

        def in_a_fork(pipe=None):
            child = multiprocessing.get_context("fork").Process(target=draw, args=[pipe], daemon=True)
            child.start()
            child.join(300)

        assert not torch.cuda.is_initialized()
        in_a_fork()
        pipe = Pipeline.load(sys.argv[1])
        draw(pipe)
        in_a_fork(pipe)
        in_a_fork()
        draw(pipe)
    """
    assert python(code, narrow_bundle).splitlines() == ["(64, 64)"] * 2 + ["forked"] * 2 + ["(64, 64)"]


def test_threads_get_their_own_images(narrow_bundle):
    def generate(number):
        return pipe(f"cat {number}", **SMALL | dict(seed=number, width=64 + 8 * (number % 2))).images[0]

    with Pipeline.load(narrow_bundle) as pipe, ThreadPoolExecutor(4) as pool:
        together = list(pool.map(generate, range(8)))
        assert max(distance(image, generate(number)) for number, image in enumerate(together)) < 0.05


def test_threads_can_be_the_first_to_load_and_to_call(narrow_bundle):
    code = """
        import sys
        from concurrent.futures import ThreadPoolExecutor
        from ait_diffusion import Pipeline

        sys.setswitchinterval(1e-4)
        small = dict(num_inference_steps=1, width=64, height=64)
        with ThreadPoolExecutor(4) as pool:
            pipe, _ = pool.map(Pipeline.load, [sys.argv[1]] * 2)
            names = [None, None, "unipc", "lcm"]
            print(len(list(pool.map(lambda name: pipe("a", scheduler=name, **small), names))))
    """
    assert python(code, narrow_bundle) == "4\n"


def test_whatever_happens_on_disk_a_pipeline_keeps_what_it_loaded(bundle_copy, sd15, tmp_path):
    """In a process of its own, since a mapped file that is overwritten ends in a signal."""
    code = """
        import shutil, sys
        from pathlib import Path
        from PIL import Image
        from ait_diffusion import Pipeline

        def images(pipe):
            pipe.load_lora("a", sys.argv[2])
            small = dict(seed=1, num_inference_steps=2, width=64, height=64)
            changes = ({}, dict(image=Image.radial_gradient("L")), dict(loras={"a": 1}))
            return [pipe("a cat", **small | change).images[0] for change in changes]

        used, fresh, other = (Pipeline.load(sys.argv[1]) for _ in range(3))
        expected = images(used)
        assert sys.argv[1] not in Path("/proc/self/maps").read_text()
        for path in filter(Path.is_file, Path(sys.argv[1]).rglob("*")):
            path.write_bytes(bytes(path.stat().st_size // 2))  # In place, as cp does.
        assert images(used) == images(fresh) == expected
        shutil.rmtree(sys.argv[1])
        assert images(other) == expected
    """
    python(code, bundle_copy, save_kohya(sd15.lora(0), tmp_path / "a.safetensors"))


def test_input_past_a_limit_is_refused_within_a_little_memory_and_time(narrow_bundle, tmp_path):
    """The caps are on address space and on processor time, so a busy host does not matter."""
    Image.new("1", (33_554_432, 1)).save(tmp_path / "wide.png")
    Image.new("RGB", (8192, 8192)).save(tmp_path / "large.png", compress_level=1)
    code = """
        import resource, sys, time, psutil
        from pathlib import Path
        from ait_diffusion import Pipeline
        from ait_diffusion.runtime.errors import RequestError
        from ait_diffusion.runtime.options import Options
        from ait_diffusion.runtime.sampling.schedule import plan

        pipe, folder = Pipeline.load(sys.argv[1]), Path(sys.argv[2])
        wide, large = ((folder / name).read_bytes() for name in ("wide.png", "large.png"))
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (100 << 20),) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 10,) * 2)
        for options in [
            dict(image=wide),
            dict(image=large, width=4096),
            dict(width=8 * 10**400),
            dict(guidance_scale=10**400),
            dict(width=4096),
            dict(num_images_per_prompt=64),
            dict(prompt="a " * 2000),
        ]:
            try:
                request = Options.parse(dict(prompt="", num_inference_steps=500) | options)
                pipe.start(request, max_pixels=2**16)
            except RequestError as error:
                print(error.what)
        assert not plan.cache_info().misses
    """
    refusals = python(code, narrow_bundle, tmp_path, env={"TOKENIZERS_PARALLELISM": "false"}).splitlines()
    causes = [
        "a side must be",
        "out of range",
        "65536",
        "guidance_scale",
        "out of range",
        "pixels",
        "2000 tokens",
    ]
    assert all(cause in text for cause, text in zip(causes, refusals, strict=True)), refusals


def test_closing_frees_the_weights_and_leaves_other_pipelines_working(bundle_copy):
    first, second = Pipeline.load(bundle_copy), Pipeline.load(bundle_copy)
    expected = first("a cat", **SMALL).images
    first.close()
    first.close()
    with pytest.raises(DeviceError, match="closed"):
        first("a cat", **SMALL)
    assert second("a cat", **SMALL).images == expected
    weights = [
        weakref.ref(weight) for module in second.modules.values() for weight in module.weights.values()
    ]
    second.close()
    gc.collect()
    assert weights and not any(weight() is not None for weight in weights)


def test_run_pipeline_loads_once_and_again_after_a_rebuild(bundle_copy, monkeypatch):
    loads, load = [], Pipeline.load
    monkeypatch.setattr(Pipeline, "load", lambda *args, **kwargs: loads.append(args) or load(*args, **kwargs))
    one = run_pipeline("a cat", bundle=bundle_copy, **SMALL)
    several = run_pipeline("a cat", bundle=str(bundle_copy), num_images_per_prompt=2, **SMALL)
    assert isinstance(one, Image.Image) and isinstance(several, list) and len(several) == 2
    assert distance(one, several[0]) < 0.05 and len(loads) == 1
    edit_weights(bundle_copy / "vae.safetensors", lambda _, tensor: tensor.neg_())
    assert distance(one, run_pipeline("a cat", bundle=bundle_copy, **SMALL)) > 1


def held():
    """Bytes in live tensors, and bytes of resident memory."""
    gc.collect()
    tensors = sum(thing.nbytes for thing in gc.get_objects() if type(thing) is torch.Tensor)
    return np.array([tensors, psutil.Process().memory_info().rss])


# Tensors are counted exactly. The allocator's own slack needs the wide margin on resident memory.
MARGIN = np.array([0, 100 << 20])


@pytest.mark.slow
def test_memory_is_flat_over_200_mixed_requests(narrow_bundle):
    mix = list(itertools.product((64, 72, 80, 88, 96), (64, 72), (1, 2), (1.0, 7.5)))
    sizes = []
    with Pipeline.load(narrow_bundle) as pipe:
        for round_number in range(5):
            for width, height, count, scale in mix:
                options = dict(width=width, height=height, num_images_per_prompt=count, guidance_scale=scale)
                pipe(f"cat {round_number} {width}", num_inference_steps=1, **options)
            sizes.append(held())
    assert (sizes[-1] <= sizes[0] + MARGIN).all(), sizes


def test_memory_is_flat_over_ten_loads_and_closes(narrow_bundle):
    closed, sizes = [], []  # Kept, so that it is closing that frees memory, and not the collector.
    for number in range(10):
        with Pipeline.load(narrow_bundle) as pipe:
            pipe("a cat", **SMALL)
        closed.append(pipe)
        sizes += [held()] if number in (1, 9) else []
    assert (sizes[1] <= sizes[0] + MARGIN).all(), sizes
