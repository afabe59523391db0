"""`ait-diffusion generate`."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import click
from tqdm import tqdm

from ait_diffusion.cli.common import bundle_option, device_option, inversions_option
from ait_diffusion.cli.output_files import choose_files, save
from ait_diffusion.cli.request_files import read_parameters, read_prompts
from ait_diffusion.runtime.adapters.lora_tags import lora_name
from ait_diffusion.runtime.errors import RequestError
from ait_diffusion.runtime.options import (
    FILE_OPTIONS,
    Options,
    SchedulerName,
    TimestepSpacing,
)
from ait_diffusion.runtime.parameters import model_names

if TYPE_CHECKING:
    from ait_diffusion.runtime.pipeline import Pipeline

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


class Json(click.ParamType):
    """A number, or numbers with commas between them, or any JSON."""

    name = "numbers"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            values = json.loads("[" + re.sub(r"(?<!\d)\.", "0.", value) + "]")
        except (ValueError, RecursionError):
            self.fail(f"{value[:40]!r} is not a number, or numbers with commas between them")
        is_list = len(values) != 1 or (param and param.name in ("timesteps", "sigmas"))
        return values if is_list else values[0]


def _option(field: str, kind: Any, *flags: str, **more: Any) -> Any:
    info = Options.model_fields[field]
    default = "" if info.default is None else f"  [default: {info.default}]"
    return click.option(
        *flags or [f"--{field.replace('_', '-')}"],
        field,
        type=kind,
        help=f"{info.description}{default}",
        **more,
    )


def _loras(texts: tuple[str, ...], stored: dict[str, float]) -> tuple[dict[str, float], dict[str, Path]]:
    """Each LoRA's scale, and the file of each that is not the bundle's own, by name."""
    scales: dict[str, float] = {}
    files = {}
    for text in texts:
        source, scale = re.fullmatch(r"(?s)(.*?)(?::([-+]?(?:\d+\.?\d*|\.\d+)))?", text).groups()  # type: ignore[union-attr]
        name, path = source, Path(source).expanduser()
        if path.exists() or "/" in source or path.suffix in (".safetensors", ".bin", ".pt"):
            name = lora_name(path.absolute().stem)
            while name in scales:
                name += "_"
            files[name] = path
        scales[name] = float(scale or stored.get(name, 1))
    return stored | scales, files


@contextmanager
def _at(where: str) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        error.what = f"{where}: {error.what}" if where else error.what
        raise


def _parse(lines: dict[str, dict[str, Any]], given: dict[str, Any]) -> dict[str, Options]:
    """A line's own options come first. As in the API, image i of the whole run uses `--seed` + i."""
    requests, count = {}, 0
    for where, values in lines.items():
        seed = {"seed": given["seed"] + count} if count and type(given.get("seed")) is int else {}
        with _at(where):
            requests[where] = Options.parse(given | seed | values)
        count += requests[where].num_images_per_prompt
    return requests


def _generate(pipe: "Pipeline", requests: dict[str, Options], files: list[Path], overwrite: bool) -> None:
    steps = 0
    notes: dict[str, None] = {}
    for where, options in requests.items():  # A bad last line is found before the first is generated.
        with _at(where):
            checked = pipe.start(options)
        steps += sum(job.steps for job in checked)
        notes |= dict.fromkeys(checked[0].warnings)
    for note in notes:
        click.echo(f"warning: {note}", err=True)
    jobs = (job for options in requests.values() for job in pipe.start(options))
    for result, path in zip(pipe.generate(jobs, steps), files, strict=True):
        saved = save(result.image, path, overwrite)
        with tqdm.external_write_mode():
            if result.warning:
                click.echo(f"warning: {result.warning}", err=True)
            click.echo(f"seed {result.seed}: ", nl=False, err=True)
            click.echo(saved)


@click.command("generate")
@click.argument("prompt", required=False)
@click.option(
    "--prompts", type=FILE, help="A prompt or a JSON object of options on each line, or a JSON array."
)
@click.option("--like", type=FILE, help="A PNG drawn before, whose parameters become the defaults.")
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
@_option("guidance_rescale", float)
@_option("num_images_per_prompt", int, "--images")
@_option("scheduler", click.Choice(get_args(SchedulerName)))
@_option("timestep_spacing", click.Choice(get_args(TimestepSpacing)))
@_option("rescale_betas_zero_snr", bool, is_flag=True, default=None)
@_option("eta", float)
@_option("timesteps", Json())
@_option("sigmas", Json())
@_option("denoising_start", float)
@_option("denoising_end", float)
@_option("latents", FILE)
@_option("clip_skip", int)
@click.option(
    "--lora", multiple=True, metavar="LORA[:SCALE]", help="A LoRA's file, or its name in the bundle."
)
@inversions_option
@_option("image", FILE)
@_option("strength", float)
@_option("mask_image", FILE)
@_option("padding_mask_crop", int)
@_option("masked_image_latents", FILE)
@_option(
    "control_image", click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path), multiple=True
)
@_option("controlnet_conditioning_scale", Json())
@_option("control_guidance_start", Json())
@_option("control_guidance_end", Json())
@_option("guess_mode", bool, is_flag=True, default=None)
@_option("ip_adapter_image", FILE)
@_option("ip_adapter_image_embeds", FILE)
@_option("ip_adapter_scale", Json())
@_option("prompt_2", str)
@_option("negative_prompt_2", str)
@_option("original_size", (int, int))
@_option("crops_coords_top_left", (int, int))
@_option("target_size", (int, int))
@_option("negative_original_size", (int, int))
@_option("negative_crops_coords_top_left", (int, int))
@_option("negative_target_size", (int, int))
@_option("prompt_embeds", FILE)
@_option("negative_prompt_embeds", FILE)
@_option("pooled_prompt_embeds", FILE)
@_option("negative_pooled_prompt_embeds", FILE)
def command(
    prompts: Path | None,
    like: Path | None,
    bundle: str | None,
    device: str | None,
    output: Path | None,
    overwrite: bool,
    lora: tuple[str, ...],
    inversions: tuple[tuple[str | None, Path], ...],
    **given: Any,
) -> None:
    """Draw PROMPT, or each line of --prompts, and print the name of each picture."""
    controls = [None if str(path) == "-" else path.read_bytes() for path in given.pop("control_image")]
    given = {k: v.read_bytes() if k in FILE_OPTIONS else v for k, v in given.items() if v is not None}
    if controls:
        given["control_image"] = controls if len(controls) > 1 else controls[0]
    has_prompt = "prompt" in given or "prompt_embeds" in given
    if (prompts and has_prompt) or not (prompts or has_prompt or like):
        raise click.UsageError("give either a PROMPT or --prompts FILE")
    stored = read_parameters(like, given) if like else None
    given = (stored.options if stored else {}) | given
    scales, lora_files = _loras(lora, given.get("loras") or {})
    given |= {"loras": scales} if scales else {}
    requests = _parse(read_prompts(prompts) if prompts else {"": {}}, given)
    files = choose_files(output, sum(each.num_images_per_prompt for each in requests.values()), overwrite)

    from ait_diffusion.runtime.pipeline import Pipeline

    with Pipeline.load(bundle, device) as pipe:
        for name, path in lora_files.items():
            pipe.load_lora(name, path)
        words = [pipe.load_textual_inversion(path, word) for word, path in inversions]
        if stored and (missing := set(stored.words) - {*words, *pipe.bundle.manifest.inversions}):
            raise RequestError(
                f"{like} was drawn with the word {min(missing)!r}", fix="add its --textual-inversion"
            )
        if stored and stored.model != model_names(pipe.bundle.manifest):
            click.echo(f"warning: {like} was drawn by another model: {stored.model}", err=True)
        _generate(pipe, requests, files, overwrite and output is not None)
