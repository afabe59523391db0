"""Each runs in a process whose GPU is the stand-in: `python -m THIS_MODULE NAME PATH`."""

import os
import re
import sys
import threading
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest
import torch
import triton

from ait_diffusion import Pipeline
from ait_diffusion.compile.autotune import tuner
from ait_diffusion.compile.autotune.candidates import LibraryAttention
from ait_diffusion.compile.autotune.trial import Trial
from ait_diffusion.compile.backends.base import CompileTask
from ait_diffusion.compile.backends.inductor import backend as inductor
from ait_diffusion.compile.backends.inductor.dispatch import dispatch
from ait_diffusion.compile.families import family_of
from ait_diffusion.compile.graph.program import Node, Program
from ait_diffusion.compile.graph.signatures import unique_ops
from ait_diffusion.compile.kernels.launch import launching_with
from ait_diffusion.compile.target import Target
from ait_diffusion.compile.verify import end_to_end
from ait_diffusion.compile.verify.reference import checkpoint_of
from ait_diffusion.runtime.bundle.bundle import Bundle
from ait_diffusion.runtime.bundle.manifest import Extent, Interface, Range, TensorSpec
from ait_diffusion.runtime.bundle.recipes import WeightRecipe
from ait_diffusion.runtime.device import device as device_module
from ait_diffusion.runtime.device.cuda_graph import capture
from ait_diffusion.runtime.errors import DeviceMemoryError
from ait_diffusion.runtime.modules import load_module
from ait_diffusion.runtime.options import Options
from tests.support.stand_in_gpu import no_numbers
from tests.support.stand_in_gpu.launches import Launches, driver_events

GPU = torch.device("cuda", 0)
QUICK = dict(num_inference_steps=2, width=64, height=64)
PROGRAMMATIC = "1"  # CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC


def empty(specs, dims):
    return {k: torch.empty(v.size(dims), dtype=getattr(torch, v.dtype), device=GPU) for k, v in specs.items()}


def modules_launch_as_python_does(path):
    """Grids, sizes, strides, weights and TMA descriptors, at odd sizes that the build did not tune for."""
    bundle = Bundle.open(path)
    target = Target.of(bundle)
    odd = {"texts": 2, "images": 3, "rows": 5, "steps": 7, "tokens": 154}
    odd |= {
        "height": target.height.min // target.vae_scale_factor + 3,
        "width": target.width.min // target.vae_scale_factor + 13,
    }
    for component in family_of(checkpoint_of(bundle.manifest)).components(target).values():
        for name, program in component.programs().items():
            spec = bundle.manifest.modules[name]
            module, inputs = load_module("inductor", path, name, spec, GPU), empty(spec.inputs, odd)
            with driver_events() as events:
                module(**inputs)
            native = {key: size for key, size in component.native_dims().items() if key in spec.dims}
            signatures = unique_ops(program, spec, native)
            choices = tuner.tune(
                CompileTask(name, program, spec, native, target, path, print), signatures
            ).choices
            launches, expected = Launches(module.weights), []

            def note(_, launch, launches=launches, expected=expected):
                expected.append(launches.expected(launch))
                return launch.out

            program.run(inputs, module.weights, dispatch(signatures, choices, note))
            seen = launches.seen(events)
            assert expected and sorted(seen) == sorted(expected), (
                name,
                sorted(set(seen) ^ set(expected))[:6],
            )


def _edges(bundle, capability, **changes):
    """For each edge of a step's graph: whose kernels are at its ends, and whether it is programmatic."""
    bundle = replace(bundle, manifest=bundle.manifest.model_copy(update=changes))
    with Pipeline(bundle) as pipe, driver_events() as events, pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "get_device_capability", lambda *_: capability)
        pipe("a cat", **QUICK)
    nodes = [word.split(":") for word in max((e for e in events if e[0] == "graph"), key=len)[1:]]
    owner = {
        name: "ours" if "aitd_" in name else "copy" if name == "copy" else "library" for name, _ in nodes
    }
    assert all(kind in ("0", PROGRAMMATIC) for _, kind in nodes)
    return {(owner[a], owner[b], kind == PROGRAMMATIC) for (a, _), (b, kind) in pairwise(nodes)}


def edges_are_edited_only_where_that_is_safe(path):
    def early(edges):
        return {(before, after) for before, after, is_early in edges if is_early}

    bundle = Bundle.open(path)
    hopper, blackwell = _edges(bundle, (9, 0)), _edges(bundle, (10, 0))
    assert early(hopper) == {("ours", "ours"), ("library", "ours")}
    assert early(blackwell) == {("ours", "ours")} and ("library", "ours", False) in blackwell
    assert ("ours", "ours", False) not in hopper | blackwell
    assert not early(_edges(bundle, (8, 6))) and not early(_edges(bundle, (9, 0), pdl=False))


def graphs_never_outlive_their_workspace(path):
    """torch 2.12 to 2.14 free the workspace with a graph. So no graph may be replayed after another's end."""
    born, ended = {}, []

    class Graph(torch.cuda.CUDAGraph):
        def capture_begin(self, *args, **named):
            born[id(self)] = len(ended)
            super().capture_begin(*args, **named)

        def replay(self):
            assert born[id(self)] == len(ended), "another graph was destroyed since this one was captured"
            super().replay()

        def reset(self):
            ended.append(born.pop(id(self)))
            super().reset()

        def __del__(self):
            if id(self) in born:
                ended.append(born.pop(id(self)))

    torch.cuda.CUDAGraph = Graph
    with Pipeline.load(path) as pipe:
        shapes = [(width, height) for width in range(64, 192, 8) for height in (64, 72, 80, 88)]
        assert len(shapes) > 2 * device_module.MAX_CALLS
        for width, height in shapes:
            pipe("a cat", **QUICK | dict(width=width, height=height))
            pipe("a cat", **QUICK)
            assert len(born) <= 2 * device_module.MAX_CALLS
        assert ended

        run = pipe.modules["unet"]._run

        def no_memory_in_a_capture(*args):
            if torch.cuda.is_current_stream_capturing():
                raise torch.OutOfMemoryError
            return run(*args)

        with pytest.MonkeyPatch.context() as patch, pytest.raises(DeviceMemoryError) as kept:
            patch.setattr(pipe.modules["unet"], "_run", no_memory_in_a_capture)
            pipe("a cat", **QUICK | dict(width=256))
        assert not born  # Although the traceback, which is kept, holds the graph that failed.
        pipe("a cat", **QUICK)
        del kept
        pipe("a cat", **QUICK)
    assert not born


def pinned_memory_is_never_freed_during_a_capture(path):
    """One thread's image arrives, and is dropped, while another thread captures."""
    pipe, waited, capturing = Pipeline.load(path), threading.Event(), threading.Event()
    jobs = pipe.start(Options(prompt="a cat", **QUICK))
    while not jobs[0].done:
        pipe.step(jobs)
    kept, wait = [pipe.finish(jobs[0], "pt")], device_module.Event.synchronize

    def wait_for_a_capture(fence):
        wait(fence)
        waited.set()
        capturing.wait()

    device_module.Event.synchronize = wait_for_a_capture
    finishing = threading.Thread(target=pipe.finish, args=[jobs[0], "pt"])
    finishing.start()
    waited.wait()

    def meanwhile():
        capturing.set()
        kept.clear()
        finishing.join(1)  # It must wait for the device before it frees anything, so this times out.
        return torch.ones(1, device=GPU)

    with driver_events() as events, pipe.executor.use():
        capture(meanwhile)
    finishing.join()
    assert [event[0] for event in events] == ["graph"], events


def the_reference_pipeline_fits_a_small_gpu(path):
    manifest = Bundle.open(path).manifest
    torch.cuda.mem_get_info = lambda _: (0, 0)
    cases = end_to_end.make_cases(checkpoint_of(manifest), manifest, GPU)
    assert [case.dims["images"] for case in cases] == [1, 2, 1]
    assert cases[0].dims["width"] == manifest.width.native != cases[1].dims["width"]


def _small_task(folder, attentions=1):
    """A convolution, then attention. Both have forms that use TMA."""
    os.environ["AIT_DIFFUSION_HOME"] = str(folder)  # With no choices in its cache.
    x = Node("input", {"name": "x"}, (2, 16, 16, 64))
    y = Node(
        "conv", {"x": x, "weight": WeightRecipe.of("zeros", 64, 3, 3, 64), "stride": 1, "padding": 1}, x.shape
    )
    for heads in (1, 2, 4)[:attentions]:
        y = Node("attention", {"q": y, "k": y, "v": y, "heads": heads, "scale": 0.125}, x.shape)
    program, pixels = Program({"y": y}), TensorSpec(shape=["images", "height", "width", 64], dtype="float16")
    interface = Interface(
        dims={"images": Range(min=1, max=4), "height": Range(min=8, max=32), "width": Range(min=8, max=32)},
        inputs={"x": pixels},
        outputs={"y": pixels},
        weights={
            name: TensorSpec(shape=[64, 3, 3, 64], dtype="float16") for name in program.weights().values()
        },
    )
    size = Extent(min=8, max=32, native=16)
    target = Target("inductor", GPU, "sm_90", size, size, 4, 1, jobs=2)
    return CompileTask(
        "unet", program, interface, {"images": 1, "height": 16, "width": 16}, target, folder, print
    )


def the_tuner_runs_what_it_compiled(folder):
    """Kernels compiled ahead on every core are found by the launch, and get the boxes that we asked for."""
    triton.knobs.cache.dir = str(folder / "triton")
    task, candidates, compiled, checked = _small_task(folder), tuner.candidates, [], []
    tuner.candidates = lambda *args: [
        next(o for o in candidates(*args) if re.search("(use_tma|tma_epilogue)=True", repr(o)))
    ]
    triton.knobs.compilation.listener = lambda cache_hit, **_: compiled.append(cache_hit)

    def run_and_check(launch):
        with driver_events() as events:
            out = launch.run()
        checked.append(Launches({}).seen(events) == [Launches({}).expected(launch)])
        return out

    Trial.matches = lambda trial, candidate: candidate(**trial.args).shape == trial.expected.shape
    with launching_with(run_and_check):
        result = tuner.tune(task, unique_ops(task.program, task.interface, task.dims))
    assert [choice.kind for choice in result.choices] == ["triton"] * 2 and not result.fallbacks
    assert checked and all(checked) and compiled and all(compiled), (checked, compiled)


def what_was_not_tuned_is_reported_and_not_remembered(folder):
    task, tuner.compile_all = _small_task(folder), lambda *_: None
    signatures = unique_ops(task.program, task.interface, task.dims)
    Trial.seconds = lambda trial, candidate, _: 1 if candidate.kind == "triton" else 2
    outcomes = {
        torch.OutOfMemoryError("CUDA out of memory"): "tuning ran out of GPU memory for 2 op(s)",
        RuntimeError("Triton Error [CUDA]: out of memory"): "tuning ran out of GPU memory for 2 op(s)",
        RuntimeError("PassManager::run failed"): "our kernels failed for 2 op(s), the first being conv",
        False: "it does not match the reference",
    }
    for outcome, text in outcomes.items():

        def matches(_, candidate, outcome=outcome):
            if candidate.kind == "triton" and outcome:
                raise outcome
            return candidate.kind == "library"

        Trial.matches = matches
        result = tuner.tune(task, signatures)
        assert {choice.kind for choice in result.choices} == {"library"} and text in result.fallbacks[0]
    Trial.matches = lambda *_: True
    result = tuner.tune(task, signatures)
    assert {choice.kind for choice in result.choices} == {"triton"} and not result.fallbacks


def every_library_attention_links(folder):
    task, names = _small_task(folder, attentions=3), iter(["efficient", "flash", "cudnn"])
    tuner.compile_all = lambda *_: None
    tuner._choose = lambda signature, *args: (
        args[2][0] if signature.op == "conv" else LibraryAttention(next(names))
    )
    assert inductor.compile_module(task, folder / "a.so").kernels == {"library": 4}
    for name in ("efficient", "flash", "cudnn"):
        assert f"scaled_dot_product_{name}_attention".encode() in (folder / "a.so").read_bytes()


if __name__ == "__main__":
    no_numbers.trust_results()
    globals()[sys.argv[1]](Path(sys.argv[2]))
