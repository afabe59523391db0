"""Each way to compute an op on a CPU, against its reference: as PyTorch runs it, and compiled."""

from types import SimpleNamespace

import pytest
import torch

from ait_diffusion.compile.autotune import cpu
from ait_diffusion.compile.autotune.cpu import CpuKernel, CpuTuner
from ait_diffusion.compile.backends.base import CompileTask
from ait_diffusion.compile.backends.inductor.cpu import compile_with, unfold_upsampling
from ait_diffusion.compile.graph import ops
from ait_diffusion.compile.graph.program import Node, Program
from ait_diffusion.compile.graph.signatures import unique_ops
from ait_diffusion.compile.orchestration.component_build import make_weights
from ait_diffusion.runtime.bundle.manifest import Interface, ModuleSpec, Range, TensorSpec
from ait_diffusion.runtime.bundle.recipes import WeightRecipe
from ait_diffusion.runtime.modules import InductorModule, ModuleFiles

SIZES = [(1, 1, 1), (2, 5, 7), (3, 4, 9), (1, 8, 12), (2, 18, 3)]


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def error(found, expected):
    assert found.shape == expected.shape
    return float((found - expected).norm() / expected.norm())


@pytest.mark.parametrize("gemm", cpu.GEMMS)
@pytest.mark.parametrize("convolution", [("direct",), ("im2col",), ("winograd",), ("winograd", 3)], ids=str)
def test_a_convolution_with_its_whole_epilogue(convolution, gemm):
    for size in SIZES:
        args = dict(x=normal(*size, 8), weight=normal(24, 3, 3, 8), bias=normal(24), padding=1)
        args |= dict(extras=[normal(*size, 5)], extra_weights=[normal(24, 5)], residual=normal(*size, 24))
        assert error(CpuKernel("conv", gemm, *convolution)(**args), ops.conv(**args)) < 1e-5


def test_an_unfolded_upsampling_equals_the_folded_one():
    parameters = {"filters": normal(16, 3, 3, 8), "bias": normal(16)}
    filters, bias = (WeightRecipe.of("parameter", name) for name in parameters)
    inputs = {"x": normal(2, 4, 3, 8), "like": normal(2, 7, 6, 1)}
    args = {name: Node("input", {"name": name}, value.shape) for name, value in inputs.items()}
    args |= dict(weight=WeightRecipe.of("upsample_taps", filters, 3), bias=bias)
    program = Program({"y": Node("upsample_conv", args, (2, 7, 6, 16))})

    def run():
        return program.run(inputs, make_weights(program, parameters, "cpu", torch.float32))["y"]

    folded = run()
    assert [node.op for node in unfold_upsampling(program).nodes()][2:] == ["upsample", "conv"]
    assert error(run(), folded) < 1e-5


def test_group_norm_loses_no_digits_to_a_large_mean():
    x, weight, bias = 2000 + normal(2, 9, 7, 16) + normal(2, 9, 1, 16), normal(16), normal(16) + 1
    expected = torch.nn.functional.group_norm(x.double().movedim(-1, 1), 4, weight.double(), bias.double())
    found = CpuKernel("group_norm")(sources=[x], weight=weight, bias=bias, groups=4, eps=1e-5)
    assert error(found, expected.movedim(1, -1)) < 1e-3


def block(channels):
    """A norm and a convolution, as in a ResNet block, for any batch and size."""
    shapes = {"gain": [channels], "filters": [channels, 3, 3, channels]}
    gain, filters = (WeightRecipe.of("parameter", name) for name in shapes)
    x = Node("input", {"name": "x"}, (1, 1, 1, channels))
    norm = Node(
        "group_norm", dict(sources=[x], weight=gain, bias=gain, groups=4, eps=1e-5, silu=True), x.shape
    )
    conv = Node("conv", dict(x=norm, weight=filters, bias=gain, padding=1, residual=x), x.shape)
    program, axes = Program({"y": conv}), ["images", "height", "width"]
    image = TensorSpec(shape=[*axes, channels], dtype="float32")
    return program, Interface(
        dims=dict.fromkeys(axes, Range(min=1, max=64)),
        inputs={"x": image},
        outputs={"y": image},
        weights={
            name: TensorSpec(shape=shapes[recipe.args[0]], dtype="float32")
            for recipe, name in program.weights().items()
        },
    )


@pytest.mark.parametrize("bands", [1, 2])
def test_compiled_winograd_takes_sizes_that_its_example_did_not_have(bands, tmp_path):
    (program, interface), library = block(32), tmp_path / "block.so"
    dims, target = dict(images=2, height=16, width=16), SimpleNamespace(device="cpu", jobs=1)
    task = CompileTask("block", program, interface, dims, target, tmp_path, print)
    chosen = {program.outputs["y"]: CpuKernel("conv", convolution="winograd", bands=bands)}
    assert compile_with(chosen, task, library).kernels == {"winograd": 1}
    weights = {name: normal(*spec.shape) for name, spec in interface.weights.items()}
    spec = ModuleSpec(**dict(interface), library=library.name, weights_file="", rewrites={})
    module = InductorModule("block", spec, ModuleFiles(library, str(library), weights), torch.device("cpu"))
    for size in SIZES:
        x = normal(*size, 32)
        assert error(module(x=x)["y"], program.run({"x": x}, weights)["y"]) < 1e-5


@pytest.mark.parametrize(("slow", "winner"), [("multiply", "direct"), ("convolve", "winograd")])
def test_the_tuner_takes_the_faster_and_remembers_it(slow, winner, tmp_path, monkeypatch):
    monkeypatch.setenv("AIT_DIFFUSION_HOME", str(tmp_path))
    timed = []

    def clock(call, number):
        timed.append(call())
        return 1.0 if call.func.__name__ in (slow, "onednn_linear") else 1e-3

    monkeypatch.setattr(cpu.timeit, "timeit", clock)
    _, signature = unique_ops(*block(cpu.MIN_CHANNELS), dict(images=2, height=16, width=16))
    assert CpuTuner().choose(signature) == CpuKernel("conv", "blas", winner)
    timed.clear()
    assert CpuTuner().choose(signature) == CpuKernel("conv", "blas", winner) and not timed
