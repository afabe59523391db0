"""`ait-diffusion cache`, in a home and a temporary folder of the test's own."""

import json
import shutil
import tempfile

import pytest
from click.testing import CliRunner

from ait_diffusion.cli import main
from ait_diffusion.cli.cache import KINDS
from ait_diffusion.compile import cache
from tests.support.editing import snapshot

KEY = cache.make_key("anything")


def run(*args):
    return CliRunner().invoke(main, ["cache", *args], catch_exceptions=False)


def write(*files):
    for path in files:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("12345")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("AIT_DIFFUSION_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setattr(tempfile, "tempdir", None)
    with cache.locked():  # Its files stay, so they belong in every snapshot.
        return tmp_path / "home"


def leave_one_of_each(home):
    write(
        home / f"cache/modules/{KEY}.so",
        home / f"cache/autotune/{KEY}/{KEY}",
        home / f"cache/aitemplate/gemm_rcr-{KEY[:16]}.o",
        home / f"cache/configs/{KEY}/unet/config.json",
        home / f"cache/pipelines/sd-{KEY[:12]}/unet/model.safetensors",
        cache.compiler_folder() / "torchinductor_me/precompiled_headers/a.h.gch",
        home / "logs/demo/controlnet_2-library.log",
        home / "bundles/.demo.ait-diffusion-stage-0123abcd/unet.safetensors",
    )


def test_each_kind_is_shown_and_can_be_cleared_alone(home):
    def left():
        return {name: kind["bytes"] for name, kind in json.loads(run("--json").stdout).items()}

    leave_one_of_each(home)
    assert [line.split()[0] for line in run().stdout.splitlines()] == [*KINDS, "total"]
    assert left() == dict.fromkeys(KINDS, 5)
    assert run("--clear", "compilers", "logs").exit_code == 0
    assert left() == dict.fromkeys(KINDS, 5) | {"compilers": 0, "logs": 0}
    assert not (home / "logs/demo").exists()


def test_clearing_leaves_bundles_and_whatever_is_not_ours(demo_bundle, home, tmp_path):
    for folder in (
        home / "bundles/demo",
        home / f"cache/configs/{KEY[::-1]}",
        cache.compiler_folder() / "out",
    ):
        shutil.copytree(demo_bundle, folder)
    write(
        home / "cache/notes.txt",
        home / "cache/modules/mine.so",
        home / "logs/demo/training.log",
        home / "logs/torchserve-8080.log",
        home / "bundles/notes/todo.txt",
        tmp_path / "tmp/torchinductor_me/precompiled_headers/another_programs.h.gch",
        tmp_path / "elsewhere/unet.log",
    )
    (home / "logs/linked").symlink_to(tmp_path / "elsewhere")
    (cache.compiler_folder() / "linked").symlink_to(tmp_path / "elsewhere")
    before = snapshot(tmp_path)
    leave_one_of_each(home)
    assert run("--clear").exit_code == 0
    assert snapshot(tmp_path) == before


def test_a_link_in_place_of_the_compilers_folder_is_refused(tmp_path):
    write(tmp_path / "elsewhere/mine.txt")
    shutil.rmtree(folder := cache.compiler_folder())
    folder.symlink_to(tmp_path / "elsewhere")
    assert f"will not use {folder}" in run("--clear").stderr
    assert snapshot(tmp_path / "elsewhere").keys() == {"mine.txt"}


@pytest.mark.parametrize("shared", ["home", "tmp"])
def test_nothing_is_cleared_under_a_build_that_shares_either_folder(home, tmp_path, monkeypatch, shared):
    leave_one_of_each(home)
    with cache.locked(), cache.locked():  # Builds do not wait for each other.
        if shared == "home":
            monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
        else:
            monkeypatch.setenv("AIT_DIFFUSION_HOME", str(tmp_path / "other"))
        shown = run("--json").stdout
        refused = run("--clear")
        assert refused.exit_code == 1 and "a build is running" in refused.stderr
        assert run("--json").stdout == shown
    assert run("--clear").exit_code == 0 and run("--json").stdout != shown


def test_a_home_that_cannot_be_written_is_named(monkeypatch):
    monkeypatch.setenv("AIT_DIFFUSION_HOME", "/dev/null/home")
    message = run("--clear").stderr
    assert "cannot write /dev/null/home/cache" in message and "AIT_DIFFUSION_HOME" in message
