"""The loader for modules built by AOTInductor."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ait_diffusion.runtime.bundle.manifest import ModuleSpec
from ait_diffusion.runtime.errors import BundleError
from ait_diffusion.runtime.modules.base import Module, ModuleFiles


class InductorModule(Module):
    def __init__(self, name: str, spec: ModuleSpec, files: ModuleFiles, device: torch.device) -> None:
        super().__init__(name, spec, files, device)
        library = files.library
        aoti: Any = torch._C._aoti
        try:
            if device.type == "cuda":
                # The last argument makes it single-threaded, without the events that break graph capture.
                self._runner = aoti.AOTIModelContainerRunnerCuda(library, 1, str(device), "", True)
            else:
                self._runner = aoti.AOTIModelContainerRunnerCpu(library, 1)
        except RuntimeError as error:
            raise BundleError(
                f"{files.path} cannot be loaded",
                cause=str(error).splitlines()[0],
                fix="build the bundle on this host, or on one whose C and C++ libraries are no newer",
            ) from None

    def _run(self, inputs: Mapping[str, Tensor], dims: Mapping[str, int]) -> dict[str, Tensor]:
        outputs = self._runner.run([*(inputs[name] for name in self.spec.inputs), *self.weights.values()])
        return dict(zip(self.spec.outputs, outputs, strict=True))

    def close(self) -> None:
        self._runner = None
        super().close()
