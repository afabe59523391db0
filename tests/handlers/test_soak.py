"""A short run of scripts/serve_soak.py."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.commands import ROOT
from tests.support.servers import PATIENCE

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "options", ["--server torchserve --requests 120", "--server http --requests 160 --reload"]
)
def test_mixed_load_with_a_worker_killed(bundle, tmp_path, options):
    command = [
        sys.executable,
        ROOT / "scripts/serve_soak.py",
        "--bundle",
        bundle.path,
        "--kill",
        *options.split(),
    ]
    environment = {**os.environ, "AIT_DIFFUSION_HOME": str(tmp_path)}
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, timeout=2 * PATIENCE)
    report = json.loads(done.stdout)
    assert report["wrong"] == []
    assert 0 < report["lost_with_the_worker"] <= report["concurrency"]
    assert done.returncode == 0
