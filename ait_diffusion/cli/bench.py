"""`ait-diffusion bench`."""

import json
import tempfile
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from ait_diffusion.bench.cases import PEERS, Case
from ait_diffusion.cli.common import device_option, json_option
from ait_diffusion.runtime.bundle import Bundle
from ait_diffusion.runtime.errors import AitDiffusionError
from ait_diffusion.runtime.paths import find_bundle

HEADINGS = ("CLIP ms", "step ms", "VAE ms", "call ms", "first s", "memory GB", "difference")


def _seeded_bundle(layout: str, folder: Path, device: str | None) -> Bundle:
    from ait_diffusion.compile.build import build
    from ait_diffusion.compile.layouts import write_seeded
    from ait_diffusion.compile.progress import Progress
    from ait_diffusion.compile.settings import Settings

    with Progress() as progress:
        return build(
            Settings(str(write_seeded(layout, folder / layout)), folder / "bundle", device=device), progress
        )


def _print_rows(rows: Iterable[Any]) -> None:
    case = None
    for row in rows:
        if case != (case := row.case):
            click.echo(f"\n{case:44}" + "".join(f"{heading:>11}" for heading in HEADINGS))
        _, name, *numbers = asdict(row).values()
        click.echo(f"  {name:42}" + "".join(f"{number:11.2f}" for number in numbers))


def _print_profile(lines: Iterable[Any]) -> None:
    click.echo(f"\n{'':77}{'launches':>9}{'time us':>9}{'floor us':>9}")
    for line in lines:
        floor = "" if line.floor_us is None else f"{line.floor_us:.0f}"
        click.echo(f"{line.module:5} {line.kernel:71}{line.launches:9.0f}{line.time_us:9.0f}{floor:>9}")


def _bench_server(
    url: str, cases: tuple[str, ...], count: int, concurrency: int, key: str | None, as_json: bool
) -> None:
    """Send the cases in turn, each request with its own seed. A case with no size gets the model's own."""
    from ait_diffusion.handlers.load import measure_server

    kinds = [Case.parse(text, 0, 0).options for text in cases]
    kinds = [kind | {side: kind[side] or None for side in ("width", "height")} for kind in kinds]
    requests = [kinds[seed % len(kinds)] | {"seed": seed} for seed in range(count)]
    report = measure_server(url, requests, concurrency=concurrency, key=key)
    if as_json:
        click.echo(json.dumps(report, indent=1))
    elif report["p50_ms"]:
        line = "{images_per_second:.2f} images/s, p50 {p50_ms:.0f} ms, p99 {p99_ms:.0f} ms"
        click.echo(f"{count} requests at concurrency {concurrency}: {line.format(**report)}")
    if failed := count - report["statuses"].get(200, 0):
        raise AitDiffusionError(f"{failed} of {count} requests failed", cause=report["first_error"])


@click.command("bench")
@click.option("--bundle", "names", multiple=True, help="A bundle to time; repeat it for several.")
@click.option("--model", help="The checkpoint for the peers.  [default: the first bundle's]")
@click.option(
    "--seeded", metavar="LAYOUT", help="Build and time a layout, such as sd-v1-5, on seeded weights."
)
@device_option
@click.option(
    "--peer", "peers", multiple=True, default=PEERS[:2], show_default=True,
    type=click.Choice([*PEERS, "none"]),
    help="diffusers as it is, or under torch.compile with CUDA graphs; repeat it for several.",
)  # fmt: skip
@click.option(
    "--case", "cases", multiple=True, default=[""], help="Such as 512x768,images=3,steps=4,guidance=1."
)
@click.option(
    "--rounds", type=click.IntRange(1, 15), default=3, show_default=True, help="Timings per median."
)
@click.option("--profile", is_flag=True, help="Time each kernel beside its floor, instead.")
@click.option("--server", metavar="URL", help="Load a running server's /predictions/NAME, instead.")
@click.option(
    "--concurrency", type=click.IntRange(1, 1024), default=8, show_default=True, help="With --server."
)
@click.option("--requests", type=click.IntRange(1), default=100, show_default=True, help="With --server.")
@click.option("--key", envvar="AIT_DIFFUSION_API_KEY", show_envvar=True, help="The server's key.")
@json_option
def command(
    names: tuple[str, ...],
    model: str | None,
    seeded: str | None,
    device: str | None,
    peers: tuple[str, ...],
    cases: tuple[str, ...],
    rounds: int,
    profile: bool,
    server: str | None,
    concurrency: int,
    requests: int,
    key: str | None,
    as_json: bool,
) -> None:
    """Time each module and the whole call, beside diffusers."""
    for text in cases:
        Case.parse(text, 0, 0)
    if server:
        if names or model or seeded or device or profile:
            raise click.UsageError("--server takes no --bundle, --model, --seeded, --device or --profile")
        return _bench_server(server, cases, requests, concurrency, key, as_json)
    if seeded:
        folder = click.get_current_context().with_resource(tempfile.TemporaryDirectory())
        bundles = [_seeded_bundle(seeded, Path(folder), device)]
    else:
        bundles = [Bundle.open(find_bundle(name)) for name in names or [""]]
    manifest, where = bundles[0].manifest, bundles[0].check_host(device)
    parsed = [Case.parse(text, manifest.width.native, manifest.height.native) for text in cases]
    for bundle in bundles:
        for case in parsed:
            bundle.check_size(case.width, case.height)

    from ait_diffusion.bench.compare import compare, describe_machine
    from ait_diffusion.bench.profile import profile_bundle
    from ait_diffusion.compile.stock import checkpoint_of

    peers = tuple(peer for peer in peers if peer != "none")
    checkpoint = (
        checkpoint_of(manifest, model, safety_checker=manifest.safety_checker) if peers or profile else None
    )
    machine = describe_machine(where)
    rows: Iterable[Any] = compare(bundles, checkpoint, peers, parsed, where, rounds)
    if profile and checkpoint:
        rows = profile_bundle(bundles[0], checkpoint, where)
    if as_json:
        click.echo(json.dumps({"machine": machine, "rows": [asdict(row) for row in rows]}, indent=1))
    else:
        click.echo(", ".join(f"{name} {value}" for name, value in machine.items()))
        (_print_profile if profile else _print_rows)(rows)
