"""A LoRA file of any trainer, checked against a model's parameters."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from ait_diffusion.runtime.adapters.lora_keys import flatten, is_lora, ldm_names, parse_key
from ait_diffusion.runtime.adapters.lora_kinds import FULL, Update, kind_of
from ait_diffusion.runtime.adapters.peft_config import peft_scale, read_peft_configs
from ait_diffusion.runtime.adapters.textual_inversion import Inversion, parse_inversion
from ait_diffusion.runtime.adapters.weight_files import read_weights
from ait_diffusion.runtime.errors import CheckpointError

Shapes = Mapping[str, Mapping[str, list[int]]]  # By checkpoint part, then parameter.
Roles = dict[str, Tensor]
BUNDLED_EMBEDDING = "bundle_emb."
LATENT_CHANNELS = 4
_IN_FOLDER = ("pytorch_lora_weights", "adapter_model")
_SAME_FAMILY = "use a LoRA that was trained on this model's family"


@dataclass(frozen=True, eq=False)
class Adapter:
    name: str
    updates: list[Update]
    values: Tensor  # Every update's tensors, flattened, so that one copy takes them to the device.
    words: list[Inversion]  # Textual inversions that prompts can use together with it.

    def split(self, values: Tensor) -> Iterator[tuple[Update, Roles]]:
        """Each update with its tensors, as views of a copy of `values`."""
        parts = iter(
            values.split([size.numel() for update in self.updates for size in update.roles.values()])
        )
        for update in self.updates:
            yield update, {role: next(parts).view(size) for role, size in update.roles.items()}


def read_adapter(source: str | os.PathLike[str], shapes: Shapes, name: str | None = None) -> Adapter:
    """`source` is the file, or the folder that diffusers or PEFT saved it in."""
    path = Path(source).expanduser()
    files = [path / f"{stem}.{suffix}" for suffix in ("safetensors", "bin") for stem in _IN_FOLDER]
    path = next(filter(Path.is_file, files), path)
    return parse_adapter(name or Path(source).stem, path, *read_weights(path), shapes)


def parse_adapter(
    name: str, path: Path, content: Mapping[str, Any], metadata: Mapping[str, str], shapes: Shapes
) -> Adapter:
    if not is_lora(content):
        raise CheckpointError(f"{path.name} is not a LoRA", cause="it has no kohya, LyCORIS or PEFT keys")
    configs = read_peft_configs(path, metadata)
    updates, values = [], []
    for (part, layer), roles in _group_by_layer(path, content, shapes).items():
        try:
            for update, tensors in _updates(part, layer, roles, shapes[part], configs[part]):
                updates.append(update)
                values += [x.flatten() if x.itemsize > 1 else x.flatten().half() for x in tensors.values()]
        except _Misfit as misfit:
            found = ", ".join(f"{role} {list(tensor.shape)}" for role, tensor in sorted(roles.items()))
            raise CheckpointError(
                f"the LoRA {path.name} {misfit.problem}",
                cause=f"for {part} {layer} of shape {shapes[part][f'{layer}.weight']}, it has {found}",
                fix=misfit.fix,
            ) from None
    if not updates:
        raise CheckpointError(f"the LoRA {path.name} changes no layer of this model", fix=_SAME_FAMILY)
    flat = torch.cat(values).detach()
    if not all(map(math.isfinite, [*map(float, flat.aminmax()), *(update.scale for update in updates)])):
        raise CheckpointError(
            f"the LoRA {path.name} holds values that are not finite",
            cause="its training diverged, or it overflowed the precision that it was saved in",
            fix="use an earlier epoch of it, or one saved in fp32",
        )
    return Adapter(name, updates, flat, _bundled_words(path, content, shapes))


def lora_file(name: str) -> str:
    """Where a bundle keeps the LoRA that requests call `name`."""
    return f"loras/{name}.safetensors"


def save_adapter(adapter: Adapter, path: Path) -> None:
    """As one safetensors file that needs no settings beside it."""
    tensors: dict[str, Tensor] = {}
    for update, roles in adapter.split(adapter.values):
        layer, _, parameter = update.parameter.rpartition(".")
        if parameter == "bias":
            roles = {"diff_b": update.scale * roles["diff"].float()}
        else:
            roles["scale"] = torch.tensor(update.scale, dtype=torch.float64)
        tensors |= {f"{update.part}.{layer}.{role}": tensor.clone() for role, tensor in roles.items()}
    for inversion in adapter.words:
        tensors |= {f"{BUNDLED_EMBEDDING}{inversion.word}.{k}": x for k, x in inversion.to_file().items()}
    path.parent.mkdir(exist_ok=True)
    save_file(tensors, path)


def _group_by_layer(path: Path, content: Mapping[str, Any], shapes: Shapes) -> dict[tuple[str, str], Roles]:
    known: dict[tuple[str, str], str] = {}
    for part, parameters in shapes.items():
        layers = [name.removesuffix(".weight") for name in parameters if name.endswith(".weight")]
        aliases = [*zip(layers, layers, strict=True), *ldm_names(layers).items()]
        known |= {(part, flatten(alias)): layer for layer, alias in aliases}
    found: dict[tuple[str, str], Roles] = defaultdict(dict)
    unknown, unmatched = [], []
    for key, tensor in content.items():
        if key.startswith(BUNDLED_EMBEDDING) or not isinstance(tensor, Tensor):
            continue
        if not (parsed := parse_key(key)):
            if "." in key or tensor.numel() > 1:  # A lone number, such as a step count, changes no layer.
                unknown.append(key)
        elif parsed[:2] in known:
            found[parsed[0], known[parsed[:2]]][parsed[2]] = tensor
        elif not _is_never_run(*parsed[:2], shapes):
            unmatched.append(key)
    if unmatched:
        raise CheckpointError(
            f"the LoRA {path.name} does not fit this model",
            cause=f"{len(unmatched)} of its {len(content)} keys match no layer: {', '.join(unmatched[:3])}",
            fix=_SAME_FAMILY if len(unmatched) > len(content) / 10 else "remove those keys to use the rest",
        )
    if unknown:
        raise CheckpointError(
            f"the LoRA {path.name} has tensors of an unknown kind",
            cause=f"without them it would give another picture: {', '.join(unknown[:3])}",
            fix="merge it into the checkpoint with its trainer, or remove those keys to use the rest",
        )
    return found


def _is_never_run(part: str, layer: str, shapes: Shapes) -> bool:
    """ComfyUI's first text encoder has a projection, and SD 2's a last layer, that no image depends on."""
    if part != "text_encoder":
        return False
    depth = sum(name.endswith("mlp.fc1.weight") for name in shapes[part])
    return layer == "text_projection" or layer.startswith(f"encoder_layers_{depth}_")


class _Misfit(Exception):
    def __init__(self, problem: str, fix: str = "") -> None:
        self.problem, self.fix = problem, fix


def _updates(
    part: str, layer: str, given: Roles, shapes: Mapping[str, list[int]], config: Mapping[str, Any]
) -> Iterator[tuple[Update, Roles]]:
    """Of the layer's weight, then of its bias."""
    shape = tuple(shapes[f"{layer}.weight"])
    try:
        roles = _normalized(given, shape)
        alpha, stated_scale, diff_b, up_bias = (
            roles.pop(k, None) for k in ("alpha", "scale", "diff_b", "up_bias")
        )
        scale, kind = 1.0, kind_of(roles)
        if kind and kind.rank_from:
            rank = next((len(roles[role]) for role in kind.rank_from if role in roles), None)
            scale = float(alpha) / rank if alpha is not None and rank else peft_scale(config, layer, rank)
        if stated_scale is not None:
            scale = float(stated_scale)
    except (KeyError, ValueError, TypeError, AttributeError, RuntimeError, IndexError, re.error):
        raise _Misfit("has an alpha or another setting that is not valid") from None
    if roles:
        if not kind:
            raise _Misfit("has tensors that belong to no one kind of LoRA")
        sizes = {role: tensor.shape for role, tensor in roles.items()}
        # As the WebUI does, give an inpainting UNet's extra input channels no change.
        trained = [shape, (shape[0], LATENT_CHANNELS, *shape[2:])] if layer == "conv_in" else [shape]
        yield (
            _first_fitting([Update(part, f"{layer}.weight", each, kind, scale, sizes) for each in trained]),
            roles,
        )
    for bias, bias_scale in ((diff_b, 1.0), (up_bias, scale)):
        if bias is not None:
            if list(bias.shape) != shapes.get(f"{layer}.bias"):
                raise _Misfit("does not fit this model", _SAME_FAMILY)
            yield (
                Update(part, f"{layer}.bias", bias.shape, FULL, bias_scale, {"diff": bias.shape}),
                {"diff": bias},
            )


def _normalized(given: Roles, shape: tuple[int, ...]) -> Roles:
    """The trainers' variants of each kind, as the roles that `lora_kinds` computes with."""
    roles = dict(given)
    if "magnitude" in roles:  # PEFT's is always for the outputs, whatever its shape.
        roles["dora_scale"] = roles.pop("magnitude").flatten()
    if "on_input" in roles:
        roles["input_gains" if roles.pop("on_input") else "output_gains"] = roles.pop("weight")
    if "oft_blocks" in roles and "alpha" in roles and float(roles["alpha"]) > 0:
        roles["oft_constraint"] = roles.pop("alpha").view(())
    if "oft_is_scaled" in roles:
        roles["oft_is_scaled"] = torch.ones((), dtype=torch.float16)
    if "a1" in roles and len(roles["a1"]) < roles["a1"].shape[1]:  # GLoRA's names were once the other way.
        roles |= {"a1": given["a2"], "a2": given["a1"], "b1": given["b2"], "b2": given["b1"]}
    if "bias_indices" in roles:  # What LyCORIS's extractor could not fit in the rank, as a sparse matrix.
        rows, columns = roles.pop("bias_indices").long()
        values = roles.pop("bias_values")
        roles["residual"] = values.new_zeros(shape[0], math.prod(shape[1:])).index_put(
            (rows, columns), values
        )
        del roles["bias_size"]
    return roles


def _first_fitting(updates: list[Update]) -> Update:
    for update in updates:
        try:
            if _fits(update):
                return update
        except KeyError as error:
            raise _Misfit(f"lacks a {update.kind.name}'s {error.args[0]} tensor") from None
    raise _Misfit("does not fit this model", _SAME_FAMILY)


def _fits(update: Update) -> bool:
    roles, (rows, *columns) = update.roles, update.shape
    if roles.keys() == {"up", "down"}:  # The usual case, without the meta device's overhead.
        rank = roles["down"][0] if len(roles["down"]) > 1 else 0
        up_fits = roles["up"][:2] == (rows, rank) and roles["up"].numel() == rows * rank
        return bool(rank and columns and up_fits and roles["down"].numel() == rank * math.prod(columns))
    try:
        tensors = {role: torch.empty(size, device="meta") for role, size in roles.items()}
        update.delta(tensors, lambda: torch.empty(update.shape, device="meta"))
    except (RuntimeError, ValueError, IndexError, TypeError, AssertionError):
        return False
    return True


def _bundled_words(path: Path, content: Mapping[str, Any], shapes: Shapes) -> list[Inversion]:
    by_word: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, value in content.items():
        if found := re.fullmatch(rf"{BUNDLED_EMBEDDING}(.+?)\.((?:string_to_\w+\.)?[^.]+)", key):
            by_word[found[1]][found[2]] = value
    tables = [table for part in shapes.values() for name, table in part.items() if "token_embedding" in name]
    widths = [width for _, width in tables]
    return [parse_inversion(f"{word} in {path.name}", word, held, widths) for word, held in by_word.items()]
