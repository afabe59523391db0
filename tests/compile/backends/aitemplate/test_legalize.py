"""The rewrite into AITemplate's forms, and its weight layouts. This needs neither AITemplate nor a GPU."""

import pytest
import torch
import torch.nn.functional as F

from ait_diffusion.compile.backends.aitemplate.legalize import EDGES, PHASES, VECTOR, legalize
from ait_diffusion.compile.graph import ops
from ait_diffusion.compile.graph.program import Program, call_reference
from ait_diffusion.runtime.errors import BuildError
from ait_diffusion.runtime.verify.modules import relative_error
from tests.compile.backends.aitemplate.cases import CASES, SHAPES, Case, node, widen


def interleave(x, phases, edges=None, like=None):
    height, width = ops.upsampled_size(x, like)
    planes = dict(zip(PHASES, phases.chunk(4, -1), strict=True))
    planes |= dict(zip(EDGES, edges.chunk(5, -1), strict=True)) if like is not None else {}

    def phase(index, size):
        return 1 if index % 2 else 2 * (index == size - 1)

    pixels = [
        planes[3 * phase(y, height) + phase(x, width)][:, (y + 1) // 2, (x + 1) // 2]
        for y in range(height)
        for x in range(width)
    ]
    return torch.stack(pixels, 1).unflatten(1, (height, width))


def call_primitive(node, args):
    assert node.op not in ("linear", "upsample_conv")
    if node.op == "pad":
        return F.pad(args["x"], (0, args["width"] - args["x"].shape[-1]))
    if node.op == "interleave":
        return interleave(**args)
    if node.op != "conv":
        return call_reference(node, args)
    x, residual, like = args.pop("x"), args.pop("residual", 0), args.pop("only_if_odd", None)
    assert args.keys() - {"stride", "padding"} == {"weight", "bias"}
    assert x.shape[-1] % VECTOR == len(args["weight"]) % VECTOR == 0
    y = ops.conv(x, **args) if x.ndim == 4 else ops.conv(x.reshape(1, 1, -1, x.shape[-1]), **args)
    if like is not None and like.shape[1] % 2 == like.shape[2] % 2 == 0:
        return torch.full_like(y, torch.nan)  # It is skipped, so nothing may read it.
    return (y if x.ndim == 4 else y.reshape(*x.shape[:-1], -1)) + residual


@pytest.mark.parametrize("name", ["convolutions", "linears", "resampling"])
def test_adapted_programs_compute_the_same(name):
    case, original = CASES[name](), CASES[name]().program()
    adapted = legalize(case.program())
    for dims in [*SHAPES[:3], SHAPES[4]]:
        inputs = widen(case.example(dims))
        found = adapted.run(inputs, case.weights(adapted), call_primitive)
        for output, expected in original.run(inputs, case.weights(original)).items():
            assert found[output].shape == expected.shape
            assert relative_error(found[output], expected) < 1e-5, (output, dims)


def test_every_unsupported_op_is_listed_at_once():
    x = Case().image("x", 24)
    y = node("attention", x, q=x, k=x, v=x, heads=2, scale=12**-0.5)
    y = node("activate", x, x=node("fourier", x, x=y), activation="mish")
    with pytest.raises(BuildError) as raised:
        legalize(Program({"y": node("upsample", x, x=y, mode="cubic")}))
    assert raised.value.what.splitlines()[1:] == [
        "  attention with heads of 12 channels, which is not a multiple of 8 (first in test.attention)",
        "  fourier (first in test.fourier)",
        "  the activation mish (first in test.activate)",
        "  upsample with mode (first in test.upsample)",
    ]
