"""A bundle's files in this process's own memory, each checked as it is read.

Nothing stays mapped, so whatever then happens on disk cannot change or crash a loaded pipeline.
"""

import ctypes
import hashlib
import json
import os
import threading
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ait_diffusion.runtime.bundle.bundle import Bundle

ALIGNMENT = 64  # Of the first tensor: a cache line.
HEADER_START = 8  # After the header's length.
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "U8": torch.uint8,
}
_libraries: dict[str, int] = {}  # By SHA-256. Never closed, since dlopen knows a library by its path.
_libraries_lock = threading.Lock()


@dataclass(frozen=True)
class TensorFile:
    path: Path
    tensors: dict[str, Tensor]
    metadata: dict[str, str]


@contextmanager
def reading_tensors(bundle: Bundle, names: Iterable[str]) -> Iterator[dict[str, TensorFile]]:
    """Read safetensors files while the block runs. The dictionary is filled when it ends."""
    files: dict[str, TensorFile] = {}
    with ThreadPoolExecutor() as pool:
        futures = {name: pool.submit(_read_checked, bundle, name) for name in names}
        yield files
    for name, future in futures.items():
        files[name] = _parse(bundle.path / name, future.result())


def read_tensors(bundle: Bundle, names: Iterable[str]) -> dict[str, TensorFile]:
    with reading_tensors(bundle, names) as files:
        return files


def _read_checked(bundle: Bundle, name: str) -> np.ndarray:
    """One read and one checksum, so that the thread hardly ever needs the GIL."""
    expected = bundle.manifest.files[name]
    with bundle.reading(name) as file:
        memory = np.empty(expected.size + ALIGNMENT, np.uint8)  # NumPy asks for huge pages.
        start = -(memory.ctypes.data + _data_start(file.peek())) % ALIGNMENT
        content = memory[start : start + expected.size]
        file.readinto(content.data)
    if expected.crc32 is None:  # An older bundle has only SHA-256, which is several times slower.
        matches = hashlib.sha256(content.data).hexdigest() == expected.sha256
    else:
        matches = zlib.crc32(content.data) == expected.crc32
    if not matches:
        raise bundle.mismatch(name)
    return content


def _data_start(content: bytes | np.ndarray) -> int:
    return HEADER_START + int.from_bytes(bytes(content[:HEADER_START]), "little")


def _parse(path: Path, content: np.ndarray) -> TensorFile:
    """Views of `content`. The library's own readers would map the file, or hold it twice."""
    start = _data_start(content)
    entries = json.loads(bytes(content[HEADER_START:start]))
    metadata, data = entries.pop("__metadata__", {}), content[start:]
    tensors = {
        key: torch.from_numpy(data[slice(*entry["data_offsets"])])
        .view(_DTYPES[entry["dtype"]])
        .view(entry["shape"])
        for key, entry in entries.items()
    }
    return TensorFile(path, tensors, metadata)


def private_library(bundle: Bundle, name: str) -> str:
    """The path of a checked copy of a `.so`, in a memory file that no other process writes to."""
    with bundle.reading(name) as file:
        content = file.read()
    if (digest := hashlib.sha256(content).hexdigest()) != bundle.manifest.files[name].sha256:
        raise bundle.mismatch(name)
    with _libraries_lock:
        if digest not in _libraries:
            libc = ctypes.CDLL(None, use_errno=True)  # Portable builds of Python lack os.memfd_create.
            if (descriptor := libc.memfd_create(os.fsencode(name), 1)) < 0:  # 1 is MFD_CLOEXEC.
                raise OSError(ctypes.get_errno(), f"cannot copy {name} into memory")
            with open(descriptor, "wb", closefd=False) as copy:
                copy.write(content)
            _libraries[digest] = descriptor
    return f"/proc/self/fd/{_libraries[digest]}"
