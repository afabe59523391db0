"""A bundle served as `serve` does it, beside the same bundle through the Python API."""

import base64
import io
import json
import secrets
import statistics
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image

from ait_diffusion.bench.cases import BenchCase
from ait_diffusion.bench.load import as_json, measure_server, raise_failures
from ait_diffusion.bench.measure import mean_difference, median_ms
from ait_diffusion.bench.runners import BundleRunner, case_options
from ait_diffusion.handlers.http.launch import HttpServer, Uvicorn
from ait_diffusion.handlers.settings import Settings
from ait_diffusion.handlers.torchserve.gateway import TorchServeGateway
from ait_diffusion.runtime.bundle.bundle import Bundle


@dataclass
class ServerRow:
    case: str
    api_ms: float  # One request at a time.
    server_ms: float
    api_images_per_second: float  # One call with as many prompts as the server has clients.
    server_images_per_second: float
    p50_ms: float  # Under that load.
    p99_ms: float
    difference: float


def local_server(kind: str, bundle: Bundle) -> Uvicorn:
    """`kind` is "http" or "torchserve"."""
    settings = Settings(key=secrets.token_urlsafe())
    if kind == "http":
        return HttpServer({"sd": str(bundle.path)}, settings)
    return TorchServeGateway(bundle, None, settings)


def compare_with_server(
    kind: str,
    bundle: Bundle,
    cases: Sequence[BenchCase],
    device: torch.device,
    rounds: int,
    requests: int,
    concurrency: int,
) -> Iterator[ServerRow]:
    with ExitStack() as stack:
        with ThreadPoolExecutor(1) as pool:  # Both sides load at once, and nothing is timed until they have.
            starting = pool.submit(stack.enter_context, local_server(kind, bundle))
            runner = BundleRunner(bundle.path, device)
            runner.pipe.warm_up()
            server = starting.result()
        stack.callback(runner.pipe.close)
        for case in cases:
            yield _measure(runner, server, case, rounds, requests, concurrency)


def _measure(
    runner: BundleRunner, server: Uvicorn, case: BenchCase, rounds: int, requests: int, concurrency: int
) -> ServerRow:
    def load(bodies: list[dict[str, Any]], **settings: Any) -> dict[str, Any]:
        report = measure_server(server.url, bodies, key=server.settings.key, **settings)
        raise_failures(report)
        return report

    pipe, device = runner.pipe, runner.pipe.device
    options = case_options(case, pipe.bundle.manifest)
    body, replies = as_json(options), []
    # Each side's first call is not timed. Their images are compared instead.
    load([body | {"response_format": "json"}], on_reply=lambda _, __, reply: replies.append(reply))
    served = Image.open(io.BytesIO(base64.b64decode(json.loads(replies[0])["images"][0])))
    difference = mean_difference(served, runner.call(case))

    api_ms, server_ms = [], []
    for _ in range(rounds):  # In turns, so that a change in the machine's speed affects both.
        api_ms.append(median_ms(lambda: runner.call(case), device, 1, 1))
        server_ms.append(load([body], concurrency=1)["p50_ms"])
    batch: dict[str, Any] = options | {"prompt": [options["prompt"]] * concurrency}
    batch_ms = [median_ms(lambda: pipe(**batch), device, 1, 3)]
    loaded = load([body | {"seed": seed} for seed in range(requests)], concurrency=concurrency)
    batch_ms.append(median_ms(lambda: pipe(**batch), device, 1, 3))
    return ServerRow(
        case=str(case),
        api_ms=statistics.median(api_ms),
        server_ms=statistics.median(server_ms),
        api_images_per_second=concurrency * case.images / statistics.mean(batch_ms) * 1e3,
        server_images_per_second=loaded["images_per_second"],
        p50_ms=loaded["p50_ms"],
        p99_ms=loaded["p99_ms"],
        difference=difference,
    )
