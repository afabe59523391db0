"""`ait-diffusion inspect`."""

import click

from ait_diffusion.cli.common import bundle_option, json_option
from ait_diffusion.runtime.bundle.bundle import Bundle
from ait_diffusion.runtime.bundle.manifest import Verification


def _pairs(values: dict) -> str:
    return ", ".join(f"{name} {value}" for name, value in values.items())


def _errors(results: list[Verification]) -> list[str]:
    return [f"error {each.error:.1e} (bound {each.bound:.1e}) at {each.where}" for each in results]


@click.command("inspect")
@click.argument("name", required=False)
@bundle_option
@json_option
def command(name: str | None, bundle: str | None, as_json: bool) -> None:
    """Show what a bundle holds and what it was built for. This loads none of its code.

    NAME is the bundle's name or folder, as for --bundle.
    """
    if name and bundle:
        raise click.UsageError("give NAME or --bundle, not both")
    opened = Bundle.find(name or bundle)
    manifest = opened.manifest
    if as_json:
        click.echo(manifest.model_dump_json(indent=2))
        return
    rows = {
        "bundle": f"{opened.path} ({sum(file.size for file in manifest.files.values()) / 1e6:,.0f} MB)",
        "model": manifest.source + (f" at {manifest.revision}" if manifest.revision else ""),
        "built for": f"{manifest.device_type} ({manifest.architecture}), {manifest.dtype}",
        "back end": manifest.backend,
        **({} if manifest.verified else {"state": "untuned and unverified: it is checked when first loaded"}),
        "versions": _pairs(manifest.versions),
        "sizes": f"width {manifest.width}, height {manifest.height}, {manifest.max_batch} images per step",
        "safety checker": "on" if manifest.safety_checker else "none",
    }
    for part, module in manifest.modules.items():
        inputs, outputs = ({k: v.shape for k, v in side.items()} for side in (module.inputs, module.outputs))
        lines = [module.library, f"in: {_pairs(inputs)}", f"out: {_pairs(outputs)}"]
        if module.kernels:
            lines.append(f"kernels: {_pairs(module.kernels)}")
        lines += [f"not tuned: {fallback}" for fallback in module.fallbacks]
        rows[part] = "\n".join(lines + _errors(module.verified))
    if any(module.uses_triton for module in manifest.modules.values()):
        rows["PDL"] = "on" if manifest.pdl else "off"
    if manifest.end_to_end:
        rows["picture"] = "\n".join(_errors(manifest.end_to_end))
    for label, text in rows.items():
        click.echo(f"{label:16}" + text.replace("\n", "\n" + " " * 16))
