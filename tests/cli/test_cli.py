"""generate, inspect and verify, and what compile refuses before it starts."""

import json

import pytest
from click.testing import CliRunner
from PIL import Image

from ait_diffusion import Pipeline
from ait_diffusion.cli import COMMANDS, main
from ait_diffusion.compile.checkpoint.seeded import write_seeded
from tests.support.editing import flip_a_bit, snapshot
from tests.support.reference import distance

SMALL = ["--steps", 2, "--width", 64, "--height", 72]


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a command in this process, in an empty folder. Any exception is a traceback for a user."""
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    return lambda *args: CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False)


def test_help_lists_every_command(run):
    assert all(f"\n  {name} " in run("--help").stdout for name in COMMANDS)


def test_generate_generates_what_the_api_generates(run, narrow_bundle):
    flags = ["--negative-prompt", "fog", "--guidance-scale", 3, "--scheduler", "euler-a", "--seed", 5]
    done = run("generate", "a cat", "--bundle", narrow_bundle, *SMALL, *flags, "--images", 2, "-o", "a/b.png")
    assert (done.exit_code, done.stdout.split()) == (0, ["a/b-1.png", "a/b-2.png"])
    options = dict(negative_prompt="fog", guidance_scale=3, scheduler="euler-a", width=64, height=72)
    with Pipeline.load(narrow_bundle) as pipe:
        expected = pipe("a cat", seed=6, num_inference_steps=2, **options).images[0]
    assert distance(Image.open("a/b-2.png"), expected) < 0.05 and "seed 6" in done.stderr


def test_generate_replaces_an_image_only_when_asked(run, narrow_bundle, tmp_path):
    command, mine = ["generate", "a cat", "--bundle", narrow_bundle, *SMALL], tmp_path / "here/image.png"
    mine.write_text("mine")
    assert run(*command).stdout.split() == ["image-1.png"]
    refused = run(*command, "-o", mine)
    assert refused.exit_code == 1 and "--overwrite" in refused.stderr and mine.read_text() == "mine"
    assert run(*command, "-o", mine, "--overwrite").exit_code == 0 and Image.open(mine).size == (64, 72)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--width", 512], "--width 64:512"),
        (["--width", 100], "multiple of 8"),
        (["--width", 8 * 10**400], "less than or equal to 65536"),
        (["--steps", 0], "greater than or equal to 1"),
        (["--guidance-scale", "nan"], "finite"),
        (["-o", "cat.txt"], "picture format"),
        (["-o", "/dev/null/cat.png"], "/dev/null"),
        (["--bundle", "nowhere"], "nowhere is not a bundle"),
        (["--device", "gpu"], "cpu, cuda or cuda:N"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_generate_explains_bad_input(run, narrow_bundle, tmp_path, args, message):
    done = run("generate", "a cat", "--bundle", narrow_bundle, *args)
    assert done.exit_code == 1 and done.stderr.startswith("error: ") and message in done.stderr
    assert not snapshot(tmp_path)


def test_inspect_shows_the_manifest(run, narrow_bundle, narrow_checkpoint):
    text = run("inspect", "--bundle", narrow_bundle).stdout
    assert str(narrow_checkpoint) in text and "width 64:256" in text
    manifest = json.loads(run("inspect", "--bundle", narrow_bundle, "--json").stdout)
    assert manifest == json.loads((narrow_bundle / "manifest.json").read_text())
    assert manifest["files"].keys() == snapshot(narrow_bundle).keys() - {"manifest.json"}
    for name in ("clip", "unet", "vae"):
        module = manifest["modules"][name]
        assert (narrow_bundle / module["library"]).read_bytes().startswith(b"\x7fELF")
        assert module["library"] in text and len(module["verified"]) > 1
        assert all(0 < row["error"] <= row["bound"] <= 1e-4 for row in module["verified"])


def test_verify_passes_with_the_bundles_checkpoint_and_fails_with_another(run, narrow_bundle, tmp_path):
    results = json.loads(run("verify", "--bundle", narrow_bundle, "--json").stdout)
    assert all(0 < row["error"] <= 1e-4 for name in ("clip", "unet", "vae") for row in results[name])
    assert [row["dims"]["images"] for row in results["picture"] if 0 < row["error"] <= 1e-4] == [1, 2, 1]
    other = write_seeded("sd-v1-5", tmp_path / "other", narrow=True, seed=1)
    done = run("verify", "--bundle", narrow_bundle, "--model", other)
    assert done.exit_code == 1 and "does not match the stock module" in done.stderr


def test_verify_finds_one_wrong_bit_in_the_weights(run, bundle_copy):
    flip_a_bit(bundle_copy / "unet.safetensors")
    done = run("verify", "--bundle", bundle_copy)
    assert done.exit_code == 1 and "unet.safetensors does not match" in done.stderr


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--out", "notes"], "will not replace"),
        (["--out", "notes/todo.txt"], "will not replace"),
        (["--width", "100"], "multiple of 8"),
        (["--height", "512:256"], "rising range"),
        (["--height", "8:800000000"], "up to 65536"),
        (["--model", "./nowhere"], "there is no model"),
        (["--model", "notes"], "not a diffusers folder"),
        (["--device", "gpu"], "cpu, cuda or cuda:N"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_compile_refuses_bad_input_and_writes_nothing(
    run, narrow_checkpoint, tmp_path, monkeypatch, args, message
):
    monkeypatch.setattr("signal.signal", lambda *_: None)  # This process keeps its own handlers.
    (tmp_path / "here/notes").mkdir()
    (tmp_path / "here/notes/todo.txt").write_text("mine")
    before = snapshot(tmp_path)
    done = run("compile", "--model", narrow_checkpoint, "--device", "cpu", "--out", "new", *args)
    assert done.exit_code in (1, 2) and message in done.stderr and snapshot(tmp_path) == before
