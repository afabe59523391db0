"""The host side of a module: AITemplate's memory plan and model container, as one C++ file."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from string import Template
from typing import Any

from aitemplate.backend import codegen, registry
from aitemplate.compiler import transform

from ait_diffusion.compile.backends.aitemplate import pointwise
from ait_diffusion.compile.backends.aitemplate.kernels import NAME, Kernel, registered
from ait_diffusion.compile.backends.aitemplate.lower import Lowering, Step
from ait_diffusion.compile.backends.aitemplate.tune import ConvProblem

_SUFFIX = "_ait_diffusion"  # AITemplate looks an operator's host code up under its kind and this.
_SOURCE = Template("""
#include <cuda_runtime.h>
#include <sstream>
#include "logging.h"

// The container prints why a call failed. Keep that for the loader instead, and drop its chatter.
static thread_local std::ostringstream last_error;
#undef LOG
#define LOG(severity) LOG_TO_##severity
#define LOG_TO_INFO std::ostringstream().flush()
#define LOG_TO_WARNING LOG_TO_INFO
#define LOG_TO_ERROR (last_error.str(""), last_error)
#define LOG_TO_FATAL LOG_FATAL.stream()

// It waits on the host for each run before the next, which a CUDA graph cannot capture. Streams keep order.
#define cudaEventRecord(...) cudaSuccess
#define cudaEventQuery(...) cudaSuccess
#define cudaEventSynchronize(...) cudaSuccess

// CUDA 13 has no clock rates, which it only logs.
#define clockRate major
#define memoryClockRate major

// Its own graph mode and timing are never used.
#define cudaGraphInstantiate(...) cudaErrorNotSupported
#define cudaGraphExecUpdate(...) cudaErrorNotSupported
#define OPTIMIZE_FOR_COMPILATION_TIME

// Its norms clear CUDA's error and return it to a caller that does not look.
static void check_launch(cudaError_t error, const char* where) {
  if (error) throw std::runtime_error(std::string(cudaGetErrorString(error)) + " in " + where);
}
$view

#include "model_container_base.cu"
#include "model_container.cu"
#include "model_interface.cu"

// No weights are built in.
extern const uint8_t _binary_constants_bin_start[1] = {}, _binary_constants_bin_end[1] = {};

extern "C" AIT_EXPORT const char* AitDiffusionLastError() {
  static thread_local std::string message;
  message = last_error.str();
  return message.c_str();
}

extern "C" AIT_EXPORT const char* AitDiffusionIndexLimits() { return $index_limits; }
""")


def _bind(step: Step, kernel: Kernel | None, number: int) -> None:
    """Give an operator its host code."""
    attrs, kind = step.op._attrs, step.op._attrs["op"]
    attrs.update(
        name=kernel.name if kernel else "view", original_name=f"step{number}", backend_suffix=_SUFFIX
    )
    attrs.update(declaration="", call="")
    if kernel:
        where = json.dumps(f"{kernel.name}, for {step.purpose}")
        call = (step.call or registered(kind, "func_call")(attrs)).replace(NAME, kernel.name)
        if kernel.declaration.split()[0] == "cudaError_t":
            call = re.sub(rf"(?s)({kernel.name}\(.*\));", lambda m: f"check_launch({m[1]}, {where});", call)
        call = f"if ({step.condition}) {{\n{call}\ncheck_launch(cudaGetLastError(), {where});\n}}"
        attrs.update(declaration=kernel.declaration, call=call)
    for part, key in (("func_decl", "declaration"), ("func_call", "call")):
        registry.BACKEND_FUNCTIONS[f"cuda.{kind}.{part}{_SUFFIX}"] = lambda attrs, key=key, **_: attrs[key]


def write_container(lowering: Lowering, convs: Mapping[ConvProblem, Kernel], folder: Path) -> Path:
    """Write the container's source, and the headers that it includes, into `folder`."""
    graph: dict[Any, None] = {}
    # In the Program's order, in which every size is set before it is read.
    for step in lowering.steps:
        graph |= dict.fromkeys([*step.op._attrs["inputs"], *step.op._attrs["outputs"]])
    tensors = list(graph)
    transform.name_graph(tensors)
    for number, step in enumerate(lowering.steps):
        _bind(step, convs[step.kernel] if isinstance(step.kernel, ConvProblem) else step.kernel, number)
    transform.mark_param_tensor(tensors)
    transform.mark_special_views(tensors)
    transform.constant_folding([], str(folder), "")  # Weights are folded already, but its header must exist.
    for tensor in tensors:  # Its plan would keep room for these too, though their memory is elsewhere.
        if any(tensor._attrs[key] for key in ("is_input", "is_view_of", "has_output_aliases")):
            tensor.size_bytes = lambda alignment=1: 0
    blob, constants, workspace = transform.memory_planning(tensors)
    codegen.gen_library_src(tensors, blob, constants, workspace, str(folder), lowering.outputs)
    # The container uses nothing of CUTLASS, and without it is plain C++ that compiles in seconds.
    header = folder / "cuda_device_functions.h"
    header.write_text(re.sub(r'#include "cutlass/.*', "", header.read_text()))
    limits = json.dumps(json.dumps(lowering.index_limits))
    (folder / "container.cpp").write_text(_SOURCE.substitute(view=pointwise.VIEW, index_limits=limits))
    return folder / "container.cpp"
