"""Small calls of each op with ragged edges, shared by the interpreter's tests and the GPU's."""

import torch

from ait_diffusion.compile.graph.signatures import OpSignature, TensorMeta
from ait_diffusion.compile.kernels.launch import GpuSpec

A100, H100 = GpuSpec(80, 108, 166_912), GpuSpec(90, 132, 232_448)


def half(*shape, row_stride=None):
    return TensorMeta(shape, row_stride or shape[-1], torch.float16)


def conv(size, depth, width, **args):
    weights = {"weight": half(width, 3, 3, depth), "bias": half(width)}
    return "conv", {"x": half(*size, depth), **weights, "stride": 1, "padding": 1, **args}


def linear(size, depth, width, **args):
    return "linear", {"x": half(*size, depth), "weight": half(width, depth), "bias": half(width), **args}


def upsample(size, phases, **args):
    return "upsample_conv", {
        "x": half(*size, 136),
        "weight": half(phases, phases, 40, 2, 2, 136),
        "bias": half(40),
        **args,
    }


def group_norm(size, *widths, groups, silu=True):
    affine = {"weight": half(sum(widths)), "bias": half(sum(widths))}
    return "group_norm", {
        "sources": [half(*size, w) for w in widths],
        **affine,
        "groups": groups,
        "eps": 1e-5,
        "silu": silu,
    }


def attention(head, keys=(11, 13), heads=2):
    q, k = (half(2, *size, heads * head, row_stride=3 * heads * head) for size in ((11, 13), keys))
    return "attention", {"q": q, "k": k, "v": k, "heads": heads, "scale": head**-0.5}


SIZE = (3, 5, 9)
CALLS = {
    "conv with time": conv(SIZE, 72, 168, channel_bias=half(3, 168, row_stride=512)),
    "conv with residual": conv((1, 17, 3), 64, 40, residual=half(1, 17, 3, 40)),
    "conv with shortcuts": conv(
        SIZE,
        32,
        48,
        extras=[half(*SIZE, 136), half(*SIZE, 128)],
        extra_weights=[half(48, 136), half(48, 128)],
    ),
    "conv to pixels": conv(SIZE, 64, 3),
    "conv of one pixel": conv((1, 1, 1), 64, 32),
    "linear": linear(SIZE, 520, 168, residual=half(*SIZE, 168)),
    "linear merged": linear(SIZE, 136, 40, extras=[half(*SIZE, 40)], extra_weights=[half(40, 40)]),
    "geglu": linear(SIZE, 72, 144, activation="geglu"),
    "quick gelu": linear((2, 77), 520, 40, activation="quick_gelu"),
    "gelu": linear((1, 77), 64, 40, activation="gelu"),
    "silu": linear((5,), 64, 40, activation="silu"),
    "upsample": upsample((2, 3, 9), 2),
    "upsample to odd": upsample((1, 9, 2), 3, like=half(1, 17, 3, 8)),
    "upsample to odd width": upsample((1, 2, 9), 3, like=half(1, 4, 17, 8)),
    "upsample to even": upsample((1, 2, 3), 3, like=half(1, 4, 6, 8)),
    "group norm": group_norm((2, 9, 13), 40, groups=4),
    "group norm across sources": group_norm((2, 5, 3), 80, 40, groups=4),
    "group norm alone": group_norm((1, 31, 9), 32, groups=8, silu=False),
    "layer norm": ("layer_norm", {"x": half(*SIZE, 320), "eps": 1e-5}),
    "layer norm affine": (
        "layer_norm",
        {"x": half(2, 77, 768), "eps": 1e-5, "weight": half(768), "bias": half(768)},
    ),
    **{f"attention {head}": attention(head) for head in (40, 64, 80, 160)},
    **{f"prompt attention {head}": attention(head, (77,)) for head in (40, 160)},
    "long prompt attention": attention(80, (231,)),
    "attention 512": attention(512, heads=1),
}
SIGNATURES = {name: OpSignature(op, args, half(1)) for name, (op, args) in CALLS.items()}
