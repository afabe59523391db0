"""Modules against reference outputs: during a build or, if it had no GPU, at the first load."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from ait_diffusion.runtime.device.device import Device
from ait_diffusion.runtime.modules.base import Module

EXPECTED = "expected."  # Sets outputs apart from inputs in a reference file.


def relative_error(found: Tensor, expected: Tensor) -> float:
    return float((found.double() - expected.double()).norm() / expected.double().norm())


def worst_error(found: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> float:
    return float(torch.tensor([relative_error(found[name].cpu(), expected[name]) for name in expected]).max())


def run_in_order(device: Device, modules: Sequence[Module], given: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Run each module as the pipeline does, on `given` and the outputs of those before it."""
    values = {name: tensor.to(device.torch_device) for name, tensor in given.items()}
    for module in modules:
        inputs = {name: values[name] for name in module.spec.inputs}
        call = device.prepare(module, module.infer_dims(inputs))
        for name, tensor in inputs.items():
            call.inputs[name].copy_(tensor)
        if device.torch_device.type == "cuda":
            device.replay(call)  # The first run captures the graph, and the graph is what users run.
        values |= {name: tensor.clone() for name, tensor in device.replay(call).items()}
    return values


def save_reference(path: Path, inputs: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> None:
    tensors = {**inputs, **{EXPECTED + name: tensor for name, tensor in expected.items()}}
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path)


def load_reference(path: Path) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The inputs, and the expected outputs."""
    tensors = load_file(path)
    expected = {k.removeprefix(EXPECTED): tensors.pop(k) for k in list(tensors) if k.startswith(EXPECTED)}
    return tensors, expected
