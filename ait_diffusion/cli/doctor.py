"""`ait-diffusion doctor`."""

import dataclasses
import json

import click


@click.command("doctor")
@click.option("--device", help="cpu, cuda or cuda:N.  [default: cuda if this machine has an NVIDIA GPU]")
@click.option("--json", "as_json", is_flag=True, help="Print the checks as JSON.")
def command(device: str | None, as_json: bool) -> None:
    """Check that this machine can build: compiler, toolkit, driver, GPU, memory and disk."""
    from ait_diffusion.compile.preflight import has_gpu, run_checks
    from ait_diffusion.runtime import paths

    # Asking the driver rather than torch shows why a GPU that is present cannot be used.
    device = device or ("cuda" if has_gpu() else "cpu")
    checks = run_checks(device, disk={paths.home(): 0})
    ok = all(check.ok for check in checks)
    if as_json:
        report = {"device": device, "ok": ok, "checks": [dataclasses.asdict(check) for check in checks]}
        click.echo(json.dumps(report, indent=2))
    else:
        click.echo(f"Checks for a build on {device}:")
        for check in checks:
            click.echo(f"{'ok' if check.ok else 'FAIL':<6}{check.name:<16}{check.detail}")
            if not check.ok:
                click.echo(f"{'':<22}fix: {check.fix}")
    if not ok:
        raise SystemExit(1)
