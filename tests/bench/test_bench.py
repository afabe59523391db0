"""`bench` reports rows for the right work. Nothing here depends on how long that takes."""

import json
from itertools import product

import pytest
from click.testing import CliRunner
from PIL import Image

from ait_diffusion.bench.cases import BenchCase
from ait_diffusion.cli import main
from ait_diffusion.runtime.errors import RequestError
from tests.support.commands import build, cli


def test_a_case_takes_the_native_size_unless_it_names_one():
    assert BenchCase.parse("", 512, 640) == BenchCase(512, 640)
    assert BenchCase.parse("64x72, images=3,steps=4,guidance=1", 512, 512) == BenchCase(64, 72, 3, 4, 1.0)
    assert BenchCase.parse("inpaint,chunks=3,lora=8", 8, 8) == BenchCase(
        8, 8, task="inpaint", chunks=3, lora=8
    )
    with pytest.raises(RequestError, match="images=0"):
        BenchCase.parse("images=0", 512, 512)


@pytest.mark.parametrize(
    "peer", ["eager", *(pytest.param(x, marks=pytest.mark.slow) for x in ("compile", "openvino"))]
)
def test_a_peer_generates_the_same_image(demo_bundle, peer):
    options = ["--peer", peer, "--case", "64x80,steps=2,images=2", "--rounds", 1, "--json"]
    done = cli("bench", "--bundle", demo_bundle, *options)
    assert done.returncode == 0, done.stderr
    ours, theirs = json.loads(done.stdout)["rows"]
    assert (ours["contender"], theirs["contender"]) == ("ours (inductor)", peer)
    assert ours["case"] == theirs["case"] == "64x80, 2 images, 2 steps"
    assert theirs["difference"] < 0.1


def test_a_size_out_of_range_is_refused(demo_bundle):
    done = cli("bench", "--bundle", demo_bundle, "--case", "4096x64")
    assert done.returncode == 1
    assert "out of range" in done.stderr


def test_a_peer_gets_the_changes_that_the_build_made(demo_bundle, tmp_path):
    bundle = build("demo", tmp_path / "bundle", "--prediction-type", "v_prediction")
    done = cli(
        "bench", "--bundle", bundle, "--peer", "eager", "--case", "64x64,steps=2", "--rounds", 1, "--json"
    )
    assert json.loads(done.stdout)["rows"][1]["difference"] < 0.1, done.stderr


def test_the_table_has_a_lora_swap_and_the_plot_is_generated(demo_bundle, tmp_path):
    options = ["--peer", "eager", "--case", "64x64,steps=2,img2img,chunks=2,lora=4", "--rounds", 1]
    done = cli("bench", "--bundle", demo_bundle, *options, "--plot", tmp_path / "bars.png")
    assert done.returncode == 0, done.stderr
    headings, ours, theirs = done.stdout.splitlines()[-3:]
    assert "img2img, 2 chunks, LoRA of rank 4" in headings and headings.split()[-3:] == [
        "difference",
        "swap",
        "ms",
    ]
    assert float(theirs.split()[-2]) < 0.1 and float(ours.split()[-1]) > 0
    assert Image.open(tmp_path / "bars.png").convert("L").getextrema() == (0, 255)


def test_the_rewrites_lower_every_count():
    rows = json.loads(cli("bench", "--count", "--model", "demo", "--json").stdout)["rows"]
    assert [(row["module"], row["stage"]) for row in rows] == list(
        product(["unet", "vae"], ["before", "after"])
    )
    for before, after in (rows[:2], rows[2:]):
        assert all(0 < after[name] < before[name] for name in ("ops", "gflop", "fp16_mb"))


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--profile", "--count"], "only one of"),
        (["--server", "torchserve", "--case", "lora=4"], "no case with a LoRA"),
        (["--case", "chunks=7"], "at most 6 chunks"),
    ],
)
def test_options_that_do_not_fit_are_refused(args, message):
    done = CliRunner().invoke(main, ["bench", *args], catch_exceptions=False)
    assert done.exit_code and message in done.stderr
