"""`ait-diffusion serve`."""

import shlex
import signal
import time
from contextlib import suppress
from pathlib import Path

import click

from ait_diffusion.cli.common import bundle_option


@click.command("serve")
@bundle_option
@click.option("--mar", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="A packaged model.")
@click.option("--server", type=click.Choice(["torchserve", "ray"]), default="torchserve", show_default=True)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8080,
    show_default=True,
    help="The next two are used as well; 0 takes any that are free.",
)
@click.option("--name", help="The model's name in the URL.  [default: the archive's, or sd]")
@click.option("--replicas", type=click.IntRange(1), help="With Ray.  [default: one per GPU]")
@click.option("--no-auth", is_flag=True, help="Answer any program on this machine, without a key.")
def command(
    bundle: str | None,
    mar: Path | None,
    server: str,
    port: int,
    name: str | None,
    replicas: int | None,
    no_auth: bool,
) -> None:
    """Serve a model over HTTP on loopback, until Ctrl-C."""
    if mar and (bundle or server == "ray"):
        raise click.UsageError("--mar goes with neither --bundle nor --server ray")
    if replicas and server != "ray":
        raise click.UsageError("--replicas needs --server ray; TorchServe starts one worker per GPU")

    from ait_diffusion.handlers.ray_serve.launch import RayServe
    from ait_diffusion.handlers.torchserve.launch import TorchServe
    from ait_diffusion.runtime.bundle.bundle import Bundle

    launcher: TorchServe | RayServe
    if server == "ray":
        launcher = RayServe(Bundle.find(bundle), name, port, not no_auth, replicas)
    else:
        launcher = TorchServe(mar or Bundle.find(bundle), name, port, not no_auth)

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    click.echo(f"Starting {launcher.name}...", err=True)
    with suppress(KeyboardInterrupt), launcher:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # again, because Ray replaces it
        key = ["-H", f"Authorization: Bearer {launcher.key()}"] if launcher.key() else []
        body = ["-H", "Content-Type: application/json", "-d", '{"prompt": "a red circle on blue"}']
        curl = ["curl", "--fail-with-body", *key, *body, "-o", "image.png", launcher.url]
        click.echo(f"Ready. Ctrl-C stops it.\nlog:     {launcher.log}\nmetrics: {launcher.metrics_url}")
        click.echo(shlex.join(curl))
        while True:
            time.sleep(0.5)
            launcher.check()
    click.echo("Stopped.", err=True)
