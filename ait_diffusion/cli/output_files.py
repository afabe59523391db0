"""Where `generate` writes. No image is overwritten unasked, and none is generated and then lost."""

import io
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from ait_diffusion.runtime.errors import RequestError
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
    while True:
        try:
            with path.open("wb" if overwrite else "xb") as file:
                file.write(content)
            return path
        except FileExistsError:
            path = next(names)
