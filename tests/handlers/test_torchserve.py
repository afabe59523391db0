"""A real TorchServe on a real archive, started by `ait-diffusion serve`."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
from click.testing import CliRunner

from ait_diffusion.bench.load import measure_server
from ait_diffusion.cli.bench import command as bench
from ait_diffusion.handlers.protocol import MAX_BODY_BYTES
from ait_diffusion.handlers.torchserve import archive
from ait_diffusion.runtime.errors import AitDiffusionError
from tests.support.servers import (
    ENDLESS,
    PATIENCE,
    QUICK,
    assert_same,
    descendants,
    metric,
    pixels,
    post,
    serving,
    until,
)


@pytest.fixture(scope="module")
def server(bundle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("a store")
    archive.package(bundle, folder / "art.mar")
    with serving(folder, "--mar", folder / "art.mar") as server:
        yield server


def test_the_printed_curl_line_generates_an_image(server, bundle, tmp_path):
    subprocess.run([*server.curl, "--noproxy", "*"], cwd=tmp_path, check=True, timeout=PATIENCE)
    assert pixels((tmp_path / "image.png").read_bytes()).shape[1] == bundle.manifest.width.native


def test_it_wants_the_key_and_listens_on_loopback_only(server):
    assert "Token" in post(server, QUICK, headers={"Authorization": "Bearer wrong"}).json()["message"]
    addresses = [
        connection.laddr.ip
        for process in descendants(server.process.pid)
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    ]
    assert addresses and {address.removeprefix("::ffff:") for address in addresses} == {"127.0.0.1"}


def test_bad_requests_get_their_own_400_while_their_neighbours_succeed(server, mixed, expected):
    bad = [{**QUICK, "width": 8000}, {**QUICK, "stéps\n": 3}, {"prompt": 5}]
    with ThreadPoolExecutor(9) as pool:
        replies = list(pool.map(lambda values: post(server, values), bad + mixed))
    for reply, cause in zip(replies, ["8000", "stéps", "prompt"], strict=False):
        assert reply.status_code == 400 and cause in reply.json()["error"]["message"]
    for reply, values in zip(replies[3:], mixed, strict=True):
        if "num_images_per_prompt" in values:
            assert_same(reply.json()["images"], expected(values))
        else:
            assert (reply.headers["content-type"], reply.headers["x-seed"]) == (
                "image/png",
                str(values["seed"]),
            )
            assert_same([reply.content], expected(values))


def test_plain_text_is_the_prompt_and_stays_out_of_the_log(server, expected):
    reply = post(server, content="a secret green square", headers={"Content-Type": "text/plain"})
    assert_same(
        [reply.content], expected({"prompt": "a secret green square", "seed": int(reply.headers["x-seed"])})
    )
    assert post(server, {**QUICK, "prompt": "secret " * 500}).status_code == 400  # too many tokens
    assert post(
        server, content='{"prompt": "secret', headers={"Content-Type": "application/json"}
    ).is_client_error
    assert "secret" not in server.log.read_text()


@pytest.mark.parametrize(
    ("body", "content_type", "cause"),
    [
        ('{"prompt": "a"}', "application/x-www-form-urlencoded", "curl -d"),
        ("prompt=a", "application/x-www-form-urlencoded", "curl -d"),
        ("", "application/json", "empty"),
        ('{"prompt": "a", "image": "cat.png"}', "application/json", "not its name or URL"),
        ('{"prompt": "a", "image": "AAAA"}', "application/json", "image"),
        ("null", "application/json", "JSON object"),
        ('{"prompt": "a", "guidance_scale": NaN}', "application/json", "guidance_scale"),
    ],
)
def test_a_bad_body_is_refused_with_its_cause(server, body, content_type, cause):
    reply = post(server, content=body, headers={"Content-Type": content_type})
    assert reply.status_code == 400 and cause in reply.json()["error"]["message"]


def test_a_huge_body_is_refused(server):
    assert post(server, content=b"x" * (MAX_BODY_BYTES + 1)).status_code == 413


def test_a_stream_ends_with_the_result(server, expected):
    values = {**QUICK, "num_inference_steps": 40}
    *progress, result = map(json.loads, post(server, {**values, "stream": True}).text.splitlines())
    assert progress and [line["step"] for line in progress] == sorted(line["step"] for line in progress)
    assert_same(result["images"], expected(values))


def test_a_short_request_passes_a_long_one_which_stops_when_its_client_leaves(server):
    arguments = {"json": {**ENDLESS, "stream": True}, "headers": server.headers, "timeout": PATIENCE}
    with httpx.stream("POST", server.url, trust_env=False, **arguments) as stream:
        lines = stream.iter_lines()
        until(lambda: json.loads(next(lines))["step"])
        assert post(server, QUICK).status_code == 200
    until(lambda: metric(server.metrics, "ait_errors_total", 'kind="cancelled"') == 1)
    assert metric(server.metrics, "ait_requests_in_flight") == 0


def test_the_load_generator_and_the_metrics_agree(server):
    def counts():
        images, errors = (
            metric(server.metrics, "ait_images_total"),
            metric(server.metrics, "ait_errors_total"),
        )
        return images, errors

    images, errors = counts()
    key = server.headers["Authorization"].removeprefix("Bearer ")
    report = measure_server(server.url, [QUICK] * 8 + [{}], concurrency=8, key=key)
    assert report["statuses"] == {200: 8, 400: 1} and "prompt" in report["first_error"]
    assert report["images_per_second"] == pytest.approx(8 / report["seconds"])
    assert report["p50_ms"] <= report["p99_ms"] <= 1000 * report["seconds"]
    until(lambda: counts() >= (images + 8, errors + 1))
    for stage in ("queue", "denoise", "decode", "encode"):
        assert metric(server.metrics, "ait_stage_seconds_count", f'stage="{stage}"') >= 8
    assert metric(server.metrics, "ait_steps_total", 'batch_size="1"') > 0


def test_bench_reports_on_a_server_and_fails_when_requests_do(server):
    arguments = ["--server", server.url, "--case", "steps=2", "--requests", "4", "--concurrency", "2"]
    key = server.headers["Authorization"].removeprefix("Bearer ")
    result = CliRunner().invoke(bench, arguments, env={"AIT_DIFFUSION_API_KEY": key})
    assert result.exit_code == 0 and "images/s, p50" in result.output
    with pytest.raises(AitDiffusionError, match=r"(?s)4 of 4 requests failed.*Token"):
        CliRunner().invoke(bench, [*arguments, "--key", "wrong"], catch_exceptions=False)
