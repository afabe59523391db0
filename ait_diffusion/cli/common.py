"""Options that several commands take."""

import re
from pathlib import Path

import click

from ait_diffusion.runtime.options import LORA_NAME

bundle_option = click.option(
    "--bundle", help="A bundle's folder or name.  [default: $AIT_DIFFUSION_BUNDLE, sd-v1-5 or the only one]"
)
device_option = click.option(
    "--device", help="cpu, cuda or cuda:N.  [default: what the bundle was built for]"
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def _labelled(
    _: click.Context, __: click.Parameter, texts: tuple[str, ...]
) -> tuple[tuple[str | None, Path], ...]:
    """Each of LABEL=PATH and PATH."""
    pairs = [(None, text) if "=" not in text or Path(text).exists() else text.split("=", 1) for text in texts]
    return tuple((label, Path(path or "").expanduser()) for label, path in pairs)


def _named(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> dict[str, Path]:
    named: dict[str, Path] = {}
    for label, path in _labelled(context, parameter, texts):
        if not re.fullmatch(LORA_NAME, name := label or path.stem) or name in named:
            raise click.BadParameter(
                f"{name!r}: each needs its own NAME of letters, digits, '_', '-' and '.'"
            )
        named[name] = path
    return named


named_loras_option = click.option(
    "--lora",
    "loras",
    multiple=True,
    callback=_named,
    metavar="NAME=PATH",
    help="A LoRA that requests can choose by name. Repeat it for more.",
)
inversions_option = click.option(
    "--textual-inversion",
    "inversions",
    multiple=True,
    callback=_labelled,
    metavar="[WORD=]PATH",
    help="A textual inversion, for prompts to use by its word. Repeat it for more.",
)
