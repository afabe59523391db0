"""Two replicas on a local Ray, started by `ait-diffusion serve --server ray`."""

import secrets
import shutil
import signal

import psutil
import pytest

from ait_diffusion.bench.load import measure_server
from tests.handlers.application import DRAIN, Application
from tests.support.servers import (
    PATIENCE,
    QUICK,
    alive,
    assert_same,
    descendants,
    failed_serve,
    serving,
    until,
    workers,
)

pytestmark = pytest.mark.slow
pytest.importorskip("ray")
RAY_TOKEN = secrets.token_hex()  # Ray's own, which guards its ports and its metrics


@pytest.fixture(scope="module")
def server(bundle, tmp_path_factory):
    arguments = ["--server", "ray", "--bundle", bundle.path, "--replicas", 2, *DRAIN]
    with serving(tmp_path_factory.mktemp("ray"), *arguments, env={"RAY_AUTH_TOKEN": RAY_TOKEN}) as server:
        server.prefix, server.metrics_headers = "ray_", {"Authorization": f"Bearer {RAY_TOKEN}"}
        yield server


def test_it_stays_on_loopback(server):
    processes = [psutil.Process(server.process.pid), *descendants(server.process.pid)]
    addresses = {c.laddr.ip for process in processes if alive(process) for c in process.net_connections()}
    assert {address.removeprefix("::ffff:") for address in addresses} == {"127.0.0.1"}
    assert not descendants(server.process.pid, "dashboard/dashboard.py")  # the process that reports usage


def test_sighup_replaces_the_worker_of_every_replica_and_loses_no_request(server):
    old = workers(server)
    server.process.send_signal(signal.SIGHUP)

    def replaced():
        assert measure_server(server.url, [QUICK] * 4, key=server.key)["statuses"] == {200: 4}
        return not any(map(alive, old))

    until(replaced)


def test_serve_exits_with_one_message_when_a_replica_cannot_start(bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", RAY_TOKEN)
    damaged = next(shutil.copytree(bundle.path, tmp_path / "bundle").rglob("*.so"))
    damaged.write_bytes(damaged.read_bytes()[::-1])
    status, errors = failed_serve(tmp_path, "--server", "ray", "--bundle", tmp_path / "bundle")
    assert status == 1 and f"{damaged.name} does not match" in errors and "Traceback" not in errors


def test_killing_a_replica_under_load_loses_only_its_requests(server, expected):
    old = workers(server)
    assert len(old) == 2
    replies = {}

    def note(index, status, body):
        replies[index] = (status, body)
        if index == 10:
            old[0].parent().kill()

    report = measure_server(
        server.url, [QUICK] * 80, concurrency=8, key=server.key, timeout=PATIENCE, on_reply=note
    )
    assert 0 not in report["statuses"] and report["statuses"][200] >= 80 - 8
    pictures = [body for status, body in replies.values() if status == 200]
    assert_same(pictures, expected(QUICK) * len(pictures))
    until(lambda: not alive(old[0]) and len(workers(server)) == 2)


class TestApplication(Application):
    pass
