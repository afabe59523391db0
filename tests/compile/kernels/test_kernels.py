"""Each kernel against its reference, in Triton's interpreter and on a GPU, and compiled for GPUs not here."""

import json
import os
import subprocess
import sys

import pytest
import torch
from triton.backends.nvidia.compiler import get_ptxas

from ait_diffusion.compile.autotune.candidates import KERNELS
from ait_diffusion.compile.autotune.precompile import compile_all, compile_launch, distinct
from ait_diffusion.compile.autotune.trial import Trial
from ait_diffusion.compile.autotune.tuner import describe_gpu
from ait_diffusion.compile.kernels.launch import record
from ait_diffusion.compile.kernels.tma import TmaTensor
from ait_diffusion.runtime.device.cuda_graph import PDL_KERNEL_PREFIX
from tests.compile.kernels.shapes import A100, H100, SIGNATURES


def launches(signature, gpu, device="meta"):
    args = signature.empty_args(device)
    return [
        each for option in KERNELS[signature.op].candidates(gpu, **args) for each in record(option, **args)
    ]


@pytest.mark.parametrize("configurations", [1, pytest.param(4, marks=pytest.mark.slow)])
def test_kernels_match_their_references_in_the_interpreter(configurations):
    command = [sys.executable, "-m", "tests.compile.kernels.interpreted", str(configurations)]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {name: [] for name in [*SIGNATURES, "large mean"]}


def ptxas_report(ptx):
    command = [get_ptxas(90).path, "-v", "--gpu-name=sm_90a", "-o", os.devnull, "-"]
    return subprocess.run(command, input=ptx, capture_output=True, text=True, check=True).stderr


def check_compiled(launch, gpu):
    kernel = compile_launch(launch, gpu.capability)
    ptx = kernel.asm["ptx"]
    assert kernel.metadata.shared <= gpu.shared_memory
    assert kernel.metadata.global_scratch_size == 0
    assert kernel.metadata.name.startswith(PDL_KERNEL_PREFIX)
    if launch.kernel.__name__ in ("aitd_implicit_gemm", "aitd_attention"):
        assert ("wgmma.mma_async" if gpu.has_tma else "mma.sync") in ptx
    # AOTInductor encodes descriptors by these rules, without asking Triton.
    tiled = [
        launch.args[name] for name in launch.kernel.arg_names if isinstance(launch.args[name], TmaTensor)
    ]
    for argument, encoding in zip(tiled, kernel.metadata.tensordesc_meta or [], strict=True):
        assert encoding["block_size"] == [*argument.block_shape[:-1], argument.tma_box[-1]]
        assert 16 << encoding["swizzle"] == argument.tma_box[-1] * argument.tensor.element_size()
    if gpu.has_pdl:  # Nothing may be read before it has waited.
        before, waits, _ = ptx.partition("griddepcontrol.wait")
        assert waits
        assert "serialized" not in ptxas_report(ptx)
        assert not any(read in before for read in ("ld.global", "cp.async.c", "cp.async.bulk.tensor"))


@pytest.mark.parametrize("gpu", [A100, H100], ids=["sm_80", "sm_90"])
@pytest.mark.parametrize(
    "name", ["conv with shortcuts", "geglu", "upsample to odd", "group norm", "layer norm", "attention 40"]
)
def test_kernels_compile_within_shared_memory(name, gpu):
    check_compiled(launches(SIGNATURES[name], gpu)[0], gpu)


@pytest.mark.slow
@pytest.mark.parametrize("gpu", [A100, H100], ids=["sm_80", "sm_90"])
@pytest.mark.parametrize(
    "name", ["linear", "geglu", "conv to pixels", "attention 160", "prompt attention 160", "attention 512"]
)
def test_every_configuration_compiles_within_shared_memory(name, gpu):
    every = distinct(launches(SIGNATURES[name], gpu), gpu.capability)
    assert every
    for launch in every:
        check_compiled(launch, gpu)


@pytest.mark.gpu
@pytest.mark.parametrize("name", SIGNATURES)
def test_kernels_match_their_references_on_the_gpu(name):
    signature, gpu = SIGNATURES[name], describe_gpu(torch.device("cuda"))
    compile_all(launches(signature, gpu), gpu.capability, len(os.sched_getaffinity(0)), lambda _: None)
    trial, options = (
        Trial(signature, "cuda"),
        list(KERNELS[signature.op].candidates(gpu, **signature.empty_args())),
    )
    assert options
    assert [option for option in options if not trial.matches(option)] == []
