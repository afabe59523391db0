#!/usr/bin/env python3
"""The same as `ait-diffusion compile`."""

from ait_diffusion.cli import run
from ait_diffusion.cli.compile import command

if __name__ == "__main__":
    run(command)
