"""`ait-diffusion generate`."""

import itertools
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

import click
from PIL import Image

from ait_diffusion.cli.common import bundle_option, device_option
from ait_diffusion.runtime.errors import RequestError
from ait_diffusion.runtime.options import Options, SchedulerName


def _option(field: str, kind: Any, *flags: str) -> Any:
    info = Options.model_fields[field]
    default = "" if info.default is None else f"  [default: {info.default}]"
    return click.option(
        *flags or [f"--{field.replace('_', '-')}"], field, type=kind, help=f"{info.description}{default}"
    )


def _files(output: Path | None, count: int, overwrite: bool) -> list[Path]:
    """Where the pictures go. This is settled before any is drawn, so that none is drawn and then lost."""

    def numbered(path: Path) -> Iterator[Path]:
        return (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(1))

    if output is None:
        names = itertools.chain([Path("image.png")], numbered(Path("image.png")))
        return list(itertools.islice((path for path in names if not path.exists()), count))
    if Image.registered_extensions().get(output.suffix.lower()) not in Image.SAVE:
        raise RequestError(
            f"cannot tell a picture format from the name {output}", fix="end it in .png or .jpg"
        )
    files = [output] if count == 1 else list(itertools.islice(numbered(output), count))
    if not overwrite and (taken := [path for path in files if path.exists()]):
        raise RequestError(f"{taken[0]} exists", fix="choose another --output, or pass --overwrite")
    output.parent.mkdir(parents=True, exist_ok=True)
    return files


@click.command("generate")
@click.argument("prompt")
@bundle_option
@device_option
@click.option("--output", "-o", type=click.Path(dir_okay=False, path_type=Path), help="[default: image.png]")
@click.option("--overwrite", is_flag=True, help="Replace a picture that is already at --output.")
@_option("seed", int)
@_option("num_inference_steps", int, "--steps")
@_option("width", int)
@_option("height", int)
@_option("negative_prompt", str)
@_option("guidance_scale", float)
@_option("num_images_per_prompt", int, "--images")
@_option("scheduler", click.Choice(get_args(SchedulerName)))
def command(
    bundle: str | None, device: str | None, output: Path | None, overwrite: bool, **given: Any
) -> None:
    """Draw PROMPT, and print the name of each picture."""
    given = {name: value for name, value in given.items() if value is not None}
    files = _files(output, Options.parse(given).num_images_per_prompt, overwrite)

    from ait_diffusion.runtime.pipeline import Pipeline

    with Pipeline.load(bundle, device) as pipe, warnings.catch_warnings(action="ignore"):
        result = pipe(**given)
    for note in result.warnings:
        click.echo(f"warning: {note}", err=True)
    for image, seed, path in zip(result.images, result.seeds, files, strict=True):
        image.save(path)
        click.echo(f"seed {seed}: ", nl=False, err=True)
        click.echo(path)
