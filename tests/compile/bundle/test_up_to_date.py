"""A build with nothing changed says so, and any change builds again."""

import shutil

import pytest
import torch
from safetensors.torch import save_file

from ait_diffusion.compile import build
from ait_diffusion.runtime.bundle.bundle import Bundle
from tests.support.commands import python
from tests.support.eager import build_eager
from tests.support.editing import edit_json, edit_weights, snapshot


def test_a_second_build_changes_nothing_and_imports_no_diffusers(demo_bundle):
    before = snapshot(demo_bundle)
    code = """
        import sys
        from ait_diffusion.cli.compile import command

        sys.stderr = sys.stdout
        command(["--model", "demo", "--device", "cpu", "--out", sys.argv[1]], standalone_mode=False)
        assert not {"diffusers", "transformers"} & sys.modules.keys()
    """
    assert f"{demo_bundle} is up to date" in python(code, demo_bundle)
    assert snapshot(demo_bundle) == before


class Built(Exception):
    pass


def test_each_kind_of_change_builds_again(narrow_checkpoint, tmp_path, monkeypatch):
    model, out = shutil.copytree(narrow_checkpoint, tmp_path / "model"), tmp_path / "bundle"
    save_file({"<toy>": torch.ones(1, 32)}, word := tmp_path / "toy.safetensors")
    settings = dict(width=(64, 64), height=(48, 48), vae_encoder=False, inversions=((None, word),))

    def key(**changes):
        def stop(_, key):
            raise Built(key)

        with monkeypatch.context() as patch, pytest.raises(Built) as caught:
            patch.setattr(build, "current_bundle", stop)
            build_eager(model, out, **settings | changes)
        return str(caught.value)

    def build_time(**changes):
        return (build_eager(model, out, **settings | changes) / "manifest.json").stat().st_mtime_ns

    first = build_time()
    assert build_time(jobs=1) == first
    weights = out / "vae.safetensors"
    whole = weights.read_bytes()
    weights.write_bytes(whole[:-4] + bytes(255 - byte for byte in whole[-4:]))
    assert build_time() != first and weights.read_bytes() == whole

    keys = [Bundle.open(out).manifest.build_key, key(batch_size=1), key(prediction_type="v_prediction")]
    assert key() == keys[0]
    edit_json(model / "scheduler/scheduler_config.json", lambda fields: fields.update(beta_end=0.013))
    keys.append(key())
    edit_weights(model / "text_encoder/model.safetensors", lambda _, tensor: tensor.mul_(2))
    keys.append(key())
    save_file({"<toy>": torch.zeros(1, 32)}, word)
    keys.append(key())
    assert len(set(keys)) == len(keys)
