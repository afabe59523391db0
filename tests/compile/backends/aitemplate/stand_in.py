"""A CUDA runtime that counts launches and runs nothing, so that real modules load without a GPU."""

import ctypes
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import torch

from ait_diffusion.compile.backends.aitemplate import install

STREAM = 0x1234_5678_9ABC
SUCCEED = """cudaGetDevice cudaDriverGetVersion cudaRuntimeGetVersion cudaEventCreateWithFlags
cudaEventDestroy cudaStreamCreateWithFlags cudaStreamDestroy __cudaGetKernel
cudaFuncSetAttribute cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags cudaPeekAtLastError"""
STAND_IN = (
    """
#include <cstring>
extern "C" {
__attribute__((visibility("default"))) long launches, last_stream, pending_error, fail_at = -1;
struct Size { unsigned x, y, z; };
int cudaLaunchKernel(void*, Size, Size, void**, long, long stream) {
  last_stream = stream;
  if (launches++ == fail_at) pending_error = 9;
  return 0;
}
int __cudaLaunchKernel(void* f, Size a, Size b, void** c, long d, long e) {
  return cudaLaunchKernel(f, a, b, c, d, e);
}
static long pushed;
int __cudaPushCallConfiguration(Size, Size, long, long stream) { pushed = stream; return 0; }
int __cudaPopCallConfiguration(Size*, Size*, long*, long* stream) { *stream = pushed; return 0; }
int cudaGetLastError() { int error = pending_error; pending_error = 0; return error; }
const char* cudaGetErrorString(int) { return "invalid configuration argument"; }
int cudaDeviceGetAttribute(int* value) { *value = 100000; return 0; }
int cudaGetDeviceProperties(void* name) { strcpy((char*)name, "stand-in"); return 0; }
int cudaGetDeviceProperties_v2(void* name) { return cudaGetDeviceProperties(name); }
"""
    + "".join(f"int {name}() {{ return 0; }}\n" for name in SUCCEED.split())
    + "}"
)


WRAPPER = """#!{python}
import pathlib, subprocess, sys
args, folder = sys.argv[1:], pathlib.Path(__file__).parent.parent
if status := subprocess.call([{nvcc!r}, *args]):
    sys.exit(status)
if "-shared" in args:
    args[args.index("-o") + 1] = folder / pathlib.Path(args[args.index("-o") + 1]).name
    subprocess.check_call([{nvcc!r}, *args, folder / "stand_in.cpp", "-Xlinker=--allow-multiple-definition"])
"""


def write_toolkit(folder):
    """A CUDA_HOME whose nvcc also links a twin of each library, with the stand-in, into `folder`."""
    (folder / "stand_in.cpp").write_text(STAND_IN)
    (folder / "bin").mkdir()
    (folder / "bin/nvcc").write_text(WRAPPER.format(python=sys.executable, nvcc=install.nvcc()))
    (folder / "bin/nvcc").chmod(0o755)
    return folder


def counters(twin):
    library, names = ctypes.CDLL(str(twin)), ("launches", "last_stream", "fail_at")
    return SimpleNamespace(**{name: ctypes.c_long.in_dll(library, name) for name in names})


def patch_torch(monkeypatch):
    stream = SimpleNamespace(cuda_stream=STREAM)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: stream)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
