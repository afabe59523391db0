"""`ait-diffusion doctor`."""

import dataclasses
import json

import click


@click.command("doctor")
@click.option("--device", help="cpu, cuda or cuda:N.  [default: cuda if this machine has an NVIDIA GPU]")
@click.option(
    "--backend", type=click.Choice(["auto", "aitemplate", "inductor"]), default="auto", show_default=True
)
@click.option("--json", "as_json", is_flag=True, help="Print the checks as JSON.")
def command(device: str | None, backend: str, as_json: bool) -> None:
    """Check that this machine can build: compiler, toolkit, driver, GPU, memory and disk."""
    from ait_diffusion.compile.backends.aitemplate import install
    from ait_diffusion.compile.orchestration.preflight import has_gpu, run_checks
    from ait_diffusion.compile.settings import Settings, choose_backend
    from ait_diffusion.runtime import paths

    # Asking the driver rather than torch shows why a GPU that is present cannot be used.
    device = device or ("cuda" if has_gpu() else "cpu")
    if backend == "auto":
        backend, _ = choose_backend(Settings(model=""), device)
    checks = run_checks(device, backend=backend, disk={paths.home(): 0})
    # It stops no other back end, but whoever installed it expected AITemplate.
    note = install.placeholder() if backend != "aitemplate" else None
    ok = all(check.ok for check in checks)
    if as_json:
        report = {
            "device": device,
            "backend": backend,
            "ok": ok,
            "checks": [dataclasses.asdict(check) for check in checks],
            "note": note,
        }
        click.echo(json.dumps(report, indent=2))
    else:
        click.echo(f"Checks for a build on {device} with {backend}:")
        for check in checks:
            click.echo(f"{'ok' if check.ok else 'FAIL':<6}{check.name:<16}{check.detail}")
            if not check.ok:
                click.echo(f"{'':<22}fix: {check.fix}")
        if note:
            click.echo(f"{'note':<6}{'AITemplate':<16}{note}\n{'':<22}fix: {install.REPLACE}")
    if not ok:
        raise SystemExit(1)
