"""Several ControlNets and an IP-Adapter, against diffusers', and what a request that leaves them out runs."""

import base64
import io
import json

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from PIL import Image

from ait_diffusion.cli import main
from ait_diffusion.runtime.errors import RequestError
from ait_diffusion.runtime.options import Options
from ait_diffusion.runtime.parameters import KEY
from tests.runtime.drop_in.test_calls import as_tensor
from tests.support.eager import use_eager
from tests.support.reference import distance
from tests.support.twins import SIZE, assert_same, differ
from tests.support.workflows import CLOSE, SMALL, encoded, mask, photo

BOTH = [photo(1), photo(2)]


@pytest.fixture
def modules_run(sd, monkeypatch):
    """The names of the modules that run, in order."""
    executor, names = sd.pair()[1].executor, []
    run = executor.run
    monkeypatch.setattr(
        executor, "run", lambda module, **inputs: (names.append(module.name), run(module, **inputs))[1]
    )
    return names


def test_lists_of_images_scales_and_ranges(sd):
    pair = sd.pair(control=True)
    plain = assert_same(pair, "a cat", BOTH)
    assert differ(assert_same(pair, "a cat", BOTH, controlnet_conditioning_scale=[2.0, 0.0]), plain)
    ranges = dict(control_guidance_start=[0.0, 0.4], control_guidance_end=[0.6, 0.8])
    assert differ(assert_same(pair, "a cat", BOTH, **ranges), plain)
    assert differ(assert_same(pair, "a cat", BOTH, guess_mode=True), plain)
    assert_same(pair, ["a", "b"], [BOTH, BOTH[::-1]], width=72, height=40)


def test_a_range_counts_the_steps_that_denoising_end_cuts_off(xl):
    assert_same(
        xl.pair(control=True),
        image=photo(1),
        control_guidance_end=0.5,
        denoising_end=0.7,
        num_inference_steps=8,
    )


def test_an_inpainting_controlnet_sees_its_hole_and_is_cropped_too(sd, xl):
    holed = torch.where(as_tensor(mask()) > 0.5, -1, as_tensor(photo()))
    pair, pictures = sd.pair("Inpaint", control=True), dict(image=photo(), mask_image=mask())
    assert_same(pair, **pictures, control_image=[holed, holed])
    assert_same(
        xl.pair("Inpaint", control=True),
        **pictures,
        control_image=photo(1),
        padding_mask_crop=2,
        output_type="pil",
    )


def test_the_base_and_plus_adapters_with_a_scale_for_all_or_by_block(sd, xl):
    for twins in (sd, xl):
        pair = twins.pair(image_prompt=True)
        images = [assert_same(pair, ip_adapter_image=photo(3), num_images_per_prompt=2)[0]]
        for scale in (0.4, {"up": {"block_0" if twins.is_xl else "block_1": [0.0, 2.0]}, "mid": 1.5}, 1.0):
            for pipe in pair:
                pipe.set_ip_adapter_scale(scale)
            images.append(assert_same(pair, ip_adapter_image=[photo(3)], guidance_scale=1.0)[0])
        assert all(map(differ, images, images[1:]))
        embeds = pair[0].prepare_ip_adapter_image_embeds(photo(4), None, "cpu", 1, True)
        assert_same(pair, ip_adapter_image_embeds=embeds)


def test_an_adapter_with_controlnets(sd, xl):
    assert_same(sd.pair(control=True, image_prompt=True), image=BOTH, ip_adapter_image=photo(3))
    pair = xl.pair("Img2Img", control=True, image_prompt=True)
    assert_same(pair, image=photo(), control_image=photo(1), ip_adapter_image=photo(3))


def test_a_request_runs_only_what_it_uses_on_one_copy_of_the_weights(sd, modules_run):
    _, pipe = sd.pair()

    def run(**options):
        modules_run.clear()
        pipe("a cat", **SMALL | dict(num_inference_steps=2, scheduler="ddim") | options)
        return [name for name in modules_run if name not in ("clip", "conditioning", "vae")]

    assert run() == run(ip_adapter_image=photo(), ip_adapter_scale=0) == ["unet", "unet"]
    assert run(ip_adapter_image=photo()) == ["unet_ip", "unet_ip"]
    second = ["control_2", "controlnet_conditioning_2", "controlnet_2", "unet_control", "unet"]
    assert run(control_image=[None, photo()], control_guidance_end=0.5) == second
    assert run(control_image=BOTH, controlnet_conditioning_scale=[0, 1], control_guidance_end=0.5) == second
    for name in ("unet_control", "unet_ip", "unet_control_ip"):
        pairs = zip(pipe.modules[name].weights.values(), pipe.modules["unet"].weights.values(), strict=True)
        assert (
            all(ours is plain for ours, plain in pairs)
            and f"{name}.safetensors" not in pipe.bundle.manifest.files
        )


def test_requests_that_use_different_ones_share_a_batch(sd):
    _, pipe = sd.pair()
    requests = [
        dict(control_image=[photo(1), None], guidance_scale=1.0),
        dict(ip_adapter_image=photo(3)),
        dict(control_image=BOTH, control_guidance_start=0.5, ip_adapter_image=photo(4)),
        {},
    ]
    jobs = [pipe.start(Options.parse(SMALL | {"prompt": "a cat"} | each))[0] for each in requests]
    for result, request in zip(pipe.generate(jobs), requests, strict=True):
        assert distance(result.image, pipe("a cat", **SMALL | request).images[0]) < CLOSE


def test_a_servers_json_carries_them_and_the_png_records_them(sd):
    _, pipe = sd.pair()
    np.save(file := io.BytesIO(), noise := np.random.default_rng(0).normal(size=(1, 4, 6, 8)))
    picture, latents = (base64.b64encode(x).decode() for x in (encoded(photo(1)), file.getvalue()))
    shared = SMALL | dict(prompt="a cat", ip_adapter_scale={"up": 0.5}, control_guidance_end=[1, 0.5])
    sent = shared | dict(control_image=[None, picture], ip_adapter_image=picture, latents=latents)
    (result,) = pipe.generate(pipe.start(Options.parse(json.loads(json.dumps(sent)))))
    direct = pipe(**shared, control_image=[None, photo(1)], ip_adapter_image=photo(1), latents=noise)
    assert result.image == direct.images[0]
    stored = json.loads(result.image.info[KEY])
    assert stored["needs"] == ["control_image", "ip_adapter_image", "latents", "scheduler"]
    assert stored["options"]["controlnet_conditioning_scale"] == [0, 1]


def test_the_command_line_takes_a_flag_for_each(sd, tmp_path, monkeypatch):
    _, pipe = sd.pair()
    if not sd.is_compiled:
        use_eager(monkeypatch)
    monkeypatch.chdir(tmp_path)
    photo(1).save("edges.png")
    flags = (
        "--control-image - --control-image edges.png --controlnet-conditioning-scale 1,0.5 --seed 7 --steps 4"
    )
    flags += ' --ip-adapter-image edges.png --ip-adapter-scale {"up":2} --control-guidance-end 0.8'
    CliRunner().invoke(
        main, ["generate", "a", "--bundle", str(pipe.bundle.path), *flags.split()], catch_exceptions=False
    )
    options = dict(
        control_image=[None, photo(1)], controlnet_conditioning_scale=0.5, control_guidance_end=0.8
    )
    expected = pipe("a", **SMALL | options, ip_adapter_image=photo(1), ip_adapter_scale={"up": 2}).images[0]
    assert distance(Image.open("image.png"), expected) == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(control_image=photo()), "2 ControlNet.*control_image has 1"),
        (dict(control_image=BOTH, controlnet_conditioning_scale=[1.0]), "scale has 1"),
        (dict(control_image=BOTH, control_guidance_start=0.5, control_guidance_end=0.5), "must be below"),
        (dict(guess_mode=True), "need a control_image"),
        (dict(ip_adapter_scale=0.5), "needs ip_adapter_image"),
        (dict(ip_adapter_image=BOTH), "one IP-Adapter"),
        (dict(ip_adapter_image=photo(size=(4000, 2))), "times as long"),
        (
            dict(ip_adapter_image=photo(), ip_adapter_scale={"up": {"block_0": 1}}),
            "0 transformers in up block_0",
        ),
        (dict(ip_adapter_image_embeds=[torch.zeros(1, 1, 24)]), r"takes \[2, 1, 24\]"),
    ],
)
def test_mistakes_are_named(sd, arguments, message):
    with pytest.raises(RequestError, match=message):
        sd.pair()[1]("a cat", **arguments, **SIZE)
