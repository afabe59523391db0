"""Where bundles, the module cache and logs live."""

import os
from pathlib import Path

from ait_diffusion.runtime.errors import BundleError

MANIFEST = "manifest.json"
DEFAULT_MODEL = "sd-v1-5"


def home() -> Path:
    return Path(os.environ.get("AIT_DIFFUSION_HOME") or "~/.cache/ait-diffusion").expanduser().absolute()


def bundles() -> Path:
    return home() / "bundles"


def cache() -> Path:
    return home() / "cache"


def logs() -> Path:
    return home() / "logs"


def built_bundles() -> dict[str, Path]:
    """The bundles that can be chosen by name."""
    return {path.parent.name: path.parent for path in sorted(bundles().glob(f"[!.]*/{MANIFEST}"))}


def chosen_bundle(bundle: str | os.PathLike[str] | None) -> str | os.PathLike[str] | None:
    return bundle or os.environ.get("AIT_DIFFUSION_BUNDLE")


def find_bundle(bundle: str | os.PathLike[str] | None = None) -> Path:
    """The given folder or name, else $AIT_DIFFUSION_BUNDLE, else `sd-v1-5` or the only built bundle."""
    built = built_bundles()
    if chosen := chosen_bundle(bundle):
        path = Path(chosen).expanduser()
        return (path if (path / MANIFEST).exists() else built.get(str(chosen), path)).resolve()
    if DEFAULT_MODEL in built or len(built) == 1:
        return built.get(DEFAULT_MODEL, next(iter(built.values()))).resolve()
    if built:
        raise BundleError(
            f"there are several bundles in {bundles()}: {', '.join(built)}",
            fix="choose one with --bundle, bundle= or AIT_DIFFUSION_BUNDLE",
        )
    raise BundleError(f"there is no bundle in {bundles()}", fix=f"compile.py --model {DEFAULT_MODEL}")
