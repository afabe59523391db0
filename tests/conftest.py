"""Real checkpoints and real bundles, built once per run. Modules are cached between runs."""

import os
import shutil
import time
from pathlib import Path

import pytest
import torch

from tests.support.commands import ROOT, build

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ.pop("AIT_DIFFUSION_BUNDLE", None)
os.environ["AIT_DIFFUSION_HOME"] = os.environ.get("AIT_DIFFUSION_TEST_HOME") or str(ROOT / "build/test-home")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
pytest.register_assert_rewrite("tests.support.servers", "tests.support.twins", "tests.support.workflows")

from ait_diffusion.compile.checkpoint.seeded import write_seeded  # noqa: E402
from tests.support.workflows import Model  # noqa: E402

DEADLINE = float(os.environ.get("AIT_DIFFUSION_TEST_DEADLINE", "inf"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    if item.get_closest_marker("slow") and time.time() > DEADLINE:
        pytest.skip("this host ran out of time: see AIT_DIFFUSION_TEST_DEADLINE")


@pytest.fixture(scope="session")
def narrow_checkpoint(tmp_path_factory):
    """SD 1.5's architecture at a few MB, with seeded weights."""
    return write_seeded("sd-v1-5", tmp_path_factory.mktemp("checkpoints") / "narrow", narrow=True)


@pytest.fixture(scope="session")
def narrow_bundle(narrow_checkpoint, tmp_path_factory):
    return build(narrow_checkpoint, tmp_path_factory.mktemp("bundles") / "narrow")


@pytest.fixture(scope="session")
def demo_bundle(tmp_path_factory):
    return build("demo", tmp_path_factory.mktemp("bundles") / "demo")


@pytest.fixture
def bundle_copy(narrow_bundle, tmp_path):
    """A bundle that a test may damage."""
    return Path(shutil.copytree(narrow_bundle, tmp_path / "bundle"))


def _model(architecture, controlnet=False):
    @pytest.fixture(scope="session")
    def fixture(tmp_path_factory):
        return Model(architecture, tmp_path_factory.mktemp(architecture), controlnet)

    return fixture


sd15 = _model("sd-v1-5")
sd21 = _model("sd-v2-1", controlnet=True)
sdxl = _model("sdxl", controlnet=True)
inpainting = _model("sd-v1-5-inpainting", controlnet=True)
lcm = _model("lcm")


@pytest.fixture
def model(request):
    """For tests that are parametrized, indirectly, by the names above."""
    return request.getfixturevalue(request.param)
