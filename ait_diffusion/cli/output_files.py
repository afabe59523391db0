"""Where `generate` writes. No image is overwritten unasked, and none is generated and then lost."""

import io
import itertools
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from ait_diffusion.runtime.errors import AitDiffusionError, RequestError
from ait_diffusion.runtime.parameters import save_png

DEFAULT = Path("image.png")


def _numbered(path: Path) -> Iterator[Path]:
    return (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(1))


def choose_files(output: Path | None, count: int, overwrite: bool) -> list[Path]:
    if output is None:
        names = itertools.chain([DEFAULT], _numbered(DEFAULT))
        return list(itertools.islice((path for path in names if not os.path.lexists(path)), count))
    try:
        _encode(Image.new("RGB", (8, 8)), output)
    except (KeyError, ValueError, OSError):
        raise RequestError(
            f"cannot tell a picture format from the name {output}", fix="end it in .png or .jpg"
        ) from None
    files = [output] if count == 1 else list(itertools.islice(_numbered(output), count))
    if not overwrite and (taken := [path for path in files if os.path.lexists(path)]):
        raise RequestError(f"{taken[0]} exists", fix="choose another --output, or pass --overwrite")
    output.parent.mkdir(parents=True, exist_ok=True)
    return files


def _encode(image: Image.Image, path: Path) -> bytes:
    file, kind = io.BytesIO(), Image.registered_extensions()[path.suffix.lower()]
    if kind == "PNG":
        save_png(image, file)
    else:
        image.save(file, kind)
    return file.getvalue()


def save(image: Image.Image, path: Path, overwrite: bool) -> Path:
    """Write to `path` or, if another program has taken that name since it was chosen, beside it."""
    content, names = _encode(image, path), _numbered(path)
    try:
        if overwrite and path.exists():
            _replace(path.resolve(), content)
            return path
        while not _create(path, content):
            path = next(names)
    except OSError as error:
        raise AitDiffusionError(f"cannot write {path}", cause=str(error.strerror)) from None
    return path


def _create(path: Path, content: bytes) -> bool:
    """False if the name is taken. A failure leaves no part of a file."""
    try:
        file = path.open("xb")
    except FileExistsError:
        return False
    try:
        with file:
            file.write(content)
    except BaseException:
        path.unlink()
        raise
    return True


def _replace(path: Path, content: bytes) -> None:
    """The old file stays whole until the new one is."""
    if not path.is_file():  # A pipe or a device.
        path.write_bytes(content)
        return
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".ait-diffusion-") as scratch:
        draft = Path(scratch, path.name)
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())  # Some file systems report a full disk only now.
        shutil.copymode(path, draft)
        draft.replace(path)
