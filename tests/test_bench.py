"""`bench` reports rows for the right work. Nothing here depends on how long that takes."""

import json

import pytest

from ait_diffusion.bench.cases import Case
from ait_diffusion.runtime.errors import RequestError
from tests.conftest import build, cli


def test_a_case_takes_the_native_size_unless_it_names_one():
    assert Case.parse("", 512, 640) == Case(512, 640)
    assert Case.parse("64x72, images=3,steps=4,guidance=1", 512, 512) == Case(64, 72, 3, 4, 1.0)
    with pytest.raises(RequestError, match="images=0"):
        Case.parse("images=0", 512, 512)


@pytest.mark.parametrize("peer", ["eager", pytest.param("compile", marks=pytest.mark.slow)])
def test_a_peer_draws_the_same_picture(demo_bundle, peer):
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
