"""Send TorchServe mixed requests, one in ten of them bad, and check every reply against the Python API.

    python scripts/serve_soak.py --bundle DIR [--requests 1000] [--concurrency 32] [--kill]

Prints a JSON report, and exits with status 1 if a reply was wrong.
"""

import base64
import io
import json
import random
import sys
import time
from typing import Any

import click
import psutil
from PIL import Image

from ait_diffusion.bench.load import measure_server
from ait_diffusion.bench.measure import mean_difference
from ait_diffusion.handlers.torchserve.launch import TorchServe
from ait_diffusion.runtime.bundle.bundle import Bundle
from ait_diffusion.runtime.pipeline import Pipeline

REPEATS = 10  # of each good request, on average; the Python API generates each once
BAD: list[dict[str, Any]] = [
    {"width": 80_000},
    {"steps": 3},
    {"seed": "1"},
    {"guidance_scale": float("nan")},
    {"prompt": "x" * 9999},
]
TOLERANCE = 1.0  # mean difference, of 255


def good_request(rng: random.Random, bundle: Bundle) -> dict[str, Any]:
    width, height = bundle.manifest.width, bundle.manifest.height
    return {
        "prompt": f"a {rng.choice(['red', 'green', 'blue'])} {rng.choice(['circle', 'square'])} on white",
        "seed": rng.randrange(2**32),
        "num_inference_steps": rng.randint(2, 10),
        "guidance_scale": rng.choice([1.0, 4.0, 7.5, 7.5]),
        "scheduler": rng.choice([None, "ddim", "euler-a", "dpm++2m"]),
        "width": rng.choice([width.native, width.native, width.min]),
        "height": rng.choice([height.native, height.native, height.min]),
        "num_images_per_prompt": rng.choice([1, 1, 1, 2]),
    }


def is_right(body: bytes, expected: list[Image.Image]) -> bool:
    files = [base64.b64decode(text) for text in json.loads(body)["images"]] if len(expected) > 1 else [body]
    images = [Image.open(io.BytesIO(file)) for file in files]
    return [image.size for image in images] == [image.size for image in expected] and all(
        mean_difference(a, b) <= TOLERANCE for a, b in zip(images, expected, strict=True)
    )


@click.command(help=__doc__)
@click.option("--bundle", "name")
@click.option("--requests", "count", type=click.IntRange(10), default=1000, show_default=True)
@click.option("--concurrency", type=click.IntRange(1), default=32, show_default=True)
@click.option("--kill", is_flag=True, help="Kill a worker a third of the way through.")
def main(name: str | None, count: int, concurrency: int, kill: bool) -> None:
    bundle, rng = Bundle.find(name), random.Random(0)
    kinds = [good_request(rng, bundle) for _ in range(count // REPEATS)]
    with Pipeline.load(bundle.path) as pipe:
        expected = [pipe(**values).images for values in kinds]
    chosen = [rng.randrange(len(kinds)) for _ in range(count)]
    requests = [{**kinds[kind], **(rng.choice(BAD) if i % 10 == 9 else {})} for i, kind in enumerate(chosen)]
    replies: list[tuple[int, int, bytes, float]] = []
    memory: list[int] = []
    killed = float("inf")

    with TorchServe(bundle, port=0) as server:
        worker = psutil.Process(server.manage().json()[0]["workers"][0]["pid"])

        def note(index: int, status: int, body: bytes) -> None:
            nonlocal killed
            replies.append((index, status, body, time.monotonic()))
            if kill and index == count // 3:
                killed = time.monotonic()
                worker.kill()
            elif not kill and (index + 1) % (count // 10) == 0:
                memory.append(worker.memory_info().rss // 2**20)

        report = measure_server(
            server.url, requests, concurrency=concurrency, key=server.key(), on_reply=note
        )

    wrong, lost = [], 0
    for index, status, body, when in replies:
        if status >= 500 and when > killed:
            lost += 1
        elif not (
            status == 400 if index % 10 == 9 else status == 200 and is_right(body, expected[chosen[index]])
        ):
            wrong.append({"request": index, "status": status})
    report |= {"wrong": wrong, **({"lost_with_the_worker": lost} if kill else {"worker_rss_mib": memory})}
    click.echo(json.dumps(report, indent=2))
    sys.exit(1 if wrong or lost > concurrency else 0)


if __name__ == "__main__":
    main()
