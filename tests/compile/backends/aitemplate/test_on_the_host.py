"""Generated modules against their references without a GPU.

The container, its memory plan, the loader and the pointwise kernel's source are the real ones. That kernel
runs as a loop on the CPU, and a plain loop stands in for CUTLASS's convolution.
"""

import re

import pytest
import torch

from ait_diffusion.compile.backends.aitemplate.kernels import Kernel
from ait_diffusion.compile.backends.aitemplate.nvcc import Nvcc
from ait_diffusion.runtime.modules import load_module
from ait_diffusion.runtime.verify.modules import relative_error
from tests.compile.backends.aitemplate import stand_in
from tests.compile.backends.aitemplate.cases import CASES, SHAPES, widen
from tests.compile.backends.aitemplate.conftest import build_case, needs_aitemplate

pytestmark = [pytest.mark.slow, needs_aitemplate]
CONVOLUTION = """ {
  *out_batch = *batch;
  *out_h = (*in_h + 2 * padh - *kernel_h) / strideh + 1;
  *out_w = (*in_w + 2 * padw - *kernel_w) / stridew + 1;
  for (long i = 0; i < *batch * *out_h * *out_w * *out_ch; ++i) {
    long o = i % *out_ch, pixel = i / *out_ch, n = pixel / *out_w / *out_h;
    float sum = float(((half*)bias_ptr)[o]) + RESIDUAL;
    for (long tap = 0; tap < *kernel_h * *kernel_w; ++tap) {
      long y = pixel / *out_w % *out_h * strideh - padh + tap / *kernel_w;
      long x = pixel % *out_w * stridew - padw + tap % *kernel_w;
      if (y < 0 || y >= *in_h || x < 0 || x >= *in_w) continue;
      half* input = (half*)in_ptr + ((n * *in_h + y) * *in_w + x) * *in_ch;
      half* weight = (half*)weight_ptr + (o * *kernel_h * *kernel_w + tap) * *in_ch;
      for (long c = 0; c < *in_ch; ++c) sum += float(input[c]) * float(weight[c]);
    }
    ((half*)out_ptr)[i] = sum;
  }
}"""


def for_the_host(kernel):
    if kernel.name.startswith("conv"):
        signature = re.search(rf"void {kernel.name} \([^)]*\)", kernel.source)[0]
        residual = "float(((half*)res_ptr)[i])" if "res_ptr" in signature else "0"
        source = (
            "#include <cstdint>\n#include <cuda_fp16.h>\n"
            + signature
            + CONVOLUTION.replace("RESIDUAL", residual)
        )
    else:
        source = re.sub("__device__|__global__", "", kernel.source)
        source = source.replace("blockIdx.x * blockDim.x + threadIdx.x", "thread")
        source = source.replace("constexpr int V", "unsigned thread;\nconstexpr int V")
        source = re.sub("kernel<<<.*>>>", "for (thread = 0; thread < 256 * blocks; ++thread) kernel", source)
    return Kernel(kernel.name, source, kernel.declaration)


@pytest.mark.parametrize("name", ["convolutions", "linears", "resampling", "pointwise"])
def test_matches_the_reference(name, tmp_path, tmp_path_factory, monkeypatch):
    twins, compile_kernel = stand_in.write_toolkit(tmp_path_factory.mktemp("twins")), Nvcc._kernel
    monkeypatch.setenv("CUDA_HOME", str(twins))
    monkeypatch.setattr(
        Nvcc, "_kernel", lambda nvcc, k, purpose: compile_kernel(nvcc, for_the_host(k), purpose)
    )
    case, reference = CASES[name](), CASES[name]().program()
    spec = build_case(case, tmp_path).model_copy(update={"library": str(twins / "case.so")})
    stand_in.patch_torch(monkeypatch)
    module = load_module("aitemplate", tmp_path, name, spec, torch.device("cpu"))
    for dims in [*SHAPES[:3], SHAPES[4]]:
        inputs = case.example(dims)
        found = module(**{key: inputs[key] for key in spec.inputs})
        for output, expected in reference.run(widen(inputs), case.weights(reference)).items():
            assert relative_error(found[output], expected) < 1e-3, (output, dims)
