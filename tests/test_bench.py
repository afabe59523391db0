"""`bench` reports rows for the right work. Nothing here depends on how long that takes."""

import json

import pytest

from ait_diffusion.bench.cases import Case
from ait_diffusion.runtime.errors import RequestError
from tests.conftest import cli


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


@pytest.mark.parametrize(
    ("options", "message"), [(["--case", "4096x64"], "out of range"), (["--profile"], "for the CPU")]
)
def test_what_cannot_be_timed_is_refused(demo_bundle, options, message):
    done = cli("bench", "--bundle", demo_bundle, *options)
    assert done.returncode == 1
    assert message in done.stderr
