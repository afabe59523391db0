"""`ait-diffusion verify`."""

import json

import click

from ait_diffusion.cli.common import bundle_option, device_option, json_option
from ait_diffusion.runtime.bundle.bundle import Bundle


@click.command("verify")
@bundle_option
@device_option
@click.option("--model", help="The checkpoint to compare with.  [default: the one it was built from]")
@json_option
def command(bundle: str | None, device: str | None, model: str | None, as_json: bool) -> None:
    """Check a bundle's files, then its modules and a few pictures against diffusers' on this host."""
    opened = Bundle.find(bundle)
    opened.check_hashes()

    from ait_diffusion.compile.verify.modules import verify_bundle

    results = verify_bundle(opened, device, model)
    if as_json:
        click.echo(
            json.dumps({name: [r.model_dump() for r in rows] for name, rows in results.items()}, indent=2)
        )
        return
    for name, rows in results.items():
        for row in rows:
            click.echo(f"ok  {name:11} error {row.error:.1e}, bound {row.bound:.1e}, at {row.where}")
