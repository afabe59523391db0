import os
import subprocess
import sys

import pytest
import torch

from tests.support.stand_in_gpu.library import build_library, environment


@pytest.fixture(scope="package")
def stand_in(tmp_path_factory):
    """The environment of a process whose GPU is a stand-in of the given capability."""
    if not torch.version.cuda:
        pytest.skip("needs a CUDA build of torch: run `make test-torch`")
    library, home = build_library(tmp_path_factory.mktemp("stand-in")), tmp_path_factory.mktemp("home")
    return lambda capability: environment(library, capability) | {"AIT_DIFFUSION_HOME": str(home)}


@pytest.fixture(scope="package")
def scenario(stand_in):
    """Runs a function of scenarios.py in such a process."""

    def run(name, capability, *args):
        command = [sys.executable, "-m", "tests.compile.backends.inductor.scenarios", name, *map(str, args)]
        done = subprocess.run(command, env=os.environ | stand_in(capability), capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr

    return run
