"""Textual inversions: new words, each a few vectors for every text encoder."""

import os
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from ait_diffusion.runtime.adapters.weight_files import read_weights
from ait_diffusion.runtime.bundle.limits import SPARE_TOKENS
from ait_diffusion.runtime.errors import CheckpointError

_ENCODER_KEYS = ("clip_l", "clip_g")
_NAMELESS_KEYS = ("emb_params", "emp_params", "*")  # The second is OneTrainer's spelling.
_DIFFUSERS_STEM = "learned_embeds"


@dataclass(frozen=True)
class Inversion:
    word: str
    vectors: tuple[Tensor, ...]  # [count, width] for each encoder.
    alias: str | None = None  # The name inside a WebUI file, which is the one that diffusers goes by.
    is_pooled: bool = False  # diffusers' SDXL trainer pools at the word, and the others at the end token.

    def to_file(self) -> dict[str, Tensor]:
        keys = _ENCODER_KEYS if len(self.vectors) > 1 else _NAMELESS_KEYS
        return {key: vectors.contiguous() for key, vectors in zip(keys, self.vectors, strict=False)}

    def is_same(self, other: "Inversion") -> bool:
        return all(map(torch.equal, self.vectors, other.vectors))


def normalize(text: str) -> str:
    """As CLIP's tokenizer does, so that a word matches however it was typed."""
    return " ".join(unicodedata.normalize("NFC", text).lower().split())


def read_inversion(source: str | os.PathLike[str], token: str | None, widths: Sequence[int]) -> Inversion:
    """Read a file of diffusers, the WebUI, kohya or OneTrainer, for encoders of these widths."""
    path = Path(source).expanduser()
    if path.is_dir():
        files = [path / f"{_DIFFUSERS_STEM}.{suffix}" for suffix in ("safetensors", "bin")]
        path = next(filter(Path.exists, files), files[0])
    if len(widths) > 1 and (pair := _sdxl_pair(path)):
        first, second = (_find_vectors(read_weights(file)[0]) for file in pair)
        inversion = _checked(path.name, first[0] or pair[0].stem, first[1] + second[1], widths)
        inversion = replace(inversion, is_pooled=True)
    else:
        inversion = parse_inversion(path.name, path.stem, read_weights(path)[0], widths)
    return replace(inversion, word=normalize(token), alias=None) if token else inversion


def parse_inversion(label: str, word: str, content: Mapping[str, Any], widths: Sequence[int]) -> Inversion:
    """`word` stands unless the content names one. `label` is what messages call it."""
    if any(key.endswith("_out") and key.removesuffix("_out") in content for key in content):
        raise CheckpointError(
            f"the textual inversion {label} is one of OneTrainer's output embeddings",
            cause="it replaces what the text encoder gives, not what it is given",
            fix="train it as an ordinary embedding",
        )
    own_word, vectors = _find_vectors(content)
    name = content.get("name")
    alias = normalize(name) if isinstance(name, str) else None
    inversion = _checked(label, own_word or word, vectors, widths)
    return replace(inversion, alias=alias or None, is_pooled=content.get("pooled_at") == "word")


def save_inversion(inversion: Inversion, path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    metadata = {"name": inversion.alias or "", "pooled_at": "word" if inversion.is_pooled else "end"}
    save_file(inversion.to_file(), path, metadata)


def add_word(words: Mapping[str, Inversion], inversion: Inversion) -> dict[str, Inversion]:
    """`words` and one more. Adding the same again changes nothing, and an alias gives way to a word."""
    earlier = words.get(inversion.word)
    if not inversion.word or (earlier and earlier.word == inversion.word and not earlier.is_same(inversion)):
        raise CheckpointError(f"the word {inversion.word!r} is taken", fix="give the inversion another token")
    alias = {inversion.alias: inversion} if inversion.alias else {}
    return alias | dict(words) | {inversion.word: inversion}


def _sdxl_pair(path: Path) -> tuple[Path, Path] | None:
    """diffusers' trainer writes one file for each encoder, and "_2" marks the second."""
    if not path.name.startswith(_DIFFUSERS_STEM):
        return None
    rest = path.name.removeprefix(_DIFFUSERS_STEM).removeprefix("_2")
    pair = path.with_name(f"{_DIFFUSERS_STEM}{rest}"), path.with_name(f"{_DIFFUSERS_STEM}_2{rest}")
    return pair if all(map(Path.exists, pair)) else None


def _find_vectors(content: Mapping[str, Any]) -> tuple[str | None, list[Tensor]]:
    """The word, if the keys name one, and the vectors for each encoder. There are none in another file."""
    tensors = {
        key: value for key, value in content.items() if isinstance(value, Tensor) and value.ndim in (1, 2)
    }
    if per_encoder := [tensors[key] for key in _ENCODER_KEYS if key in tensors]:
        return None, per_encoder
    if held := [value for key, value in tensors.items() if key.startswith("string_to_param.")]:
        return None, held if len(held) == 1 else []
    word = min(tensors, key=len, default="")
    keys = [word, *(f"{word}_{number}" for number in range(1, len(tensors)))]  # As diffusers names them.
    if tensors.keys() != set(keys) or len({tensors[key].shape[-1] for key in keys}) > 1:
        return None, []
    return None if word in _NAMELESS_KEYS else word, [torch.vstack([tensors[key] for key in keys])]


def _checked(label: str, word: str, found: list[Tensor], widths: Sequence[int]) -> Inversion:
    if not found or not all(value.numel() for value in found):
        raise CheckpointError(f"{label} is not a textual inversion", cause="it does not hold token vectors")
    if (theirs := [value.shape[-1] for value in found]) != list(widths):
        raise CheckpointError(
            f"the textual inversion {label} does not fit this model",
            cause=f"its vectors have widths {theirs}, and the model's {list(widths)}",
            fix="use one that was trained on this model's family",
        )
    vectors = tuple(torch.atleast_2d(value.detach()).to(torch.float32, copy=True) for value in found)
    if max(map(len, vectors)) > SPARE_TOKENS:
        raise CheckpointError(f"the textual inversion {label} has more than {SPARE_TOKENS} vectors")
    if not all(value.isfinite().all() for value in vectors):
        raise CheckpointError(
            f"the textual inversion {label} holds values that are not finite", cause="its training diverged"
        )
    return Inversion(normalize(word), vectors)
