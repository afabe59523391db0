"""Package a bundle, serve the archive with TorchServe, and time it beside the Python API.

    python scripts/serve_check.py --bundle DIR --out FILE.json

The file is written again after each result, so a run that is cut short keeps what it had.
"""

import io
import os
import shutil
import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click
import httpx
import numpy as np
from PIL import Image
from report import Report

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from ait_diffusion.handlers.load import measure_server
from ait_diffusion.handlers.torchserve import archive
from ait_diffusion.handlers.torchserve.launch import TorchServe
from ait_diffusion.runtime.bundle import Bundle
from ait_diffusion.runtime.paths import find_bundle

CONCURRENCY = 8


def lone(pipe: Any, server: TorchServe, values: dict[str, Any], repeats: int) -> dict[str, Any]:
    """Medians of one request at a time, after one that is not timed, and whether the pictures agree."""
    image, bodies, times = pipe(**values).images[0], [], []
    for _ in range(repeats):
        start = time.perf_counter()
        pipe(**values)
        times.append(1000 * (time.perf_counter() - start))
    first = measure_server(
        server.url, [values], key=server.key(), on_reply=lambda *reply: bodies.append(reply[2])
    )
    if first["first_error"]:
        raise click.ClickException(first["first_error"])
    served = measure_server(server.url, [values] * repeats, concurrency=1, key=server.key())
    difference = np.abs(np.asarray(Image.open(io.BytesIO(bodies[0])), float) - np.asarray(image, float))
    return {
        "size": image.size,
        "api_ms": statistics.median(times),
        "server_ms": served["p50_ms"],
        "server_first_ms": first["p50_ms"],
        "png_bytes": len(bodies[0]),
        "mean_pixel_difference": difference.mean(),
    }


def batched(pipe: Any, server: TorchServe, values: dict[str, Any], count: int) -> dict[str, Any]:
    requests = [{**values, "prompt": f"picture number {i}", "seed": i} for i in range(count)]
    prompts = [request["prompt"] for request in requests[:CONCURRENCY]]
    pipe(**{**values, "prompt": prompts, "num_inference_steps": 2})
    start = time.perf_counter()
    pipe(**{**values, "prompt": prompts})
    api = len(prompts) / (time.perf_counter() - start)
    served = measure_server(server.url, requests, concurrency=CONCURRENCY, key=server.key())
    return {**served, "api_images_per_second": api, "share_of_api": served["images_per_second"] / api}


@click.command(help=__doc__)
@click.option("--bundle", "name")
@click.option("--out", required=True, type=click.Path(dir_okay=False, path_type=Path))
@click.option("--steps", default=50, show_default=True)
@click.option("--seconds", default=57.0, show_default=True, help="Stop with status 124 after this long.")
def main(name: str | None, out: Path, steps: int, seconds: float) -> None:
    report, bundle = Report(out), Bundle.open(find_bundle(name))
    scratch = Path(tempfile.mkdtemp(prefix="serve-check-"))
    logs: list[Path] = []

    def keep_log() -> None:
        for log in filter(Path.exists, logs):
            shutil.copyfile(log, out.with_suffix(".log"))
        shutil.rmtree(scratch, ignore_errors=True)

    def give_up() -> None:
        report.add("timed_out", True)
        keep_log()
        os._exit(124)  # the launcher's watcher then stops the server

    def start(stack: ExitStack) -> TorchServe:
        archive.package(bundle, scratch / "sd.mar")
        report.add("archive_bytes", (scratch / "sd.mar").stat().st_size)
        server = TorchServe(scratch / "sd.mar", port=0)
        logs.append(server.log)
        stack.enter_context(server)
        report.add("workers_ready", len(server.manage().json()[0]["workers"]))
        return server

    timer = threading.Timer(seconds, give_up)
    timer.daemon = True
    timer.start()
    with ExitStack() as stack:
        stack.callback(keep_log)
        with ThreadPoolExecutor(1) as pool:  # both sides load at once; nothing is timed until they have
            starting = pool.submit(start, stack)
            import torch

            from ait_diffusion.runtime.pipeline import Pipeline

            pipe = Pipeline.load(bundle.path)
            pipe.set_progress_bar_config(disable=True)
            pipe.warm_up()
            manifest = bundle.manifest
            device = (
                torch.cuda.get_device_name() if manifest.device_type == "cuda" else f"{os.cpu_count()} CPUs"
            )
            setup = {"device": device, "torch": torch.__version__, "max_batch": manifest.max_batch}
            report.add("setup", {**setup, "steps": steps, "safety_checker": bool(manifest.safety_checker)})
            server = starting.result()
        values = {"prompt": "a lighthouse at dusk", "num_inference_steps": steps, "seed": 0}
        report.add("lone", lone(pipe, server, values, repeats=5))
        report.add("concurrent", batched(pipe, server, values, count=4 * CONCURRENCY))
        tall = min(manifest.height.max, manifest.height.native * 3 // 2)
        report.add("lone_tall", lone(pipe, server, {**values, "height": tall}, repeats=3))
        lines = httpx.get(server.metrics_url, trust_env=False).text.splitlines()
        report.add("metrics", [line for line in lines if line.startswith("ait_") and "_bucket" not in line])


if __name__ == "__main__":
    main()
