"""Count how often `demo` draws what its prompt asks for, with diffusers and default options.

python -m scripts.score_demo --sheet docs/demo.png
"""

from pathlib import Path

import click
import numpy as np
import torch
from diffusers.utils import make_image_grid
from PIL import Image
from tqdm import trange

from ait_diffusion.compile.checkpoint.resolve import resolve
from scripts.train_demo import COLOURS, Scene, random_scene, reseed


def recognise(image: Image.Image) -> Scene:
    """The scene in an image, with "" for the shape unless just two colours make up 97% of it."""
    distances = np.abs(np.asarray(image, float)[:, :, None] - np.array(list(COLOURS.values()))).sum(-1)
    names = np.array(list(COLOURS))[distances.argmin(-1)]
    colour, background = names[image.height // 2, image.width // 2], names[4, 4]
    inside = names == colour
    if colour == background or (inside | (names == background)).mean() < 0.97:
        return Scene(colour, "", background)
    # A square fills its bounding box, a circle 79% of it and a triangle half.
    filled = inside.sum() / (inside.any(0).sum() * inside.any(1).sum())
    return Scene(colour, "square" if filled > 0.89 else "circle" if filled > 0.65 else "triangle", background)


@click.command(help=__doc__)
@click.option("--model", default="demo", show_default=True)
@click.option("--count", type=click.IntRange(12), default=48, show_default=True)
@click.option("--sheet", type=click.Path(path_type=Path), help="Save the first twelve images here.")
def main(model: str, count: int, sheet: Path | None) -> None:
    pipe = resolve(model).pipeline()
    pipe.set_progress_bar_config(disable=True)
    reseed(1)
    scenes = [Scene("red", "circle", "blue"), *(random_scene() for _ in range(count - 1))]
    images, right = [], 0
    for seed in trange(count):
        prompt = "a {} {} on {}".format(*scenes[seed])
        images += pipe(prompt, generator=torch.Generator().manual_seed(seed)).images
        right += (seen := recognise(images[-1])) == scenes[seed]
        click.echo(f"seed {seed}: {prompt}: {'right' if seen == scenes[seed] else ' '.join(seen)}")
    click.echo(f"{right} of {count} right")
    if sheet:
        make_image_grid(images[:12], rows=2, cols=6).save(sheet, optimize=True)


if __name__ == "__main__":
    main()
