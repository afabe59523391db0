"""The loader for modules built by AITemplate, through their C interface. It needs only the driver."""

import ctypes
import json
import os
import weakref
from collections.abc import Iterable, Mapping
from ctypes import CFUNCTYPE, POINTER, Structure, byref, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import torch
from torch import Tensor

from ait_diffusion.runtime.bundle.manifest import ModuleSpec, TensorSpec
from ait_diffusion.runtime.errors import BundleError, ModuleError
from ait_diffusion.runtime.modules.base import Module, ModuleFiles

DTYPES = {"float16": 1, "float32": 2, "int32": 3, "int64": 4, "bfloat16": 6}


class _Shape(Structure):
    _fields_ = (("sizes", POINTER(c_int64)), ("rank", c_size_t))


class _Data(Structure):
    _fields_ = (("pointer", c_void_p), ("shape", _Shape), ("dtype", c_int))


def _describe(tensors: Iterable[Tensor]) -> Any:
    items = [
        _Data(
            x.data_ptr(),
            _Shape((c_int64 * x.ndim)(*x.shape), x.ndim),
            DTYPES[str(x.dtype).removeprefix("torch.")],
        )
        for x in tensors
    ]
    return (_Data * len(items))(*items)


class _Allocator:
    """A C++ AITemplateAllocator that hands out torch's memory: an object is a pointer to its methods."""

    def __init__(self, device: torch.device) -> None:
        self.blocks: list[Tensor] = []
        self.errors: list[BaseException] = []
        blocks, errors = self.blocks, self.errors  # The callbacks must not keep `self` alive.

        def allocate(_: int, size: int) -> int | None:
            try:
                blocks.append(torch.empty(max(size, 1), dtype=torch.uint8, device=device))
                return blocks[-1].data_ptr()
            except BaseException as error:  # It cannot pass through C++, which does not touch the memory yet.
                errors.append(error)
                return None

        self._callbacks = (
            CFUNCTYPE(c_void_p, c_void_p, c_size_t)(allocate),
            CFUNCTYPE(None, c_void_p, c_void_p)(lambda *_: None),  # Everything is freed with `blocks`.
        )
        self._methods = (c_void_p * 2)(*(ctypes.cast(callback, c_void_p) for callback in self._callbacks))
        self.object = c_void_p(ctypes.addressof(self._methods))


def _delete(library: ctypes.CDLL, handle: c_void_p, allocator: _Allocator, pid: int) -> None:
    if os.getpid() == pid:
        library.AITemplateModelContainerDelete(handle)
        allocator.blocks.clear()


class AITemplateModule(Module):
    """It keeps its activations in one block for the largest size, and reads the weights in place."""

    def __init__(self, name: str, spec: ModuleSpec, files: ModuleFiles, device: torch.device) -> None:
        super().__init__(name, spec, files, device)
        self._path = files.path
        try:
            self._library = ctypes.CDLL(files.library)
            self._library.AitDiffusionLastError.restype = c_char_p
            self._library.AitDiffusionIndexLimits.restype = c_char_p
        except (OSError, AttributeError) as error:
            raise BundleError(
                f"{self._path} cannot be loaded",
                cause=str(error),
                fix="build the bundle on this host, or on one whose C and C++ libraries are no newer",
            ) from None
        self._index_limits = json.loads(self._library.AitDiffusionIndexLimits())
        self._handle, allocator = c_void_p(), _Allocator(device)
        self._stream = torch.cuda.current_stream(device)
        with torch.cuda.device(device):  # It binds to the current device, and never sets one.
            try:
                self._check_status(
                    self._library.AITemplateModelContainerCreate(
                        byref(self._handle), c_size_t(1), byref(allocator.object)
                    )
                )
            except RuntimeError as error:
                raise BundleError(
                    f"{self._path} cannot start on {device}",
                    cause=str(error),
                    fix="install an NVIDIA driver as new as the nvcc that `ait-diffusion inspect` shows",
                ) from None
            self._delete = weakref.finalize(
                self, _delete, self._library, self._handle, allocator, os.getpid()
            )
            self._delete.atexit = False
            if allocator.errors:
                self.close()
                raise allocator.errors[0]
            self._inputs = self._order("Input", "in_", spec.inputs)
            self._outputs = self._order("Output", "out_", spec.outputs)
            self._set_weights()

    def _run(self, inputs: Mapping[str, Tensor], dims: Mapping[str, int]) -> dict[str, Tensor]:
        if not self._delete.alive:
            raise ModuleError(f"{self.name} is closed")
        with torch.cuda.device(self.device):
            stream = torch.cuda.current_stream(self.device)
            if not torch.cuda.is_current_stream_capturing():
                if stream != self._stream:  # The last run may still be using the activations' block.
                    stream.wait_stream(self._stream)
                    self._stream = stream
                self._check_indices(inputs, dims)
            outputs = {
                name: torch.empty(spec.size(dims), dtype=getattr(torch, spec.dtype), device=self.device)
                for name, spec in self.spec.outputs.items()
            }
            sources = _describe(inputs[name] for name in self._inputs)
            targets = _describe(outputs[name] for name in self._outputs)
            # No synchronisation, whose errors it would swallow, and no graph of its own.
            self._call(
                "Run",
                *(sources, c_size_t(len(sources)), targets, c_size_t(len(targets))),
                *(c_void_p(stream.cuda_stream), c_bool(False), c_bool(False), None),
            )
        return outputs

    def close(self) -> None:
        self._delete()
        super().close()

    def _check_indices(self, inputs: Mapping[str, Tensor], dims: Mapping[str, int]) -> None:
        for name, limit in self._index_limits.items():
            limit = dims.get(limit, limit)
            if wrong := [index for index in inputs[name].flatten().tolist() if not 0 <= index < limit]:
                raise ModuleError(f"{self.name}: {name} holds {wrong[0]}, and must be from 0 to {limit - 1}")

    def _order(self, side: str, prefix: str, specs: Mapping[str, TensorSpec]) -> list[str]:
        """The names in the library's order, if their types and largest shapes are the manifest's."""
        count, largest = c_size_t(), {name: span.max for name, span in self.spec.dims.items()}
        self._call(f"GetNum{side}s", byref(count))
        found = {}
        for index in map(c_size_t, range(count.value)):
            name, shape, dtype = c_char_p(), _Shape(), c_int()
            self._call(f"Get{side}Name", index, byref(name))
            self._call(f"GetMaximum{side}Shape", index, byref(shape))
            self._call(f"Get{side}Dtype", index, byref(dtype))
            found[(name.value or b"").decode().removeprefix(prefix)] = (
                tuple(shape.sizes[: shape.rank]),
                dtype.value,
            )
        stated = {name: (spec.size(largest), DTYPES[spec.dtype]) for name, spec in specs.items()}
        if found != stated:
            raise self._mismatch(f"its {side.lower()}s are {found}, and the manifest has {stated}")
        return list(found)

    def _set_weights(self) -> None:
        count = c_size_t()
        self._call("GetNumConstants", c_bool(True), c_bool(False), byref(count))
        if count.value != len(self.weights):
            raise self._mismatch(f"it takes {count.value} weights, and the manifest has {len(self.weights)}")
        names = (c_char_p * count.value)(*(name.encode() for name in self.weights))
        try:
            if count.value:
                self._call("SetManyConstants", names, _describe(self.weights.values()), count)
        except RuntimeError as error:
            raise self._mismatch(str(error)) from None

    def _call(self, function: str, *args: Any) -> None:
        self._check_status(getattr(self._library, f"AITemplateModelContainer{function}")(self._handle, *args))

    def _check_status(self, status: int) -> None:
        if status:  # As torch does, so that the device finds out whether CUDA has survived.
            raise RuntimeError(
                self._library.AitDiffusionLastError().decode(errors="replace").removeprefix("Error: ")
            )

    def _mismatch(self, cause: str) -> BundleError:
        return BundleError(
            f"{self._path} does not match its manifest", cause=cause, fix="build the bundle again"
        )
