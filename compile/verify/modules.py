"""Compiled modules against the reference ones in fp32, on the target device."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ait_diffusion.compile.families import family_of
from ait_diffusion.compile.models.component import Component, Dims
from ait_diffusion.compile.models.step_network import StepNetwork
from ait_diffusion.compile.target import Target
from ait_diffusion.compile.verify.end_to_end import check_end_to_end
from ait_diffusion.compile.verify.reference import (
    NOT_FINITE_FIX,
    checkpoint_of,
    emulate_precision,
    exact_fp32,
)
from ait_diffusion.runtime.bundle.bundle import Bundle
from ait_diffusion.runtime.bundle.manifest import ModuleSpec, ReferenceCase, Verification
from ait_diffusion.runtime.device.device import Device
from ait_diffusion.runtime.errors import BuildError, CodegenError
from ait_diffusion.runtime.modules import load_module
from ait_diffusion.runtime.verify.modules import run_in_order, save_reference, worst_error

FP32_BOUND = 1e-4
FP16_FACTOR = 2  # Times the error of the reference module's own fp16 run.


@dataclass
class VerifyCase:
    dims: Dims
    inputs: dict[str, Tensor]
    expected: dict[str, Tensor]
    bound: float


def make_cases(component: Component, model: Any, shapes: list[Dims] | None = None) -> list[VerifyCase]:
    """Run `model`, the reference module in fp32. It is left in the target's precision."""
    target = component.target

    def run(inputs: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
        moved = {
            k: v.to(target.build_device, dtype if v.dtype == target.dtype else None)
            for k, v in inputs.items()
        }
        return {name: value.cpu() for name, value in component.reference(model, moved).items()}

    cases, usual = [], component.cases()
    with exact_fp32():
        torch.nn.Module.to(model, target.build_device)
        # Without a GPU the native size, which comes first, takes long and shows nothing more.
        for dims in shapes or (usual if target.device_present else usual[1:] or usual):
            inputs = component.example(dims)
            cases.append(VerifyCase(dims, inputs, run(inputs, torch.float32), FP32_BOUND))
        if target.dtype != torch.float32:
            if target.device_present:
                torch.nn.Module.to(model, target.dtype)
            else:  # Most CPUs are very slow in fp16.
                emulate_precision(model, target.dtype)
            precision = target.dtype if target.device_present else torch.float32
            for case in cases:
                case.bound = FP16_FACTOR * worst_error(run(case.inputs, precision), case.expected)
    return cases


def verify(
    component: Component, folder: Path, specs: Mapping[str, ModuleSpec], cases: list[VerifyCase]
) -> list[Verification]:
    """Run the component's modules from `folder`, and raise if one is out of bounds.

    They run without PDL, so that the end-to-end check can tell a fault in that from one in the kernels.
    """
    target, device = component.target, Device(component.target.device)
    results = []
    with device.use():
        modules = [
            load_module(target.backend, folder, name, spec, target.device) for name, spec in specs.items()
        ]
        for case in cases:
            error = worst_error(run_in_order(device, modules, case.inputs), case.expected)
            results.append(Verification(dims=case.dims, error=error, bound=case.bound))
    device.close(*modules)
    for result in results:
        if not result.passed:
            is_reference_finite = math.isfinite(result.bound) and all(
                value.isfinite().all() for case in cases for value in case.expected.values()
            )
            raise (CodegenError if is_reference_finite else BuildError)(
                f"{component.title} does not match the stock module at {result.where}",
                cause=f"its relative error is {result.error:.2e}, and the bound is {result.bound:.2e}"
                + ("" if is_reference_finite else ": the stock module is not finite either"),
                fix="report this, with the name of the device" if is_reference_finite else NOT_FINITE_FIX,
            )
    return results


def store_references(
    component: Component, folder: Path, modules: list[str], cases: list[VerifyCase]
) -> list[ReferenceCase]:
    """Keep `cases` in the bundle, for the first GPU that loads it."""
    references = []
    for number, case in enumerate(cases):
        file = f"{component.name}-reference-{number}.safetensors"
        if not math.isfinite(case.bound):
            raise BuildError(
                f"{component.title} is not finite in {component.target.dtype_name}, even as the stock module",
                fix=NOT_FINITE_FIX,
            )
        save_reference(folder / file, case.inputs, case.expected)
        references.append(ReferenceCase(dims=case.dims, bound=case.bound, modules=modules, file=file))
    return references


def verify_bundle(bundle: Bundle, device: str | None, model: str | None) -> dict[str, list[Verification]]:
    manifest, target = bundle.manifest, Target.of(bundle, device)
    checkpoint = checkpoint_of(manifest, model)
    results = {}
    components = family_of(checkpoint).components(target).values()
    for component in [variant for each in components for variant in each.variants()]:
        if manifest.has_fused_controlnet and isinstance(component, StepNetwork):
            continue  # No network here is that module's, so only the end-to-end check covers it.
        specs = {name: manifest.modules[name] for name in component.modules}
        cases = make_cases(component, component.load())
        results[component.name] = verify(component, bundle.path, specs, cases)
    return results | {"picture": check_end_to_end(checkpoint, bundle, target.device, lambda _: None)}
