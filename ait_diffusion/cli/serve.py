"""`ait-diffusion serve`."""

import importlib.util
import os
import re
import secrets
import shlex
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

import click

from ait_diffusion.handlers.ports import LOOPBACK
from ait_diffusion.handlers.settings import API_KEY, DRAIN_SECONDS, Settings
from ait_diffusion.runtime.errors import AitDiffusionError

if TYPE_CHECKING:
    from ait_diffusion.handlers.http.launch import Uvicorn
    from ait_diffusion.handlers.ray_serve.launch import RayServe


def _origins(_: click.Context, __: click.Parameter, origins: tuple[str, ...]) -> tuple[str, ...]:
    for origin in origins:
        if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*\sA-Z]+", origin):
            raise click.BadParameter(f"{origin!r} is not an origin, such as https://app.example.com")
    return origins


@click.command("serve")
@click.option(
    "--bundle",
    "bundles",
    multiple=True,
    metavar="[NAME=]BUNDLE",
    help="A bundle's folder or name. With http or ray, repeat it for more models.  "
    "[default: $AIT_DIFFUSION_BUNDLE, sd-v1-5 or the only one]",
)
@click.option("--mar", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="A packaged model.")
@click.option(
    "--server", type=click.Choice(["torchserve", "http", "ray"]), default="torchserve", show_default=True
)
@click.option("--host", default=LOOPBACK, show_default=True, help="0.0.0.0 accepts other machines.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8080,
    show_default=True,
    help="TorchServe uses the next two as well, and Ray the next one; 0 takes any that are free.",
)
@click.option("--name", help="A single model's name in the URL.  [default: the archive's, or sd]")
@click.option("--replicas", type=click.IntRange(1), help="With Ray.  [default: one per GPU]")
@click.option("--no-auth", is_flag=True, help="Answer anyone who can reach the port, without a key.")
@click.option(
    "--cors-origin",
    "cors_origins",
    multiple=True,
    callback=_origins,
    metavar="ORIGIN",
    help="Let this site's pages call the server. Repeat it for more.",
)
@click.option(
    "--drain-seconds",
    type=click.IntRange(0, 86400),
    default=DRAIN_SECONDS,
    show_default=True,
    help="How long open requests get to finish after SIGTERM or Ctrl-C.",
)
def command(
    bundles: tuple[str, ...],
    mar: Path | None,
    server: str,
    host: str,
    port: int,
    name: str | None,
    replicas: int | None,
    no_auth: bool,
    cors_origins: tuple[str, ...],
    drain_seconds: int,
) -> None:
    """Serve models over HTTP, with a page to try them, until Ctrl-C.

    The key is $AIT_DIFFUSION_API_KEY, or else a new one. With http or ray, SIGHUP reloads the bundles.
    """
    if mar and (bundles or server != "torchserve"):
        raise click.UsageError("--mar goes with neither --bundle nor another --server")
    if replicas and server != "ray":
        raise click.UsageError("--replicas needs --server ray; TorchServe starts one worker per GPU")
    if len(bundles) > 1 and (name or server == "torchserve"):
        raise click.UsageError(
            "several bundles need --server http or ray, and NAME=BUNDLE in place of --name"
        )
    extra, packages = ("ray", ["ray"]) if server == "ray" else ("serve", ["prometheus_client", "uvicorn"])
    for package in [*packages, "fastapi", "python_multipart"]:
        if not importlib.util.find_spec(package):
            fix = f"pip install '.[{extra}]' in the ait-diffusion checkout"
            raise AitDiffusionError(f"{package} is not installed", fix=fix)

    from ait_diffusion.handlers.http.launch import HttpServer
    from ait_diffusion.handlers.http.middleware import log_to_stderr
    from ait_diffusion.handlers.ray_serve.launch import RayServe
    from ait_diffusion.handlers.torchserve.gateway import TorchServeGateway
    from ait_diffusion.runtime.bundle.bundle import Bundle

    settings = Settings(_key(no_auth), host, port, cors_origins, drain_seconds)
    launcher: Uvicorn | RayServe
    if mar:
        launcher = TorchServeGateway(mar, name, settings)
    elif server == "torchserve":
        ((name, bundle),) = _named(bundles, name).items()
        launcher = TorchServeGateway(Bundle.find(bundle), name, settings)
    else:
        named = _named(bundles, name)
        launcher = RayServe(named, settings, replicas) if server == "ray" else HttpServer(named, settings)
    log_to_stderr()
    _run(launcher)


def _key(no_auth: bool) -> str | None:
    key = os.environ.get(API_KEY, "").strip()  # a secret's file usually ends with a newline
    if no_auth:
        if key:
            click.echo(f"warning: with --no-auth, {API_KEY} is not checked", err=True)
        return None
    if not re.fullmatch(r"[ -~]*", key):
        raise AitDiffusionError(f"{API_KEY} cannot be sent in a header", fix="use only printable ASCII")
    return key or secrets.token_urlsafe(24)


def _named(bundles: tuple[str, ...], name: str | None) -> dict[str, str]:
    """Each bundle by its model's name. One of several is named after its folder."""
    from ait_diffusion.handlers.packaging import check_name
    from ait_diffusion.runtime.bundle.bundle import Bundle
    from ait_diffusion.runtime.paths import chosen_bundle

    named: dict[str, str] = {}
    for text in bundles or [str(chosen_bundle(None) or Bundle.find().path)]:
        label, bundle = ("", text) if "=" not in text or Path(text).exists() else text.split("=", 1)
        label = check_name(name or label or (Path(bundle).name if len(bundles) > 1 else "sd"))
        if label in named:
            raise click.UsageError(f"two bundles are named {label}; give each as NAME=BUNDLE")
        named[label] = bundle
    return named


def _run(launcher: "Uvicorn | RayServe") -> None:
    hides_key = bool(os.environ.get(API_KEY, "").strip()) and not sys.stdout.isatty()  # from a log
    hangups: list[int] = []
    reload = getattr(launcher, "reload", None)
    if reload:
        signal.signal(signal.SIGHUP, lambda number, _: hangups.append(number))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    click.echo("Starting...", err=True)
    with suppress(KeyboardInterrupt), launcher:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # again, because Ray replaces it
        with suppress(KeyboardInterrupt):
            _announce(launcher, API_KEY if hides_key else None)
            while True:
                time.sleep(0.1)
                launcher.check()
                if hangups and reload:
                    hangups.clear()
                    reload()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a wrapper such as make passes on a second one
        seconds = launcher.settings.drain_seconds
        click.echo(f"Finishing open requests, for up to {seconds} s. Ctrl-C stops at once.", err=True)
    click.echo("Stopped.", err=True)


def _announce(launcher: "Uvicorn | RayServe", key_variable: str | None) -> None:
    page, curl = f"{launcher.root}/", "curl --fail-with-body"
    if (key := launcher.settings.key) and key_variable:
        page += f"#key=${key_variable}"
        curl += f' -H "Authorization: Bearer ${key_variable}"'
    elif key:
        page += f"#key={quote(key, safe='')}"
        curl += f" -H {shlex.quote(f'Authorization: Bearer {key}')}"
    body = ["-H", "Content-Type: application/json", "-d", '{"prompt": "a red circle on blue"}']
    click.echo(f"Ready. Ctrl-C stops it.\nlog:     {launcher.log or 'standard error'}")
    click.echo(
        f"metrics: {launcher.metrics_url}\n{curl} {shlex.join([*body, '-o', 'image.png', launcher.url])}"
    )
    click.echo(f"page:    {page}")
