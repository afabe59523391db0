"""Real builds that meet real faults. The module cache is warm, so each takes seconds."""

import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support.commands import cli
from tests.support.editing import edit_json, edit_weights, snapshot
from tests.support.processes import running, wait_for


@pytest.fixture
def previous(narrow_bundle, tmp_path):
    return shutil.copytree(narrow_bundle, tmp_path / "bundles/mine")


@pytest.fixture
def checkpoint(narrow_checkpoint, tmp_path):
    return shutil.copytree(narrow_checkpoint, tmp_path / f"faulty-{os.getpid()}")


@pytest.fixture
def new_clip(checkpoint):
    """A checkpoint whose CLIP, alone, is not in the cache."""
    edit_json(checkpoint / "text_encoder/config.json", lambda fields: fields.update(layer_norm_eps=1.234e-5))
    return checkpoint


@pytest.fixture
def header(tmp_path, monkeypatch):
    """A path that g++ reads in place of a standard header that every module includes."""
    (tmp_path / "include").mkdir()
    monkeypatch.setenv("CPLUS_INCLUDE_PATH", str(tmp_path / "include"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    return tmp_path / "include/cstdint"


def command(model, out):
    return ["compile", "--model", str(model), "--out", str(out), "--device", "cpu", "--force"]


def failure(model, out, env=None):
    """What a build that must fail printed. It leaves `out` and the folder around it as they were."""
    before = snapshot(out.parent)
    done = cli(*command(model, out), env=env)
    assert (done.returncode, done.stdout) == (1, "") and "Traceback" not in done.stderr, done.stderr
    assert snapshot(out.parent) == before and list(out.parent.iterdir()) == [out]
    return done.stderr


def test_a_failing_compiler_gives_its_first_error_the_module_and_the_log(new_clip, previous, header):
    header.write_text("// A broken installation.\n#include <lost_header.h>\n")
    message = failure(new_clip, previous)
    assert "error: CLIP build failed in cstdint, line 2\n  fatal error: lost_header.h: No such" in message
    assert "cause: the compiler cannot find lost_header.h\nfix:" in message
    assert "lost_header.h" in Path(re.search(r"(?m)^log: +(.*)", message)[1]).read_text()


@pytest.mark.parametrize("cache", ["empty", pytest.param("warm", marks=pytest.mark.slow)])
def test_a_missing_compiler_is_named_when_a_module_needs_it(new_clip, previous, tmp_path, cache):
    home = {"AIT_DIFFUSION_HOME": str(tmp_path / "home")} if cache == "empty" else {}
    message = failure(new_clip, previous, {"CXX": "no-such-g++"} | home)
    assert "cannot run 'no-such-g++'" in message and "install g++" in message
    assert ("exporting" in message) == (cache == "warm")


def test_a_module_that_fails_verification_is_not_published(checkpoint, previous):
    weights = next(checkpoint.glob("vae/*.safetensors"))
    edit_weights(weights, lambda name, tensor: name == "decoder.conv_out.bias" and tensor.fill_(float("nan")))
    assert "VAE does not match the stock module" in failure(checkpoint, previous)


@pytest.mark.parametrize(
    "number",
    [signal.SIGINT, *(pytest.param(n, marks=pytest.mark.slow) for n in (signal.SIGTERM, signal.SIGKILL))],
    ids=lambda number: number.name,
)
def test_a_stopped_build_leaves_no_compiler_and_the_previous_bundle(new_clip, previous, header, number):
    os.mkfifo(header)  # g++ waits on it for ever.
    before = snapshot(previous)
    build = psutil.Popen(
        [sys.executable, "-m", "ait_diffusion", *command(new_clip, previous)],
        stderr=subprocess.PIPE,
        text=True,
        # A background job inherits an ignored SIGINT, where a terminal's does not.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )

    def compiling():
        assert build.poll() is None, build.stderr.read()
        children = running(build.children(recursive=True))
        return "cc1plus" in children.values() and children

    try:
        children = wait_for(compiling)
        spare = {"AIT_DIFFUSION_HOME": str(header.parents[1] / "home")}  # In case it is not refused.
        assert "a build is running" in cli("cache", "--clear", env=spare).stderr
        assert list(header.parents[1].glob("ait-diffusion-compilers-*/inductor"))
        build.send_signal(number)
        _, message = build.communicate(timeout=300)
    finally:
        with suppress(psutil.NoSuchProcess):
            build.kill()
    wait_for(lambda: not running(children))
    assert build.returncode and "Traceback" not in message and snapshot(previous) == before
    if number == signal.SIGKILL:  # It had no chance to clean up, so the next build does.
        edit_json(new_clip / "text_encoder/config.json", lambda fields: fields.update(layer_norm_eps=1e-5))
        assert cli(*command(new_clip, previous)).returncode == 0
    assert list(previous.parent.iterdir()) == [previous]


@pytest.mark.slow
def test_a_disk_that_fills_during_a_build_is_named(narrow_checkpoint, narrow_bundle, tmp_path):
    script = """
        disk=$1 bundle=$2; shift 2
        mount -t tmpfs -o size=64m tmpfs "$disk" && cp -r "$bundle" "$disk/mine" || exit
        [ $# = 0 ] && exit
        "$@" & build=$!
        until [ -e "$disk"/.*stage*/scheduler/*.json ] || ! kill -0 $build; do sleep 0.05; done
        cat /dev/zero > "$disk/filler" 2>/dev/null
        wait $build; echo $?
        diff -r "$bundle" "$disk/mine" && ls -A "$disk"
    """
    private = ["unshare", "--map-root-user", "--mount", "bash", "-c", script, "-", tmp_path, narrow_bundle]
    if not shutil.which("unshare") or subprocess.run(private).returncode:
        pytest.skip("needs a mount namespace, for a small disk of its own")
    build = [sys.executable, "-m", "ait_diffusion", *command(narrow_checkpoint, tmp_path / "mine")]
    done = subprocess.run([*private, *build], capture_output=True, text=True)
    assert done.stdout.split() == ["1", "filler", "mine"], done.stderr
    assert "the disk is full" in done.stderr and "Traceback" not in done.stderr
