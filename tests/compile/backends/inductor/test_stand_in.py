"""Real GPU builds and the real device owner, as far as they go on a GPU that computes nothing."""

import shutil
from functools import cache

import pytest

from ait_diffusion.compile.checkpoint.resolve import DEMO
from ait_diffusion.runtime.bundle.bundle import Bundle
from tests.support.commands import cli
from tests.support.editing import edit_json, snapshot
from tests.support.twins import Twins

pytestmark = [pytest.mark.slow, pytest.mark.stand_in]


@pytest.fixture(scope="module")
def built(stand_in, tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")

    def model_options(model, capability):
        if model == "demo":
            return ["--model", "demo"]
        # Each adapter adds a variant of the UNet to compile, so the two GPUs share them out.
        twins = Twins(model, folder / f"model-{capability}", controlnets=1, ip_adapter="plus")
        added = (
            ["--controlnet", *twins.controlnets] if capability == 90 else ["--ip-adapter", twins.ip_adapter]
        )
        return ["--model", twins.checkpoint, *added, "--no-vae-encoder"]  # `demo` has one.

    @cache
    def build(model, capability):
        out = folder / f"{model}-{capability}"
        options = [*model_options(model, capability), "--backend", "inductor", "--out", out]
        done = cli("compile", *options, env=stand_in(capability))
        assert done.returncode == 0 and "warning" not in done.stderr, done.stderr
        return Bundle.open(out)

    return build


@pytest.mark.parametrize("capability", [90, 86])
@pytest.mark.parametrize("model", ["demo", "sdxl"])
def test_a_build_links_our_kernels_and_launches_them_as_python_does(built, scenario, model, capability):
    manifest = (bundle := built(model, capability)).manifest
    assert (manifest.architecture, manifest.tuned, manifest.pdl) == (
        f"sm_{capability}",
        True,
        capability == 90,
    )
    assert all(spec.uses_triton for spec in manifest.modules.values()) and len(manifest.end_to_end) == 3
    scenario("modules_launch_as_python_does", capability, bundle.path)


def test_a_crash_in_our_kernels_is_shown_and_the_build_ends_with_the_libraries(built, stand_in, tmp_path):
    built("demo", 90)  # So that only the CLIP below is not in the cache.
    model = shutil.copytree(DEMO, tmp_path / "model")
    edit_json(model / "text_encoder/config.json", lambda fields: fields.update(layer_norm_eps=2e-5))
    options = ["--model", model, "--backend", "inductor", "--out", tmp_path / "bundle"]
    done = cli("compile", *options, env=stand_in(90) | {"STAND_IN_FAULT": "crash"})
    assert done.returncode == 0, done.stderr
    assert "building CLIP again with the libraries' kernels" in done.stderr and "SIGABRT" in done.stderr
    manifest = Bundle.open(tmp_path / "bundle").manifest
    clip, unet = manifest.modules["clip"], manifest.modules["unet"]
    assert not manifest.tuned and not clip.uses_triton and "SIGABRT" in clip.fallbacks[0]
    assert unet.uses_triton and not unet.fallbacks
    assert {name.partition("/")[0] for name in snapshot(tmp_path / "bundle")} == {
        path.name.replace(built("demo", 90).manifest.modules["clip"].library, clip.library)
        for path in built("demo", 90).path.iterdir()
    }


@pytest.mark.parametrize(
    "name",
    [
        "edges_are_edited_only_where_that_is_safe",
        "graphs_never_outlive_their_workspace",
        "pinned_memory_is_never_freed_during_a_capture",
        "the_reference_pipeline_fits_a_small_gpu",
    ],
)
def test_the_runtime(built, scenario, name):
    scenario(name, 90, built("demo", 90).path)


@pytest.mark.parametrize(
    "name",
    [
        "the_tuner_runs_what_it_compiled",
        "what_was_not_tuned_is_reported_and_not_remembered",
        "every_library_attention_links",
    ],
)
def test_the_candidates(scenario, name, tmp_path):
    scenario(name, 90, tmp_path)
