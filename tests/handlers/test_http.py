"""Two bundles under uvicorn, started by `ait-diffusion serve --server http`."""

import json
import shutil
import signal

import pytest
from click.testing import CliRunner
from fastapi.testclient import TestClient

from ait_diffusion.bench.load import measure_server
from ait_diffusion.cli.serve import command as serve
from ait_diffusion.handlers.http.app import create_app
from tests.handlers.application import DRAIN, Application
from tests.support.servers import (
    CLIENT,
    ENDLESS,
    QUICK,
    alive,
    failed_serve,
    get,
    pixels,
    post,
    serving,
    streaming,
    until,
    workers,
)

SITE = "https://app.example"


def set_default_width(folder, width):
    """A change to a bundle that shows in its images."""
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["width"]["native"] = width
    (folder / "manifest.json").write_text(json.dumps(manifest))


@pytest.fixture(scope="module")
def server(bundle, tmp_path_factory):
    home = tmp_path_factory.mktemp("http")
    other = shutil.copytree(bundle.path, home / "other")
    set_default_width(other, 64)
    arguments = ["--bundle", f"first={bundle.path}", "--bundle", other, "--cors-origin", SITE, *DRAIN]
    with serving(home, "--server", "http", "--host", "127.0.0.2", *arguments) as server:
        server.other = other
        server.prefix, server.metrics_headers = "", server.headers
        yield server


def test_each_model_answers_to_its_name_on_the_given_host(server):
    assert server.url.startswith("http://127.0.0.2:") and server.url.endswith("/first")
    assert [model["id"] for model in get(server, "/v1/models").json()["data"]] == ["first", "other"]
    assert pixels(post(server, QUICK, "/predictions/other").content).shape[1] == 64
    # The fields and the query that Open WebUI sends.
    fields = {"model": "other", "prompt": "a", "n": 1, "size": "auto", "response_format": "b64_json"}
    reply = post(server, fields, "/v1/images/generations?api-version=1")
    image = reply.json()["data"][0]["b64_json"]
    assert pixels(image).shape[1] == 64
    assert post(server, {**fields, "model": "dall-e-2"}, "/v1/images/generations").status_code == 404


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"json": QUICK}, "multipart/form-data"),
        ({"content": "x", "headers": {"Content-Type": "multipart/form-data"}}, "boundary"),
        ({"content": "x", "headers": {"Content-Type": "multipart/form-data; boundary=b"}}, "cannot be read"),
        ({"files": {"prompt": b"a"}}, "image"),
        ({"files": {"image": b"a"}, "data": {"prompt": "a"}}, "not a picture"),
        ({"files": {"image": b"a"}, "data": {"prompt": "a", "mask": "a"}}, "mask"),
    ],
)
def test_a_bad_edit_is_refused_with_its_cause(server, body, cause):
    headers = server.headers | body.get("headers", {})
    reply = CLIENT.post(f"{server.root}/v1/images/edits", **body | {"headers": headers})
    assert reply.status_code == 400 and cause in reply.json()["error"]["message"]


def test_only_the_named_origin_may_read_replies(server):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    assert CLIENT.options(server.url, headers={"Origin": SITE, **asking}).is_success
    assert CLIENT.options(server.url, headers={"Origin": "https://other.example", **asking}).is_client_error
    headers = post(server, QUICK, headers={"Origin": SITE}).headers
    assert (
        headers["access-control-allow-origin"] == SITE
        and "X-Seed" in headers["access-control-expose-headers"]
    )


def test_without_a_key_the_pages_of_other_sites_are_refused():
    client = TestClient(create_app({}, print, key=None, cors_origins=[SITE]))
    foreign = [{"Sec-Fetch-Site": "cross-site", "Origin": site} for site in ("https://other.example", SITE)]
    assert [client.get("/models", headers=headers).status_code for headers in [*foreign, {}]] == [
        403,
        200,
        200,
    ]


def test_sighup_takes_up_a_rebuilt_bundle_and_the_old_worker_finishes_its_requests(server):
    def width():
        assert measure_server(server.url, [QUICK] * 2, key=server.key)["statuses"] == {200: 2}
        return pixels(post(server, QUICK, "/predictions/other").content).shape[1]

    old = workers(server)
    with streaming(server, ENDLESS) as lines:
        set_default_width(server.other, 72)
        server.process.send_signal(signal.SIGHUP)
        until(lambda: width() == 72 and server.stderr.read_text().count("reloaded") == 2)
        until(lambda: sum(map(alive, old)) == 1)
        assert "step" in next(lines)
    until(lambda: not any(map(alive, old)))
    assert get(server, "/models").json()["models"][1]["width"]["default"] == 72


@pytest.mark.slow
def test_the_old_bundle_goes_on_if_the_new_one_does_not_load(server):
    library = next(server.other.rglob("*.so"))
    whole = library.read_bytes()
    library.write_bytes(whole[::-1])
    server.process.send_signal(signal.SIGHUP)
    until(lambda: f"{library.name} does not match" in server.stderr.read_text())
    library.write_bytes(whole)
    assert post(server, QUICK, "/predictions/other").status_code == 200
    assert get(server, "/health").status_code == 200
    until(lambda: len(workers(server)) == 2)


@pytest.mark.slow
def test_serve_exits_with_one_message_when_a_worker_cannot_start(bundle, tmp_path):
    damaged = next(shutil.copytree(bundle.path, tmp_path / "bundle").rglob("*.so"))
    damaged.write_bytes(damaged.read_bytes()[::-1])
    status, errors = failed_serve(tmp_path, "--server", "http", "--bundle", tmp_path / "bundle")
    assert status == 1 and f"{damaged.name} does not match" in errors and "Traceback" not in errors


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--bundle a --bundle b", "need --server http"),
        ("--server http --bundle a/x --bundle b/x", "two bundles are named x"),
        ("--cors-origin https://app.example/", "is not an origin"),
    ],
)
def test_options_that_cannot_work_are_refused(arguments, cause):
    result = CliRunner().invoke(serve, arguments.split())
    assert result.exit_code == 2 and cause in result.output


class TestApplication(Application):
    pass
