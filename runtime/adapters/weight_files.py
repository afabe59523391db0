"""Weight files as people share them: safetensors or a pickle, whatever the name says."""

import zipfile
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from ait_diffusion.runtime.adapters.pickles import flatten_tensors, load_pickle
from ait_diffusion.runtime.errors import CheckpointError

DOWNLOAD_AGAIN = "download or copy it again"
_ZIP, _OLD_PICKLE = b"PK\x03\x04", b"\x80\x02\x8a"  # torch's two formats. The old one has no index to check.
_HEADER_START = 8  # Where a safetensors file's JSON begins.


def read_start(path: Path, size: int = -1, if_missing: str = "check the path") -> bytes:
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
        fix = if_missing if isinstance(error, FileNotFoundError) else ""
        raise CheckpointError(f"cannot read {path}", cause=str(error.strerror), fix=fix) from None


def check_weights(path: Path, if_missing: str = "check the path") -> bool:
    """Refuse a file that is not whole, without reading its tensors. Return whether it is safetensors."""
    start = read_start(path, 64, if_missing)
    try:
        if start.startswith(_ZIP):
            zipfile.ZipFile(path).close()
        elif start[_HEADER_START:].startswith(b"{") and start[_HEADER_START - 1] == 0:
            with safe_open(path, "numpy"):  # It compares the header with the file's length.
                return True
        elif not start.startswith(_OLD_PICKLE):
            raise _not_weights(path, start)
    except (SafetensorError, zipfile.BadZipFile) as error:
        raise _damaged(path, error) from None
    return False


def read_weights(path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """The file's content, mapped rather than read where its format allows, and its metadata."""
    if check_weights(path):
        with safe_open(path, "pt") as file:
            return {key: file.get_tensor(key) for key in file.offset_keys()}, file.metadata() or {}
    try:
        content = load_pickle(path)
    except (CheckpointError, MemoryError):
        raise
    except Exception as error:  # torch reports a bad file with any kind of exception.
        raise CheckpointError(
            f"{path} cannot be read as weights",
            cause=str(error).strip().partition("\n")[0],
            fix="use the .safetensors version of this file",
        ) from None
    if isinstance(content, Tensor):
        return {path.stem: content}, {}
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} holds no named weights")
    state_dict = content.get("state_dict")
    return flatten_tensors(state_dict if isinstance(state_dict, dict) else content), {}


def _not_weights(path: Path, start: bytes) -> CheckpointError:
    if len(start) <= _HEADER_START or not any(start):  # Downloaders allocate a file before they fill it.
        return _damaged(path, "it has no header")
    if start.lstrip().startswith(b"<"):
        return CheckpointError(
            f"{path} is a web page, not a weight file",
            fix="download the file's own link, logged in if need be",
        )
    return CheckpointError(
        f"{path} is not a weight file", cause="it is neither safetensors nor torch's format"
    )


def _damaged(path: Path, problem: object) -> CheckpointError:
    return CheckpointError(
        f"{path} is cut short or damaged",
        cause=f"its {path.stat().st_size:,} bytes are not a whole weight file ({problem})",
        fix=DOWNLOAD_AGAIN,
    )
