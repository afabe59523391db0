"""One network to verified modules and weights. Runs in a process of its own."""

import tempfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from ait_diffusion.compile import cache
from ait_diffusion.compile.backends.base import Compiled, CompileTask, load_backend
from ait_diffusion.compile.bundle.lora_recipes import write_recipes
from ait_diffusion.compile.graph.program import Program
from ait_diffusion.compile.models.component import Component
from ait_diffusion.compile.orchestration import preflight
from ait_diffusion.compile.orchestration.device_lock import device_lock
from ait_diffusion.compile.orchestration.progress import Report
from ait_diffusion.compile.verify.modules import make_cases, store_references, verify
from ait_diffusion.runtime.adapters.lora import LORA_PARTS, recipes_file
from ait_diffusion.runtime.bundle.bundle import describe_file
from ait_diffusion.runtime.bundle.manifest import ModuleSpec
from ait_diffusion.runtime.device import host


def _compile(
    component: Component, name: str, program: Program, folder: Path, report: Report, main: str
) -> tuple[ModuleSpec, str]:
    """The module's specification, and the key to cache it under if it is new and wholly tuned.

    Its stages are reported with its name, unless that is `main`.
    """
    target, backend = component.target, load_backend(component.target.backend)
    interface = component.interface(name, program)
    dims = {key: size for key, size in component.native_dims().items() if key in interface.dims}
    key = cache.make_key(
        str(program),
        interface,
        dims,
        (target.backend, target.architecture, target.uses_triton),
        host.device_name(target.build_device),
        backend.cpu_features(target),
        backend.versions(target),
        backend.source_digest(target),
    )
    library = folder / f"{name}.so"
    label = "" if name == main else f" ({name})"
    if cached := cache.fetch(key, library):
        report(f"cached{label}")
        compiled = Compiled(cached.kernels)
    else:
        checks = preflight.run_checks(str(target.build_device), backend=target.backend)
        preflight.require(check for check in checks if check.name in preflight.TOOLS)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            task = CompileTask(
                name, program, interface, dims, target, Path(scratch), lambda stage: report(stage + label)
            )
            compiled = backend.compile_module(task, library)
    # dlopen knows a library by its path, so other code must never arrive under an old name.
    library = library.rename(folder / f"{name}-{describe_file(library).sha256[:12]}.so")
    spec = ModuleSpec(
        **dict(interface),
        library=library.name,
        weights_file=f"{name}.safetensors",
        rewrites=+program.matches,
        kernels=compiled.kernels,
        fallbacks=compiled.fallbacks,
    )
    return spec, "" if cached or compiled.fallbacks else key


def make_weights(
    program: Program, parameters: Mapping[str, Tensor], device: torch.device, dtype: torch.dtype
) -> dict[str, Tensor]:
    """Fold in fp32, and round once."""
    return {
        name: weight.evaluate(parameters.__getitem__, device).to(dtype).contiguous()
        for weight, name in program.weights().items()
    }


def _save_weights(weights: Mapping[str, Tensor], path: Path) -> None:
    """safetensors refuses tensors that share memory, as slices of one parameter may."""
    users = Counter(weight.untyped_storage().data_ptr() for weight in weights.values())
    shared = {name for name, weight in weights.items() if users[weight.untyped_storage().data_ptr()] > 1}
    save_file({name: weight.to("cpu", copy=name in shared) for name, weight in weights.items()}, path)


def build_component(component: Component, folder: Path, report: Report) -> dict[str, ModuleSpec]:
    target, variants = component.target, component.variants()
    backend = load_backend(target.backend)
    programs: dict[str, Program] = {}  # Those with weights of their own.
    specs: dict[str, ModuleSpec] = {}
    cache_keys = {}
    for variant in variants:
        report("exporting")
        for name, program in variant.programs().items():
            if name in specs:
                continue
            program = backend.legalize(program, target)
            spec, cache_keys[name] = _compile(variant, name, program, folder, report, component.name)
            specs[name], weights = spec, program.weights()
            if owner := next((other for other in programs if programs[other].weights() == weights), None):
                spec.weights_of, spec.weights_file = owner, specs[owner].weights_file
            else:
                programs[name] = program

    report("writing weights")
    with device_lock(target.build_device):
        _write_weights(component, programs, specs, folder)
        for variant in variants:
            report("verifying" if target.device_present else "storing reference outputs")
            cases, chain = (
                make_cases(variant, variant.load()),
                {name: specs[name] for name in variant.modules},
            )
            if target.device_present:
                specs[variant.name].verified = verify(variant, folder, chain, cases)
            else:
                specs[variant.name].references = store_references(variant, folder, list(chain), cases)
    for name, spec in specs.items():
        if cache_keys[name]:
            library = folder / spec.library
            entry = cache.CacheEntry(sha256=describe_file(library).sha256, kernels=spec.kernels)
            cache.store(cache_keys[name], library, entry)
    return specs


def _write_weights(
    component: Component, programs: Mapping[str, Program], specs: Mapping[str, ModuleSpec], folder: Path
) -> None:
    target, model = component.target, component.load()
    if component.part in LORA_PARTS:
        write_recipes(folder / recipes_file(component.part), programs, model, target.dtype)
    parameters = dict(torch.nn.Module.to(model, target.build_device).named_parameters())
    for name, program in programs.items():
        weights = make_weights(program, parameters, target.build_device, target.dtype)
        _save_weights(weights, folder / specs[name].weights_file)
        del weights
