"""Textual inversions: new words, whose vectors go into spare rows of each encoder's token table."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from ait_diffusion.runtime.adapters.weight_files import read_weights
from ait_diffusion.runtime.bundle.limits import SPARE_TOKENS
from ait_diffusion.runtime.errors import CheckpointError
from ait_diffusion.runtime.modules.base import Module

_SDXL_KEYS = {"clip": "clip_l", "clip_2": "clip_g"}


@dataclass(frozen=True)
class Inversion:
    word: str
    vectors: dict[str, Tensor]  # [count, width] for each encoder.


def read_inversion(source: str | os.PathLike[str], token: str | None, widths: Mapping[str, int]) -> Inversion:
    """Read a file of diffusers, the WebUI or kohya, for encoders of these widths."""
    path = Path(source).expanduser()
    content, _ = read_weights(path)
    content = content.get("string_to_param", content)
    word = path.stem
    if content.keys() == set(_SDXL_KEYS.values()):
        found = {encoder: content[key] for encoder, key in _SDXL_KEYS.items()}
    elif len(content) == 1:
        ((key, found_vectors),) = content.items()
        word, found = word if key in ("*", "emb_params") else key, {"clip": found_vectors}
    else:
        found = {}
    if not found or not all(isinstance(value, Tensor) and value.ndim in (1, 2) for value in found.values()):
        raise CheckpointError(
            f"{path.name} is not a textual inversion", cause="it does not hold token vectors"
        )
    vectors = {
        name: value.detach().reshape(-1, value.shape[-1]).float().clone() for name, value in found.items()
    }
    if (theirs := {name: value.shape[1] for name, value in vectors.items()}) != widths:
        raise CheckpointError(
            f"the textual inversion {path.name} does not fit this model",
            cause=f"its vectors have widths {list(theirs.values())}, and the model's {list(widths.values())}",
            fix="use one that was trained on this model's family",
        )
    return Inversion((token or word).strip().lower(), vectors)


def save_inversion(inversion: Inversion, path: Path) -> None:
    keys = _SDXL_KEYS if len(inversion.vectors) > 1 else {"clip": "emb_params"}
    path.parent.mkdir(exist_ok=True)
    save_file({keys[name]: vectors.contiguous() for name, vectors in inversion.vectors.items()}, path)


def check_room(inversions: Sequence[Inversion]) -> None:
    words = [inversion.word for inversion in inversions]
    if taken := [word for word in words if not word or words.count(word) > 1]:
        raise CheckpointError(f"the word {taken[0]!r} is taken", fix="give the inversion another token")
    if sum(max(map(len, inversion.vectors.values())) for inversion in inversions) > SPARE_TOKENS:
        raise CheckpointError(f"the textual inversions have more than {SPARE_TOKENS} vectors in all")


def write_vectors(
    inversion: Inversion, earlier: Sequence[Inversion], modules: Mapping[str, Module]
) -> dict[str, list[int]]:
    """Write the vectors after those of `earlier`, and return their token ids for each encoder."""
    check_room([*earlier, inversion])
    ids = {}
    for encoder, vectors in inversion.vectors.items():
        table = modules[encoder].weight_from("token_embedding.weight")
        start = len(table) - SPARE_TOKENS + sum(len(other.vectors[encoder]) for other in earlier)
        table[start : start + len(vectors)] = vectors
        ids[encoder] = list(range(start, start + len(vectors)))
    return ids
