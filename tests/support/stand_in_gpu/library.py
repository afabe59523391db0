"""Builds the stand-in, and starts processes that have it as their GPU."""

import os
import re
import subprocess
from pathlib import Path

import torch

from ait_diffusion.compile.orchestration.preflight import select_toolkit

HERE = Path(__file__).parent
# These return success and do nothing, as does each call of torch's into the runtime, cuBLAS or cuDNN
# that cuda.cpp does not define.
SUCCEED = """cuInit cuCtxGetLimit cuCtxSetCurrent cuCtxSetLimit cuDevicePrimaryCtxRetain_v2 cuFuncSetAttribute
cuDevicePrimaryCtxRetain cuFuncSetCacheConfig cuModuleLoad cuModuleUnload cuPointerGetAttributes
cuStreamIsCapturing nvmlInit nvmlInit_v2 nvmlInitWithFlags nvmlShutdown nvmlSystemGetDriverVersion
nvmlDeviceGetName"""
SITE = """import sys
if "ait_diffusion.compile.orchestration.worker" in sys.orig_argv:
    from tests.support.stand_in_gpu import no_numbers
    no_numbers.in_a_build_worker()
"""


def build_library(folder):
    libraries = sorted((Path(torch.__file__).parent / "lib").glob("lib*cuda.so"))
    symbols = subprocess.check_output(["nm", "--dynamic", "--undefined-only", *libraries], text=True)
    names = {
        *re.findall(r" U (_*cuda[A-Z]\w+|cublas\w+|cudnn(?!GetVersion|GetCudart)\w+)", symbols),
        *SUCCEED.split(),
    }
    weak = "".join(f'extern "C" __attribute__((weak)) int {name}() {{ return 0; }}\n' for name in names)
    (folder / "names.cpp").write_text(weak)
    options = ["-std=c++17", "-shared", "-fPIC", f"-I{select_toolkit()}/include", "-Wl,-soname,libcuda.so.1"]
    sources = [HERE / "cuda.cpp", folder / "names.cpp"]
    subprocess.run(["g++", *options, *sources, "-o", folder / "libcuda.so.1"], check=True)
    for alias in ("libcuda.so", "libnvidia-ml.so.1"):
        (folder / alias).symlink_to("libcuda.so.1")
    (folder / "sitecustomize.py").write_text(SITE)
    return folder


def environment(folder, capability):
    places = dict.fromkeys(("LD_LIBRARY_PATH", "LIBRARY_PATH", "TRITON_LIBCUDA_PATH"), str(folder))
    return places | {
        "LD_PRELOAD": str(folder / "libcuda.so.1"),
        "STAND_IN_CAPABILITY": str(capability),
        "TORCH_CUDNN_V8_API_DISABLED": "1",  # The older interface is far easier to stand in for.
        "PYTHONPATH": os.pathsep.join([str(folder), os.environ["PYTHONPATH"]]),
    }
