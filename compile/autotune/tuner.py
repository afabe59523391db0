"""For each op and shape, the fastest candidate that matches the reference on this GPU."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton

from ait_diffusion.compile import cache
from ait_diffusion.compile.autotune.candidates import KERNELS, Candidate, LibraryKernel, candidates
from ait_diffusion.compile.autotune.choices import ChoiceCache
from ait_diffusion.compile.autotune.precompile import compile_all
from ait_diffusion.compile.autotune.timer import GraphTimer
from ait_diffusion.compile.autotune.trial import Trial
from ait_diffusion.compile.backends.base import CompileTask
from ait_diffusion.compile.graph.signatures import OpSignature, unique_ops
from ait_diffusion.compile.kernels.launch import GpuSpec, record
from ait_diffusion.compile.orchestration.device_lock import device_lock
from ait_diffusion.runtime.bundle.manifest import CFG_BATCH

FINALISTS = 5  # Candidates that are timed again, and in a batch.
BATCH_IMAGES = 4
BATCH_WEIGHT = 0.3  # What 1% of a batch's time counts for, beside 1% of a single image's.


def describe_gpu(device: torch.device) -> GpuSpec:
    found: Any = torch.cuda.get_device_properties(device)
    return GpuSpec(
        10 * found.major + found.minor, found.multi_processor_count, found.shared_memory_per_block_optin
    )


@dataclass
class Tuning:
    choices: list[Candidate]  # One for each signature.
    fallbacks: list[str]  # Why some of them are the libraries' without having won.


class _AllFailed(Exception):
    """None of our kernels for an op compiled and matched the reference."""


def _is_out_of_memory(error: Exception) -> bool:
    """Only torch's allocator has a class for it. cuBLAS, cuDNN and the driver say it in words."""
    return bool(re.search(r"out of memory|ALLOC(ATION)?_FAILED", str(error)))


def _passes(
    trial: Trial, candidate: Candidate, signature: OpSignature, failures: list[str] | None = None
) -> bool:
    """If one of our kernels does not pass although it fits this GPU, `failures` gains the reason."""
    fits = True
    try:
        if trial.matches(candidate):
            return True
        reason = "it does not match the reference"
    except (RuntimeError, triton.TritonError) as error:
        torch.cuda.synchronize()  # A fault in CUDA itself ends this process's work here.
        if _is_out_of_memory(error):  # That says nothing about the candidate.
            raise
        reason, fits = str(error).strip().splitlines()[-1], not isinstance(error, triton.OutOfResources)
    print(f"rejected {candidate} for {signature}: {reason}")
    if failures is not None and fits and candidate.kind != "library":
        failures.append(reason)
    return False


def _choose(
    signature: OpSignature,
    batch: OpSignature | None,
    smallest: OpSignature,
    options: list[Candidate],
    timer: GraphTimer,
    device: torch.device,
) -> Candidate:
    trial = Trial(signature, device)
    failures: list[str] = []
    correct = [each for each in options if _passes(trial, each, signature, failures)]
    if failures and all(each.kind == "library" for each in correct):
        raise _AllFailed(failures[0])
    times = {each: trial.seconds(each, timer) for each in correct}
    finalists = sorted(times, key=times.__getitem__)[:FINALISTS]
    finalists += [each for each in times if each.kind == "library" and each not in finalists]
    for each in finalists:
        times[each] = min(times[each], trial.seconds(each, timer))
    costs = {each: times[each] / times[finalists[0]] for each in finalists}

    batch_times: dict[Candidate, float] = {}
    if batch:
        trial = Trial(batch, device)
        batch_times = {each: trial.seconds(each, timer) for each in finalists if _passes(trial, each, batch)}
        costs = {
            each: costs[each] + BATCH_WEIGHT * time / min(batch_times.values())
            for each, time in batch_times.items()
        }
    for each in sorted(times, key=times.__getitem__):
        alone, in_batch = times[each] * 1e6, batch_times.get(each, 0) * 1e6
        calls = len(signature.nodes)
        print(f"timed {signature} x{calls}: {alone:.1f} us, {in_batch:.1f} us in a batch: {each}")

    trial = Trial(smallest, device)
    ranked = sorted(costs, key=costs.__getitem__)
    return next((each for each in ranked if _passes(trial, each, smallest)), LibraryKernel(signature.op))


class _Shapes(NamedTuple):
    """One op at the sizes that it is tuned and checked at."""

    native: OpSignature
    batch: OpSignature | None  # None in a module that takes no batch of images.
    smallest: OpSignature


def _shapes_of(task: CompileTask, signatures: list[OpSignature]) -> list[_Shapes]:
    def at(dims: dict[str, int]) -> list[OpSignature]:
        resized = unique_ops(task.program, task.interface, dims)
        by_node = {node: signature for signature in resized for node in signature.nodes}
        return [by_node[signature.nodes[0]] for signature in signatures]

    ranges = task.interface.dims
    images = min(BATCH_IMAGES, ranges["images"].max) if "images" in ranges else 1
    batch: Sequence[OpSignature | None] = [None] * len(signatures)
    if images > 1:
        batch = at(task.dims | {"images": images, CFG_BATCH: 2 * images})
    smallest = at({name: span.min for name, span in ranges.items()})
    return list(map(_Shapes, signatures, batch, smallest))


def tune(task: CompileTask, signatures: list[OpSignature]) -> Tuning:
    """Choices that were measured are kept on disk, by GPU, shape and versions."""
    device, gpu = task.target.device, describe_gpu(task.target.device)
    source = cache.source_digest("kernels/*.py", "autotune/*.py", "internals/*.py")
    tuned = ChoiceCache(
        torch.cuda.get_device_name(device), str(torch.__version__), triton.__version__, source
    )

    choices: list[Candidate] = [LibraryKernel(signature.op) for signature in signatures]
    waiting = []
    for index, shapes in enumerate(_shapes_of(task, signatures)):
        if shapes.native.op in KERNELS:
            options = candidates(shapes.native.op, gpu, shapes.native.empty_args())
            if winner := tuned.get(shapes, options):
                choices[index] = winner
            else:
                waiting.append((index, shapes, options))
    if not waiting:
        return Tuning(choices, [])

    launches = []
    for _, shapes, options in waiting:
        args = shapes.native.empty_args()
        for candidate in options:
            if candidate.kind != "library":
                launches += record(candidate, **args)
    compile_all(launches, gpu.capability, task.target.jobs, task.report)

    untuned: dict[str, list[str]] = defaultdict(list)
    with device_lock(device), torch.cuda.stream(torch.cuda.Stream(device)):
        timer = None
        for done, (index, shapes, options) in enumerate(waiting):
            task.report(f"tuning: {done}/{len(waiting)}")
            try:
                timer = timer or GraphTimer(device, pdl=True)
                choices[index] = _choose(*shapes, options, timer, device)
                tuned.put(shapes, choices[index])
            except _AllFailed as error:
                untuned["our kernels failed"].append(f"{shapes.native}: {error}")
            except RuntimeError as error:
                if not _is_out_of_memory(error):
                    raise
                untuned["tuning ran out of GPU memory"].append(str(shapes.native))
            print(f"chose {choices[index]} for {shapes.native}", flush=True)
    fallbacks = [f"{why} for {len(ops)} op(s), the first being {ops[0]}" for why, ops in untuned.items()]
    return Tuning(choices, fallbacks)
