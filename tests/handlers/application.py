"""What `serve` does on every server. Each server's test module runs these last, since the last stops it."""

import base64
import io
import json
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx
import numpy as np
import pytest
from PIL import Image

from ait_diffusion.bench.load import measure_server
from ait_diffusion.handlers.protocol import MAX_BODY_BYTES
from ait_diffusion.runtime.parameters import KEY
from tests.support.servers import (
    CLIENT,
    ENDLESS,
    PATIENCE,
    QUICK,
    assert_same,
    encoded,
    get,
    huge_image,
    large_upload,
    metric,
    pixels,
    post,
    send_without_waiting,
    streaming,
    until,
    workers,
)

DRAIN = ["--drain-seconds", 10]
FORM = "application/x-www-form-urlencoded"


def count(server, name, label=""):
    return metric(server.metrics, server.prefix + name, label, server.metrics_headers)


class Application:
    def test_the_printed_curl_line_generates_an_image(self, server, bundle, tmp_path):
        subprocess.run([*server.curl, "--noproxy", "*"], cwd=tmp_path, check=True, timeout=PATIENCE)
        assert pixels((tmp_path / "image.png").read_bytes()).shape[1] == bundle.manifest.width.native

    def test_only_probes_the_page_and_the_schema_need_no_key(self, server):
        assert server.page == f"{server.root}/#key={server.key}"
        for path in ("/health", "/ping", "/live", "/"):
            reply = CLIENT.get(server.root + path)
            assert (
                reply.status_code == 200 and "default-src 'self'" in reply.headers["content-security-policy"]
            )
        paths = CLIENT.get(f"{server.root}/openapi.json").json()["paths"]
        body = paths["/predictions/{name}"]["post"]["requestBody"]["content"]["application/json"]
        assert {"prompt", "output_format"} <= body["schema"]["properties"].keys()
        for path in paths.keys() - {"/health", "/live"}:
            for headers in ({}, {"Authorization": "Bearer wrong"}):
                assert CLIENT.request(*paths[path], server.root + path, headers=headers).status_code == 401

    def test_it_describes_its_models(self, server, bundle):
        model, width = get(server, "/models").json()["models"][0], bundle.manifest.width
        assert server.url.endswith(f"/{model['name']}")
        assert model["width"] == {"min": width.min, "max": width.max, "default": width.native}
        assert model["tasks"] == ["txt2img", "img2img", "inpaint"] and "euler" in model["schedulers"]
        assert model["defaults"] == {"num_inference_steps": 50, "guidance_scale": 7.5}
        missing = post(server, QUICK, "/predictions/absent")
        assert missing.status_code == 404 and model["name"] in missing.json()["error"]["message"]

    def test_bad_requests_get_their_own_400_while_their_neighbours_succeed(self, server, mixed, expected):
        bad = [{**QUICK, "width": 8000, "stream": True}, {**QUICK, "stéps\n": 3}, {"prompt": 5}]
        with ThreadPoolExecutor(9) as pool:
            replies = list(pool.map(lambda values: post(server, values), bad + mixed))
        for reply, cause in zip(replies, ["8000", "stéps", "prompt"], strict=False):
            assert reply.status_code == 400 and cause in reply.json()["error"]["message"]
        assert "/" not in replies[0].text  # the command that would build that size names folders
        for reply, values in zip(replies[3:], mixed, strict=True):
            if "num_images_per_prompt" in values:
                assert_same(reply.json()["images"], expected(values))
            else:
                assert reply.headers["content-type"] == "image/png"
                assert reply.headers["x-seed"] == str(values["seed"])
                assert_same([reply.content], expected(values))

    @pytest.mark.parametrize(
        ("body", "content_type", "cause"),
        [
            ('{"prompt": "a"}', FORM, "curl -d"),
            ("prompt=a 100% secret shirt", FORM, "curl -d"),
            ("", "application/json", "empty"),
            ('{"prompt": "secret', "application/json", "not valid JSON"),
            ('{"prompt": "%s"}' % ("secret " * 500), "application/json", "tokens"),
            ('{"prompt": "a", "image": "cat.png"}', "application/json", "not its name or URL"),
            ('{"prompt": "a", "image": "AAAA"}', "application/json", "image"),
            ('{"prompt": "a", "guidance_scale": NaN}', "application/json", "guidance_scale"),
        ],
        ids=lambda text: text[:24],
    )
    def test_a_bad_body_is_refused_with_its_cause(self, server, body, content_type, cause):
        reply = post(server, content=body, headers={"Content-Type": content_type})
        assert reply.status_code == 400 and cause in reply.json()["error"]["message"]

    def test_a_huge_body_is_refused_whether_or_not_it_states_its_length(self, server):
        body = b"x" * (MAX_BODY_BYTES + 1)
        assert [post(server, content=content).status_code for content in (body, iter([body]))] == [413, 413]

    def test_plain_text_is_the_prompt_and_the_log_has_each_request_without_it(self, server, expected):
        reply = post(server, content="a secret square", headers={"Content-Type": "text/plain"})
        seed = int(reply.headers["x-seed"])
        assert_same([reply.content], expected({"prompt": "a secret square", "seed": seed}))
        assert post(server, QUICK, params={"prompt": "secret"}).status_code == 400
        assert get(server, "/last%0Aline").status_code == 404

        def logs():  # Ray has a folder of them
            files = [server.stderr, server.log, *server.log.glob("worker-*"), *server.log.glob("serve/*")]
            return "".join(file.read_text() for file in files if file.is_file())

        until(lambda: " GET /last%0Aline 404 " in logs())
        assert f" POST {httpx.URL(server.url).path} 200 " in logs()
        assert "secret" not in logs() and server.key not in logs()

    @pytest.mark.parametrize("kind", ["jpeg", "webp"])
    def test_other_formats(self, server, expected, kind):
        values = {**QUICK, "num_inference_steps": 10}
        reply = post(server, {**values, "output_format": kind})
        assert reply.headers["content-type"] == f"image/{kind}"
        assert Image.open(io.BytesIO(reply.content)).format == kind.upper()
        assert np.abs(pixels(reply.content) - pixels(expected(values)[0])).mean() < 4

    def test_the_prompt_can_be_left_out_of_the_file(self, server):
        values = {**QUICK, "prompt": "secret", "negative_prompt": "secret"}
        kept, left_out = (post(server, {**values, "store_prompt": store}).content for store in (True, False))
        assert b"secret" in kept and b"secret" not in left_out
        assert json.loads(Image.open(io.BytesIO(left_out)).info[KEY])["options"]["seed"] == QUICK["seed"]

    def test_a_stream_has_previews_if_it_asks(self, server, expected):
        values = {**QUICK, "num_inference_steps": 30, "scheduler": "euler"}
        with streaming(server, {**values, "previews": True}) as lines:
            *progress, result = lines
        assert [line["step"] for line in progress] == sorted(line["step"] for line in progress)
        assert_same(result["images"], image := expected(values))
        previews = [pixels(line["preview"]) for line in progress if "preview" in line]
        assert previews and {preview.shape for preview in previews} == {pixels(image[0]).shape}
        with streaming(server, QUICK) as lines:
            assert not any("preview" in line for line in lines)

    def test_the_openai_client(self, server, bundle, expected, local):
        openai = pytest.importorskip("openai")
        width, height = bundle.manifest.width.min, bundle.manifest.height.native
        with openai.OpenAI(base_url=f"{server.root}/v1", api_key=server.key, max_retries=0) as client:
            name = client.models.retrieve(client.models.list().data[0].id).id
            extra = {"seed": 1, "num_inference_steps": 3}
            common = {"model": name, "prompt": "7", "extra_body": extra}
            answer = client.images.generate(n=2, size=f"{width}x{height}", **common)
            images = local("7", num_images_per_prompt=2, width=width, height=height, **extra).images
            assert_same([image.b64_json for image in answer.data], images)

            hole = Image.new("L", images[0].size)
            hole.paste(255, (0, 0, 32, 32))
            mask = Image.new("RGBA", hole.size, "white")  # which this server's own mask_image would invert
            mask.paste((0, 0, 0, 0), mask=hole)
            answer = client.images.edit(image=[encoded(images[0])], mask=encoded(mask), **common)
            assert_same(
                [answer.data[0].b64_json], local("7", image=images[0], mask_image=hole, **extra).images
            )
            answer = client.images.edit(image=encoded(images[0]), output_format="webp", **common)
            assert answer.output_format == "webp" and b"WEBP" in base64.b64decode(answer.data[0].b64_json)

            with pytest.raises(openai.BadRequestError, match="transparent where"):
                client.images.edit(image=encoded(images[0]), mask=encoded(hole), **common)
            with pytest.raises(openai.BadRequestError, match="only one"):
                client.images.edit(image=[encoded(hole)] * 2, **common)
            with pytest.raises(openai.BadRequestError, match="8000"):
                client.images.generate(size="8000x8000", **common)
            with pytest.raises(openai.AuthenticationError):
                client.with_options(api_key="wrong").images.generate(**common)

    def test_the_load_generator_and_the_metrics_agree(self, server):
        images, errors = (count(server, f"ait_{name}_total") for name in ("images", "errors"))
        report = measure_server(server.url, [QUICK] * 8 + [{}], concurrency=8, key=server.key)
        assert report["statuses"] == {200: 8, 400: 1} and "prompt" in report["first_error"]
        assert report["images_per_second"] == pytest.approx(8 / report["seconds"])
        assert report["p50_ms"] <= report["p99_ms"] <= 1000 * report["seconds"]
        until(lambda: count(server, "ait_images_total") >= images + 8)
        until(lambda: count(server, "ait_errors_total") >= errors + 1)
        for stage in ("queue", "denoise", "decode", "encode"):
            until(lambda stage=stage: count(server, "ait_stage_seconds_count", f'stage="{stage}"') >= 8)
        until(lambda: count(server, "ait_steps_total", 'batch_size="1"'))

    def test_large_requests_lock_out_no_small_one_and_stop_when_their_clients_leave(self, server):
        with ExitStack() as clients:
            next(clients.enter_context(streaming(server, ENDLESS)))
            for _ in range(64):
                clients.enter_context(send_without_waiting(server, ENDLESS))
            until(lambda: count(server, "ait_errors_total", 'kind="busy"') >= 60)
            assert post(server, QUICK).status_code == 200
        until(lambda: count(server, "ait_errors_total", 'kind="cancelled"'))
        until(lambda: count(server, "ait_requests_in_flight") == 0)

    @pytest.mark.slow
    def test_a_flood_of_uploads_gets_answers_or_503s(self, server):
        body = json.dumps(large_upload()).encode()
        with ThreadPoolExecutor(24) as pool:
            uploads = pool.map(lambda _: post(server, content=body), range(24))
            assert post(server, QUICK).status_code == 200
            statuses = {(reply.status_code, "retry-after" in reply.headers) for reply in uploads}
        assert (200, False) in statuses and statuses <= {(200, False), (503, True)}

    @pytest.mark.slow
    def test_a_small_request_passes_an_image_that_is_slow_to_decode(self, server):
        with ThreadPoolExecutor() as pool:
            huge = pool.submit(post, server, huge_image())
            answered = 0
            while not huge.done():
                answered += post(server, QUICK).status_code == 200
        assert huge.result().status_code == 200 and answered > 2

    @pytest.mark.slow
    def test_health_is_false_while_a_killed_worker_is_replaced_and_requests_wait(self, server, expected):
        with streaming(server, ENDLESS) as lines:
            for worker in workers(server):
                worker.kill()
            *_, last = lines
        assert last["error"]["type"] == "device"
        until(lambda: get(server, "/health").status_code == 503)
        assert get(server, "/live").status_code == 200
        assert_same([post(server, QUICK).content], expected(QUICK))
        until(lambda: get(server, "/health").is_success)

    @pytest.mark.slow
    def test_sigterm_stops_admission_finishes_what_it_can_and_fails_the_rest(self, server, expected):
        def refuses():
            with suppress(httpx.TransportError):
                return not post(server, QUICK).is_success
            return True

        values = {**QUICK, "num_inference_steps": 60}
        with streaming(server, ENDLESS) as endless, streaming(server, values) as finishing:
            server.process.send_signal(signal.SIGTERM)
            until(refuses)
            *_, result = finishing
            *_, last = endless
        assert_same(result["images"], expected(values))
        assert last["error"]["type"] == "busy"
        assert server.process.wait(PATIENCE) == 0
