"""Built modules, kept by everything that determines their code. Weights are no part of that."""

import fcntl
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

from pydantic import BaseModel

from ait_diffusion.runtime import paths
from ait_diffusion.runtime.bundle.bundle import describe_file
from ait_diffusion.runtime.errors import BuildError

LOCK = "builds.lock"


class CacheEntry(BaseModel):
    sha256: str
    kernels: dict[str, int]


@cache
def source_digest(*patterns: str) -> str:
    """Changes with the compiler's source files that match `patterns`."""
    files = []
    for pattern in patterns:
        if not (matches := sorted(Path(__file__).parent.glob(pattern))):
            raise FileNotFoundError(f"no source file matches {pattern}")  # Or stale modules would be reused.
        files += matches
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def make_key(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        (Path(folder) / path.name).write_bytes(content)
        (Path(folder) / path.name).replace(path)


def compiler_folder() -> Path:
    """For the compilers' own files. Other programs share Inductor's usual folder, so we cannot clear it."""
    folder = Path(tempfile.gettempdir(), f"ait-diffusion-compilers-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.is_symlink() or folder.stat().st_uid != os.getuid():
        cause = "it is a link, or belongs to another user"
        raise BuildError(
            f"will not use {folder}", cause=cause, fix="remove it, or set TMPDIR to another folder"
        )
    return folder


def use_compiler_folder() -> None:
    """For the rest of this process. Only TMPDIR moves Inductor's precompiled headers."""
    folder = compiler_folder()
    tempfile.tempdir = os.environ["TMPDIR"] = str(folder)
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")
    os.environ["TRITON_CACHE_DIR"] = str(folder / "triton")


@contextmanager
def locked(*, alone: bool = False) -> Iterator[None]:
    """Builds share this lock. Clearing holds it `alone`, and gets a BlockingIOError while one runs."""
    with ExitStack() as stack:
        for folder in (paths.cache(), compiler_folder()):  # Another build may share either without the other.
            try:
                folder.mkdir(parents=True, exist_ok=True)
                file = stack.enter_context((folder / LOCK).open("a+"))
            except OSError as error:
                fix = "choose another folder with AIT_DIFFUSION_HOME or TMPDIR"
                raise BuildError(f"cannot write {folder}", cause=str(error), fix=fix) from None
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB if alone else fcntl.LOCK_SH)
        yield


def is_empty() -> bool:
    return not any((paths.cache() / "modules").glob("*.so"))


def fetch(key: str, library: Path) -> CacheEntry | None:
    """Copy the cached module to `library`. A damaged entry counts as none."""
    stem = paths.cache() / "modules" / key
    try:
        entry = CacheEntry.model_validate_json(stem.with_suffix(".json").read_bytes())
        shutil.copyfile(stem.with_suffix(".so"), library)
    except (FileNotFoundError, ValueError):
        return None
    return entry if describe_file(library).sha256 == entry.sha256 else None


def store(key: str, library: Path, entry: CacheEntry) -> None:
    stem = paths.cache() / "modules" / key
    write_atomically(stem.with_suffix(".so"), library.read_bytes())
    write_atomically(stem.with_suffix(".json"), entry.model_dump_json().encode())
