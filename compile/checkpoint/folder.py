"""The files of a diffusers folder: which hold a part's weights, and whether they are whole."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ait_diffusion.runtime.adapters.weight_files import check_weights, read_start
from ait_diffusion.runtime.bundle.limits import MAX_CONTROLNETS
from ait_diffusion.runtime.bundle.manifest import numbered
from ait_diffusion.runtime.errors import CheckpointError

INDEX = "model_index.json"
CONTROLNETS = tuple(numbered("controlnet", index) for index in range(MAX_CONTROLNETS))
NETWORKS = ("text_encoder", "text_encoder_2", "unet", "vae", *CONTROLNETS, "safety_checker")
DOWNLOAD_MODEL = "download or copy the model again"

# Best first: full precision before half, and safetensors before a pickle.
_FORMATS = [
    (variant, suffix) for variant in ("", ".fp32", ".fp16", ".bf16") for suffix in (".safetensors", ".bin")
]
_STEM, _SHARD = "(?:diffusion_pytorch_model|pytorch_model|model)", r"-(\d{5})-of-(\d{5})"


def choose_weights(names: Iterable[str]) -> list[str]:
    """Among the file names of one part, those of the best variant, with any shard that should be there."""
    names = sorted(names)
    for variant, suffix in (map(re.escape, each) for each in _FORMATS):
        if whole := [name for name in names if re.fullmatch(_STEM + variant + suffix, name)]:
            return whole[:1]
        for pattern in (_STEM + variant + _SHARD + suffix, _STEM + _SHARD + variant + suffix):  # New and old.
            if shard := next(filter(None, (re.fullmatch(pattern, name) for name in names)), None):
                before, after = shard.string[: shard.start(1)], shard.string[shard.end(1) :]
                return [f"{before}{number:05}{after}" for number in range(1, int(shard[2]) + 1)]
    return []


def find_weights(folder: Path) -> list[Path]:
    """The weight files in one part's folder, each checked without reading its tensors."""
    present = [path.name for path in folder.glob("*")]
    if not (names := choose_weights(present)):
        others = sorted(name for name in present if name.endswith((".safetensors", ".bin", ".ckpt", ".pt")))
        usual = (
            "model"
            if folder.name.startswith(("text_encoder", "image_encoder", "safety"))
            else "diffusion_pytorch_model"
        )
        raise CheckpointError(
            f"the model has no weights for its {folder.name}",
            cause=f"{folder} holds no .safetensors or .bin file under a name that diffusers reads",
            fix=f"rename {others[0]} to {usual}.safetensors, if it holds them" if others else DOWNLOAD_MODEL,
        )
    for name in names:
        check_weights(folder / name, if_missing=DOWNLOAD_MODEL)
    return [folder / name for name in names]


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_start(path, if_missing=DOWNLOAD_MODEL))
        if not isinstance(content, dict):
            raise ValueError("it is not a JSON object")
    except ValueError as error:
        is_cut_short = not read_start(path).rstrip().endswith((b"}", b"]"))
        fix = DOWNLOAD_MODEL if is_cut_short else "correct it"
        raise CheckpointError(f"{path} is damaged", cause=str(error), fix=fix) from None
    return content


def named_parts(index: dict[str, Any]) -> dict[str, tuple[str, str]]:
    """The library and class of each part that a model_index.json lists as present."""
    return {
        part: (entry[0], entry[1])
        for part, entry in index.items()
        if part.isidentifier() and not part.startswith("_") and isinstance(entry, list)
        if len(entry) == 2 and all(isinstance(word, str) for word in entry)
    }
