"""The load generator: requests to a running server, a fixed number at a time."""

import base64
import io
import json
import statistics
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import httpx
from PIL import Image

from ait_diffusion.runtime.errors import AitDiffusionError, RequestError


class _Reply(NamedTuple):
    status: int
    seconds: float
    images: int = 0
    error: str = ""


def as_json(options: Mapping[str, Any]) -> dict[str, Any]:
    """`options` with each PIL image as a server takes it."""

    def encode(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(encode, value))
        if not isinstance(value, Image.Image):
            return value
        value.save(file := io.BytesIO(), "PNG")
        return base64.b64encode(file.getvalue()).decode()

    return {name: encode(value) for name, value in options.items()}


def raise_failures(report: Mapping[str, Any]) -> None:
    if failed := report["requests"] - report["statuses"].get(200, 0):
        raise AitDiffusionError(
            f"{failed} of {report['requests']} requests failed", cause=report["first_error"]
        )


def measure_server(
    url: str,
    requests: Sequence[Mapping[str, Any]],
    *,
    concurrency: int = 8,
    key: str | None = None,
    timeout: float = 600,
    on_reply: Callable[[int, int, bytes], object] | None = None,
) -> dict[str, Any]:
    """POST each request to `url`, `concurrency` at a time, and report throughput and latency.

    Both count only replies with status 200. Status 0 stands for no reply. `on_reply` is given each
    request's index, status and body.
    """
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or not parts.path.strip("/"):
        raise RequestError(
            f"{url} is not a model's URL", fix="give one like http://HOST:PORT/predictions/NAME"
        )
    headers = {"Content-Type": "application/json"}
    if key:
        headers["Authorization"] = f"Bearer {key}"
    limits = httpx.Limits(max_connections=concurrency, max_keepalive_connections=concurrency)

    def send(index: int) -> _Reply:
        sent = time.perf_counter()
        try:
            response = client.post(url, content=json.dumps(requests[index]))
            status, body = response.status_code, response.content
        except httpx.TransportError as error:
            status, body = 0, f"{type(error).__name__}: {error}".encode()
        seconds = time.perf_counter() - sent
        if on_reply:
            on_reply(index, status, body)
        if status == 200:
            return _Reply(status, seconds, images=requests[index].get("num_images_per_prompt", 1))
        return _Reply(status, seconds, error=body[:500].decode(errors="replace").strip())

    # No proxy, which would be timed too. After Ctrl-C, `map` cancels the requests that were not sent.
    with (
        httpx.Client(headers=headers, limits=limits, timeout=timeout, trust_env=False) as client,
        ThreadPoolExecutor(concurrency) as pool,
    ):
        start = time.perf_counter()
        replies = list(pool.map(send, range(len(requests))))
        seconds = time.perf_counter() - start
    latencies = sorted(1000 * reply.seconds for reply in replies if reply.status == 200)
    return {
        "requests": len(requests),
        "concurrency": concurrency,
        "seconds": seconds,
        "images_per_second": sum(reply.images for reply in replies) / seconds,
        "p50_ms": statistics.median(latencies) if latencies else None,
        "p99_ms": latencies[-(len(latencies) // 100) - 1] if latencies else None,
        "statuses": dict(sorted(Counter(reply.status for reply in replies).items())),
        "first_error": next((reply.error for reply in replies if reply.error), None),
    }
