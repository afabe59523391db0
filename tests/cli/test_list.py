"""Bundles by name: list, and inspect NAME."""

import json
import shutil

import pytest
from click.testing import CliRunner

from ait_diffusion.cli import main


def run(*args):
    return CliRunner().invoke(main, args, catch_exceptions=False)


@pytest.fixture
def bundles(demo_bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("AIT_DIFFUSION_HOME", str(tmp_path))
    for name in ("shapes", "broken", ".hidden"):
        shutil.copytree(demo_bundle, tmp_path / "bundles" / name)
    (tmp_path / "bundles/broken/unet.safetensors").unlink()
    (tmp_path / "bundles/notes").mkdir()
    return tmp_path / "bundles"


def test_list_shows_each_bundle_even_beside_a_damaged_one(bundles):
    _, broken, shapes = (line.split() for line in run("list").stdout.splitlines())
    assert broken[0] == "broken" and "unusable:" in broken
    assert shapes[0] == "shapes" and shapes[-3:] == ["64:256", "64:256", "demo"]
    broken, shapes = json.loads(run("list", "--json").stdout)
    assert "unet.safetensors is missing" in broken["error"]
    files = [path for path in (bundles / "shapes").rglob("*") if path.is_file()]
    assert shapes["bytes"] == sum(path.stat().st_size for path in files if path.name != "manifest.json")
    assert (shapes["path"], shapes["width"]["native"]) == (str(bundles / "shapes"), 128)


def test_an_empty_list_says_how_to_build_one(tmp_path, monkeypatch):
    monkeypatch.setenv("AIT_DIFFUSION_HOME", str(tmp_path))
    done = run("list")
    assert (done.exit_code, done.stdout) == (0, "") and "compile.py" in done.stderr
    assert json.loads(run("list", "--json").stdout) == []


def test_inspect_takes_a_name_or_a_folder(bundles):
    text = run("inspect", "--bundle", "shapes").stdout
    assert str(bundles / "shapes") in text
    assert run("inspect", "shapes").stdout == run("inspect", str(bundles / "shapes")).stdout == text
    assert "unet.safetensors is missing" in run("inspect", "broken").stderr
    assert "not both" in run("inspect", "shapes", "--bundle", "broken").stderr
