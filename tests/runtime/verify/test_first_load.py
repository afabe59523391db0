"""The check that an unverified bundle gets at its first load, here on a CPU bundle, whose modules can run."""

import shutil

import pytest

from ait_diffusion import Pipeline
from ait_diffusion.compile.checkpoint.resolve import resolve
from ait_diffusion.compile.models.vae import VaeDecoder
from ait_diffusion.compile.target import Target
from ait_diffusion.compile.verify.modules import make_cases, store_references
from ait_diffusion.runtime.bundle.bundle import Bundle, describe_files
from ait_diffusion.runtime.errors import BundleError
from ait_diffusion.runtime.verify import first_load


@pytest.fixture
def unverified(narrow_bundle, narrow_checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("AIT_DIFFUSION_HOME", str(tmp_path / "home"))
    bundle = Bundle.open(shutil.copytree(narrow_bundle, tmp_path / "bundle"))
    vae = VaeDecoder(resolve(str(narrow_checkpoint)), Target.of(bundle))

    def make(factor):
        cases = make_cases(vae, vae.checkpoint.load("vae"), vae.cases()[1:2])
        cases[0].expected["image"] *= factor
        references = bundle.manifest.modules["vae"].references = store_references(
            vae, bundle.path, ["vae"], cases
        )
        bundle.manifest.files |= describe_files(bundle.path, [references[0].file])
        bundle.manifest.verified = False
        return bundle

    return make


def test_a_right_bundle_is_checked_once(unverified, monkeypatch):
    runs, run = [], first_load.run_in_order
    monkeypatch.setattr(first_load, "run_in_order", lambda *args: runs.append(1) or run(*args))
    bundle = unverified(1)
    for _ in range(2):
        Pipeline(bundle).close()
        assert len(runs) == 1


def test_a_wrong_bundle_is_refused_every_time(unverified):
    bundle = unverified(1.01)
    for _ in range(2):
        with pytest.raises(BundleError, match=r"vae in .* does not match its reference outputs"):
            Pipeline(bundle)
