"""The shipped weights, run by diffusers."""

import pytest
import torch
from PIL import Image

from ait_diffusion.compile.checkpoint.resolve import resolve
from scripts.score_demo import recognise
from scripts.train_demo import Scene, paint, random_scene, reseed, untrained


@pytest.fixture(scope="module")
def pipe():
    return resolve("demo").pipeline()


def test_colours_follow_the_prompt_and_so_do_most_shapes(pipe):
    reseed(0)
    scenes = [Scene("red", "circle", "blue"), *(random_scene() for _ in range(11))]
    prompts = ["a {} {} on {}".format(*scene) for scene in scenes]
    generators = [torch.Generator().manual_seed(seed) for seed in range(len(scenes))]
    images = pipe(prompts, num_inference_steps=15, generator=generators).images
    seen = [recognise(image) for image in images]
    assert images[0].size == (128, 128) and seen[0] == scenes[0]
    assert [(s.colour, s.background) for s in seen] == [(s.colour, s.background) for s in scenes]
    assert sum(ours == asked for ours, asked in zip(seen, scenes, strict=True)) >= 8  # 4 by chance


def test_the_judge_recognises_the_training_images():
    reseed(0)
    for scene in (random_scene() for _ in range(30)):
        pixels = (paint(scene, 128) * 127.5 + 127.5).byte().permute(1, 2, 0)
        assert recognise(Image.fromarray(pixels.numpy())) == scene


def test_it_is_small_and_is_the_model_that_the_script_trains(pipe):
    assert sum(path.stat().st_size for path in resolve("demo").folder.rglob("*.*")) < 8e6
    fresh = untrained()
    assert pipe.tokenizer.get_vocab() == fresh.tokenizer.get_vocab()
    for part in ("text_encoder", "unet", "vae"):
        assert str(getattr(pipe, part)) == str(getattr(fresh, part))
