"""The product, run as a user runs it."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]


def cli(*args, env=None, cwd=None):
    """Run `ait-diffusion` as a user does."""
    command = [sys.executable, "-m", "ait_diffusion", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}), cwd=cwd)


def python(code, *args, env=None):
    """Run `code` in a new process, which must succeed, and return what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}), timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build(model, out, *args, device="cpu", backend="inductor"):
    done = cli("compile", "--model", model, "--out", out, "--device", device, "--backend", backend, *args)
    assert done.returncode == 0, done.stderr
    return out
