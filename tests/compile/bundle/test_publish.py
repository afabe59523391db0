import json
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ait_diffusion.compile.bundle import publish
from ait_diffusion.compile.bundle.publish import check_destination, staged
from ait_diffusion.runtime.errors import BuildError


def fill(folder, text):
    (folder / "unet").mkdir()
    (folder / "unet" / f"{text}.so").write_text(text)
    manifest = {"format": "ait-diffusion-bundle", "files": {f"unet/{text}.so": {"size": len(text)}}}
    (folder / "manifest.json").write_text(json.dumps(manifest))


def build(out, text):
    with staged(out) as stage:
        fill(stage, text)


def assert_only(out, text):
    assert list(out.parent.iterdir()) == [out]
    assert [path.read_text() for path in out.rglob("*.so")] == [text]
    check_destination(out)


def run_python(code, out):
    prelude = "import os, pathlib, sys; from ait_diffusion.compile.bundle import publish\n"
    return subprocess.run([sys.executable, "-c", prelude + code, out]).returncode


@pytest.fixture
def out(tmp_path):
    path = tmp_path / "bundles" / "my [1] é"
    build(path, "old")
    return path


@pytest.mark.parametrize("can_exchange", [True, False])
def test_the_previous_bundle_stays_until_the_new_one_is_complete(out, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(publish, "_exchange", lambda *paths: False)
    with staged(out) as stage:
        assert stage.parent == out.parent and stage.name.startswith(".")
        fill(stage, "new")
        assert (out / "unet/old.so").exists()
    assert_only(out, "new")


@pytest.mark.parametrize("failure", [RuntimeError, KeyboardInterrupt, FileNotFoundError])
def test_a_failed_build_changes_nothing(out, failure):
    with pytest.raises(failure), staged(out) as stage:
        fill(stage, "new")
        raise failure
    assert_only(out, "old")


def test_a_full_disk_is_named(out):
    with pytest.raises(BuildError, match="the disk is full"), staged(out):
        Path("/dev/full").write_text("weights")
    assert_only(out, "old")


def test_the_next_build_removes_what_a_killed_one_left(out):
    code = "with publish.staged(sys.argv[1]) as stage: (stage / 'x').touch(); os.kill(os.getpid(), 9)"
    assert run_python(code, out) == -signal.SIGKILL
    assert (out / "unet/old.so").exists() and len(list(out.parent.iterdir())) > 1
    build(out, "new")
    assert_only(out, "new")


def test_a_kill_between_two_renames_is_undone(out):
    code = """
publish._exchange = lambda *paths: False
pathlib.Path.rename = lambda *paths: (os.rename(*paths), os.kill(os.getpid(), 9))
with publish.staged(sys.argv[1]): pass
"""
    assert run_python(code, out) == -signal.SIGKILL
    with pytest.raises(RuntimeError), staged(out):
        raise RuntimeError
    assert_only(out, "old")


def test_builds_to_one_folder_take_turns(out):
    start, order = threading.Barrier(6), []

    def one(text):
        start.wait()
        with staged(out) as stage:
            order.append(text)
            fill(stage, text)
            order.append(text)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(one, "abcdef"))
    assert order[::2] == order[1::2]
    assert_only(out, order[-1])


def test_a_link_is_followed_and_kept(out, tmp_path):
    (link := tmp_path / "link").symlink_to(out)
    build(link, "new")
    assert link.is_symlink()
    assert_only(out, "new")


def test_an_empty_folder_is_used_and_keeps_its_permissions(tmp_path):
    (out := tmp_path / "out").mkdir(0o700)
    build(out, "new")
    assert_only(out, "new")
    assert out.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("thesis.txt", b"mine"),
        ("manifest.json", b'{"name": "a web app", "files": {}}'),
        ("manifest.json", b"[]"),
        ("manifest.json", b"\xff not JSON"),
    ],
)
def test_someone_elses_folder_or_file_is_refused(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    for target, cause in [(tmp_path, "not empty"), (tmp_path / name, "a file"), (tmp_path / name / "x", "")]:
        with pytest.raises(BuildError, match=f"(?s)(replace|write) .*{cause}"), staged(target):
            pytest.fail("the build started")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [content]


def test_files_put_into_a_bundle_are_named_even_during_a_build(out, tmp_path):
    with pytest.raises(BuildError, match=r"pictures, unet/notes\.txt"), staged(out) as stage:
        fill(stage, "new")
        (out / "unet/notes.txt").write_text("mine")
        (out / "pictures").symlink_to(tmp_path)
    assert (out / "unet/notes.txt").read_text() == "mine" and (out / "unet/old.so").exists()


def test_a_bundle_that_lost_a_file_can_be_rebuilt(out):
    (out / "unet/old.so").unlink()
    build(out, "new")
    assert_only(out, "new")


def test_the_current_folder_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(BuildError, match="the current folder"):
        check_destination(Path("."))
