"""TorchServe with faults, with two workers, under load, and started by hand."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil
import pytest

from ait_diffusion.handlers.ports import free_ports
from ait_diffusion.handlers.torchserve import archive
from ait_diffusion.handlers.torchserve.launch import TorchServe, java_environment
from tests.support.servers import (
    ENDLESS,
    FAULTS,
    NOISE,
    NOT_FINITE,
    QUICK,
    STICKY,
    alive,
    assert_same,
    descendants,
    metric,
    post,
    send_without_waiting,
    start_cli,
    until,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(bundle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("faulty")
    files = archive.model_files(bundle, "sd")
    name = "ait_diffusion/runtime/pipeline.py"
    archive.write_archive({**files, name: files[name].read_text() + FAULTS}, folder / "sd.mar")
    server = TorchServe(folder / "sd.mar", port=0, auth=False)
    server.log, server.headers = folder / "log", {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAVA_TOOL_OPTIONS", "-XX:MaxRAM=4g")
        with server:
            yield server


def test_a_form_stays_out_of_the_log(server):
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    assert post(server, content="prompt=a 100% cotton shirt", headers=form).is_error
    assert post(server, QUICK).is_success and "cotton" not in server.log.read_text()


def test_a_flood_of_the_largest_uploads_gets_answers_or_503s(server):
    body = json.dumps(QUICK).encode().ljust(archive.MAX_REQUEST_BYTES)
    assert post(server, content=body + b" ").status_code == 413
    with ThreadPoolExecutor(48) as pool:
        statuses = set(pool.map(lambda _: post(server, content=body).status_code, range(48)))
    assert 200 in statuses and statuses <= {200, 503}


def test_a_late_failure_keeps_its_status(server):
    reply = post(server, {**QUICK, "num_inference_steps": 40, "seed": NOT_FINITE})
    assert reply.status_code == 500 and "non-finite" in reply.json()["error"]["message"]


def test_the_largest_reply_arrives(server):
    reply = post(server, {**QUICK, "num_inference_steps": 1, "num_images_per_prompt": 64, "seed": NOISE})
    assert len(reply.content) > 64 * 512 * 512 * 4
    assert reply.json()["seeds"] == list(range(NOISE, NOISE + 64))


def test_abandoned_requests_lock_out_no_small_one(server):
    """This front end never says that their clients have left. The next test ends the one that is admitted."""
    for _ in range(64):
        send_without_waiting(server, ENDLESS).close()
    until(lambda: post(server, QUICK).is_success)  # its queue can be full for a moment
    assert metric(server.metrics_url, "ait_requests_in_flight") <= 2


def test_a_sticky_fault_fails_what_is_in_flight_and_the_next_request_succeeds(server, expected):
    before = server.manage().json()[0]["workers"][0]["pid"]
    with ThreadPoolExecutor() as pool:
        held = metric(server.metrics_url, "ait_requests_in_flight")
        bystander = pool.submit(post, server, {**ENDLESS, "num_images_per_prompt": 8})
        until(lambda: metric(server.metrics_url, "ait_requests_in_flight") > held)
        replies = [post(server, {**QUICK, "seed": STICKY}), bystander.result()]
    for reply in replies:
        assert reply.status_code == 503 and "illegal memory access" in reply.json()["error"]["message"]
    assert_same([post(server, QUICK).content], expected(QUICK))
    assert server.manage().json()[0]["workers"][0]["pid"] != before


def test_an_idle_worker_does_not_stall_a_busy_one(server, mixed, expected):
    assert server.manage("PUT", min_worker=2, max_worker=2).is_success
    until(lambda: [worker["status"] for worker in server.manage().json()[0]["workers"]] == ["READY"] * 2)
    long = {**QUICK, "num_inference_steps": 40}
    for _ in range(2):
        assert_same([post(server, long).content], expected(long))
    with ThreadPoolExecutor(6) as pool:
        assert [reply.status_code for reply in pool.map(lambda v: post(server, v), mixed * 2)] == [
            200
        ] * 2 * len(mixed)


def test_stock_torchserve_runs_what_package_wrote_and_nothing_else(bundle, expected, tmp_path):
    config = archive.package(bundle, tmp_path / "sd.mar")
    ports = free_ports(0, 3)
    text = config.read_text()
    for shipped, port in zip((8080, 8081, 8082), ports, strict=True):
        text = text.replace(f":{shipped}\n", f":{port}\n")
    config.write_text(text)
    (tmp_path / "stray").mkdir()
    (tmp_path / "tmp").mkdir()
    # No compiler on the PATH, and no PYTHONPATH.
    environment = {
        "TMPDIR": str(tmp_path / "tmp"),
        "TEMP": str(tmp_path / "tmp"),
        "PATH": str(tmp_path / "stray"),
    }
    environment |= {"JAVA_HOME": os.environ.get("JAVA_HOME", ""), **java_environment(), "HF_HUB_OFFLINE": "1"}
    torchserve = Path(sys.executable).with_name("torchserve")
    command = [torchserve, "--start", "--ncs", "--foreground", "--ts-config", config.name]
    with subprocess.Popen(command, cwd=tmp_path, env=environment) as process:
        try:
            until(
                lambda: any(
                    c.laddr.port == ports[2] for p in descendants(process.pid) for c in p.net_connections()
                )
            )
            keys = json.loads((tmp_path / "key_file.json").read_text())
            headers = {api: {"Authorization": f"Bearer {keys[api]['key']}"} for api in keys}
            server = SimpleNamespace(
                url=f"http://127.0.0.1:{ports[0]}/predictions/sd", headers=headers["inference"]
            )
            assert_same([post(server, QUICK).content], expected(QUICK))
            models = httpx.get(
                f"http://127.0.0.1:{ports[1]}/models", headers=headers["management"], trust_env=False
            )
            assert [model["modelName"] for model in models.json()["models"]] == ["sd"]
        finally:
            for child in descendants(process.pid):
                child.kill()


def test_killing_serve_leaves_no_server_behind(bundle, tmp_path):
    with start_cli(tmp_path, "serve", "--bundle", bundle.path, "--port", 0) as process:
        try:
            folder = Path(until(lambda: descendants(process.pid, "model_service_worker"))[0].parent().cwd())
            started: list[psutil.Process] = descendants(process.pid)
        finally:
            process.kill()
    until(lambda: not any(map(alive, started)) and not folder.exists())
