"""The load generator behind `bench --server`."""

import http.client
import json
import queue
import statistics
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from typing import Any
from urllib.parse import urlsplit

from ait_diffusion.runtime.errors import RequestError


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
    connect = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
    headers = {"Content-Type": "application/json", **({"Authorization": f"Bearer {key}"} if key else {})}
    waiting: queue.SimpleQueue[int] = queue.SimpleQueue()
    for index in range(len(requests)):
        waiting.put(index)
    replies: list[tuple[int, float, int, str]] = []  # status, seconds, images, error

    def client(_: int) -> None:
        with closing(connect(parts.netloc, timeout=timeout)) as connection, suppress(queue.Empty):
            while True:
                index = waiting.get_nowait()
                sent = time.perf_counter()
                try:
                    connection.request("POST", parts.path, json.dumps(requests[index]).encode(), headers)
                    response = connection.getresponse()
                    status, body = response.status, response.read()
                except (OSError, http.client.HTTPException) as error:
                    connection.close()
                    status, body = 0, f"{type(error).__name__}: {error}".encode()
                images = requests[index].get("num_images_per_prompt", 1) if status == 200 else 0
                problem = "" if status == 200 else body[:500].decode(errors="replace").strip()
                replies.append((status, time.perf_counter() - sent, images, problem))
                if on_reply:
                    on_reply(index, status, body)

    start = time.perf_counter()
    with ThreadPoolExecutor(concurrency) as pool:
        try:
            list(pool.map(client, range(concurrency)))
        finally:  # after Ctrl-C, send no more
            with suppress(queue.Empty):
                while True:
                    waiting.get_nowait()
    seconds = time.perf_counter() - start
    latencies = sorted(1000 * latency for status, latency, _, _ in replies if status == 200)
    return {
        "requests": len(requests),
        "concurrency": concurrency,
        "seconds": seconds,
        "images_per_second": sum(images for _, _, images, _ in replies) / seconds,
        "p50_ms": statistics.median(latencies) if latencies else None,
        "p99_ms": latencies[-(len(latencies) // 100) - 1] if latencies else None,
        "statuses": dict(sorted(Counter(status for status, *_ in replies).items())),
        "first_error": next((problem for *_, problem in replies if problem), None),
    }
