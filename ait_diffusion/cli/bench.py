"""`ait-diffusion bench`."""

import json
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import asdict
from importlib.metadata import version
from importlib.util import find_spec
from itertools import tee
from pathlib import Path
from typing import Any

import click

from ait_diffusion.bench.cases import PEERS, BenchCase
from ait_diffusion.cli import bench_tables
from ait_diffusion.cli.common import device_option, json_option
from ait_diffusion.runtime.bundle.bundle import Bundle
from ait_diffusion.runtime.errors import AitDiffusionError


def _seeded_bundle(architecture: str, folder: Path, device: str | None) -> Bundle:
    from ait_diffusion.compile.build import build
    from ait_diffusion.compile.checkpoint.seeded import write_seeded
    from ait_diffusion.compile.orchestration.progress import Progress
    from ait_diffusion.compile.settings import Settings

    with Progress() as progress:
        return build(
            Settings(
                str(write_seeded(architecture, folder / architecture)), folder / "bundle", device=device
            ),
            progress,
        )


def _load_server(
    url: str, cases: list[BenchCase], count: int, concurrency: int, key: str | None, as_json: bool
) -> None:
    """Send the cases round-robin, each request with its own seed. A case with no size gets the model's."""
    from ait_diffusion.bench import load

    bodies = []
    for case in cases:
        options = case.options | {"width": case.width or None, "height": case.height or None}
        if case.task != "txt2img":
            if not case.width:
                raise click.UsageError(f"with --server URL, a case with {case.task} needs a size")
            from ait_diffusion.compile.example_inputs import task_images

            options |= task_images(case.task, case.width, case.height)
        bodies.append(load.as_json(options))
    requests = [bodies[seed % len(bodies)] | {"seed": seed} for seed in range(count)]
    report = load.measure_server(url, requests, concurrency=concurrency, key=key)
    if as_json:
        click.echo(json.dumps(report, indent=1))
    elif report["p50_ms"]:
        line = "{images_per_second:.2f} images/s, p50 {p50_ms:.0f} ms, p99 {p99_ms:.0f} ms"
        click.echo(f"{count} requests at concurrency {concurrency}: {line.format(**report)}")
    load.raise_failures(report)


def _count_ops(model: str | None, name: str | None, as_json: bool) -> None:
    from ait_diffusion.bench.op_counts import count_ops
    from ait_diffusion.compile.checkpoint.resolve import resolve
    from ait_diffusion.compile.verify.reference import checkpoint_of

    checkpoint = resolve(model, safety_checker=False) if model else checkpoint_of(Bundle.find(name).manifest)
    if as_json:
        click.echo(json.dumps({"rows": list(map(asdict, count_ops(checkpoint)))}, indent=1))
    else:
        bench_tables.print_op_counts(count_ops(checkpoint))


def _show(
    rows: Iterable[Any], machine: dict[str, str], table: Callable[..., None], as_json: bool
) -> list[Any]:
    rows, kept = tee(rows)
    if as_json:
        click.echo(json.dumps({"machine": machine, "rows": list(map(asdict, rows))}, indent=1))
    else:
        click.echo(", ".join(f"{name} {value}" for name, value in machine.items()))
        table(rows)
    return list(kept)


def _require(package: str, use: str, fix: str) -> None:
    if not find_spec(package):
        raise AitDiffusionError(f"{use} needs {package}", fix=fix)


@click.command("bench")
@click.option("--bundle", "names", multiple=True, help="A bundle to time; repeat it for several.")
@click.option("--model", help="The checkpoint for the peers, or for --count.  [default: the first bundle's]")
@click.option("--seeded", metavar="NAME", help="Build and time a model, such as sd-v1-5, on seeded weights.")
@device_option
@click.option(
    "--peer", "peers", multiple=True, default=PEERS[:2], show_default=True,
    type=click.Choice([*PEERS, "none"]),
    help="diffusers as it is, under torch.compile with CUDA graphs, or on OpenVINO; repeat it for several.",
)  # fmt: skip
@click.option(
    "--case", "cases", multiple=True, default=[""],
    help="Such as 512x768,images=3,steps=4,guidance=1. Also img2img or inpaint, chunks=3 and lora=32.",
)  # fmt: skip
@click.option(
    "--rounds", type=click.IntRange(1, 15), default=3, show_default=True, help="Timings per median."
)
@click.option("--profile", is_flag=True, help="Time each kernel beside its floor, instead.")
@click.option(
    "--count", is_flag=True, help="Count ops, FLOP and bytes before and after the rewrites, instead."
)
@click.option(
    "--plot", type=click.Path(dir_okay=False, path_type=Path), help="Also draw the first case's bars."
)
@click.option(
    "--server", metavar="URL|torchserve|http",
    help="Load a server's /predictions/NAME, or time the bundle in that server beside the API, instead.",
)  # fmt: skip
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
    count: bool,
    plot: Path | None,
    server: str | None,
    concurrency: int,
    requests: int,
    key: str | None,
    as_json: bool,
) -> None:
    """Time each module and the whole call, beside diffusers."""
    sizeless = [BenchCase.parse(text, 0, 0) for text in cases]
    has_lora = any(case.lora for case in sizeless)
    peers = () if server or profile else tuple(peer for peer in peers if peer != "none")
    if sum(map(bool, (server, profile, count, plot))) > 1:
        raise click.UsageError("give only one of --server, --profile, --count and --plot")
    if server and has_lora:
        raise click.UsageError("--server takes no case with a LoRA")
    if count:
        if seeded:
            raise click.UsageError("--count takes --model or --bundle, not --seeded")
        return _count_ops(model, names[0] if names else None, as_json)
    if server and server not in ("torchserve", "http"):
        if names or model or seeded or device:
            raise click.UsageError("--server URL takes no --bundle, --model, --seeded or --device")
        return _load_server(server, sizeless, requests, concurrency, key, as_json)
    if plot:
        _require("matplotlib", "--plot", "pip install '.[plots]' in the ait-diffusion checkout")
    if "openvino" in peers:
        _require("openvino", "--peer openvino", "pip install '.[openvino]' in the ait-diffusion checkout")
    if has_lora and peers:
        _require("peft", "a LoRA in diffusers", "pip install peft, or add --peer none")

    if seeded:
        folder = click.get_current_context().with_resource(tempfile.TemporaryDirectory())
        bundles = [_seeded_bundle(seeded, Path(folder), device)]
    else:
        bundles = [Bundle.find(name) for name in names or [""]]
    manifest, where = bundles[0].manifest, bundles[0].check_host(device)
    if "openvino" in peers and manifest.dtype != "float32":
        raise click.UsageError("--peer openvino is for a bundle that was built for a CPU, in float32")
    parsed = [BenchCase.parse(text, manifest.width.native, manifest.height.native) for text in cases]
    for bundle in bundles:
        for case in parsed:
            bundle.check_size(case.width, case.height)

    from ait_diffusion.bench.compare import compare, describe_machine
    from ait_diffusion.compile.verify.reference import checkpoint_of

    machine = describe_machine(where) | ({"openvino": version("openvino")} if "openvino" in peers else {})
    if server:
        from ait_diffusion.bench.server import compare_with_server

        served = compare_with_server(server, bundles[0], parsed, where, rounds, requests, concurrency)
        _show(served, machine, bench_tables.print_server, as_json)
    elif profile:
        from ait_diffusion.bench.profile import profile_bundle

        lines = profile_bundle(bundles[0], checkpoint_of(manifest, model), where)
        _show(lines, machine, bench_tables.print_profile, as_json)
    else:
        checkpoint = checkpoint_of(manifest, model, safety_checker=manifest.safety_checker) if peers else None
        measured = compare(bundles, checkpoint, peers, parsed, where, rounds)
        rows = _show(measured, machine, bench_tables.print_comparison, as_json)
        if plot:
            from ait_diffusion.bench.plot import plot as plot_rows

            plot_rows(rows, machine, plot)
