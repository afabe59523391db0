"""What users stored with a release still opens. The release's own code makes it, out of git's history."""

import json
import subprocess

import numpy as np
import pytest

from ait_diffusion import Pipeline
from tests.conftest import ROOT, cli, python
from tests.stock import distance

pytestmark = pytest.mark.slow
FIRST_RELEASE = "eafb65b"


def test_a_bundle_of_format_1_draws_the_same_picture_and_verifies(tmp_path):
    archive = subprocess.run(["git", "archive", FIRST_RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the git history")
    subprocess.run(["tar", "--extract"], input=archive.stdout, cwd=tmp_path, check=True)
    code = """
        import os, sys, numpy
        os.chdir(sys.argv[1])
        from ait_diffusion import run_pipeline
        from ait_diffusion.cli import main

        small = "--width 64 --height 64 --batch-size 1 --no-vae-encoder"
        main(f"compile --model demo --out bundle --device cpu {small}".split(), standalone_mode=False)
        numpy.save("drawn.npy", run_pipeline("a red circle on blue", bundle="bundle", seed=1))
    """
    python(code, tmp_path, env={"PYTHONPATH": str(tmp_path)})
    with Pipeline.load(tmp_path / "bundle") as pipe:
        assert pipe.bundle.manifest.format_version == 1
        drawn = pipe("a red circle on blue", seed=1).images[0]
    assert distance(drawn, np.load(tmp_path / "drawn.npy")) == 0
    assert len(json.loads(cli("verify", "--bundle", tmp_path / "bundle", "--json").stdout)["picture"]) == 3
