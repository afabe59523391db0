"""Send a server mixed requests, one in ten of them bad, and check every reply against the Python API.

    python scripts/serve_soak.py --bundle DIR [--server http] [--kill] [--reload] [--varied]

Prints a JSON report, and exits with status 1 if a reply was wrong, or missing for any reason but the kill.
"""

import base64
import io
import itertools
import json
import random
import re
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click
import psutil
from PIL import Image

from ait_diffusion.bench.load import measure_server
from ait_diffusion.bench.measure import mean_difference
from ait_diffusion.bench.seeded_lora import write_seeded_lora
from ait_diffusion.bench.server import local_server
from ait_diffusion.handlers.http.launch import HttpServer
from ait_diffusion.handlers.packaging import with_loras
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


def variation(rng: random.Random, bundle: Bundle) -> dict[str, Any]:
    """Any size in the bundle's range, and any of its LoRAs."""
    extents = {"width": bundle.manifest.width, "height": bundle.manifest.height}
    size = {name: rng.randrange(e.min, e.max + 1, e.multiple) for name, e in extents.items()}
    return size | {"loras": {name: rng.random() for name in bundle.manifest.loras if rng.random() < 0.5}}


def add_loras(bundle: Bundle, stack: ExitStack) -> Bundle:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ait-diffusion-")))
    files = {f"l{n}": write_seeded_lora(bundle, folder / f"l{n}.safetensors", 4, n) for n in range(3)}
    return stack.enter_context(with_loras(bundle, files))


def workers() -> list[psutil.Process]:
    children = psutil.Process().children(recursive=True)
    running = (child for child in children if child.status() != psutil.STATUS_ZOMBIE)
    return [child for child in running if re.search(r"service[._]worker", " ".join(child.cmdline()))]


def is_right(body: bytes, expected: list[Image.Image]) -> bool:
    files = [base64.b64decode(text) for text in json.loads(body)["images"]] if len(expected) > 1 else [body]
    images = [Image.open(io.BytesIO(file)) for file in files]
    return [image.size for image in images] == [image.size for image in expected] and all(
        mean_difference(a, b) <= TOLERANCE for a, b in zip(images, expected, strict=True)
    )


@click.command(help=__doc__)
@click.option("--bundle", "name")
@click.option("--server", "kind", type=click.Choice(["torchserve", "http"]), default="torchserve")
@click.option("--requests", "count", type=click.IntRange(10), default=1000, show_default=True)
@click.option("--concurrency", type=click.IntRange(1), default=32, show_default=True)
@click.option("--kill", is_flag=True, help="Kill a worker a quarter of the way through.")
@click.option("--reload", is_flag=True, help="Reload the bundle half-way through, as SIGHUP does.")
@click.option("--varied", is_flag=True, help="Use every size in the bundle's range, and three LoRAs.")
def main(
    name: str | None, kind: str, count: int, concurrency: int, kill: bool, reload: bool, varied: bool
) -> None:
    if reload and kind != "http":
        raise click.UsageError("--reload needs --server http")
    stack = click.get_current_context().with_resource(ExitStack())
    bundle, rng = add_loras(Bundle.find(name), stack) if varied else Bundle.find(name), random.Random(0)
    kinds = [
        good_request(rng, bundle) | (variation(rng, bundle) if varied else {})
        for _ in range(count // REPEATS)
    ]
    with Pipeline.load(bundle.path) as pipe:
        expected = [pipe(**values).images for values in kinds]
    chosen = [rng.randrange(len(kinds)) for _ in range(count)]
    requests = [{**kinds[kind], **(rng.choice(BAD) if i % 10 == 9 else {})} for i, kind in enumerate(chosen)]
    replies: list[tuple[int, int, bytes, float]] = []
    memory: list[int] = []
    killed = reloaded = float("inf")
    counter = itertools.count(1)
    server = stack.enter_context(local_server(kind, bundle))
    worker = workers()[0]

    def note(index: int, status: int, body: bytes) -> None:
        nonlocal killed, reloaded, worker
        replies.append((index, status, body, time.monotonic()))
        answered = next(counter)
        if kill and answered == count // 4:
            killed = time.monotonic()
            worker.kill()
        elif reload and answered == count // 2 and isinstance(server, HttpServer):
            reloaded, worker = time.monotonic(), workers()[0]
            server.reload()
        elif not (kill or reload) and answered % (count // 10) == 0:
            memory.append(worker.memory_info().rss // 2**20)

    key = server.settings.key
    report = measure_server(server.url, requests, concurrency=concurrency, key=key, on_reply=note)
    if reload:
        report["reloaded_under_load"] = not worker.is_running()

    wrong, lost = [], 0
    for index, status, body, when in replies:
        if status >= 500 and killed < when < reloaded:
            lost += 1
        elif not (
            status == 400 if index % 10 == 9 else status == 200 and is_right(body, expected[chosen[index]])
        ):
            wrong.append({"request": index, "status": status})
    report |= {"wrong": wrong, "lost_with_the_worker": lost, "worker_rss_mib": memory}
    click.echo(json.dumps(report, indent=2))
    sys.exit(1 if wrong or lost > concurrency else 0)


if __name__ == "__main__":
    main()
