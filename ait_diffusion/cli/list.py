"""`ait-diffusion list`."""

import json
from pathlib import Path
from typing import Any

import click

from ait_diffusion.cli.common import json_option
from ait_diffusion.cli.table import echo_table
from ait_diffusion.runtime import paths
from ait_diffusion.runtime.bundle.bundle import Bundle
from ait_diffusion.runtime.errors import BundleError

SHOWN = {"source", "backend", "architecture", "dtype", "width", "height"}


def _describe(name: str, path: Path) -> tuple[dict[str, Any], list[str]]:
    """A bundle as JSON and as a row. One that cannot be opened must not hide the others."""
    where = {"name": name, "path": str(path)}
    try:
        manifest = Bundle.open(path).manifest
    except BundleError as error:
        return where | {"error": str(error)}, [name, *"-" * 4, "unusable: `inspect` says why"]
    size = sum(file.size for file in manifest.files.values())
    target = f"{manifest.architecture} {manifest.dtype} {manifest.backend}"
    row = [name, f"{size / 1e6:,.0f} MB", target, str(manifest.width), str(manifest.height), manifest.source]
    return where | {"bytes": size} | manifest.model_dump(include=SHOWN), row


@click.command("list")
@json_option
def command(as_json: bool) -> None:
    """List the bundles that can be chosen by name."""
    bundles = [_describe(name, path) for name, path in paths.built_bundles().items()]
    if as_json:
        click.echo(json.dumps([fields for fields, _ in bundles], indent=2))
    elif bundles:
        echo_table([["NAME", "SIZE", "BUILT FOR", "WIDTH", "HEIGHT", "MODEL"], *(row for _, row in bundles)])
    else:
        click.echo(f"There is no bundle in {paths.bundles()}. Build one: compile.py --model MODEL", err=True)
