import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ait_diffusion.handlers import protocol
from ait_diffusion.handlers.http import openai_images
from ait_diffusion.handlers.protocol import HttpRequest, Result
from ait_diffusion.handlers.triton_server import model_config
from ait_diffusion.runtime.errors import ModuleError, RequestError
from ait_diffusion.runtime.options import Options


def parse(body, content_type="application/json"):
    return HttpRequest.parse(protocol.read_body(body, content_type))


@pytest.mark.parametrize(
    ("body", "content_type"),
    [
        ('{"prompt": "café"}'.encode(), "application/json"),
        ('{\r\n "prompt": "café"\r\n}\r\n'.encode("utf-8-sig"), "Application/JSON; charset=utf-8"),
        ('{"prompt": "café"}'.encode(), "text/plain;charset=UTF-8"),
        ('{"prompt": "café"}'.encode(), ""),
        ("café\r\n".encode("utf-8-sig"), "text/plain"),
        ("café".encode(), ""),
    ],
)
def test_bodies_as_clients_send_them(body, content_type):
    assert parse(body, content_type) == HttpRequest(prompt="café")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b" \n", "empty"),
        (b'{"prompt": "a",}', "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b'["a"]', "JSON object"),
        (b"\xff\xfe", "UTF-8"),
        (b"{}", "prompt"),
        (b'{"prompt": "\\ud800"}', "prompt"),
        (b'{"prompt": "a", "guidance_scale": NaN}', "guidance_scale"),
        (b'{"prompt": "a", "seed": "1"}', "seed"),
        (b'{"prompt": "a", "seed": true}', "seed"),
        (b'{"prompt": "a", "num_inference_steps": 100000}', "num_inference_steps"),
        (b'{"prompt": "a", "safety_checker": null}', "safety_checker: unknown option"),
        (b'{"prompt": "a", "num_images_per_prompt": 2, "response_format": "png"}', "holds one image"),
        (b'{"prompt": "a", "output_format": "webp", "response_format": "png"}', "contradicts output_format"),
        (b'{"prompt": "a", "output_format": "gif"}', "output_format"),
        (json.dumps({"prompt": "a" * 100_000}).encode(), "characters"),
        (json.dumps(dict.fromkeys(range(1000), 0)).encode(), "1000 fields"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_its_cause(body, cause):
    with pytest.raises(RequestError, match=cause):
        parse(body)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    st.binary()
    | st.dictionaries(
        st.sampled_from(list(HttpRequest.model_fields)) | st.text(),
        st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.lists(st.integers()),
    ).map(lambda values: json.dumps(values).encode())
)
def test_any_body_is_a_request_or_a_400(body):
    try:
        assert isinstance(parse(body).prompt, str)
    except RequestError as error:
        reply = protocol.failure(error)
        assert reply.status == 400
        assert json.loads(reply.body)["error"]["message"]


def test_a_flag_and_warnings_reach_the_client_in_both_forms():
    result = Result([b"png"], [7], [True], ["cut at\r\nżółć"])
    headers = protocol.reply(HttpRequest(prompt=""), result).headers
    assert headers["X-Flagged"] == "true"
    assert headers["X-Warnings"].isascii() and headers["X-Warnings"].isprintable()
    assert json.loads(headers["X-Warnings"]) == result.warnings
    document = json.loads(protocol.reply(HttpRequest(prompt="", response_format="json"), result).body)
    assert document == {"images": ["cG5n"], "seeds": [7], "flagged": [True], "warnings": result.warnings}


def test_an_error_for_clients_has_no_folders_and_no_build_command():
    error = ModuleError(
        "cannot read /home/a b/bundle/unet.so", cause="at '/build/x.cpp'", fix="compile.py --model ./mine"
    )
    assert str(protocol.for_clients(error)) == "cannot read unet.so\ncause: at 'x.cpp'"


def test_openai_fields_become_options():
    fields = {"prompt": "a", "model": "any", "n": 2, "size": "64x96", "quality": None, "seed": 3}
    assert openai_images.read(fields) == HttpRequest(
        prompt="a", num_images_per_prompt=2, width=64, height=96, seed=3
    )


@pytest.mark.parametrize(
    "fields", [{"size": "big"}, {"response_format": "url"}, {"style": "vivid"}, {"width": 8, "size": "64x64"}]
)
def test_openai_fields_that_cannot_be_honoured_are_refused(fields):
    with pytest.raises(RequestError, match=next(iter(fields))):
        openai_images.read({"prompt": "a", **fields})


def test_triton_inputs_follow_the_schema():
    class Extended(Options):
        weights: dict[str, float] | None = None
        either: int | str = 0

    kinds = model_config.input_kinds(Extended)
    assert [name for name in kinds if not name.endswith("_json")] == list(Extended.model_fields)
    for name, kind in {"control_image": "string", "controlnet_conditioning_scale": "number"}.items():
        assert (kinds[name], kinds[f"{name}_json"]) == (kind, "json")
    names = ["prompt", "seed", "guidance_scale", "scheduler", "weights", "either"]
    assert [kinds[name] for name in names] == ["string", "integer", "number", "string", "json", "json"]
