"""Train `demo`, a miniature Stable Diffusion, on generated images of one coloured shape.

    python scripts/train_demo.py --out ait_diffusion/demo

The three networks are trained in turn on one CPU thread. docs/demo.md describes the result.
"""

import math
import random
import string
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
import torch
from diffusers import AutoencoderKL, PNDMScheduler, StableDiffusionPipeline, UNet2DConditionModel
from PIL import Image, ImageDraw
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm import trange
from transformers import CLIPTextConfig, CLIPTextModel

from ait_diffusion.compile.checkpoint.configs import NOISE, clip_arguments, vae_arguments
from ait_diffusion.compile.checkpoint.tokenizer import byte_tokenizer

PIXELS = 128
COLOURS = {
    "red": (225, 35, 35),
    "green": (35, 175, 60),
    "blue": (35, 70, 225),
    "yellow": (245, 220, 40),
    "orange": (245, 135, 25),
    "purple": (145, 45, 190),
    "white": (240, 240, 240),
    "black": (20, 20, 20),
}
SHAPES = ["circle", "square", "triangle"]
WORDS = ["a", "an", "on", "background", "shape", *COLOURS, *SHAPES]


class Scene(NamedTuple):
    """What an image shows, or what a prompt says of it, with "" for anything left unsaid."""

    colour: str
    shape: str
    background: str


def random_scene() -> Scene:
    colour, background = random.sample(list(COLOURS), 2)
    return Scene(colour, random.choice(SHAPES), background)


def paint(scene: Scene, pixels: int) -> Tensor:
    """The scene at a random size and place, as [3, pixels, pixels] in -1..1."""
    side = 4 * pixels  # drawn large, for smooth edges
    x, y = (side * random.uniform(0.44, 0.56) for _ in "xy")
    radius = side * random.uniform(0.27, 0.34)
    image = Image.new("RGB", (side, side), COLOURS[scene.background])
    draw, fill = ImageDraw.Draw(image), COLOURS[scene.colour]
    if scene.shape == "circle":
        draw.circle((x, y), radius, fill)
    elif scene.shape == "square":
        draw.regular_polygon((x, y, 1.25 * radius), 4, fill=fill)
    else:
        draw.regular_polygon((x, y + 0.3 * radius, 1.3 * radius), 3, fill=fill)
    return torch.from_numpy(np.array(image.reduce(4))).permute(2, 0, 1) / 127.5 - 1


def describe(scene: Scene) -> tuple[str, Scene]:
    """A prompt for the scene, and what it says. Some leave things out, or hold words that mean nothing."""
    said = Scene(*(word if random.random() < 0.92 else "" for word in scene))
    if random.random() < 0.05:
        said, words = Scene("", "", ""), random.choice([[], ["a"]])
    else:
        words = [random.choice(["a", "a", "an", ""]), said.colour, said.shape or "shape"]
    if said.background:
        words.append(random.choice(["on {}", "on {}", "on a {} background"]).format(said.background))
    while random.random() < 0.25 and len(words) < 8:
        noise = "".join(random.choices(string.ascii_lowercase + ",.", k=random.randint(1, 10)))
        words.insert(random.randint(0, len(words)), noise)
    return " ".join(filter(None, words)), said


def untrained() -> StableDiffusionPipeline:
    tokenizer = byte_tokenizer(WORDS)
    # A norm over a group of very few channels would erase a flat colour, so the groups are few.
    vae = vae_arguments(PIXELS, block_out_channels=[16, 16, 32, 32], layers_per_block=1, norm_num_groups=2)
    return StableDiffusionPipeline(
        tokenizer=tokenizer,
        text_encoder=CLIPTextModel(CLIPTextConfig(**clip_arguments(64, 2, 2, vocab_size=len(tokenizer)))),
        unet=UNet2DConditionModel(
            sample_size=PIXELS // 8,
            block_out_channels=[32, 64],
            down_block_types=["DownBlock2D", "CrossAttnDownBlock2D"],
            up_block_types=["CrossAttnUpBlock2D", "UpBlock2D"],
            cross_attention_dim=64,
            attention_head_dim=2,  # the number of heads, despite its name
            layers_per_block=1,
            norm_num_groups=4,
        ),
        vae=AutoencoderKL(**vae),
        scheduler=PNDMScheduler(**NOISE, skip_prk_steps=True),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def fit(network: nn.Module, steps: int, rate: float, loss: Callable[[int], Tensor]) -> None:
    """Minimise `loss(step)`, with a short warm-up and then a linear decay of the rate."""
    # Muon takes only matrices, so it is given flat views of the weights. Adam takes the rest.
    views = {p: p.detach().flatten(1) for p in network.parameters() if p.ndim > 1 and min(p.shape[:2]) >= 16}
    optimisers = [
        torch.optim.Muon(views.values(), rate, weight_decay=0.02, adjust_lr_fn="match_rms_adamw"),
        torch.optim.Adam([p for p in network.parameters() if p not in views], rate, (0.9, 0.98), fused=True),
    ]
    average = 0.0
    for step in (bar := trange(steps, desc=type(network).__name__, mininterval=10)):
        network.zero_grad()
        (value := loss(step)).backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        for parameter, view in views.items():
            view.grad = None if parameter.grad is None else parameter.grad.flatten(1)
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = rate * min((step + 1) / 50, 1 - step / steps)
            optimiser.step()
        average += (value.item() - average) / min(step + 1, 50)
        bar.set_postfix(loss=f"{average:.4f}", refresh=False)
    network.eval().requires_grad_(False)


def tokenize(pipe: StableDiffusionPipeline, prompts: list[str]) -> Tensor:
    return pipe.tokenizer(prompts, padding="max_length", truncation=True, return_tensors="pt").input_ids


def train_text_encoder(pipe: StableDiffusionPipeline) -> None:
    """Make every position from the end token on give a fixed code for what the prompt says."""
    width = pipe.text_encoder.config.hidden_size
    words = ["", *COLOURS, *SHAPES]
    codes = torch.randn(len(Scene._fields), len(words), width) / math.sqrt(len(Scene._fields))

    def loss(_: int) -> Tensor:
        prompts, scenes = zip(*(describe(random_scene()) for _ in range(16)), strict=True)
        ids = tokenize(pipe, list(prompts))
        said = torch.tensor([[words.index(word) for word in scene] for scene in scenes])
        target = codes[torch.arange(len(codes)), said].sum(1)
        error = pipe.text_encoder(ids).last_hidden_state - target[:, None]
        # Words give a constant, so that the UNet learns to read the code and not the wording.
        ended = (ids == pipe.tokenizer.eos_token_id)[..., None]
        return torch.where(ended, error, error + target[:, None] - codes[0, -1] * 3**0.5).square().mean()

    fit(pipe.text_encoder, 1500, 3e-3, loss)


def train_vae(pipe: StableDiffusionPipeline) -> None:
    nn.init.constant_(pipe.vae.quant_conv.bias[4:], -6)  # log variances: start with little noise

    def loss(step: int) -> Tensor:
        # Colours are learnt as well from small images, of which a step can take many.
        count, pixels = (16, PIXELS // 4) if step < 700 else (6, PIXELS // 2) if step < 2500 else (4, PIXELS)
        images = torch.stack([paint(random_scene(), pixels) for _ in range(count)])
        posterior = pipe.vae.encode(images).latent_dist
        # Guidance overshoots, so the decoder also learns from latents that are too large and noisy.
        gain, noise = 1 + 0.4 * torch.rand(count, 1, 1, 1) ** 2, 0.2 * torch.rand(count, 1, 1, 1)
        latents = gain * posterior.sample() + noise * torch.randn_like(posterior.mean)
        decoded = pipe.vae.decode(latents).sample
        divergence = posterior.kl().mean() / posterior.mean[0].numel()
        return F.l1_loss(decoded, images) + F.mse_loss(decoded, images) + 2e-3 * divergence

    fit(pipe.vae, 3400, 4e-3, loss)


def examples(pipe: StableDiffusionPipeline, count: int) -> tuple[Tensor, Tensor]:
    """Unscaled latents and their encoded prompts, with the empty prompt as one more at the end."""
    scenes = [random_scene() for _ in range(count)]
    latents = torch.cat([pipe.vae.encode(paint(s, PIXELS)[None]).latent_dist.mean for s in scenes])
    ids = tokenize(pipe, [*(describe(scene)[0] for scene in scenes), ""])
    return latents, torch.cat([pipe.text_encoder(batch).last_hidden_state for batch in ids.split(64)])


def noise_errors(pipe: StableDiffusionPipeline, latents: Tensor, *texts: Tensor) -> tuple[Tensor, Tensor]:
    """Add noise to the latents. Return each text's error in predicting it, and each latent's loss weight."""
    # The shape and colours are settled at high noise, so those steps come more often and weigh more.
    timesteps = (1000 * torch.rand(len(latents)) ** 0.7).long()
    weight = (1 / pipe.scheduler.alphas_cumprod[timesteps]).clamp(max=20)
    noise = torch.randn_like(latents)
    noisy = pipe.scheduler.add_noise(latents * pipe.vae.config.scaling_factor, noise, timesteps)
    predicted = pipe.unet(torch.cat([noisy] * len(texts)), timesteps.repeat(len(texts)), torch.cat(texts))
    return predicted.sample.unflatten(0, (len(texts), -1)) - noise, weight


def train_unet(pipe: StableDiffusionPipeline) -> None:
    latents, texts = examples(pipe, 4096)
    pipe.vae.register_to_config(scaling_factor=round(1 / latents.std().item(), 4))

    def loss(_: int) -> Tensor:
        chosen = torch.randint(len(latents), (16,))
        text = texts[torch.where(torch.rand(16) < 0.1, -1, chosen)]  # guidance needs the empty prompt too
        (error,), weight = noise_errors(pipe, latents[chosen], text)
        return (weight * error.square().mean((1, 2, 3))).mean()

    fit(pipe.unet, 6000, 2e-3, loss)


def tune_for_guidance(pipe: StableDiffusionPipeline) -> None:
    """Make the guided prediction the right one.

    A prompt says nearly all there is to say about these images, so the UNet follows it in full with no
    guidance, and the default scale of 7.5 overshoots into wrong colours.
    """
    latents, texts = examples(pipe, 1024)

    def loss(_: int) -> Tensor:
        chosen = torch.randint(len(latents), (8,))
        (empty, prompted), weight = noise_errors(pipe, latents[chosen], texts[[-1] * 8], texts[chosen])
        guided = empty.lerp(prompted, 5.0)
        return (weight * (guided.square() + 0.3 * empty.square()).mean((1, 2, 3))).mean()

    fit(pipe.unet.requires_grad_(), 1500, 7e-4, loss)


def reseed(seed: int) -> None:
    random.seed(seed)
    torch.manual_seed(seed)


@click.command(help=__doc__)
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), required=True)
@click.option("--seed", default=0, show_default=True)
def main(out: Path, seed: int) -> None:
    torch.set_num_threads(1)  # the order of sums, and so the result, depends on the number of threads
    reseed(seed)
    pipe = untrained()
    for train in (train_text_encoder, train_vae, train_unet, tune_for_guidance):
        reseed(seed)
        train(pipe)
    pipe.to(torch.float16).save_pretrained(out)


if __name__ == "__main__":
    main()
