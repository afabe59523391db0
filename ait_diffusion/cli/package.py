"""`ait-diffusion package`."""

import shlex
from pathlib import Path

import click

from ait_diffusion.cli.common import bundle_option, named_loras_option

LOOPBACK_ONLY = "--http-address 127.0.0.1 --grpc-address 127.0.0.1 --metrics-address 127.0.0.1"


@click.command("package")
@bundle_option
@click.option(
    "--format", "server", type=click.Choice(["torchserve", "triton"]), default="torchserve", show_default=True
)
@click.option(
    "--output", required=True, type=click.Path(path_type=Path), help="FILE.mar, or Triton's model repository."
)
@click.option("--name", help="The model's name in the server.  [default: FILE, or sd]")
@named_loras_option
def command(bundle: str | None, server: str, output: Path, name: str | None, loras: dict[str, Path]) -> None:
    """Write a bundle and the code that runs it as a TorchServe archive or a Triton model repository."""
    from ait_diffusion.handlers.packaging import with_loras
    from ait_diffusion.handlers.torchserve import archive
    from ait_diffusion.handlers.triton_server import repository
    from ait_diffusion.runtime.bundle.bundle import Bundle
    from ait_diffusion.runtime.errors import AitDiffusionError

    opened = click.get_current_context().with_resource(with_loras(Bundle.find(bundle), loras))
    try:
        if server == "triton":
            models = repository.package(opened, output, name or "sd")
            click.echo(f"Wrote the models {' and '.join(models)} to {output}. To serve them:")
            click.echo(
                f"  tritonserver --model-repository {shlex.quote(str(output.resolve()))} {LOOPBACK_ONLY}"
            )
        else:
            config = archive.package(opened, output, name)
            click.echo(f"Wrote {output}; its server configuration is {config}. To serve it, in that folder:")
            click.echo(f"  pip install -r {config.stem}.requirements.txt")
            click.echo(f"  torchserve --start --ncs --ts-config {config.name}")
    except OSError as error:
        raise AitDiffusionError(f"cannot write {output}", cause=str(error)) from None
