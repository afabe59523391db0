"""The compiled pipeline generates what diffusers generates."""

import numpy as np
import pytest
import torch
from PIL import Image

from ait_diffusion import Pipeline
from ait_diffusion.runtime.errors import DeviceMemoryError, RequestError
from ait_diffusion.runtime.options import Options
from tests.support.reference import SCHEDULERS, DiffusersReference, distance

SMALL = dict(seed=7, num_inference_steps=3, width=64, height=64)
# In levels of 255. Far below the promised 1, since a wrong scheduler setting can cost less than that.
CLOSE = 0.05


@pytest.fixture(scope="module")
def pipe(narrow_bundle):
    with Pipeline.load(narrow_bundle) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def reference(narrow_checkpoint):
    return DiffusersReference(narrow_checkpoint)


def generate(pipe, prompt="a cat", **options):
    return pipe(prompt, output_type="np", **SMALL | options).images


@pytest.mark.parametrize("size", [(64, 64), (128, 64), (72, 104)], ids=["square", "wide", "ragged"])
@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_each_scheduler_matches_diffusers(pipe, reference, scheduler, size):
    options = SMALL | dict(scheduler=scheduler, num_inference_steps=6, width=size[0], height=size[1])
    assert distance(generate(pipe, **options), reference("a cat", **options)) < CLOSE


def test_the_defaults_are_those_of_diffusers(pipe, reference):
    (image,) = pipe("a lighthouse", seed=0).images
    assert (image.size, image.mode) == ((128, 128), "RGB")
    assert distance(image, reference("a lighthouse", seed=0, output_type="pil")[0]) < CLOSE


@pytest.mark.parametrize(
    "change",
    [
        dict(prompt=""),
        dict(prompt='  Ünï "cödé" 灯台\n$HOME {x}'),
        dict(negative_prompt="two dogs"),
        dict(guidance_scale=15),
        dict(guidance_scale=1),
        dict(guidance_scale=0.5),
        dict(seed=2**40),
        dict(num_inference_steps=1, scheduler="euler"),
    ],
    ids=str,
)
def test_each_option_changes_the_image_as_it_does_in_diffusers(pipe, reference, change):
    options = SMALL | dict(prompt="a cat") | change
    image = generate(pipe, **options)
    assert distance(image, reference(**options)) < CLOSE
    assert distance(image, generate(pipe)) > 10 * CLOSE


def test_skipped_guidance_ignores_the_negative_prompt(pipe):
    assert np.array_equal(
        generate(pipe, guidance_scale=1), generate(pipe, guidance_scale=0, negative_prompt="dogs")
    )


def test_more_images_than_the_built_batch_come_in_order(pipe, reference):
    options = SMALL | dict(negative_prompt=["fog", "rain"], num_images_per_prompt=3, scheduler="euler-a")
    result = pipe(["a cat", "two dogs"], output_type="np", **options)
    assert result.seeds == list(range(7, 13)) and len(result.seeds) > pipe.bundle.manifest.max_batch
    assert max(map(distance, result.images, reference(["a cat", "two dogs"], **options))) < CLOSE


def test_a_random_seed_is_reported_and_generates_the_image_again(pipe):
    first, second = (pipe("a cat", output_type="np", **SMALL | dict(seed=None)) for _ in range(2))
    assert first.seeds != second.seeds
    assert np.array_equal(first.images, generate(pipe, seed=first.seeds[0]))


def test_drawing_leaves_the_global_generator_alone(pipe):
    state = torch.get_rng_state()
    generate(pipe, scheduler="euler-a", num_inference_steps=5)
    assert torch.equal(state, torch.get_rng_state())


def test_unlike_jobs_that_join_and_leave_a_batch_equal_lone_ones(pipe):
    requests = [
        SMALL | dict(prompt="a cat", num_inference_steps=5),
        SMALL | dict(prompt="two dogs", seed=1, scheduler="lcm", guidance_scale=1.0),
        SMALL | dict(prompt="a boat", seed=2, scheduler="unipc", negative_prompt="fog"),
        SMALL | dict(prompt="a tree", seed=3, scheduler="euler-a", guidance_scale=3.0),
    ]
    waiting, jobs = [pipe.start(Options.parse(request))[0] for request in requests], []
    while waiting or not all(job.done for job in jobs):
        jobs += [waiting.pop(0)] if waiting else []
        pipe.step([job for job in jobs if not job.done])
    for job, request in zip(jobs, requests, strict=True):
        assert distance(pipe.finish(job).image, pipe(**request).images[0]) < CLOSE


@pytest.mark.parametrize("failing_step", [0, 2, 3])
def test_a_step_that_runs_out_of_memory_can_be_repeated_and_changes_no_image(pipe, monkeypatch, failing_step):
    options = SMALL | dict(scheduler="euler-a", num_inference_steps=4, num_images_per_prompt=3)
    expected, jobs = generate(pipe, **options), pipe.start(Options(prompt="a cat", **options))
    for _ in range(failing_step):
        pipe.step(jobs)
    products, multiply = iter([True, False]), torch.mv

    def fail_at_the_second_job(*args, **named):
        if not next(products):
            raise torch.OutOfMemoryError
        return multiply(*args, **named)

    with monkeypatch.context() as patch, pytest.raises(DeviceMemoryError):
        patch.setattr(torch, "mv", fail_at_the_second_job)
        pipe.step(jobs)
    assert [job.step for job in jobs] == [failing_step] * 3
    while not jobs[0].done:
        pipe.step(jobs)
    assert np.array_equal([pipe.finish(job, "np").tensor for job in jobs], expected)


@pytest.mark.parametrize("output_type", ["pil", "np", "pt", "latent"])
def test_output_types_are_those_of_diffusers(pipe, reference, output_type):
    options = SMALL | dict(width=96, num_images_per_prompt=2, output_type=output_type)
    result, expected = pipe("a cat", **options), reference("a cat", **options)
    assert type(result.images) is type(expected) and result.nsfw_content_detected is None
    if output_type == "pil":
        assert all(isinstance(image, Image.Image) for image in result.images)
        assert distance(result.images, expected) < CLOSE
    else:
        torch.testing.assert_close(result.images, expected, atol=2e-3, rtol=1e-3)


def test_numpy_numbers_are_numbers(pipe):
    assert np.array_equal(generate(pipe, seed=np.int64(7), guidance_scale=np.float32(7.5)), generate(pipe))


def test_the_progress_bar_counts_every_step(pipe, capsys):
    pipe.set_progress_bar_config(disable=False)
    generate(pipe, scheduler="euler", num_images_per_prompt=2)
    pipe.set_progress_bar_config(disable=True)
    assert "6/6" in capsys.readouterr().err


def test_a_size_out_of_range_is_refused_with_the_command_that_builds_it(pipe, narrow_checkpoint):
    with pytest.raises(RequestError, match=r"512x32 .* width 64:256 and height 64:256") as caught:
        generate(pipe, width=512, height=32)
    assert caught.value.fix.startswith(f"compile.py --model {narrow_checkpoint} ")
    assert "--width 64:512 --height 32:256" in caught.value.fix
    assert f"--no-safety-checker --out {pipe.bundle.path} --device cpu" in caught.value.fix


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(width=100), "width: .*multiple of 8"),
        (dict(num_inference_steps=0), "num_inference_steps"),
        (dict(num_inference_steps=10**9), "num_inference_steps"),
        (dict(num_images_per_prompt=10**9), "num_images_per_prompt"),
        (dict(guidance_scale=float("nan")), "guidance_scale"),
        (dict(seed=-1), "seed"),
        (dict(scheduler="restart"), "euler-a"),
        (dict(scheduler="lcm", num_inference_steps=60), "lcm scheduler cannot run 60 steps"),
        (dict(steps=3), r"(?s)steps: unknown option.*num_inference_steps"),
        (dict(output_type="jpeg"), "output_type"),
        (dict(prompt=3), "prompt"),
        (dict(prompt=[]), "0 prompts"),
        (dict(prompt="\ud83d"), "prompt"),
        (dict(negative_prompt=["a", "b"]), "2 negative prompts"),
    ],
    ids=ascii,
)
def test_a_bad_option_is_named(pipe, options, message):
    with pytest.raises(RequestError, match=message):
        pipe(**SMALL | dict(prompt="a cat") | options)
