"""diffusers' arguments, given alike to its pipelines and to ours."""

import inspect

import diffusers
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from ait_diffusion.runtime.drop_in.refusals import ARGUMENTS
from ait_diffusion.runtime.errors import RequestError, UnsupportedError
from ait_diffusion.runtime.options import Options
from tests.support.twins import SIZE, assert_same, differ, seeded
from tests.support.workflows import mask, photo

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:__array_wrap__")
PICTURES = {"": {}, "Img2Img": dict(image=photo()), "Inpaint": dict(image=photo(), mask_image=mask())}
NOISE = torch.randn(3, 4, 6, 8, generator=seeded(1))
AYS = [999, 850, 736, 545, 343, 124]


def use(pair, name, **settings):
    for pipe in pair:
        pipe.scheduler = getattr(diffusers, name).from_config(pipe.scheduler.config, **settings)
    return pair


def as_tensor(picture):
    return torch.from_numpy(np.atleast_3d(np.array(picture))).permute(2, 0, 1)[None] / 255


@pytest.mark.parametrize("task", PICTURES)
@pytest.mark.parametrize("seeds", [(7,), (7, 3, 5)], ids=["one", "list"])
def test_generators_for_more_images_than_a_batch(sd, task, seeds):
    pair = use(sd.pair(task), "EulerAncestralDiscreteScheduler")
    images = assert_same(pair, **PICTURES[task], num_images_per_prompt=3, seeds=seeds)
    assert differ(images[0], images[2])


def test_one_generator_with_a_picture_for_each_prompt_or_image(sd, nine_channels):
    pictures = [photo(1), photo(2)]
    assert_same(sd.pair("Img2Img"), ["a cat", "a dog"], pictures)
    assert_same(sd.pair("Img2Img"), "a cat", pictures, num_images_per_prompt=2)
    for strength in (1.0, 0.6):
        pair = nine_channels.pair("Inpaint")
        assert_same(pair, ["a cat", "a dog"], pictures, [mask(), mask()], strength=strength)
        assert_same(pair, "a cat", photo(), mask(), strength=strength, num_images_per_prompt=2, seeds=(1, 2))


def test_one_generator_with_a_scheduler_that_diffusers_steps(sd):
    assert_same(use(sd.pair(), "DDPMScheduler", clip_sample=True), num_images_per_prompt=3)


def test_manual_seed_repeats_a_seedless_call_and_its_seed_does_too(sd):
    _, pipe = sd.pair()
    options = dict(num_inference_steps=1, output_type="np", **SIZE)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        first, second = pipe("a cat", **options), pipe("a cat", **options)
        torch.manual_seed(0)
        assert np.array_equal(pipe("a cat", **options).images, first.images)
    assert differ(first.images, second.images)
    assert np.array_equal(pipe("a cat", seed=first.seeds[0], **options).images, first.images)


def test_latents(sd, xl, nine_channels):
    assert_same(sd.pair(), ["a", "b", "c"], latents=NOISE)
    assert_same(sd.pair(), latents=NOISE, num_images_per_prompt=3, output_type="latent")
    assert_same(sd.pair("Inpaint"), **PICTURES["Inpaint"], latents=NOISE[:1], strength=0.6)
    assert_same(xl.pair("Img2Img"), image=photo(), latents=NOISE[:1], strength=0.6)
    pair = nine_channels.pair("Inpaint")
    assert_same(pair, **PICTURES["Inpaint"], latents=NOISE[:1], masked_image_latents=NOISE[1:2], strength=0.6)


def test_eta_and_guidance_rescale(sd):
    pair = use(sd.pair(), "DDIMScheduler")
    assert differ(assert_same(pair, eta=0.7, guidance_rescale=0.5), assert_same(pair))
    assert_same(use(pair, "TCDScheduler"), eta=0.3)
    with pytest.warns(UserWarning, match="eta has no effect"):
        assert_same(use(pair, "EulerDiscreteScheduler"), eta=0.5)


@pytest.mark.parametrize("task", ["", "Img2Img"])
def test_timesteps_and_sigmas(sd, task):
    assert_same(use(sd.pair(task), "DPMSolverMultistepScheduler"), **PICTURES[task], timesteps=AYS)
    assert_same(
        use(sd.pair(task), "EulerDiscreteScheduler"), **PICTURES[task], sigmas=[14.6, 6.3, 2.1, 0.6, 0.0]
    )


def test_sdxl_second_prompts_and_negative_sizes(xl):
    pair, sizes = xl.pair(), dict(negative_original_size=(32, 32), negative_target_size=(512, 512))
    plain = assert_same(pair)
    assert differ(assert_same(pair, "a cat", "ink", negative_prompt="fog", negative_prompt_2="rain"), plain)
    assert differ(assert_same(pair, **sizes, negative_crops_coords_top_left=(8, 0)), plain)
    assert_same(xl.pair("Img2Img"), image=photo(), strength=0.8, negative_original_size=(32, 32))


@pytest.mark.parametrize("name", ["EulerDiscreteScheduler", "HeunDiscreteScheduler"])
def test_a_schedule_split_between_two_calls(xl, name):
    steps = dict(num_inference_steps=6)
    latents = assert_same(use(xl.pair(), name), denoising_end=0.5, output_type="latent", **steps)
    assert_same(use(xl.pair("Img2Img"), name), image=latents, denoising_start=0.5, **steps)
    assert_same(use(xl.pair("Inpaint"), name), image=latents, mask_image=mask(), denoising_start=0.5, **steps)


def test_a_high_resolution_second_pass(sd):
    latents = assert_same(sd.pair(), output_type="latent", num_images_per_prompt=2)
    images = assert_same(sd.pair("Img2Img"), ["a", "b"], F.interpolate(latents, scale_factor=1.5), 0.6)
    assert images.shape == (2, 72, 96, 3)


def test_arrays_and_tensors_are_not_rounded(sd):
    tensor = as_tensor(photo()) * 0.999
    pair = sd.pair("Img2Img")
    for image in (tensor, tensor[0], 2 * tensor - 1, tensor.permute(0, 2, 3, 1).numpy()):
        assert_same(pair, image=image, output_type="latent")
    assert_same(sd.pair("Inpaint"), image=tensor, mask_image=as_tensor(mask()), width=96, height=64)


def test_inpainting_is_at_the_native_size_and_can_crop_to_the_mask(sd):
    pair, pictures = sd.pair("Inpaint"), dict(image=photo(size=(200, 150)), mask_image=mask((200, 150)))
    assert assert_same(pair, **pictures, width=None, height=None).shape == (1, 128, 128, 3)
    (image,) = assert_same(pair, **pictures, padding_mask_crop=6, output_type="pil")
    assert image.size == (200, 150) and image.getpixel((0, 0)) == pictures["image"].getpixel((0, 0))


def test_results_by_position_and_by_name(sd, xl):
    for twins in (sd, xl):
        theirs, ours = (pipe("a", num_inference_steps=2, return_dict=False, **SIZE) for pipe in twins.pair())
        assert list(map(type, theirs)) == list(map(type, ours))
    result = sd.pair()[1](
        "a", num_inference_steps=1, negative_prompt=None, num_images_per_prompt=None, **SIZE
    )
    assert result[0] is result["images"] is result.images


def test_encode_prompt(sd, xl):
    for twins, args in (
        (sd, (["a", "b"], "cpu", 2, True, ["c", "d"])),
        (xl, ("a", "b")),
        (sd, ("a", "cpu", 1, False)),
    ):
        theirs, ours = (pipe.encode_prompt(*args) for pipe in twins.pair())
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    embeds = sd.pair()[1].encode_prompt(["a", "b"], "cpu", 1, True)
    assert_same(sd.pair(), prompt_embeds=embeds[0], negative_prompt_embeds=embeds[1])


PIPELINES = [
    f"StableDiffusion{family}{control}{task}Pipeline"
    for family in ("", "XL")
    for control in ("", "ControlNet")
    for task in PICTURES
]
PYTHON_ONLY = {"generator", "output_type", "return_dict", "cross_attention_kwargs"}
PYTHON_ONLY |= {"callback_on_step_end", "callback_on_step_end_tensor_inputs"}


@pytest.mark.parametrize("name", PIPELINES)
def test_every_argument_is_supported_or_refused_with_a_reason(sd, xl, name):
    parameters = dict(inspect.signature(getattr(diffusers, name).__call__).parameters)
    del parameters["self"], parameters["kwargs"]
    assert parameters.keys() <= Options.model_fields.keys() | PYTHON_ONLY | ARGUMENTS.keys()
    twins, task = (
        xl if "XL" in name else sd,
        next(task for task in ("Img2Img", "Inpaint", "") if task in name),
    )
    _, pipe = pair = twins.pair(task, control="ControlNet" in name)
    defaults = {key: parameter.default for key, parameter in parameters.items()}
    given = {"prompt": "a cat", "num_inference_steps": 4, "output_type": "np"} | PICTURES[task]
    given |= SIZE if "width" in parameters else {}
    if "ControlNet" in name:
        given["control_image" if task else "image"] = photo(1) if twins.is_xl else [photo(1), photo(2)]
    spelt_out = pipe(**defaults | given | {"generator": seeded(7)}).images
    assert np.array_equal(spelt_out, assert_same(pair, **given))  # So our defaults are diffusers'.
    for refused in parameters.keys() & ARGUMENTS.keys():
        with pytest.raises(UnsupportedError, match=rf"(?s)takes no {refused}.*refiner"):
            pipe(**given, **{refused: 1.0})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(generator=seeded(1), seed=1), "seed or generator"),
        (dict(generator=seeded(1, 2)), "2 generators for 1 images"),
        (dict(generator=7), "use seed"),
        (dict(latents=NOISE), r"latents has shape \[3, 4, 6, 8\]"),
        (dict(latents=NOISE[:1], width=96), r"takes \[1, 4, 6, 12\]"),
        (dict(latents=NOISE[:1] / 0), "not finite"),
        (dict(timesteps=AYS), "PNDMScheduler takes no timesteps"),
        (dict(timesteps=AYS[::-1], scheduler="euler"), "start with the highest"),
        (dict(timesteps=AYS, sigmas=[1.0, 0.0]), "timesteps or sigmas"),
        (dict(denoising_start=0.5), "needs image"),
        (dict(denoising_end=0.001, num_inference_steps=2), "none of them is left"),
        (dict(prompt_2="ink"), "is for SDXL"),
        (dict(cross_attention_kwargs={"gligen": {}}), "takes no gligen"),
        (dict(image=photo(), mask_image=mask((8, 8)), padding_mask_crop=4), "of one size"),
        (dict(image=photo(), mask_image=mask(), padding_mask_crop=4, output_type="np"), "pil"),
        (dict(image=torch.full((3, 48, 64), 255.0)), "floats from 0 to 1"),
    ],
)
def test_what_cannot_work_is_refused_by_name(sd, arguments, message):
    with pytest.raises(RequestError, match=message):
        sd.pair()[1]("a cat", **arguments)
