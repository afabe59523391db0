"""Compiled modules: one checked loader for each kind of `.so`, behind one interface."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file

from ait_diffusion.runtime.bundle.bundle import Bundle
from ait_diffusion.runtime.bundle.manifest import ModuleSpec
from ait_diffusion.runtime.bundle.reading import TensorFile, private_library
from ait_diffusion.runtime.modules.aitemplate import AITemplateModule
from ait_diffusion.runtime.modules.base import Module, ModuleFiles
from ait_diffusion.runtime.modules.inductor import InductorModule

LOADERS: dict[str, type[Module]] = {"inductor": InductorModule, "aitemplate": AITemplateModule}
ON_DEMAND = ("vae_encoder",)  # These, and the UNet's variants, take no device memory until they are used.


def load_module(backend: str, folder: Path, name: str, spec: ModuleSpec, device: torch.device) -> Module:
    """Straight from its files, for a build, which has no manifest to check them against yet."""
    weights = load_file(folder / spec.weights_file, device=str(device))
    files = ModuleFiles(folder / spec.library, str(folder / spec.library), weights)
    return LOADERS[backend](name, spec, files, device)


class Modules(dict[str, Module]):
    """A bundle's modules, which own their code and weights. Make it, and index it, with the device held."""

    def __init__(self, bundle: Bundle, files: Mapping[str, TensorFile], device: torch.device) -> None:
        self._manifest, self._device = bundle.manifest, device
        self._waiting: dict[str, ModuleFiles] = {}
        for name, spec in bundle.manifest.modules.items():
            library = private_library(bundle, spec.library)
            weights = {} if spec.weights_of else files[spec.weights_file].tensors
            self._waiting[name] = ModuleFiles(bundle.path / spec.library, library, weights)
        for name, spec in bundle.manifest.modules.items():  # No code is loaded until every file has passed.
            if name not in ON_DEMAND and spec.weights_of is None:
                self.__missing__(name)

    def __missing__(self, name: str) -> Module:
        loader, spec = LOADERS[self._manifest.backend], self._manifest.modules[name]
        files = self._waiting[name]
        if spec.weights_of:
            files = replace(files, weights=self[spec.weights_of].weights)
        self[name] = loader(name, spec, files, self._device)
        del self._waiting[name]
        return self[name]

    def drop_unused(self) -> None:
        self._waiting.clear()
