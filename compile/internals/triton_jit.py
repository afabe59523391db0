"""What Triton's JIT has no public way to do: compile without a device, rename, and set a TMA box."""

import copy
from functools import cache
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver
from triton.compiler import ASTSource, make_backend
from triton.runtime.cache import triton_key
from triton.runtime.jit import create_function_from_signature

from ait_diffusion.runtime.utils.patching import patched

# The JIT copies those of these settings that its release has into a kernel's options, and so its cache key.
_KNOBS = ("instrumentation_mode", "fpsan_homomorphic_casts")


def run_kernel(kernel: Any, grid: tuple[int, ...], arguments: dict[str, Any]) -> None:
    """Launch `kernel`, encoding each tensor descriptor with its `tma_box` in place of its block shape."""
    original = driver.make_tensordesc_arg

    def encode(descriptor: Any, metadata: Any, *rest: Any) -> Any:
        return original(descriptor, metadata | {"block_size": descriptor.tma_box}, *rest)

    with patched(driver, "make_tensordesc_arg", encode):
        kernel[grid](**arguments)


@cache
def _binder(kernel: Any, capability: int) -> tuple[Any, Any]:
    backend = make_backend(GPUTarget("cuda", capability, 32))
    return backend, create_function_from_signature(kernel.signature, kernel.params, backend)


def variant(kernel: Any, arguments: dict[str, Any], capability: int) -> str:
    """Equal for two launches exactly when Triton would compile one kernel for both."""
    _, bind = _binder(kernel, capability)
    _, specialization, options = bind(**arguments)
    return repr((kernel, specialization, options))


def compile_kernel(kernel: Any, arguments: dict[str, Any], capability: int) -> Any:
    backend, bind = _binder(kernel, capability)
    knobs = triton.knobs.compilation
    arguments = arguments | {name: getattr(knobs, name) for name in _KNOBS if hasattr(knobs, name)}
    arguments["debug"] = False
    options, signature, constants, attributes = kernel._pack_args(backend, arguments, *bind(**arguments))
    source = ASTSource(kernel, signature, constants, attributes)
    return triton.compile(source, backend.target, options.__dict__)


def hash_installation() -> None:
    """Triton reads all of its own files for its cache key, and remembers the result."""
    triton_key()


def renamed(kernel: Any, name: str) -> Any:
    twin = copy.copy(kernel)
    twin.__name__ = name
    twin._unsafe_update_src(kernel.src.replace(f"def {kernel.__name__}(", f"def {name}("))
    twin.fn = type(kernel.fn)(kernel.fn.__code__, kernel.fn.__globals__, name)
    return twin
