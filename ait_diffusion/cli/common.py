"""Options that several commands take."""

import click

bundle_option = click.option(
    "--bundle", help="A bundle's folder or name.  [default: $AIT_DIFFUSION_BUNDLE, sd-v1-5 or the only one]"
)
device_option = click.option(
    "--device", help="cpu, cuda or cuda:N.  [default: what the bundle was built for]"
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
