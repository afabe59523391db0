"""Put a finished bundle in place in one step, so that a failed build leaves the previous one whole."""

import ctypes
import errno
import glob
import json
import logging
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ait_diffusion.runtime.errors import AitDiffusionError, BuildError
from ait_diffusion.runtime.paths import MANIFEST

FORMAT = "ait-diffusion-bundle"

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_ELSEWHERE = "choose another folder with --out"


def check_destination(out: Path) -> None:
    """Refuse an `out` that cannot be replaced, or that holds anything but a bundle's own files."""
    out = Path(os.path.realpath(out))
    with _writing(out):
        if not os.path.lexists(out):
            return
        if not out.is_dir():
            raise BuildError(f"will not replace {out}", cause="it is a file, not a bundle", fix=_ELSEWHERE)
        if present := set(_files(out)):
            listed = _listed_files(out)
            if listed is None:
                cause = f"it is not empty, and it has no {MANIFEST} of a bundle"
                raise BuildError(f"will not replace {out}", cause=cause, fix=_ELSEWHERE)
            if foreign := sorted(present - listed - {MANIFEST}):
                more = f" and {len(foreign) - 10} more" if len(foreign) > 10 else ""
                cause = f"it holds files that are not part of the bundle: {', '.join(foreign[:10])}{more}"
                raise BuildError(f"will not replace {out}", cause=cause, fix=f"move them, or {_ELSEWHERE}")
        if os.path.ismount(out) or Path.cwd().is_relative_to(out):
            kind = "a mount point" if os.path.ismount(out) else "the current folder"
            cause = f"a bundle replaces its folder, and this is {kind}"
            raise BuildError(f"cannot replace {out}", cause=cause, fix=f"{_ELSEWHERE}, such as a new one")


@contextmanager
def staged(out: Path) -> Iterator[Path]:
    """Yield an empty folder beside `out`, which becomes `out` if the block ends without an exception.

    A second build to the same `out` waits for the first.
    """
    out = Path(os.path.realpath(out))
    check_destination(out)
    with _writing(out):
        out.parent.mkdir(parents=True, exist_ok=True)
        with _lock(out):
            _clean_up(out)
            # A new name each time: a dead build's children may still be writing to the old one.
            stage = _sibling(out, f"stage-{secrets.token_hex(4)}")
            try:
                stage.mkdir()
                if out.exists():  # a private bundle stays private
                    stage.chmod(out.stat().st_mode | 0o700)
                yield stage
                for path in (*stage.rglob("*"), stage):
                    _flush(path)
                check_destination(out)  # files may have been put there during the build
                _swap(stage, out)
                _flush(out.parent)
            finally:
                _clean_up(out)


def _sibling(out: Path, role: str) -> Path:
    return out.with_name(f".{out.name}.ait-diffusion-{role}")


def _files(folder: Path) -> Iterator[str]:
    for entry in list(folder.iterdir()):
        if entry.is_dir() and not entry.is_symlink():
            yield from (f"{entry.name}/{name}" for name in _files(entry))
        else:
            yield entry.name


def _listed_files(folder: Path) -> set[str] | None:
    """Read without the manifest's schema, so that a bundle of any version can be rebuilt."""
    with suppress(FileNotFoundError, IsADirectoryError, ValueError):
        match json.loads((folder / MANIFEST).read_bytes()):
            case {"format": kind, "files": dict(files)} if kind == FORMAT:
                return set(files)
    return None


@contextmanager
def _writing(out: Path) -> Iterator[None]:
    """Name a full or read-only disk. safetensors and torch do not report one as an OSError."""
    try:
        yield
    except AitDiffusionError:
        raise
    except Exception as error:
        if any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT)):
            fix = "free some space, or choose another disk with --out and AIT_DIFFUSION_HOME"
            raise BuildError(f"cannot write {out}", cause="the disk is full", fix=fix) from error
        if isinstance(error, OSError) and error.filename:
            path = Path(str(error.filename))
            if out.is_relative_to(path) or str(path).startswith((str(out), str(_sibling(out, "")))):
                raise BuildError(f"cannot write {out}", cause=str(error), fix=_ELSEWHERE) from error
        raise


@contextmanager
def _lock(out: Path) -> Iterator[None]:
    """The kernel releases the lock of a killed build. Its file is removed, so as to leave no litter."""
    lock = FileLock(_sibling(out, "lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        logging.getLogger(__name__).warning("waiting for another build of %s", out)
        lock.acquire()
    try:
        yield
    finally:
        Path(lock.lock_file).unlink(missing_ok=True)  # While it is held, so that a waiter opens a new one.
        lock.release()


def _clean_up(out: Path) -> None:
    """Remove what any build of `out` left behind. The caller holds the lock."""
    previous = _sibling(out, "previous")
    if previous.exists() and not out.exists():
        previous.rename(out)
    for leftover in (previous, *out.parent.glob(glob.escape(_sibling(out, "stage-").name) + "*")):
        shutil.rmtree(leftover, ignore_errors=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some shared file systems cannot flush a folder
            raise
    finally:
        os.close(descriptor)


def _swap(stage: Path, out: Path) -> None:
    if out.exists():
        if _exchange(stage, out):
            return
        # NFS cannot exchange. If the build dies between these two renames, _clean_up undoes the first.
        out.rename(_sibling(out, "previous"))
    stage.rename(out)


def _exchange(first: Path, second: Path) -> bool:
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    arguments = _AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE
    return renameat2 is not None and renameat2(*arguments) == 0
