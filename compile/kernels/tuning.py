"""For each op and shape, the fastest candidate that matches the reference on this GPU."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import triton

from ait_diffusion.compile import cache
from ait_diffusion.compile.backends import Task
from ait_diffusion.compile.gpu_lock import gpu_lock
from ait_diffusion.compile.graph.sites import Site, find_sites
from ait_diffusion.compile.kernels.candidates import KERNELS, Candidate, Reference, candidates
from ait_diffusion.compile.kernels.launch import Gpu, record
from ait_diffusion.compile.kernels.offline import compile_all
from ait_diffusion.compile.kernels.trial import Stopwatch, Trial
from ait_diffusion.runtime import paths

FINALISTS = 5  # Candidates that are timed again, and in a batch.
BATCH_IMAGES = 4
BATCH_SHARE = 0.3  # What 1% of a batch's time counts for, beside 1% of a single image's.


def describe_gpu(device: torch.device) -> Gpu:
    found: Any = torch.cuda.get_device_properties(device)
    return Gpu(
        10 * found.major + found.minor, found.multi_processor_count, found.shared_memory_per_block_optin
    )


@dataclass
class Tuning:
    choices: list[Candidate]  # One for each site.
    fallbacks: list[str]  # Why some of them are the libraries' without having won.


class _AllFailed(Exception):
    """None of our kernels for an op compiled and matched the reference."""


def _is_out_of_memory(error: Exception) -> bool:
    """Only torch's allocator has a class for it. cuBLAS, cuDNN and the driver say it in words."""
    return bool(re.search(r"out of memory|ALLOC(ATION)?_FAILED", str(error)))


def _passes(trial: Trial, candidate: Candidate, site: Site, failures: list[str] | None = None) -> bool:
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
    print(f"rejected {candidate} for {site}: {reason}")
    if failures is not None and fits and candidate.kind != "library":
        failures.append(reason)
    return False


def _choose(
    site: Site,
    batch: Site | None,
    smallest: Site,
    options: list[Candidate],
    watch: Stopwatch,
    device: torch.device,
) -> Candidate:
    trial = Trial(site, device)
    failures: list[str] = []
    times = {
        option: trial.seconds(option, watch) for option in options if _passes(trial, option, site, failures)
    }
    if failures and all(option.kind == "library" for option in times):
        raise _AllFailed(failures[0])
    finalists = sorted(times, key=times.__getitem__)[:FINALISTS]
    finalists += [option for option in times if option.kind == "library" and option not in finalists]
    for option in finalists:
        times[option] = min(times[option], trial.seconds(option, watch))
    costs = {option: times[option] / times[finalists[0]] for option in finalists}
    batched: dict[Candidate, float] = {}
    if batch:
        trial = Trial(batch, device)
        batched = {
            option: trial.seconds(option, watch) for option in finalists if _passes(trial, option, batch)
        }
        costs = {
            option: costs[option] + BATCH_SHARE * time / min(batched.values())
            for option, time in batched.items()
        }
    for option in sorted(times, key=times.__getitem__):
        alone, in_batch = times[option] * 1e6, batched.get(option, 0) * 1e6
        print(f"timed {site} x{len(site.nodes)}: {alone:.1f} us, {in_batch:.1f} us in a batch: {option}")
    trial = Trial(smallest, device)
    ranked = sorted(costs, key=costs.__getitem__)
    return next((option for option in ranked if _passes(trial, option, smallest)), Reference(site.op))


def tune(task: Task, sites: list[Site]) -> Tuning:
    """Choices that were measured are kept on disk, by GPU, shape and versions."""
    device, gpu = task.target.device, describe_gpu(task.target.device)
    setting = torch.cuda.get_device_name(device), str(torch.__version__), triton.__version__
    source = cache.source_digest("kernels/*.py", "internals/*.py")
    folder = paths.cache() / "kernels" / cache.make_key(setting, source)

    def at(dims: dict[str, int]) -> Callable[[Site], Site]:
        found = {node: site for site in find_sites(task.program, task.interface, dims) for node in site.nodes}
        return lambda site: found[site.nodes[0]]

    ranges = task.interface.dims
    smallest = at({name: span.min for name, span in ranges.items()})
    images = min(BATCH_IMAGES, ranges["images"].max) if "images" in ranges else 1
    batch = at(task.dims | {"images": images, "rows": 2 * images}) if images > 1 else lambda _: None

    choices: list[Candidate] = [Reference(site.op) for site in sites]
    waiting = []
    for number, site in enumerate(sites):
        if site.op in KERNELS:
            options = {repr(option): option for option in candidates(site.op, gpu, site.shapes())}
            path = folder / cache.make_key(site, batch(site), smallest(site))
            try:
                choices[number] = options[path.read_text()]
            except (FileNotFoundError, KeyError):
                waiting.append((number, site, list(options.values()), path))
    if not waiting:
        return Tuning(choices, [])

    launches = []
    for _, site, untried, _ in waiting:
        shapes = site.shapes()
        launches += [
            each for option in untried if option.kind != "library" for each in record(option, **shapes)
        ]
    compile_all(launches, gpu.capability, task.target.jobs, task.report)
    untuned: dict[str, list[str]] = defaultdict(list)
    with gpu_lock(device), torch.cuda.stream(torch.cuda.Stream(device)):
        watch = None
        for done, (number, site, untried, path) in enumerate(waiting):
            task.report(f"tuning: {done}/{len(waiting)}")
            try:
                watch = watch or Stopwatch(device)
                choices[number] = _choose(site, batch(site), smallest(site), untried, watch, device)
                cache.write_atomically(path, repr(choices[number]).encode())
            except _AllFailed as error:
                untuned["our kernels failed"].append(f"{site}: {error}")
            except RuntimeError as error:
                if not _is_out_of_memory(error):
                    raise
                untuned["tuning ran out of GPU memory"].append(str(site))
            print(f"chose {choices[number]} for {site}", flush=True)
    return Tuning(
        choices, [f"{why} for {len(ops)} op(s), the first being {ops[0]}" for why, ops in untuned.items()]
    )
