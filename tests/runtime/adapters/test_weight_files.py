"""Whatever a trainer pickled beside the weights is passed over, and nothing in a file is ever run."""

import argparse
import collections
import os
import pathlib
import subprocess
import sys
import types

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from ait_diffusion.runtime.adapters.weight_files import read_weights
from ait_diffusion.runtime.errors import CheckpointError

WEIGHTS = {"layer.weight": torch.arange(6.0).view(2, 3)}


class Calls:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "before torch 1.6"])
def test_a_trainers_state_is_passed_over(tmp_path, monkeypatch, is_zip):
    name = "pytorch_lightning.callbacks.early_stopping"
    callback = type("EarlyStopping", (), {"__module__": name})
    with monkeypatch.context() as patch:
        for module in ("pytorch_lightning", name):
            patch.setitem(sys.modules, module, types.SimpleNamespace(EarlyStopping=callback))
        state = {
            "callbacks": {callback: {"best": np.float64(0.1), "dirpath": pathlib.Path("/logs")}},
            "hyper_parameters": argparse.Namespace(rate=1e-4, history=np.arange(3)),
            "optimizer_states": [collections.defaultdict(dict, {0: {"step": 1}}), callback()],
        }
        torch.save(
            state | {"state_dict": WEIGHTS}, tmp_path / "a.ckpt", _use_new_zipfile_serialization=is_zip
        )
    if is_zip or torch.__version__ < "2.16":
        torch.testing.assert_close(read_weights(tmp_path / "a.ckpt")[0], WEIGHTS)
    else:  # Its weights-only loader no longer takes this format.
        with pytest.raises(CheckpointError, match=r"(?s)before PyTorch 1\.6.*\.safetensors version"):
            read_weights(tmp_path / "a.ckpt")
    assert name not in sys.modules


@pytest.mark.parametrize("function", [os.mkdir, eval, subprocess.run, torch.load], ids=lambda f: f.__name__)
def test_a_file_that_calls_anything_else_is_refused(tmp_path, function):
    torch.save(WEIGHTS | {"x": Calls(function, (str(tmp_path / "ran"),))}, tmp_path / "a.pt")
    with pytest.raises(CheckpointError, match=f"(?s)more than weights.*{function.__name__}"):
        read_weights(tmp_path / "a.pt")
    assert not (tmp_path / "ran").exists()


def test_a_function_of_a_harmless_package_is_not_called_either(tmp_path):
    torch.save(
        {"state_dict": WEIGHTS, "x": Calls(np.save, (str(tmp_path / "ran.npy"), 1))}, tmp_path / "a.pt"
    )
    assert read_weights(tmp_path / "a.pt")[0].keys() == WEIGHTS.keys() and not (tmp_path / "ran.npy").exists()


def test_the_content_decides_the_format_and_not_the_name(tmp_path):
    save_file(WEIGHTS, tmp_path / "a.ckpt")
    torch.save(WEIGHTS, tmp_path / "b.safetensors")
    for path in tmp_path.iterdir():
        torch.testing.assert_close(read_weights(path)[0], WEIGHTS)


@pytest.mark.parametrize(
    ("content", "message", "would_help"),
    [
        (None, "check the path", False),
        (b"a cat, a dog, and other prompts", "not a weight file", False),
        (b"<!DOCTYPE html><title>Log in</title>", "web page", False),
        (bytes(1000), "cut short", True),
        (b"PK\x03\x04" + bytes(100), "cut short", True),
    ],
)
def test_downloading_again_is_advised_only_where_it_would_help(tmp_path, content, message, would_help):
    if content:
        (tmp_path / "a.safetensors").write_bytes(content)
    with pytest.raises(CheckpointError, match=message) as caught:
        read_weights(tmp_path / "a.safetensors")
    assert ("again" in caught.value.fix) == would_help
