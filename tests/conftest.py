"""Real checkpoints and real bundles, built once per run. Modules are cached between runs."""

import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

from ait_diffusion.compile.layouts import write_seeded

ROOT = Path(__file__).parent.parent
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ.pop("AIT_DIFFUSION_BUNDLE", None)
os.environ["AIT_DIFFUSION_HOME"] = os.environ.get("AIT_DIFFUSION_TEST_HOME") or str(ROOT / "build/test-home")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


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


@pytest.fixture(scope="session")
def narrow_checkpoint(tmp_path_factory):
    """SD 1.5's layout at a few MB, with seeded weights."""
    return write_seeded("sd-v1-5", tmp_path_factory.mktemp("checkpoints") / "narrow", narrow=True)


@pytest.fixture(scope="session")
def narrow_bundle(narrow_checkpoint, tmp_path_factory):
    return build(narrow_checkpoint, tmp_path_factory.mktemp("bundles") / "narrow")


@pytest.fixture(scope="session")
def demo_bundle(tmp_path_factory):
    return build("demo", tmp_path_factory.mktemp("bundles") / "demo")


@pytest.fixture
def bundle_copy(narrow_bundle, tmp_path):
    """A bundle that a test may damage."""
    return Path(shutil.copytree(narrow_bundle, tmp_path / "bundle"))
