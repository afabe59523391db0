"""The file that diffusers' loaders mean by a path or a hub id, a `subfolder` and a `weight_name`."""

import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any

from ait_diffusion.runtime.errors import CheckpointError, UnsupportedError

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
_HUB_OPTIONS = {"revision", "cache_dir", "force_download", "local_files_only", "token"}
_NO_EFFECT = {"low_cpu_mem_usage", "use_safetensors"}  # No file is unpickled with its code here.


def find_weights(
    source: str | os.PathLike[str],
    stem: str,
    weight_name: str | None = None,
    subfolder: str | None = None,
    **hub: Any,
) -> Path:
    """Without a `weight_name`, that is the file named `stem`, or else the only one."""
    if unknown := sorted(hub.keys() - _HUB_OPTIONS - _NO_EFFECT):
        raise UnsupportedError(f"a compiled pipeline loads with no {unknown[0]}", fix="leave it out")
    path = Path(source).expanduser()
    if path.is_dir():
        folder = path / (subfolder or "")
        return folder / (weight_name or _choose((file.name for file in folder.glob("*")), stem) or "")
    if (
        path.exists()
        or path.suffix in _SUFFIXES
        or not (isinstance(source, str) and _HUB_ID.fullmatch(source))
    ):
        return path
    from huggingface_hub import hf_hub_download, list_repo_files

    options = {name: value for name, value in hub.items() if name in _HUB_OPTIONS}
    try:
        if not weight_name and not hub.get("local_files_only"):
            files = map(
                PurePosixPath, list_repo_files(source, revision=hub.get("revision"), token=hub.get("token"))
            )
            weight_name = _choose((x.name for x in files if x.parent == PurePosixPath(subfolder or "")), stem)
        return Path(
            hf_hub_download(source, weight_name or f"{stem}.safetensors", subfolder=subfolder, **options)
        )
    except Exception as error:  # Its errors have no common base.
        raise CheckpointError(
            f"there is no file {source}, and it cannot be downloaded",
            cause=str(error).strip().partition("\n")[0],
            fix="check the name, and give weight_name",
        ) from None


def _choose(names: Iterable[str], stem: str) -> str | None:
    weights = sorted((name for name in names if name.endswith(_SUFFIXES)), reverse=True)  # safetensors first.
    usual = [name for name in weights if Path(name).stem == stem]
    return usual[0] if usual else weights[0] if len(weights) == 1 else None
