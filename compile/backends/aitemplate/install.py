"""The user's AITemplate, found without importing it."""

import importlib.util
from pathlib import Path

ARCHITECTURES = ("sm_80", "sm_86", "sm_89", "sm_90")


def package() -> Path | None:
    spec = importlib.util.find_spec("aitemplate")
    return Path(spec.origin).parent if spec and spec.origin else None


def find() -> Path | None:
    """The package's folder, unless it is absent or is PyPI's unrelated project of that name."""
    folder = package()
    return folder if folder and (folder / "compiler/compiler.py").is_file() else None
