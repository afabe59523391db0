"""`ait-diffusion compile`, also installed as `compile.py`."""

import re
import shlex
import shutil
import signal
import sys
from pathlib import Path
from typing import Any

import click

from ait_diffusion.cli.common import inversions_option, named_loras_option
from ait_diffusion.runtime.options import MAX_IMAGES, MAX_SIDE


def _span(_: click.Context, __: click.Parameter, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"\s*(\d{1,9})\s*(?::\s*(\d{1,9})\s*)?", text)
    if not match or not 0 < int(match[1]) <= int(match[2] or match[1]) <= MAX_SIDE:
        raise click.BadParameter(
            f"{text[:40]!r} is not a size like 512, or a rising range like 256:1024, up to {MAX_SIDE}"
        )
    return int(match[1]), int(match[2] or match[1])


def _program() -> list[str]:
    """How the user's shell can start this installation, whose environment may not be activated."""
    if shutil.which("ait-diffusion") == str(Path(sys.executable).with_name("ait-diffusion")):
        return ["ait-diffusion"]
    return [sys.executable, "-m", "ait_diffusion"]


@click.command("compile")
@click.option(
    "--model", required=True, help="sd-v1-5, sd-v2-1, sdxl, demo, a hub id, a diffusers folder or a file."
)
@click.option("--vae", help="A VAE to use in place of the model's: a hub id, a folder or a file.")
@click.option(
    "--controlnet", multiple=True, help="A ControlNet: a hub id, a folder or a file. Repeat it for more."
)
@click.option("--ip-adapter", help="An IP-Adapter's file, or OWNER/REPOSITORY/PATH on the hub.")
@click.option(
    "--image-encoder", help="Its image encoder's folder, likewise.  [default: image_encoder, beside it]"
)
@click.option(
    "--prediction-type",
    type=click.Choice(["epsilon", "v_prediction", "sample"]),
    help="What the UNet predicts.  [default: what the model states]",
)
@named_loras_option
@inversions_option
@click.option(
    "--vae-encoder/--no-vae-encoder", default=True, help="Build what image to image and inpainting need."
)
@click.option(
    "--out", type=click.Path(path_type=Path), help="The bundle's folder.  [default: under its home]"
)
@click.option(
    "--backend", type=click.Choice(["auto", "aitemplate", "inductor"]), default="auto", show_default=True
)
@click.option("--device", help="cpu, cuda or cuda:N.  [default: the first GPU, if there is one]")
@click.option(
    "--dtype",
    type=click.Choice(["float32", "float16", "bfloat16"]),
    help="The precision of weights and activations.  [default: float16 on a GPU, float32 on a CPU]",
)
@click.option("--width", callback=_span, help="512 or 256:1024.  [default: half to twice the native size]")
@click.option("--height", callback=_span, help="As --width.")
@click.option(
    "--batch-size",
    type=click.IntRange(1, MAX_IMAGES),
    default=4,
    show_default=True,
    help="Most images per step.",
)
@click.option("--revision", help="A branch, tag or commit of a hub model.")
@click.option("--token", help="A Hugging Face token.  [default: $HF_TOKEN, or the saved login]")
@click.option(
    "--safety-checker/--no-safety-checker", default=True, help="Keep the checkpoint's safety checker."
)
@click.option("--library-kernels", is_flag=True, help="Leave out our Triton kernels, and their tuning.")
@click.option("--force", is_flag=True, help="Build even if the bundle is up to date.")
@click.option("--jobs", type=click.IntRange(min=1), help="Compilers to run at once.  [default: one per core]")
@click.option(
    "--arch",
    type=click.Choice(["sm_80", "sm_86", "sm_89", "sm_90"]),
    help="Build with AITemplate for this GPU architecture, without a GPU: untuned, checked at first load.",
)
@click.option(
    "--timeout",
    type=click.IntRange(min=1),
    default=10800,
    show_default=True,
    help="Seconds that each network, and the end-to-end check, may take.",
)
def command(**options: Any) -> None:
    """Build a bundle of CLIP, UNet and VAE modules from a checkpoint."""
    from ait_diffusion.compile.build import build
    from ait_diffusion.compile.orchestration.progress import Progress
    from ait_diffusion.compile.settings import Settings

    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # Clean up, as for Ctrl-C.
    with Progress() as progress:
        bundle = build(Settings(**options), progress)
        prompt = "a red circle on blue" if bundle.manifest.source == "demo" else "a lighthouse"
        progress.say(f"try: {shlex.join([*_program(), 'generate', prompt, '--bundle', str(bundle.path)])}")
    click.echo(bundle.path)
