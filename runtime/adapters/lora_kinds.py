"""How each kind of LoRA changes one parameter, as the trainers that write it compute that."""

import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

Tensors = Mapping[str, Tensor]  # By role, in fp32.
Base = Callable[
    [], Tensor
]  # The checkpoint's own value, which is costly to get, and which most kinds ignore.
NEUMANN_SERIES = (1, 2, 2, 2, 1)  # OneTrainer's approximation of the Cayley transform, by power.


@dataclass(frozen=True)
class Kind:
    name: str
    roles: str  # A pattern for those of its tensors.
    delta: Callable[[Tensors, Base], Tensor]  # Before the scale, in any shape that starts with the rows.
    rank_from: tuple[str, ...] = ()  # The scale is alpha over the length of the first of these that is there.


def _low_rank(up: Tensor, down: Tensor, core: Tensor | None = None) -> Tensor:
    """With the `core` of a Tucker decomposition, `up` is [rank, out] and the core has the kernel's taps."""
    if core is None:
        return up.flatten(1) @ down.flatten(1)
    return torch.einsum("ij...,io,jc->oc...", core, up.flatten(1), down.flatten(1)).flatten(1)


def _convolutions(up: Tensor, down: Tensor, mid: Tensor | None) -> Tensor:
    return _low_rank(up, down) if mid is None else _low_rank(up.flatten(1).T, down, mid)


def _lora(t: Tensors, base: Base) -> Tensor:
    delta = _convolutions(t["up"], t["down"], t.get("mid"))
    return delta + t["residual"] if "residual" in t else delta


def _loha(t: Tensors, base: Base) -> Tensor:
    first, second = (_low_rank(t[f"hada_w{n}_a"], t[f"hada_w{n}_b"], t.get(f"hada_t{n}")) for n in (1, 2))
    return first * second.view_as(first)


def _lokr(t: Tensors, base: Base) -> Tensor:
    def factor(n: int) -> Tensor:
        if f"lokr_w{n}" in t:
            return t[f"lokr_w{n}"].flatten(1)
        return _low_rank(t[f"lokr_w{n}_a"], t[f"lokr_w{n}_b"], t.get(f"lokr_t{n}")).contiguous()

    return torch.kron(factor(1), factor(2))


def _glora(t: Tensors, base: Base) -> Tensor:
    mixed_inputs = torch.einsum("oi...,ij->oj...", base(), _low_rank(t["a1"], t["a2"]))
    return mixed_inputs.flatten(1) + _convolutions(t["b1"], t["b2"], t.get("bm"))


def _ia3(t: Tensors, base: Base) -> Tensor:
    weight, gains = base(), t["input_gains"] if "input_gains" in t else t["output_gains"]
    axis = 1 if "input_gains" in t else 0
    return (weight.movedim(axis, -1) * gains.view(weight.shape[axis])).movedim(-1, axis)


def _oft(t: Tensors, base: Base) -> Tensor:
    """Rotations of blocks of outputs, by the Cayley transform. BOFT has a butterfly of several stages."""
    weight = base().flatten(1)
    skew = t["oft_blocks"] - t["oft_blocks"].mT
    if "oft_constraint" in t:
        skew = skew * (t["oft_constraint"] * len(weight) / (skew.norm() + 1e-8)).clamp(max=1)
    size = skew.shape[-1]
    identity = torch.eye(size, device=skew.device)
    rotations = (identity + skew) @ torch.linalg.inv(identity - skew)
    if rotations.ndim == 3:
        rotated = (rotations.mT @ weight.unflatten(0, (len(rotations), size))).flatten(0, 1)
    else:
        rotated = weight
        for stage, rotation in enumerate(rotations):
            stride = 2**stage * size // 2
            interleaved = rotated.unflatten(0, (-1, 2, stride)).transpose(1, 2)
            rotated = rotation @ interleaved.reshape(len(rotation), size, -1)
            rotated = rotated.view(interleaved.shape).transpose(1, 2).flatten(0, 2)
    if "rescale" in t:
        rotated = rotated * t["rescale"].view(len(weight), 1)
    return rotated - weight


def _input_oft(t: Tensors, base: Base) -> Tensor:
    """OneTrainer's OFT rotates blocks of inputs, and stores each block's upper triangle."""
    weight, upper = base(), t["oft_upper"]
    size = (1 + math.isqrt(1 + 8 * upper.shape[1])) // 2
    if "oft_is_scaled" in t:
        upper = upper / (2 * math.sqrt(size - 1))
    triangle = upper.new_zeros(len(upper), size, size)
    rows, columns = torch.triu_indices(size, size, 1)
    triangle[:, rows, columns] = upper
    skew = triangle - triangle.mT
    terms = [factor * torch.matrix_power(skew, power) for power, factor in enumerate(NEUMANN_SERIES)]
    rotations = torch.stack(terms).sum(0)
    blocks = weight.flatten(1).unflatten(1, (-1, size)).transpose(0, 1)
    # It rotates the input of a linear layer, but the weight of a convolution.
    rotated = blocks @ (rotations.mT if weight.ndim == 2 else rotations)
    return (rotated - blocks).transpose(0, 1).flatten(1)


FULL = Kind("full difference", "diff", lambda t, base: t["diff"])
KINDS = (
    Kind("LoRA", "up|down|mid|residual", _lora, rank_from=("down",)),
    Kind("LoHa", "hada_.*", _loha, rank_from=("hada_w1_b",)),
    Kind("LoKr", "lokr_.*", _lokr, rank_from=("lokr_w1_b", "lokr_w2_b")),
    Kind("GLoRA", "[ab][12]|bm", _glora, rank_from=("a2",)),
    Kind("(IA)^3", "(in|out)put_gains", _ia3),
    Kind("OFT", "oft_blocks|oft_constraint|rescale", _oft),
    Kind("OFT", "oft_upper|oft_is_scaled", _input_oft),
    FULL,
)


def kind_of(roles: Collection[str]) -> Kind | None:
    """Any of them can come with DoRA's `dora_scale`."""
    own = [role for role in roles if role != "dora_scale"]
    return next((kind for kind in KINDS if own and all(re.fullmatch(kind.roles, role) for role in own)), None)


@dataclass(frozen=True)
class Update:
    """A LoRA's change to one parameter."""

    part: str
    parameter: str
    shape: tuple[int, ...]  # What it was trained on. An inpainting UNet's `conv_in` has more input channels.
    kind: Kind
    scale: float
    roles: Mapping[str, torch.Size]

    def delta(self, t: Tensors, base: Base) -> Tensor:
        def trained_base() -> Tensor:
            return base()[tuple(map(slice, self.shape))]

        delta = self.kind.delta(t, trained_base)
        if len(delta) != self.shape[0]:
            raise ValueError(f"it changes {len(delta)} outputs")
        delta = self.scale * delta.reshape(self.shape)
        if "dora_scale" not in t:
            return delta
        # DoRA sets the norm of each output's weights or, if `dora_scale` is a row, of each input's.
        weight = trained_base()
        axis = 1 if len(t["dora_scale"]) == 1 < len(weight) else 0
        direction = (weight + delta).movedim(axis, 0)
        norms = direction.flatten(1).norm(dim=1) + torch.finfo(torch.float32).eps
        gains = t["dora_scale"].view_as(norms) / norms
        return (direction.movedim(0, -1) * gains).movedim(-1, axis) - weight

    def add_to(self, value: Tensor, t: Tensors, base: Base, strength: float) -> Tensor:
        if t.keys() == {"up", "down"} and value.shape == self.shape:  # The usual case, as one GEMM.
            up, down = t["up"].flatten(1), t["down"].flatten(1)
            return torch.addmm(value.flatten(1), up, down, alpha=strength * self.scale).view(value.shape)
        delta = self.delta(t, base)
        if delta.shape != value.shape:
            delta = F.pad(delta, (0, 0, 0, 0, 0, value.shape[1] - delta.shape[1]))
        return torch.add(value, delta, alpha=strength)
