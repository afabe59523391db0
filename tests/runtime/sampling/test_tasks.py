"""Every family and task gives the image of diffusers' pipeline for it, with that pipeline's defaults."""

import numpy as np
import pytest

from ait_diffusion.runtime.errors import RequestError
from ait_diffusion.runtime.options import Options
from tests.support.reference import SCHEDULERS, distance
from tests.support.workflows import CLOSE, LONG, SMALL, mask, photo

TASKS = {
    "text": {},
    "image": dict(image=photo()),
    "inpaint": dict(image=photo(), mask_image=mask()),
    "partial": dict(image=photo(), mask_image=mask(), strength=0.6, scheduler="euler-a"),
    "control": dict(control_image=photo(1)),
    "control-image": dict(control_image=photo(1), image=photo()),
    "control-inpaint": dict(control_image=photo(1), image=photo(), mask_image=mask()),
}
CASES = {
    "sd15": ["text", "image", "inpaint", "partial"],
    "sd21": TASKS,
    "sdxl": TASKS,
    "inpainting": ["inpaint", "partial", "control-inpaint"],
    "lcm": ["text", "image"],
}


@pytest.mark.parametrize(
    ("model", "task"), [(name, task) for name, tasks in CASES.items() for task in tasks], indirect=["model"]
)
def test_each_task_matches_diffusers(model, task):
    model.assert_matches(**TASKS[task])


@pytest.mark.parametrize("scheduler", [name for name in SCHEDULERS if name])
def test_each_scheduler_starts_part_way(sd15, scheduler):
    sd15.assert_matches(**TASKS["inpaint"], strength=0.7, num_inference_steps=6, scheduler=scheduler)


@pytest.mark.parametrize("scheduler", ["euler", "dpm++2m-karras", "unipc"])
def test_v_prediction_holds_for_other_schedulers(sd21, scheduler):
    sd21.assert_matches(scheduler=scheduler)


@pytest.mark.parametrize(
    ("model", "change"),
    [
        ("sdxl", dict(negative_prompt="")),
        ("sdxl", dict(negative_prompt="fog!")),
        ("sdxl", dict(original_size=(400, 300), crops_coords_top_left=(8, 90), target_size=(77, 512))),
        ("sdxl", dict(guidance_scale=0, num_inference_steps=1, scheduler="euler-a")),  # As Turbo is run.
        ("sdxl", dict(control_image=photo(1), controlnet_conditioning_scale=0.4)),
        ("sd15", dict(clip_skip=1)),
        ("lcm", dict(guidance_scale=2.0)),
    ],
    indirect=["model"],
)
def test_each_option_changes_the_image_as_it_does_in_diffusers(model, change):
    assert distance(model.assert_matches(**change), model.generate()) > 2 * CLOSE


def test_sizes_can_be_lists_as_in_json(sdxl):
    assert np.array_equal(sdxl.generate(original_size=[400, 300]), sdxl.generate(original_size=(400, 300)))


@pytest.mark.parametrize("model", ["inpainting", "lcm"], indirect=True)
def test_a_server_can_warm_up_without_an_image(model):
    model.pipe.warm_up()
    assert model.generate().std() > 0.05


def test_lcm_has_its_own_defaults(lcm):
    (job,) = lcm.pipe.start(Options(prompt="a cat"))
    assert (job.steps, job.request.cfg_batch) == (4, 1)


def test_odd_sizes_work_with_a_controlnet_and_a_mask(sdxl):
    size = (56, 40)
    sdxl.assert_matches(
        width=56, height=40, image=photo(0, size), mask_image=mask(size), control_image=photo(1, size)
    )


def test_an_inpainting_model_without_an_image_repaints_everything(inpainting):
    everything = dict(image=photo(), mask_image=mask().point(lambda _: 255))
    assert distance(inpainting.generate(), inpainting.expected(**everything)) < CLOSE
    assert (
        distance(inpainting.generate(image=photo()), inpainting.expected(**everything, strength=0.8)) < CLOSE
    )


@pytest.mark.parametrize("model", ["sd21", "sdxl"], indirect=True)
def test_unlike_tasks_in_one_batch_equal_lone_ones(model):
    requests = [
        SMALL | dict(prompt="a cat", guidance_scale=1.0, **TASKS["control"]),
        SMALL | dict(prompt="two dogs", seed=1, **TASKS["partial"]),
        SMALL | dict(prompt="a boat", seed=2, negative_prompt="fog"),
        SMALL | dict(prompt="a tree", seed=3, **TASKS["control-image"]),
        SMALL | dict(prompt=LONG),
    ]
    jobs = [model.pipe.start(Options.parse(request))[0] for request in requests]
    assert len({job.batch_key for job in jobs}) == 2
    for picture, request in zip(list(model.pipe.generate(jobs)), requests, strict=True):
        assert distance(picture.image, model.pipe(**request).images[0]) < CLOSE


def test_each_image_of_a_request_has_its_own_seed_and_each_prompt_its_image(inpainting):
    images = inpainting.generate(
        ["a", "b"], image=[photo(0), photo(1)], mask_image=mask(), num_images_per_prompt=2
    )
    assert (
        distance(images[3], inpainting.generate("b", image=photo(1), mask_image=mask(), seed=10)[0]) < CLOSE
    )
    assert not np.array_equal(images[2], images[3])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(mask_image=mask()), "^mask_image needs image$"),
        (dict(strength=0.5), "strength needs image"),
        (dict(image=photo(), strength=0.1), "strength of 0.1 leaves none"),
        (dict(image=photo(), strength=1.5), "strength"),
        (dict(control_image=photo()), "--controlnet"),
        (dict(original_size=(1, 2)), "is for SDXL"),
        (dict(clip_skip=2), "too few layers"),
        (dict(image=[photo(), photo()]), "1 prompts and 2 images"),
        (dict(image=object()), "must be a PIL image"),
        (dict(image="no/such.png"), "cannot read the image no/such.png"),
    ],
)
def test_a_bad_request_is_named(sd15, options, message):
    with pytest.raises(RequestError, match=message):
        sd15.generate(**options)
