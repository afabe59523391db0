"""Another checkpoint of a known architecture, with a safety checker, built where there is no compiler."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from diffusers import StableDiffusionPipeline
from diffusers.pipelines.stable_diffusion.safety_checker import StableDiffusionSafetyChecker
from PIL import Image
from transformers import CLIPConfig, CLIPImageProcessorPil

from ait_diffusion import Pipeline
from ait_diffusion.compile import build as builder
from ait_diffusion.compile.checkpoint.seeded import write_seeded
from ait_diffusion.compile.orchestration.progress import Progress
from ait_diffusion.compile.settings import Settings
from ait_diffusion.runtime.errors import CheckpointError, DeviceError
from tests.support.commands import build, cli
from tests.support.editing import edit_weights
from tests.support.reference import DiffusersReference, distance

SMALL = dict(seed=7, num_inference_steps=2, width=64, height=64)


def set_thresholds(folder, value):
    """The checker flags an image whose cosine with a concept is above the concept's threshold."""
    weights = folder / "safety_checker/model.safetensors"
    edit_weights(weights, lambda name, tensor: name.endswith("embeds_weights") and tensor.fill_(value))


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fine-tune")
    pipe = StableDiffusionPipeline.from_pretrained(write_seeded("sd-v1-5", folder / "0", narrow=True, seed=1))
    sizes = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
    config = CLIPConfig(vision_config=sizes | dict(image_size=32, patch_size=8), projection_dim=8)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        checker = StableDiffusionSafetyChecker(config)
    processor = CLIPImageProcessorPil(size=32, crop_size=32)
    pipe.register_modules(safety_checker=checker, feature_extractor=processor)
    pipe.save_pretrained(folder / "it's a $fine tune")
    set_thresholds(folder / "it's a $fine tune", -2)
    return folder / "it's a $fine tune"


@pytest.fixture(scope="module")
def built(checkpoint, narrow_bundle, tmp_path_factory):
    """The build, which replaces an older bundle."""
    out = shutil.copytree(narrow_bundle, tmp_path_factory.mktemp("bundles") / "my bundle")
    done = cli(
        "compile", "--model", checkpoint, "--out", out, "--device", "cpu", env={"PATH": "", "CXX": "none"}
    )
    assert (done.returncode, done.stdout) == (0, f"{out}\n"), done.stderr
    return out, done.stderr


def test_it_reuses_the_modules_and_prints_only_its_stages(built, narrow_bundle):
    out, printed = built
    assert {path.name for path in out.glob("*.so")} == {path.name for path in narrow_bundle.glob("*.so")}
    assert all(
        f"{title}: cached" in printed and f"{title}: done" in printed for title in ("CLIP", "UNet", "VAE")
    )
    assert all(line.startswith("[") for line in printed.splitlines()), printed


def test_an_image_that_passes_is_the_fine_tunes_own(built, checkpoint, tmp_path):
    bundle, lenient = (shutil.copytree(folder, tmp_path / folder.name) for folder in (built[0], checkpoint))
    for folder in (bundle, lenient):
        set_thresholds(folder, 2)
    with Pipeline.load(bundle) as pipe:
        result = pipe("a cat", output_type="np", **SMALL)
    assert result.nsfw_content_detected == [False] and not result.warnings and result.images.any()
    assert distance(result.images, DiffusersReference(lenient)("a cat", **SMALL)) < 0.05


@pytest.mark.parametrize("output_type", ["pil", "np", "pt"])
def test_a_flagged_image_is_black_and_reported(built, output_type):
    with Pipeline.load(built[0]) as pipe, pytest.warns(UserWarning, match="flagged the image of seed 7"):
        result = pipe("a cat", output_type=output_type, **SMALL)
    assert result.nsfw_content_detected == [True] and not np.asarray(result.images[0]).any()


def test_closing_from_another_thread_never_lets_an_image_past_the_checker(built, monkeypatch):
    pipe = Pipeline.load(built[0])

    def close_meanwhile(*args, download=pipe._download):  # Between the decode and the checker.
        decoded = download(*args)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(pipe.close).result()
        return decoded

    monkeypatch.setattr(pipe, "_download", close_meanwhile)
    with pytest.raises(DeviceError, match="closed"):
        pipe("a cat", **SMALL)


def test_generate_reports_a_flagged_image_and_nothing_else(built, tmp_path):
    done = cli("generate", "a cat", "--bundle", built[0], "--steps", 1, "--seed", 7, cwd=tmp_path)
    assert done.stderr == "warning: the safety checker flagged the image of seed 7, so it is black\nseed 7: "
    assert not np.asarray(Image.open(tmp_path / done.stdout.strip())).any()


@pytest.mark.slow
def test_the_checker_can_be_left_out_at_build_time(checkpoint, narrow_bundle, tmp_path):
    bundle = build(checkpoint, tmp_path / "bundle", "--no-safety-checker")
    with Pipeline.load(bundle) as pipe:
        result = pipe("a cat", output_type="np", **SMALL)
    assert result.nsfw_content_detected is None and result.images.any()
    assert not (bundle / "safety_checker").exists()


@pytest.mark.parametrize(
    ("file", "old", "new", "named"),
    [
        ("tokenizer/tokenizer_config.json", "{", "{,", "tokenizer"),
        ("feature_extractor/preprocessor_config.json", "{", "{,", "line 1 column 2"),
        ("scheduler/scheduler_config.json", "0.012", '"0.012"', "scheduler"),
        ("model_index.json", "PNDMScheduler", "EulerScheduler", "EulerScheduler"),
    ],
)
def test_a_slip_in_a_hand_edited_file_stops_the_build_at_once(checkpoint, tmp_path, file, old, new, named):
    folder = shutil.copytree(checkpoint, tmp_path / "model")
    (folder / file).write_text((folder / file).read_text().replace(old, new, 1))
    with pytest.raises(CheckpointError, match=named):
        builder.build(Settings(str(folder), out=tmp_path / "out", device="cpu"), Progress())
    assert list(tmp_path.iterdir()) == [folder]
