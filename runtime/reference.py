"""Modules against the stock ones' outputs: during a build or, if it had no GPU, at the first load."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from ait_diffusion.runtime import paths
from ait_diffusion.runtime.bundle import Bundle
from ait_diffusion.runtime.device import Device
from ait_diffusion.runtime.errors import BundleError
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
        call = device.prepare(module, module.measure(inputs))
        for name, tensor in inputs.items():
            call.inputs[name].copy_(tensor)
        if device.torch_device.type == "cuda":
            device.replay(call)  # The first run captures the graph, and the graph is what users run.
        values |= {name: tensor.clone() for name, tensor in device.replay(call).items()}
    return values


def save_reference(path: Path, inputs: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> None:
    tensors = {**inputs, **{EXPECTED + name: tensor for name, tensor in expected.items()}}
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path)


def check_references(bundle: Bundle, device: Device, modules: Mapping[str, Module]) -> None:
    """Refuse an unverified bundle that computes wrongly. A pass is remembered for this model of device."""
    manifest, where = bundle.manifest, device.torch_device
    if manifest.verified:
        return
    model = torch.cuda.get_device_name(where) if where.type == "cuda" else where.type
    passed = (
        paths.cache() / "verified" / hashlib.sha256((manifest.model_dump_json() + model).encode()).hexdigest()
    )
    with suppress(OSError):
        if passed.exists():
            return
    for name, spec in manifest.modules.items():
        for reference in spec.references:
            bundle.check_hashes([reference.file])
            tensors = load_file(bundle.path / reference.file)
            expected = {
                k.removeprefix(EXPECTED): tensors.pop(k) for k in list(tensors) if k.startswith(EXPECTED)
            }
            with device.use():
                error = worst_error(
                    run_in_order(device, [modules[m] for m in reference.modules], tensors), expected
                )
            if not error <= reference.bound:
                device.close(*modules.values())
                raise BundleError(
                    f"{name} in {bundle.path} does not match its reference outputs at {reference.where}",
                    cause=f"its relative error on this {model} is {error:.2e}, above {reference.bound:.2e}",
                    fix=f"build it here: {bundle.build_command()}",
                )
    with suppress(OSError):  # A host with a read-only home checks at every load.
        passed.parent.mkdir(parents=True, exist_ok=True)
        passed.touch()
