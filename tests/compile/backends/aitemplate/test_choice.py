"""Which back end a build takes, and what the user hears when AITemplate cannot be used."""

import json
import os

import pytest

from ait_diffusion.compile.backends.aitemplate import install
from ait_diffusion.compile.orchestration.preflight import run_checks
from ait_diffusion.compile.settings import Settings, choose_backend
from ait_diffusion.runtime.errors import BuildError
from tests.support.commands import cli


@pytest.mark.parametrize(
    ("installed", "device", "options", "backend", "reason"),
    [
        (True, "cuda", {}, "aitemplate", "installed"),
        (False, "cuda", {}, "inductor", "not installed"),
        (True, "cpu", {}, "inductor", "CPU"),
        (False, "cpu", {"arch": "sm_80"}, "aitemplate", "without the GPU"),
        (False, "cuda", {"backend": "aitemplate"}, "aitemplate", ""),
        (True, "cuda", {"backend": "inductor"}, "inductor", ""),
    ],
)
def test_auto_says_why_and_a_named_back_end_stays(monkeypatch, installed, device, options, backend, reason):
    monkeypatch.setattr(install, "find", lambda: installed)
    chosen, why = choose_backend(Settings("demo", **options), device)
    assert chosen == backend and reason in why


@pytest.mark.parametrize(
    "options",
    [{"backend": "aitemplate"}, {"arch": "sm_80", "backend": "inductor"}, {"arch": "sm_80", "device": "cpu"}],
)
def test_impossible_requests_point_at_arch(options):
    with pytest.raises(BuildError, match="--arch"):
        choose_backend(Settings("demo", **options), "cpu")


def failures():
    return {check.name: check for check in run_checks("cpu", backend="aitemplate") if not check.ok}


def test_absent_tools_are_all_reported(monkeypatch):
    monkeypatch.setattr(install, "package", lambda: None)
    monkeypatch.setattr(install, "placeholder", lambda: None)
    monkeypatch.setattr(install, "nvcc", lambda: "/absent/nvcc")
    failed = failures()
    assert "github.com/facebookincubator/AITemplate" in failed["AITemplate"].fix
    assert "CUDA toolkit" in failed["nvcc"].fix


def test_a_checkout_without_its_submodules(monkeypatch, tmp_path):
    (package := tmp_path / "python/aitemplate").joinpath("compiler").mkdir(parents=True)
    (package / "compiler/compiler.py").touch()
    monkeypatch.setattr(install, "package", lambda: package)
    monkeypatch.setattr(install, "versions", install.versions.__wrapped__)
    assert "git submodule update" in failures()["CUTLASS"].fix


def test_the_placeholder_from_pypi_is_recognised(tmp_path):
    (tmp_path / "aitemplate").mkdir()
    (tmp_path / "aitemplate/__init__.py").touch()
    env = {"PYTHONPATH": f"{tmp_path}{os.pathsep}{os.environ['PYTHONPATH']}"}
    report = json.loads(cli("doctor", "--device", "cpu", "--json", env=env).stdout)
    assert report["ok"] and "placeholder" in report["note"]
    done = cli("compile", "--model", "demo", "--arch", "sm_80", "--out", tmp_path / "out", env=env)
    assert (
        done.returncode == 1 and "pip uninstall aitemplate" in done.stderr and "Traceback" not in done.stderr
    )
