"""Two replicas on a local Ray, started by `ait-diffusion serve --server ray`."""

import json
import secrets
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import psutil
import pytest

from ait_diffusion.bench.load import measure_server
from ait_diffusion.handlers.protocol import MAX_BODY_BYTES
from tests.support.servers import (
    ENDLESS,
    PATIENCE,
    QUICK,
    alive,
    assert_same,
    descendants,
    failed_serve,
    metric,
    post,
    serving,
    until,
)

pytestmark = pytest.mark.slow
openai = pytest.importorskip("openai")
RAY_TOKEN = secrets.token_hex()  # Ray's own, which guards its ports and its metrics


@pytest.fixture(scope="module")
def server(bundle, tmp_path_factory):
    arguments = ["--server", "ray", "--bundle", bundle.path, "--replicas", 2]
    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        patch.setenv("RAY_AUTH_TOKEN", RAY_TOKEN)
        server = stack.enter_context(serving(tmp_path_factory.mktemp("ray"), *arguments))
        server.key = server.headers["Authorization"].removeprefix("Bearer ")
        yield server


def test_it_stays_on_loopback(server):
    processes = [psutil.Process(server.process.pid), *descendants(server.process.pid)]
    addresses = {c.laddr.ip for process in processes if alive(process) for c in process.net_connections()}
    assert {address.removeprefix("::ffff:") for address in addresses} == {"127.0.0.1"}
    assert not descendants(server.process.pid, "dashboard/dashboard.py")  # the process that reports usage


def test_it_answers_as_torchserve_does(server, mixed, expected):
    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(lambda values: post(server, {**values, "response_format": "json"}), mixed))
    for reply, values in zip(replies, mixed, strict=True):
        assert_same(reply.json()["images"], expected(values))
    assert_same([post(server, QUICK).content], expected(QUICK))
    assert post(server, QUICK, headers={"Authorization": "Bearer wrong"}).status_code == 401
    assert post(server, {**QUICK, "width": 8000, "stream": True}).status_code == 400
    assert "curl -d" in post(server, data={"prompt": "a"}).json()["error"]["message"]
    assert post(server, content=b"x" * (MAX_BODY_BYTES + 1)).status_code == 413
    long = {**QUICK, "num_inference_steps": 100}
    *progress, result = map(json.loads, post(server, {**long, "stream": True}).text.splitlines())
    assert progress
    assert_same(result["images"], expected(long))


def test_the_openai_client(server, bundle, expected):
    width, height = bundle.manifest.width.min, bundle.manifest.height.native
    root = server.url.partition("/predictions")[0]
    with openai.OpenAI(base_url=f"{root}/v1", api_key=server.key, max_retries=0) as client:
        extra = {"seed": 1, "num_inference_steps": 3}
        answer = client.images.generate(prompt="a square", n=2, size=f"{width}x{height}", extra_body=extra)
        values = {"prompt": "a square", "num_images_per_prompt": 2, "width": width, "height": height, **extra}
        assert_same([image.b64_json for image in answer.data], expected(values))
        with pytest.raises(openai.BadRequestError, match="8000"):
            client.images.generate(prompt="a square", size="8000x8000")
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").images.generate(prompt="a square")


def test_a_client_that_leaves_cancels_its_request(server):
    with pytest.raises(httpx.ReadTimeout):
        httpx.post(server.url, json=ENDLESS, headers=server.headers, timeout=5, trust_env=False)
    arguments = {"json": {**ENDLESS, "stream": True}, "headers": server.headers, "timeout": PATIENCE}
    with httpx.stream("POST", server.url, trust_env=False, **arguments) as stream:
        assert json.loads(next(stream.iter_lines()))["step"]
    headers = {"Authorization": f"Bearer {RAY_TOKEN}"}
    until(lambda: metric(server.metrics, "ray_ait_errors_total", 'kind="cancelled"', headers) == 2)


def test_killing_a_replica_under_load_loses_only_its_requests(server, expected):
    workers = descendants(server.process.pid, "handlers.service.worker")
    assert len(workers) == 2
    replies = {}

    def note(index, status, body):
        replies[index] = (status, body)
        if index == 10:
            workers[0].parent().kill()

    report = measure_server(
        server.url, [QUICK] * 80, concurrency=8, key=server.key, timeout=PATIENCE, on_reply=note
    )
    assert 0 not in report["statuses"] and report["statuses"][200] >= 80 - 8
    pictures = [body for status, body in replies.values() if status == 200]
    assert_same(pictures, expected(QUICK) * len(pictures))
    until(
        lambda: not alive(workers[0]) and len(descendants(server.process.pid, "handlers.service.worker")) == 2
    )


def test_serve_exits_with_one_message_when_a_replica_cannot_start(bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", RAY_TOKEN)
    damaged = next(shutil.copytree(bundle.path, tmp_path / "bundle").rglob("*.so"))
    damaged.write_bytes(damaged.read_bytes()[::-1])
    status, errors = failed_serve(tmp_path, "--server", "ray", "--bundle", tmp_path / "bundle")
    assert status == 1 and f"{damaged.name} does not match" in errors and "Traceback" not in errors
