"""Compile launches for a named GPU, without touching one."""

import multiprocessing
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.cache import triton_key
from triton.runtime.jit import create_function_from_signature

from ait_diffusion.compile.kernels.launch import Launch

_pending: list[Launch] = []  # Inherited by the forked compilers: a kernel cannot be pickled.


@cache
def _binder(kernel: Any, capability: int) -> tuple[Any, Any]:
    backend = make_backend(GPUTarget("cuda", capability, 32))
    return backend, create_function_from_signature(kernel.signature, kernel.params, backend)


def compile_launch(launch: Launch, capability: int) -> Any:
    """The kernel as `launch.run()` would compile it, which also leaves it in Triton's cache for that."""
    backend, bind = _binder(launch.kernel, capability)
    arguments = launch.arguments()
    arguments |= {"debug": False, "instrumentation_mode": triton.knobs.compilation.instrumentation_mode}
    options, signature, constants, attributes = launch.kernel._pack_args(
        backend, arguments, *bind(**arguments)
    )
    source = ASTSource(launch.kernel, signature, constants, attributes)
    return triton.compile(source, backend.target, options.__dict__)


def distinct(launches: Iterable[Launch], capability: int) -> list[Launch]:
    """One launch for each kernel that Triton would compile."""

    def variant(launch: Launch) -> str:
        return repr((launch.kernel, _binder(launch.kernel, capability)[1](**launch.arguments())[1:]))

    return list({variant(launch): launch for launch in launches}.values())


def _compile_pending(number: int, capability: int) -> None:
    try:
        compile_launch(_pending[number], capability)
    except Exception as error:  # The launch itself raises it again, and loses its place as a candidate.
        print(f"{_pending[number].kernel} does not compile: {type(error).__name__}", flush=True)


def compile_all(
    launches: Iterable[Launch], capability: int, jobs: int, report: Callable[[str], None]
) -> None:
    """Fill Triton's cache on every core."""
    _pending[:] = distinct(launches, capability)
    triton_key()  # Hashes all of Triton: once, and not in each process.
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("fork")) as pool:
        futures = [pool.submit(_compile_pending, number, capability) for number in range(len(_pending))]
        for done, future in enumerate(futures):
            report(f"compiling kernels: {done}/{len(futures)}")
            future.result()
    _pending.clear()
