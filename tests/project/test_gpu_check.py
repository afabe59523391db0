"""The GPU check on the CPU, so that none of a GPU's time goes on a slip in the script."""

import json
import os
import subprocess
import sys

import pytest

from ait_diffusion.runtime import paths
from tests.support.commands import ROOT

pytestmark = pytest.mark.slow


def gpu_check(folder, *args, env=None):
    command = [
        sys.executable,
        ROOT / "scripts/gpu_check.py",
        "--out",
        folder / "out",
        "--work",
        folder / "work",
    ]
    done = subprocess.run([*command, *args], capture_output=True, text=True, env=os.environ | (env or {}))
    results = json.loads((folder / "out/results.json").read_text())
    del results["finished_at_s"]
    return done, results


def test_every_stage_passes_in_a_rehearsal(demo_bundle, tmp_path):
    (tmp_path / "work/home").mkdir(parents=True)
    (tmp_path / "work/home/cache").symlink_to(paths.cache())
    done, results = gpu_check(tmp_path, "--rehearse")
    assert done.returncode == 0 and all("passed" in each for each in results.values()), (
        done.stdout + done.stderr
    )
    results = {name: result["passed"] for name, result in results.items()}
    assert list(results)[:7] == [
        "build",
        "eager",
        "compile",
        "tests",
        "aitemplate",
        "aitemplate-bench",
        "serve",
    ]
    assert len(results["build"]["picture"]) == len(results["verify"]) == 3
    for peer in ("eager", "compile", "max-autotune"):
        ours, theirs = results[peer]["rows"]
        assert theirs["contender"] == peer and theirs["difference"] < 0.1 and ours["memory_gb"] > 0
    assert [(row["module"], row["floor_us"] > 0) for row in results["profile"]] == [
        ("unet", True),
        ("vae", True),
    ]
    for stage, count in {"serve": 1, "workflows": 8, "sdxl": 2}.items():
        assert [row["difference"] < 0.1 for row in results[stage]["rows"]] == [True] * count
    assert all(row["lora_swap_ms"] > 0 for row in results["workflows"]["rows"][-2:])
    assert (tmp_path / "out/logs/demo/picture.log").exists()


def test_a_failed_build_is_not_repeated_and_earlier_results_are_kept(tmp_path):
    done, results = gpu_check(tmp_path, "--rehearse", "build", "eager", env={"CXX": "no-such-g++"})
    assert done.returncode == 1 and "build-inductor.log" in results["build"]["FAILED"]
    assert "no-such-g++" in (tmp_path / "out/build-inductor.log").read_text()
    assert results["eager"] == {"skipped": "the inductor bundle did not build"}
    _, later = gpu_check(tmp_path, "--rehearse", "verify", env={"CXX": "no-such-g++"})
    assert list(later) == ["build", "eager", "verify"]
