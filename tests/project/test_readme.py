"""What a new user types first works as typed, and tells them when they have been given the toy model."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from ait_diffusion.runtime import paths
from scripts.score_demo import recognise
from tests.support.commands import ROOT, cli, python

README = (ROOT / "README.md").read_text()
NOTICE = "a toy that draws only shapes"


@pytest.fixture
def home(demo_bundle, tmp_path):
    """A home folder as `make run` leaves it."""
    (tmp_path / "home/bundles").mkdir(parents=True)
    (tmp_path / "home/bundles/demo").symlink_to(demo_bundle)
    (tmp_path / "home/cache").symlink_to(paths.cache())
    return {"AIT_DIFFUSION_HOME": str(tmp_path / "home")}


def shell(command, env, cwd):
    """With no environment activated."""
    env = os.environ | env | {"PATH": os.defpath}
    done = subprocess.run(["bash", "-ec", command], env=env, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_the_examples_give_what_their_prompts_say(home, tmp_path):
    if not (activate := Path(sys.executable).with_name("activate")).exists():
        pytest.skip("needs a virtual environment")
    (tmp_path / ".venv").symlink_to(activate.parents[1])
    (tmp_path / "example.py").write_text(re.search(r"(?s)```python\n(.*?)```", README)[1])
    lines = re.search(r"(?s)```sh\n(.*?)```", README)[1].splitlines()
    typed = [line for line in lines if not line.startswith(("make ", "ait-diffusion serve"))]
    shell("\n".join([*typed, "python example.py"]), home, tmp_path)
    asked = re.findall(r'"a (\w+) (\w+) on (\w+)"', "".join(typed) + (tmp_path / "example.py").read_text())
    assert len(asked) == 2
    assert {recognise(Image.open(path)) for path in tmp_path.glob("*.png")} == set(asked)


@pytest.mark.slow
def test_the_hint_after_a_build_works_in_a_shell_that_was_not_activated(home, tmp_path):
    built = shell(
        f"{sys.executable} -m ait_diffusion compile --model demo --device cpu --out 'my bundle'",
        home,
        tmp_path,
    )
    shell(built.stderr.rpartition("try: ")[2], home, tmp_path)
    assert Image.open(tmp_path / "image.png").size == (128, 128)


def test_the_toy_model_is_named_only_when_the_user_did_not_choose_it(home, tmp_path):
    code = """
        import sys, ait_diffusion
        sys.stderr = sys.stdout
        for _ in range(2):
            ait_diffusion.run_pipeline("a lighthouse", num_inference_steps=1)
    """
    assert python(code, env=home).count(NOTICE) == 1
    assert NOTICE in cli("inspect", env=home).stderr
    assert not cli("inspect", "--bundle", "demo", env=home).stderr
    assert not cli("inspect", env=home | {"AIT_DIFFUSION_BUNDLE": "demo"}).stderr


@pytest.mark.parametrize(
    ("args", "is_named"), [([], True), (["PROMPT=a cat"], True), (["MODEL=demo"], False)]
)
def test_so_does_make_run(args, is_named):
    printed = subprocess.check_output(["make", "--dry-run", "run", *args], cwd=ROOT, text=True)
    assert (NOTICE in printed) == is_named
