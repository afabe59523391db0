"""Compiled modules: one checked loader for each kind of `.so`, behind one interface."""

from pathlib import Path

import torch

from ait_diffusion.runtime.bundle.manifest import ModuleSpec
from ait_diffusion.runtime.modules.aitemplate import AITemplateModule
from ait_diffusion.runtime.modules.base import Module
from ait_diffusion.runtime.modules.inductor import InductorModule

LOADERS: dict[str, type[Module]] = {"inductor": InductorModule, "aitemplate": AITemplateModule}


def load_module(backend: str, folder: Path, name: str, spec: ModuleSpec, device: torch.device) -> Module:
    return LOADERS[backend](folder, name, spec, device)
