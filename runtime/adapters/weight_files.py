"""Weight files as people share them: safetensors, or a pickle read by torch's weights-only loader."""

import pickle
import re
import zipfile
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from ait_diffusion.runtime.errors import CheckpointError

DOWNLOAD_AGAIN = "download or copy the model again"
_OLD_PICKLE = b"\x80\x02"  # torch's format before zip, which has no index to check


class _Ignored:
    """Stands in for the training callback that the original checkpoints mention."""


def read_start(path: Path, size: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            if file.peek().startswith(b"version https://git-lfs"):
                raise CheckpointError(
                    f"{path} is a Git LFS pointer, not the file itself",
                    cause="the model was cloned without Git LFS",
                    fix="run `git lfs install && git lfs pull` in the clone",
                )
            return file.read(size)
    except OSError as error:
        fix = DOWNLOAD_AGAIN if isinstance(error, FileNotFoundError) else ""
        raise CheckpointError(f"cannot read {path}", cause=str(error.strerror), fix=fix) from None


def check_weights(path: Path) -> None:
    """Refuse a file that is not whole, without reading its tensors."""
    start = read_start(path, 2)
    try:
        if _is_safetensors(path):
            with safe_open(path, "numpy"):  # compares the header with the file's length
                pass
        elif start != _OLD_PICKLE:
            zipfile.ZipFile(path).close()
    except (SafetensorError, zipfile.BadZipFile) as error:
        raise _damaged(path, error) from None


def read_weights(path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """The file's content, mapped rather than read where its format allows, and its metadata."""
    check_weights(path)
    if _is_safetensors(path):
        with safe_open(path, "pt") as file:
            return {key: file.get_tensor(key) for key in file.offset_keys()}, file.metadata() or {}
    callback = (_Ignored, "pytorch_lightning.callbacks.model_checkpoint.ModelCheckpoint")
    try:
        with torch.serialization.safe_globals([callback]):
            content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        wanted = re.search(r"GLOBAL (\S+)", str(error))
        raise CheckpointError(
            f"{path} holds more than weights",
            cause=f"loading it would run {wanted[1] if wanted else 'code'}",
            fix="use the .safetensors version of this file",
        ) from None
    except Exception as error:  # torch reports a bad file with any kind of exception.
        raise _damaged(path, error) from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} holds a {type(content).__name__}, not named weights")
    return {str(key): value for key, value in content.get("state_dict", content).items()}, {}


def _is_safetensors(path: Path) -> bool:
    return path.suffix.lower() in (".safetensors", ".sft")


def _damaged(path: Path, error: Exception) -> CheckpointError:
    return CheckpointError(
        f"{path} is cut short or damaged",
        cause=f"its {path.stat().st_size:,} bytes are not a whole weight file ({error})",
        fix=DOWNLOAD_AGAIN,
    )
