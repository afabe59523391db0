"""Small programs that between them reach every lowering, with the shapes to run each at."""

from dataclasses import dataclass, field

import torch

from ait_diffusion.compile.graph.program import Node, Program
from ait_diffusion.runtime.bundle.manifest import Interface, Range, TensorSpec
from ait_diffusion.runtime.bundle.recipes import WeightRecipe

RANGES = {
    "batch": Range(min=1, max=3),
    "rows": Range(min=1, max=6),
    "height": Range(min=1, max=96),
    "width": Range(min=1, max=96),
    "tokens": Range(min=77, max=154),
}
SHAPES = [
    dict(zip(RANGES, sizes, strict=True))
    for sizes in [
        (2, 4, 16, 8, 77),
        (1, 1, 1, 2, 77),
        (3, 5, 13, 7, 154),
        (1, 2, 96, 95, 77),
        (2, 3, 5, 24, 77),
    ]
]
CASES = {}


@dataclass
class Case:
    dtype: str = "float16"
    inputs: dict = field(default_factory=dict)
    parameters: dict = field(default_factory=dict)
    outputs: dict = field(default_factory=dict)
    generator: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(0))

    def input(self, name, *shape, dtype=None):
        self.inputs[name] = TensorSpec(shape=list(shape), dtype=dtype or self.dtype)
        return Node("input", {"name": name}, self.inputs[name].size(SHAPES[0]))

    def image(self, name, channels):
        return self.input(name, "batch", "height", "width", channels)

    def weight(self, *shape, fan_in=None):
        name = f"p{len(self.parameters)}"
        values = torch.randn(shape, generator=self.generator)
        self.parameters[name] = (values / (fan_in or values[0].numel()) ** 0.5).half().float()
        return WeightRecipe.of("parameter", name)

    def conv(self, x, width, size=3, **args):
        weight, bias = self.weight(width, size, size, x.width), self.weight(width)
        return node("conv", x, width, **{"x": x, "weight": weight, "bias": bias, "padding": size // 2} | args)

    def linear(self, x, width, **args):
        rows = width * (2 if args.get("activation") == "geglu" else 1)
        return node("linear", x, width, x=x, weight=self.weight(rows, x.width), **args)

    def output(self, value, *axes):
        self.outputs[f"y{len(self.outputs)}_{value.op}"] = (
            value,
            [*(axes or ("batch", "height", "width")), value.width],
        )

    def program(self):
        return Program({name: value for name, (value, _) in self.outputs.items()})

    def weights(self, program):
        return {name: w.evaluate(self.parameters.__getitem__, "cpu") for w, name in program.weights().items()}

    def interface(self, program):
        def half(shape):
            return TensorSpec(shape=list(shape), dtype=self.dtype)

        used = {axis for spec in self.inputs.values() for axis in spec.shape}
        return Interface(
            dims={name: span for name, span in RANGES.items() if name in used},
            inputs=self.inputs,
            outputs={name: half(shape) for name, (_, shape) in self.outputs.items()},
            weights={name: half(tensor.shape) for name, tensor in self.weights(program).items()},
        )

    def example(self, dims):
        def generate(name, spec):
            if spec.dtype == self.dtype:
                return (torch.randn(spec.size(dims), generator=self.generator) + 0.25).to(
                    getattr(torch, self.dtype)
                )
            limit = {"owner": dims["batch"], "ids": 50, "timestep": 1000}[name]
            return torch.randint(limit, spec.size(dims), generator=self.generator).to(
                getattr(torch, spec.dtype)
            )

        return {name: generate(name, spec) for name, spec in self.inputs.items()}


def node(op, like, width=None, /, **args):
    return Node(op, args, (*like.shape[:-1], width or like.width), f"test.{op}")


def case(fill):
    def make():
        made = Case()
        fill(made)
        return made

    CASES[fill.__name__] = make


@case
def convolutions(c):
    x, skip, time = c.image("x", 64), c.image("skip", 24), c.input("time", "batch", 96)
    c.output(c.conv(x, 128))
    c.output(c.conv(x, 64, residual=x))
    c.output(c.conv(x, 64, channel_bias=node("channels", time, 64, x=time, start=32, stop=96)))
    c.output(c.conv(x, 32, extras=[x, skip], extra_weights=[c.weight(32, 64), c.weight(32, 24)]))
    few = c.image("few", 4)
    c.output(c.conv(few, 32))
    c.output(c.conv(x, 3))
    c.output(c.linear(few, 4, bias=c.weight(4), residual=few))


@case
def linears(c):
    x, text, time = c.image("x", 64), c.input("text", "rows", "tokens", 40), c.input("time", "batch", 32)
    c.output(c.linear(x, 192))
    c.output(c.linear(x, 64, bias=c.weight(64), residual=x, extras=[x], extra_weights=[c.weight(64, 64)]))
    c.output(c.linear(x, 48, bias=c.weight(96), activation="geglu"))
    for activation in ("gelu", "quick_gelu"):
        c.output(c.linear(text, 80, bias=c.weight(80), activation=activation), "rows", "tokens")
    c.output(c.linear(text, 40, residual=text), "rows", "tokens")
    c.output(c.linear(time, 128, bias=c.weight(128), activation="silu"), "batch")


@case
def resampling(c):
    x = c.image("x", 16)
    small = c.conv(x, 32, stride=2)

    def upsample_conv(source, width, **like):
        weight = WeightRecipe.of("upsample_taps", c.weight(width, 3, 3, source.width), 3 if like else 2)
        return node("upsample_conv", x, width, x=source, weight=weight, bias=c.weight(width), **like)

    c.output(upsample_conv(small, 24, like=x))
    c.output(upsample_conv(small, 3, like=x))
    c.output(node("upsample", small, x=small, like=x))
    c.output(upsample_conv(x, 16), "batch", "2*height", "2*width")
    c.output(node("upsample", x, x=x), "batch", "2*height", "2*width")


@case
def group_norms(c):
    x, skip = c.image("x", 320), c.image("skip", 64)
    for sources, groups, silu in [([x], 32, True), ([x, skip], 32, False), ([skip], 64, True)]:
        width = sum(source.width for source in sources)
        affine = {"weight": c.weight(width), "bias": c.weight(width)}
        c.output(node("group_norm", x, width, sources=sources, groups=groups, eps=1e-5, silu=silu, **affine))


@case
def layer_norms(c):
    for width in (32, 320):
        x = c.image(f"x{width}", width)
        c.output(node("layer_norm", x, x=x, eps=1e-5))
    for width in (64, 1280):
        x = c.input(f"text{width}", "rows", "tokens", width)
        c.output(
            node("layer_norm", x, x=x, eps=1e-5, weight=c.weight(width), bias=c.weight(width)),
            "rows",
            "tokens",
        )


def _attention(c, size, heads):
    width = size * heads
    packed, context = c.image(f"x{size}", 3 * width), c.input(f"context{size}", "batch", "tokens", 3 * width)

    def thirds(x):
        return [node("channels", x, width, x=x, start=i * width, stop=(i + 1) * width) for i in range(3)]

    def attend(q, k, v, causal=False):
        return node("attention", q, q=q, k=k, v=v, heads=heads, scale=size**-0.5, causal=causal)

    c.output(attend(*thirds(packed)))
    c.output(attend(thirds(packed)[1], *thirds(context)[1:]))
    c.output(attend(*thirds(context), causal=True), "batch", "tokens")


@case
def small_heads(c):
    for size in (16, 40, 64):
        _attention(c, size, 2)


@case
def large_heads(c):
    for size, heads in [(80, 2), (160, 2), (512, 1)]:
        _attention(c, size, heads)


@case
def pointwise(c):
    x, few, time = c.image("x", 16), c.image("few", 5), c.input("time", "batch", 16)
    c.output(node("concat", x, 37, sources=[x, few, x]))
    c.output(node("concat", x, 32, sources=[x, x]))
    c.output(node("channels", x, 3, x=x, start=2, stop=5))
    c.output(node("add", x, x=x, y=node("activate", x, x=x, activation="sigmoid")))
    c.output(node("add_channels", x, x=x, y=time))
    c.output(node("multiply", few, x=few, y=node("multiply", few, x=few, y=0.3)))
    owner = c.input("owner", "rows", dtype="int64")
    c.output(node("gather", x, x=x, index=owner), "rows", "height", "width")
    c.output(node("gather", time, x=time, index=owner), "rows")
    ids = c.input("ids", "rows", 77, dtype="int64")
    embedded = Node("gather", {"x": c.weight(50, 24), "index": ids}, (*ids.shape, 24))
    c.output(node("add", embedded, x=embedded, y=c.weight(77, 24)), "rows", 77)
    timestep = c.input("timestep", "batch", dtype="float32")
    for flip, shift in [(True, 0.0), (False, 1.0)]:
        args = {"x": timestep, "size": 320, "flip": flip, "shift": shift, "dtype": torch.float16}
        c.output(Node("sinusoid", args, (2, 320)), "batch")


@case
def use_bf16(c):
    """What a VAE that overflows fp16 needs."""
    c.dtype, affine = "bfloat16", {"weight": c.weight(512), "bias": c.weight(512)}
    x = c.image("x", 512)
    large = node("multiply", x, x=x, y=2.0**20)
    c.output(c.conv(large, 3))
    c.output(c.linear(large, 512, residual=large))
    c.output(node("group_norm", x, sources=[large], groups=32, eps=1e-6, silu=True, **affine))
    c.output(node("attention", x, q=x, k=x, v=large, heads=1, scale=512**-0.5))


def widen(tensors, device="cpu"):
    return {
        name: x.to(device, torch.float32 if x.is_floating_point() else None) for name, x in tensors.items()
    }
