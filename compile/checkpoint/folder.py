"""The files of a diffusers folder: which hold a part's weights, and whether they are whole."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ait_diffusion.runtime.adapters.weight_files import DOWNLOAD_AGAIN, check_weights, read_start
from ait_diffusion.runtime.errors import CheckpointError

INDEX = "model_index.json"
NETWORKS = ("text_encoder", "text_encoder_2", "unet", "vae", "safety_checker")

# Best first: full precision before fp16, and safetensors before a pickle.
_FORMATS = [(variant, suffix) for variant in (None, "fp16") for suffix in ("safetensors", "bin")]


def choose_weights(names: Iterable[str]) -> tuple[str | None, list[str]]:
    """Among the file names of one part, the best variant and its files, with the index of any shards."""
    names = sorted(names)
    for variant, suffix in _FORMATS:
        stem, tag = "(diffusion_pytorch_model|pytorch_model|model)", rf"\.{variant}" if variant else ""
        whole = rf"{stem}{tag}\.{suffix}"
        sharded = rf"{stem}({tag}-\d+-of-\d+\.{suffix}|\.{suffix}\.index{tag}\.json)"
        for pattern in (whole, sharded):
            if chosen := [name for name in names if re.fullmatch(pattern, name)]:
                return variant, chosen
    return None, []


def find_weights(folder: Path) -> tuple[str | None, list[Path]]:
    """The variant and the weight files in one part's folder, each checked without reading its tensors."""
    variant, names = choose_weights(path.name for path in folder.glob("*"))
    if not names:
        raise CheckpointError(
            f"the model has no weights for its {folder.name}",
            cause=f"{folder} holds no .safetensors or .bin file under a name that diffusers reads",
            fix=DOWNLOAD_AGAIN,
        )
    if indexes := [name for name in names if name.endswith(".json")]:
        names = sorted(set(read_json(folder / indexes[0]).get("weight_map", {}).values()))
    for name in names:
        check_weights(folder / name)
    return variant, [folder / name for name in names]


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_start(path))
        if not isinstance(content, dict):
            raise ValueError("it is not a JSON object")
    except ValueError as error:
        raise CheckpointError(f"{path} is damaged", cause=str(error), fix=DOWNLOAD_AGAIN) from None
    return content


def named_parts(index: dict[str, Any]) -> dict[str, tuple[str, str]]:
    """The library and class of each part that a model_index.json lists as present."""
    return {
        part: (entry[0], entry[1])
        for part, entry in index.items()
        if part.isidentifier() and not part.startswith("_") and isinstance(entry, list)
        if len(entry) == 2 and all(isinstance(word, str) for word in entry)
    }
