"""`ait-diffusion cache`."""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import click

from ait_diffusion.cli.common import json_option
from ait_diffusion.cli.table import echo_table
from ait_diffusion.compile import cache
from ait_diffusion.runtime import paths
from ait_diffusion.runtime.errors import AitDiffusionError


class Kind(NamedTuple):
    """The home folder may hold other files too, so ours are known by the names that a build gives them."""

    folder: Callable[[], Path]
    pattern: str  # For a file's path within the folder.
    description: str

    def files(self) -> dict[Path, int]:
        """With their sizes. This enters no bundle and follows no link."""
        root, sizes = self.folder(), {}
        for parent, folders, names in os.walk(root):
            if paths.MANIFEST in names:
                folders.clear()
                continue
            for path in (Path(parent, name) for name in names):
                if re.fullmatch(self.pattern, str(path.relative_to(root))):
                    with suppress(FileNotFoundError):  # A running build has just removed it.
                        sizes[path] = path.lstat().st_size
        return sizes

    def clear(self) -> dict[Path, int]:
        root, files = self.folder(), self.files()
        for path in files:
            path.unlink()
            for parent in path.relative_to(root).parents[:-1]:
                with suppress(OSError):  # It is not empty.
                    (root / parent).rmdir()
        return files


KEY = "[0-9a-f]{32}"
STEP = r"(clip|control|controlnet|unet|vae|vae_encoder|picture)(_\d)?(-library|-no-pdl)?"
KINDS = {
    "modules": Kind(paths.cache, rf"modules/{KEY}\.(so|json)", "built modules"),
    "tuning": Kind(paths.cache, rf"autotune/{KEY}/{KEY}", "the kernels that were fastest"),
    "objects": Kind(paths.cache, r"aitemplate/\w+-[0-9a-f]{16}\.(o|lock)", "AITemplate's compiled kernels"),
    "configs": Kind(paths.cache, rf"configs/{KEY}/.+", "configurations for single files"),
    "pipelines": Kind(
        paths.cache, r"pipelines/([^/]+-[0-9a-f]{12}|\.writing-\w{8})/.+", "weights from compile_pipeline"
    ),
    "compilers": Kind(cache.compiler_folder, rf"(?!{cache.LOCK}).+", "precompiled headers, and other files"),
    "logs": Kind(paths.logs, rf"[^/]+/{STEP}\.log", "each model's last build"),
    "unfinished": Kind(paths.bundles, r"\.[^/]+\.ait-diffusion-stage-\w{8}/.+", "half-written bundles"),
}


def _clear(names: list[str]) -> dict[str, dict[Path, int]]:
    try:
        with cache.locked(alone=True):
            return {name: KINDS[name].clear() for name in names}
    except BlockingIOError:
        raise AitDiffusionError(
            "nothing was cleared", cause="a build is running, and needs these files", fix="try again after it"
        ) from None


@click.command("cache", epilog=f"KIND is one of {', '.join(KINDS)}. The default is all of them.")
@click.argument("kinds", nargs=-1, type=click.Choice(list(KINDS)), metavar="[KIND]...")
@click.option("--clear", is_flag=True, help="Delete it. Bundles stay, and later builds take longer.")
@json_option
def command(kinds: tuple[str, ...], clear: bool, as_json: bool) -> None:
    """Show what builds have left on disk, or clear it."""
    names = [name for name in KINDS if name in kinds or not kinds]
    found = _clear(names) if clear else {name: KINDS[name].files() for name in names}
    sizes = {name: sum(files.values()) for name, files in found.items()}
    if as_json:
        report = {
            name: {"folder": str(KINDS[name].folder()), "files": len(found[name]), "bytes": sizes[name]}
            for name in names
        }
        click.echo(json.dumps(report, indent=2))
        return
    rows = [
        [name, f"{size / 1e6:8,.1f} MB", KINDS[name].description, str(KINDS[name].folder())]
        for name, size in sizes.items()
    ]
    echo_table([*rows, ["cleared" if clear else "total", f"{sum(sizes.values()) / 1e6:8,.1f} MB", "", ""]])
