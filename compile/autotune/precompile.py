"""Compile launches for a named GPU, without touching one."""

import multiprocessing
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from ait_diffusion.compile.internals import triton_jit
from ait_diffusion.compile.kernels.launch import Launch
from ait_diffusion.compile.orchestration.progress import Report

_pending: list[Launch] = []  # Inherited by the forked compilers: a kernel cannot be pickled.


def compile_launch(launch: Launch, capability: int) -> Any:
    """The kernel as `launch.run()` would compile it, which also leaves it in Triton's cache for that."""
    return triton_jit.compile_kernel(launch.kernel, launch.arguments(), capability)


def distinct(launches: Iterable[Launch], capability: int) -> list[Launch]:
    """One launch for each kernel that Triton would compile."""
    variants = {triton_jit.variant(each.kernel, each.arguments(), capability): each for each in launches}
    return list(variants.values())


def _compile_pending(number: int, capability: int) -> None:
    try:
        compile_launch(_pending[number], capability)
    except Exception as error:  # The launch itself raises it again, and loses its place as a candidate.
        print(f"{_pending[number].kernel} does not compile: {type(error).__name__}", flush=True)


def compile_all(launches: Iterable[Launch], capability: int, jobs: int, report: Report) -> None:
    """Fill Triton's cache on every core."""
    _pending[:] = distinct(launches, capability)
    triton_jit.hash_installation()  # Once, and not in each process.
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("fork")) as pool:
        futures = [pool.submit(_compile_pending, number, capability) for number in range(len(_pending))]
        for done, future in enumerate(futures):
            report(f"compiling kernels: {done}/{len(futures)}")
            future.result()
    _pending.clear()
