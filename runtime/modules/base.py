"""The checks that no `.so` does for itself."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ait_diffusion.runtime.bundle.manifest import ModuleSpec, TensorSpec
from ait_diffusion.runtime.errors import ModuleError

ALIGNMENT = 16  # Bytes. GPU kernels read in vectors of this size.


@dataclass(frozen=True)
class ModuleFiles:
    path: Path  # Of the library, for messages.
    library: str  # What to dlopen, which may be a copy of it.
    weights: Mapping[str, Tensor]


class Module(ABC):
    """A compiled module and its weights. It runs on the current stream of its device."""

    def __init__(self, name: str, spec: ModuleSpec, files: ModuleFiles, device: torch.device) -> None:
        self.name, self.spec, self.device = name, spec, device
        tensors = {key: tensor.to(device) for key, tensor in files.weights.items()}
        self._check(spec.weights, tensors)
        self.weights = {key: tensors[key] for key in spec.weights}

    def __call__(self, **inputs: Tensor) -> dict[str, Tensor]:
        return self._run(inputs, self.infer_dims(inputs))

    def infer_dims(self, inputs: Mapping[str, Tensor]) -> dict[str, int]:
        """The size of each named dimension, or a ModuleError if the module cannot take `inputs`."""
        return self._check(self.spec.inputs, inputs)

    def weight_from(self, parameter: str) -> Tensor:
        """The weight whose recipe starts with the checkpoint parameter whose name ends in `parameter`."""
        suffix = parameter.replace(".", "_")
        return next(weight for name, weight in self.weights.items() if name.endswith(suffix))

    @abstractmethod
    def _run(self, inputs: Mapping[str, Tensor], dims: Mapping[str, int]) -> dict[str, Tensor]: ...

    def close(self) -> None:
        self.weights = {}

    def _check(self, specs: Mapping[str, TensorSpec], tensors: Mapping[str, Tensor]) -> dict[str, int]:
        if wrong := specs.keys() ^ tensors.keys():
            raise ModuleError(f"{self.name}: missing or unknown tensors: {', '.join(sorted(wrong))}")
        dims: dict[str, int] = {}
        # A divided axis does not tell its dimension, so tensors that have one come last.
        for key, spec in sorted(specs.items(), key=lambda item: "/" in str(item[1].shape)):
            if problem := self._problem(spec, tensors[key], dims):
                raise ModuleError(f"{self.name}: {key} {problem}")
        return dims

    def _problem(self, spec: TensorSpec, tensor: Tensor, dims: dict[str, int]) -> str | None:
        if tensor.device != self.device:
            return f"is on {tensor.device}, and the module is on {self.device}"
        if tensor.dtype != getattr(torch, spec.dtype):
            return f"is {tensor.dtype}, and must be {spec.dtype}"
        if tensor.ndim != len(spec.shape):
            return f"has shape {list(tensor.shape)}, and must be {spec.shape}"
        for (factor, dim, divisor), size in zip(spec.axes, tensor.shape, strict=True):
            if dim and divisor == 1 and dims.setdefault(dim, size // factor) not in self.spec.dims[dim]:
                return f"has {dim} {dims[dim]}, outside the built range {self.spec.dims[dim]}"
        if tensor.shape != spec.size(dims):
            return f"has shape {list(tensor.shape)}, and must be {spec.shape} = {list(spec.size(dims))}"
        if not tensor.is_contiguous():
            return f"has strides {tensor.stride()}, and must be contiguous"
        if tensor.is_cuda and tensor.data_ptr() % ALIGNMENT:
            return f"must be aligned to {ALIGNMENT} bytes"
        return None
