import shutil

import pytest
import torch
from safetensors.torch import save_file

from ait_diffusion.compile.backends.aitemplate import backend as aitemplate
from ait_diffusion.compile.backends.aitemplate import install
from ait_diffusion.compile.backends.aitemplate.legalize import legalize
from ait_diffusion.compile.backends.base import CompileTask
from ait_diffusion.compile.target import Target
from ait_diffusion.runtime.bundle.manifest import Extent, ModuleSpec
from ait_diffusion.runtime.device import host
from tests.compile.backends.aitemplate.cases import SHAPES

needs_nvcc = pytest.mark.skipif(not shutil.which(install.nvcc()), reason="needs nvcc")
needs_aitemplate = pytest.mark.skipif(
    not (install.find() and shutil.which(install.nvcc())),
    reason=f"needs nvcc and AITemplate: {install.INSTALL}",
)
ARCHITECTURE = host.architecture(torch.device("cuda", 0)) if torch.cuda.is_available() else "sm_90"


def make_task(folder, program=None, interface=None, architecture=ARCHITECTURE, tune=False):
    size = Extent(min=8, max=8, native=8)
    target = Target(
        "aitemplate", torch.device("cuda", 0), architecture, size, size, 1, 8, jobs=4, device_present=tune
    )
    return CompileTask("unet", program, interface, SHAPES[0], target, folder, print)


def build_case(case, folder, **options):
    """Write the module and its weights into `folder`, and return its specification."""
    program = legalize(case.program())
    interface = case.interface(program)
    task = make_task(folder, program, interface, **options)
    kernels = aitemplate.compile_module(task, folder / "case.so").kernels
    save_file(
        {k: v.to(getattr(torch, case.dtype)).contiguous() for k, v in case.weights(program).items()},
        folder / "case.safetensors",
    )
    return ModuleSpec(**dict(interface), library="case.so", weights_file="case.safetensors", kernels=kernels)
