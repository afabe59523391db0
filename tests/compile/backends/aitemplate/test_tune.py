"""The choice of a CUTLASS tile, with probes that read and write memory as the real ones do."""

import ctypes
from types import SimpleNamespace

import pytest
import torch

from ait_diffusion.compile.backends.aitemplate import tune
from ait_diffusion.compile.graph import ops
from ait_diffusion.runtime.errors import BuildError


def at(address, *shape):
    memory = (ctypes.c_int16 * torch.Size(shape).numel()).from_address(address)
    return torch.frombuffer(memory, dtype=torch.float16).view(shape)


def right(pointers, sizes, stride, padding, stream):
    batch, out_channels, in_channels, rows, columns, height, width = sizes[:7]
    x = at(pointers[0], batch, height, width, in_channels)
    weight, bias = at(pointers[1], out_channels, rows, columns, in_channels), at(pointers[3], out_channels)
    y = ops.conv(x.float(), weight.float(), bias.float(), stride, padding)
    at(pointers[2], *y.shape).copy_(y + at(pointers[4], *y.shape) if pointers[4] else y)


@pytest.mark.parametrize(("stride", "has_residual"), [(1, True), (2, False)])
def test_the_fastest_tile_that_launches_and_is_right_wins(stride, has_residual, monkeypatch):
    trial, seconds = tune.Trial, iter([2, 1, 3])
    monkeypatch.setattr(tune, "Trial", lambda signature, _: trial(signature, "cpu"))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(cuda_stream=0))
    timer = SimpleNamespace(seconds=lambda run: run() or next(seconds))
    problem = tune.ConvProblem((2, 7, 10), (24, 3, 3, 16), stride, 1, has_residual, "float16")
    bad = {"refused": lambda *_: b"too much shared memory", "idle": lambda *_: None}
    assert tune.fastest(problem, "conv_in", bad | {"a": right, "b": right, "c": right}, timer) == "b"
    with pytest.raises(BuildError, match=r"no kernel for conv_in\s+refused: too much shared memory"):
        tune.fastest(problem, "conv_in", bad, timer)
