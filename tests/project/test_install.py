"""Installed outside the checkout, from a wheel or a git URL, the package runs the main job."""

import os
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from PIL import Image

from ait_diffusion import Pipeline
from tests.support.commands import ROOT
from tests.support.reference import distance

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout"),
]
# The dependencies and setuptools are this environment's, so nothing is downloaded.
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]


def run(*command, cwd):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "GIT_"))}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as it is now, committed to a new repository."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split(
        "\0"
    ):
        if name and os.path.lexists(ROOT / name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    settings = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for step in (["init"], ["add", "--all"], ["commit", "--message", "Test"]):
        run("git", *settings, *step, cwd=folder)
    return folder


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_compiles_generates_and_packages(source, repository, demo_bundle, tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    tools = tmp_path / "env/bin"
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": tools.parent}))
    # A listed folder's own .pth files are not read, so an editable install of the checkout stays unseen.
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    requirement = f"git+{repository.as_uri()}"
    if source == "wheel":  # By way of the sdist, as a release is built.
        make_sdist = "import sys, setuptools.build_meta as backend; backend.build_sdist(sys.argv[1])"
        run(sys.executable, "-c", make_sdist, tmp_path, cwd=repository)
        run(tools / "python", "-m", "pip", "wheel", *OFFLINE, *tmp_path.glob("*.tar.gz"), cwd=tmp_path)
        (requirement,) = tmp_path.glob("*.whl")
    run(tools / "python", "-m", "pip", "install", *OFFLINE, "--ignore-installed", requirement, cwd=tmp_path)
    assert [path.name for path in packages.iterdir() if not path.suffix] == ["ait_diffusion"]

    run(tools / "compile.py", "--model", "demo", "--device", "cpu", "--out", "bundle", cwd=tmp_path)
    code = """import ait_diffusion as ait; print(ait.__file__)
ait.run_pipeline("a red circle on blue", bundle="bundle", seed=1, num_inference_steps=5).save("a.png")"""
    assert run(tools / "python", "-c", code, cwd=tmp_path).startswith(str(packages))
    with Pipeline.load(demo_bundle) as pipe:
        expected = pipe("a red circle on blue", seed=1, num_inference_steps=5).images[0]
    assert distance(Image.open(tmp_path / "a.png"), expected) < 0.05
    run(tools / "ait-diffusion", "package", "--bundle", "bundle", "--output", "demo.mar", cwd=tmp_path)
    assert (tmp_path / "demo.mar").stat().st_size > (tmp_path / "bundle/unet.safetensors").stat().st_size / 2
