"""Compiled modules against the stock ones in fp32, on the target device."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ait_diffusion.compile.checkpoint import resolve
from ait_diffusion.compile.components import COMPONENTS, Component, Dims
from ait_diffusion.compile.target import Target
from ait_diffusion.runtime.bundle import Bundle
from ait_diffusion.runtime.device import Device
from ait_diffusion.runtime.errors import BuildError
from ait_diffusion.runtime.manifest import ModuleSpec, Verification
from ait_diffusion.runtime.modules import load_module

FP32_BOUND = 1e-4
FP16_FACTOR = 2  # Times the error of the stock module's own fp16 run.


@dataclass
class Case:
    dims: Dims
    inputs: dict[str, Tensor]
    expected: dict[str, Tensor]
    bound: float


def relative_error(found: Tensor, expected: Tensor) -> float:
    return float((found.double() - expected.double()).norm() / expected.double().norm())


def _worst_error(found: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> float:
    return float(torch.tensor([relative_error(found[name].cpu(), expected[name]) for name in expected]).max())


@contextmanager
def exact_fp32() -> Iterator[None]:
    """cuDNN rounds fp32 to TF32 by default, which is no more exact than fp16."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False), torch.no_grad():
        yield


def make_cases(component: Component, model: Any, shapes: list[Dims] | None = None) -> list[Case]:
    """Run `model`, the stock module in fp32. It is left in the target's precision."""
    target = component.target

    def run(inputs: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
        moved = {
            k: v.to(target.device, dtype if v.dtype == target.dtype else None) for k, v in inputs.items()
        }
        return {name: value.cpu() for name, value in component.reference(model, moved).items()}

    cases = []
    with exact_fp32():
        torch.nn.Module.to(model, target.device)
        for dims in shapes or component.cases():
            inputs = component.example(dims)
            cases.append(Case(dims, inputs, run(inputs, torch.float32), FP32_BOUND))
        if target.dtype != torch.float32:
            torch.nn.Module.to(model, target.dtype)
            for case in cases:
                case.bound = FP16_FACTOR * _worst_error(run(case.inputs, target.dtype), case.expected)
    return cases


def verify(
    component: Component, folder: Path, specs: Mapping[str, ModuleSpec], cases: list[Case]
) -> list[Verification]:
    """Run the component's modules from `folder` as the runtime does, and raise if one is out of bounds."""
    target, device = component.target, Device(component.target.device)
    results = []
    with device.use():
        modules = [
            load_module(target.backend, folder, name, spec, target.device) for name, spec in specs.items()
        ]
        for case in cases:
            values = {name: tensor.to(target.device) for name, tensor in case.inputs.items()}
            for module in modules:
                inputs = {name: values[name] for name in module.spec.inputs}
                call = device.prepare(module, module.measure(inputs))
                for name, tensor in inputs.items():
                    call.inputs[name].copy_(tensor)
                if target.device.type == "cuda":
                    device.replay(call)  # The first run captures the graph, and the graph is what users run.
                values |= {name: tensor.clone() for name, tensor in device.replay(call).items()}
            results.append(
                Verification(dims=case.dims, error=_worst_error(values, case.expected), bound=case.bound)
            )
    device.close(*modules)
    for result in results:
        if not result.error <= result.bound:
            raise BuildError(
                f"{component.title} does not match the stock module at {result.where}",
                cause=f"its relative error is {result.error:.2e}, and the bound is {result.bound:.2e}"
                + (": the stock module is not finite there either" if result.bound != result.bound else ""),
                fix="check that the checkpoint works in diffusers at this precision; if so, report this",
            )
    return results


def verify_bundle(bundle: Bundle, device: str | None, model: str | None) -> dict[str, list[Verification]]:
    manifest, target = bundle.manifest, Target.of(bundle, device)
    checkpoint = resolve(
        model or manifest.source, revision=None if model else manifest.revision, safety_checker=False
    )
    results = {}
    for component in (kind(checkpoint, target) for kind in COMPONENTS):
        specs = {name: manifest.modules[name] for name in component.modules}
        cases = make_cases(component, checkpoint.load(component.part))
        results[component.name] = verify(component, bundle.path, specs, cases)
    return results
