"""Every scheduler that diffusers calls compatible, as a checkpoint's own, against its family's pipeline."""

import json
import shutil
from importlib.util import find_spec
from typing import get_args

import diffusers
import pytest
import torch
from diffusers.schedulers import KarrasDiffusionSchedulers

from ait_diffusion.runtime.errors import DeviceMemoryError, RequestError
from ait_diffusion.runtime.options import Options, SchedulerName
from ait_diffusion.runtime.sampling.denoise import Denoiser
from tests.support.eager import build_eager, load_eager
from tests.support.editing import edit_json
from tests.support.reference import MORE_SCHEDULERS, SCHEDULERS, distance
from tests.support.workflows import CLOSE, SMALL, mask, photo

COMPATIBLE = [*(each.name for each in KarrasDiffusionSchedulers), "LCMScheduler", "TCDScheduler"]
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:__array_wrap__")
NEEDS = {"LMSDiscreteScheduler": "scipy", "DPMSolverSDEScheduler": "torchsde"}
TASKS = {
    "txt2img": {},
    "img2img": dict(image=photo(), strength=0.7),
    "inpaint": dict(image=photo(), mask_image=mask(), strength=0.7),
}
# As old and trainer-made files have them. Stable Diffusion's pipelines correct some, and the others none.
OLD = dict(steps_offset=0, skip_prk_steps=False, timestep_spacing="leading", noise_sampler_seed=1)


def with_scheduler(model, monkeypatch, name=None, **settings):
    """Give the bundle this configuration, and return the pipeline that a checkpoint with it loads as."""
    config = json.loads((model.checkpoint / "scheduler/scheduler_config.json").read_text()) | settings
    config = {key: value for key, value in config.items() if value is not None}
    config["_class_name"] = name or config["_class_name"]
    monkeypatch.setattr(model.pipe, "_scheduler_config", json.dumps(config))
    parts = model.reference.components | {
        "scheduler": getattr(diffusers, config["_class_name"]).from_config(config)
    }
    if "safety_checker" in parts:
        parts["requires_safety_checker"] = False
    return type(model.reference)(**parts)


@pytest.mark.parametrize("model", ["sd15", "sdxl"], indirect=True)
@pytest.mark.parametrize("name", COMPATIBLE)
def test_each_as_the_default(model, name, monkeypatch):
    if name in NEEDS and not find_spec(NEEDS[name]):
        pytest.skip(f"needs {NEEDS[name]}, which `make test-torch` installs")
    reference = with_scheduler(model, monkeypatch, name, **OLD)
    for options in TASKS.values():
        model.assert_matches(reference=reference, num_inference_steps=6, **options)


@pytest.mark.parametrize(
    ("model", "name", "settings"),
    [
        ("lcm", None, dict(steps_offset=0)),
        ("sd15", "DDIMScheduler", dict(clip_sample=True)),
        ("sdxl", "DDIMScheduler", dict(clip_sample=True, clip_sample_range=20)),
        ("sdxl", "DDPMScheduler", dict(clip_sample=True)),
        ("sdxl", "EDMEulerScheduler", {}),
        ("sdxl", "EDMDPMSolverMultistepScheduler", {}),
        ("sd15", "DPMSolverMultistepScheduler", dict(thresholding=True)),
        (
            "sd15",
            "DPMSolverMultistepScheduler",
            dict(algorithm_type="sde-dpmsolver++", use_karras_sigmas=True),
        ),
        ("sd21", "EulerDiscreteScheduler", dict(rescale_betas_zero_snr=True, timestep_spacing="trailing")),
    ],
    indirect=["model"],
)
def test_settings_that_files_state(model, name, settings, monkeypatch):
    reference = with_scheduler(model, monkeypatch, name, **settings)
    for task in ("txt2img", "img2img"):
        model.assert_matches(reference=reference, **TASKS[task])


@pytest.mark.parametrize("model", ["sd15", "sdxl"], indirect=True)
def test_a_named_one_has_the_familys_steps_offset(model, monkeypatch):
    reference = with_scheduler(model, monkeypatch, steps_offset=0, timestep_spacing="leading")
    for name in filter(None, SCHEDULERS):
        if name != "pndm":  # Ours names the form without Runge-Kutta steps, which SDXL's file does not.
            model.assert_matches(reference=reference, scheduler=name)


def test_every_name_is_the_scheduler_that_it_says(sd15):
    assert {*filter(None, SCHEDULERS), *MORE_SCHEDULERS} == set(get_args(SchedulerName))
    for name in MORE_SCHEDULERS:
        if "lms" not in name or find_spec("scipy"):
            sd15.assert_matches(scheduler=name)


@pytest.mark.parametrize("name", ["euler", "ddim", "dpm++2m-karras", "unipc"])
def test_trailing_steps_of_a_zero_snr_model_go_from_noise_to_none_at_any_count(sd21, name):
    """At 61, diffusers' DDIM ends in noise and its Karras schedule runs off its end."""
    options = dict(prompt="", scheduler=name, timestep_spacing="trailing", rescale_betas_zero_snr=True)
    for steps in (1, 2, 7, 61):
        (job,) = sd21.pipe.start(Options(**options, num_inference_steps=steps))
        timesteps = job.request.schedule.timesteps
        assert timesteps[0] == 999 and (timesteps[-1] >= 0 if name == "ddim" else len(timesteps) >= steps)


def test_timestep_spacing_and_guidance_rescale(sdxl, sd21):
    reference = sdxl.load_reference()
    reference.scheduler = type(reference.scheduler).from_config(
        reference.scheduler.config, timestep_spacing="trailing"
    )
    trailing = sdxl.generate(timestep_spacing="trailing")
    assert (
        distance(trailing, sdxl.expected(reference=reference)) < CLOSE < distance(trailing, sdxl.generate())
    )
    assert distance(sd21.assert_matches(guidance_rescale=0.7), sd21.generate()) > 2 * CLOSE


def test_one_that_diffusers_steps_shares_a_batch_and_can_repeat_a_step(sd15, monkeypatch):
    with_scheduler(
        sd15, monkeypatch, "DPMSolverMultistepScheduler", thresholding=True, algorithm_type="sde-dpmsolver++"
    )
    requests = [SMALL | dict(prompt="a cat", scheduler=name) for name in (None, "euler-a")]
    jobs = [sd15.pipe.start(Options.parse(request))[0] for request in requests]

    def no_memory(*_):
        raise torch.OutOfMemoryError

    while not jobs[0].done:
        with monkeypatch.context() as patch, pytest.raises(DeviceMemoryError):
            patch.setattr(
                Denoiser, "_step_linearly", no_memory
            )  # The second job's, after the first has stepped.
            sd15.pipe.step(jobs)
        sd15.pipe.step(jobs)
    for job, request in zip(jobs, requests, strict=True):
        assert distance(sd15.pipe.finish(job).image, sd15.pipe(**request).images[0]) < CLOSE


@pytest.mark.skipif(bool(find_spec("scipy")), reason="needs scipy to be absent")
def test_a_default_that_needs_a_package_builds_and_says_which(sd15, tmp_path, capsys):
    model = shutil.copytree(sd15.checkpoint, tmp_path / "model")
    edit_json(
        model / "model_index.json",
        lambda index: index.update(scheduler=["diffusers", "LMSDiscreteScheduler"]),
    )
    pipe = load_eager(
        build_eager(model, tmp_path / "bundle", width=(64, 64), height=(48, 48), vae_encoder=False)
    )
    assert "pip install scipy" in capsys.readouterr().err
    with pytest.raises(RequestError, match=r"(?s)pip install scipy.*another scheduler"):
        pipe("a cat")
    assert (
        distance(pipe("a cat", scheduler="pndm", output_type="np", **SMALL).images, sd15.expected()) < CLOSE
    )
