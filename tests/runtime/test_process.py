"""The runtime inside a process: what it imports, and threads, forks, closing and memory."""

import gc
import itertools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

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


def test_closing_frees_the_weights_and_leaves_other_pipelines_working(bundle_copy):
    first, second = Pipeline.load(bundle_copy), Pipeline.load(bundle_copy)
    expected = first("a cat", **SMALL).images
    first.close()
    first.close()
    with pytest.raises(DeviceError, match="closed"):
        first("a cat", **SMALL)
    assert second("a cat", **SMALL).images == expected
    second.close()
    gc.collect()
    assert f"{bundle_copy}/unet.safetensors" not in Path("/proc/self/maps").read_text()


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
