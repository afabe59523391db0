"""The real Triton Inference Server from nvidia-pytriton, through tritonclient.

That package needs NumPy 1, so it lives in a folder of its own, named by $AIT_DIFFUSION_TEST_TRITON:
pip install --no-deps --target FOLDER nvidia-pytriton==0.7.0 'numpy<2'
"""

import os
import queue
import shutil
import site
import subprocess
import sysconfig
import venv
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from ait_diffusion.handlers.ports import free_ports
from ait_diffusion.handlers.triton_server import repository
from tests.support.servers import (
    ENDLESS,
    FAULTS,
    NOT_FINITE,
    PATIENCE,
    QUICK,
    STICKY,
    alive,
    assert_same,
    descendants,
    large_upload,
    metric,
    until,
)

FOLDER = os.environ.get("AIT_DIFFUSION_TEST_TRITON", "")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not FOLDER, reason="AIT_DIFFUSION_TEST_TRITON is not set")]
grpc = pytest.importorskip("tritonclient.grpc")
http = pytest.importorskip("tritonclient.http")
utils = pytest.importorskip("tritonclient.utils")


@contextmanager
def triton(folder, numpy_1=True):
    home = Path(FOLDER, "pytriton/tritonserver")
    stub = home / f"python_backend_stubs/{sysconfig.get_python_version()}/triton_python_backend_stub"
    if not (home / "backends/python" / stub.name).exists():
        shutil.copy(stub, home / "backends/python")
    # The backend ignores PYTHONPATH, so it gets an environment that sees both sets of packages.
    venv.create(folder / "env", symlinks=True)
    packages = [os.path.abspath(FOLDER)] * numpy_1 + site.getsitepackages()
    next(folder.glob("env/lib/*/site-packages")).joinpath("packages.pth").write_text("\n".join(packages))
    environment = {
        "PATH": f"{folder}/env/bin:{os.defpath}",
        "LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR"),
    }
    ports = dict(zip(("http", "grpc", "metrics"), free_ports(0, 3), strict=True))
    command = [home / "bin/tritonserver", f"--model-repository={folder / 'models'}"]
    command += [f"--backend-directory={home / 'backends'}", "--exit-timeout-secs=30"]
    for api, port in ports.items():
        command += [f"--{api}-address=127.0.0.1", f"--{api}-port={port}"]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, env=environment, stdout=log, stderr=log) as process,
    ):
        try:
            yield SimpleNamespace(
                process=process, **{api: f"127.0.0.1:{port}" for api, port in ports.items()}
            )
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def server(bundle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("triton")
    repository.package(bundle, folder / "models")
    with (folder / "models/sd_stream/1/ait_diffusion/runtime/pipeline.py").open("a") as source:
        source.write(FAULTS)

    def ready():
        assert server.process.poll() is None, (folder / "log").read_text()
        return "Started Metrics Service" in (folder / "log").read_text()

    with triton(folder) as server:
        until(ready)
        server.metrics = f"http://{server.metrics}/metrics"
        started = descendants(server.process.pid)
        yield server
        started += descendants(server.process.pid) if server.process.poll() is None else []
    until(lambda: not any(map(alive, started)))


def inputs(values, api=grpc):
    tensors = []
    for name, value in values.items():
        dtype = (
            object
            if isinstance(value, str)
            else bool
            if isinstance(value, bool)
            else float
            if name in ("guidance_scale", "strength")
            else np.int64
        )
        array = np.array([[0, value, 0]] * 2, dtype)[::-2, 1]  # a view, with negative strides
        tensors.append(api.InferInput(name, [1], utils.np_to_triton_dtype(array.dtype)))
        tensors[-1].set_data_from_numpy(array)
    return tensors


def infer(server, values):
    """The result, or the error."""
    with grpc.InferenceServerClient(server.grpc) as client:
        try:
            return client.infer("sd", inputs(values), client_timeout=PATIENCE)
        except utils.InferenceServerException as error:
            return error


@contextmanager
def stream(server, values):
    answers = queue.SimpleQueue()
    with grpc.InferenceServerClient(server.grpc) as client:
        client.start_stream(lambda result, error: answers.put(error or result))
        client.async_stream_infer("sd_stream", inputs(values))
        try:
            yield lambda: answers.get(timeout=PATIENCE)
        finally:
            client.stop_stream(cancel_requests=True)


def test_requests_are_batched_and_fail_one_by_one(server, mixed, expected):
    bad = [{**QUICK, "width": 8000}, {"seed": 1}, {**QUICK, "seed": NOT_FINITE}, {**QUICK, "input0": 1}]
    with ThreadPoolExecutor(10) as pool:
        results = list(pool.map(lambda values: infer(server, values), mixed + bad))
    for result, values in zip(results, mixed, strict=False):
        assert_same(list(result.as_numpy("images")), expected(values))
        assert result.as_numpy("seeds")[0] == values["seed"] and not result.as_numpy("flagged").any()
    size, missing, late, unknown = results[len(mixed) :]
    assert size.status() == "StatusCode.INVALID_ARGUMENT" and "8000" in size.message()
    assert "/" not in size.message()
    assert "prompt (STRING)" in missing.message() and "guidance_scale (FP64)" in missing.message()
    assert late.status() == "StatusCode.INTERNAL" and "non-finite" in late.message()
    assert "input0" in unknown.message()
    assert "absent" in infer(server, {**QUICK, "loras": '{"absent": 1.0}'}).message()
    until(lambda: metric(server.metrics, "ait_steps_total", 'batch_size="4"'))
    assert metric(server.metrics, "ait_stage_seconds_count", 'stage="decode"') >= 11


def test_http(server, expected):
    with http.InferenceServerClient(server.http, network_timeout=PATIENCE) as client:
        assert_same(list(client.infer("sd", inputs(QUICK, http)).as_numpy("images")), expected(QUICK))
        with pytest.raises(utils.InferenceServerException, match=r"\[400\].*num_inference_steps"):
            client.infer("sd", inputs({**QUICK, "num_inference_steps": 0}, http))


def test_a_stream_reports_each_step_and_then_the_image(server, expected):
    values = {**QUICK, "scheduler": "ddim"}
    with stream(server, values) as answer:
        progress = [answer() for _ in range(3)]
        assert [(p.as_numpy("step")[0], p.as_numpy("steps")[0]) for p in progress] == [(1, 3), (2, 3), (3, 3)]
        assert_same(list(answer().as_numpy("images")), expected(values))


def test_a_short_request_passes_a_long_one_which_can_be_cancelled(server):
    with stream(server, ENDLESS) as answer:
        answer()
        assert len(infer(server, QUICK).as_numpy("images")) == 1
    until(lambda: metric(server.metrics, "ait_errors_total", 'kind="cancelled"') == 1)
    assert metric(server.metrics, "ait_requests_in_flight") == 0


def test_formats_previews_and_leaving_the_prompt_out(server):
    assert b"circle" not in infer(server, {**QUICK, "store_prompt": False}).as_numpy("images")[0]
    with stream(server, {**QUICK, "scheduler": "ddim", "previews": True, "output_format": "webp"}) as answer:
        first, *_, result = (answer() for _ in range(4))
    assert first.as_numpy("preview")[0].startswith(b"\xff\xd8") and b"WEBP" in result.as_numpy("images")[0]


def test_large_requests_and_uploads_are_refused_as_unavailable_while_a_small_one_passes(server):
    with stream(server, ENDLESS) as answer, ThreadPoolExecutor(24) as pool:
        answer()
        large = list(pool.map(partial(infer, server), [ENDLESS] * 64))
        uploads = pool.map(partial(infer, server), [large_upload()] * 24)
        assert len(infer(server, QUICK).as_numpy("images")) == 1
        refused = [result for result in uploads if isinstance(result, Exception)]
    assert len(refused) < 24 and {error.status() for error in large + refused} == {"StatusCode.UNAVAILABLE"}
    until(lambda: metric(server.metrics, "ait_requests_in_flight") == 0)


@pytest.mark.parametrize("fault", ["illegal memory access", "ended with status -9"])
def test_a_lost_worker_fails_what_is_in_flight_and_the_next_request_succeeds(server, expected, fault):
    with stream(server, ENDLESS) as answer:
        answer()
        if "illegal" in fault:
            assert fault in infer(server, {**QUICK, "seed": STICKY}).message()
        else:
            descendants(server.process.pid, "handlers.service.worker")[0].kill()
        while not isinstance(last := answer(), Exception):
            pass
        assert fault in last.message()
    assert_same(list(infer(server, QUICK).as_numpy("images")), expected(QUICK))


def test_sigterm_finishes_open_requests(server, expected):
    """The last test of this server."""
    values = {**QUICK, "num_inference_steps": 100}
    with ThreadPoolExecutor() as pool:
        open_request = pool.submit(infer, server, values)
        until(lambda: metric(server.metrics, "ait_requests_in_flight") == 1)
        server.process.terminate()
    assert_same(list(open_request.result().as_numpy("images")), expected(values))
    assert server.process.wait(PATIENCE) == 0


def test_a_broken_repository_stops_the_server_with_the_name_of_the_file(bundle, tmp_path):
    repository.package(bundle, tmp_path / "models")
    missing = next(iter(bundle.manifest.files))
    (tmp_path / "models/sd_stream/1/bundle" / missing).unlink()
    with triton(tmp_path) as server, suppress(subprocess.TimeoutExpired):
        server.process.wait(PATIENCE)
    assert server.process.returncode == 1 and missing in (tmp_path / "log").read_text()


@pytest.mark.skipif(np.__version__ < "2", reason="needs NumPy 2")
def test_a_backend_that_would_corrupt_tensors_is_refused(bundle, tmp_path):
    repository.package(bundle, tmp_path / "models")
    with triton(tmp_path, numpy_1=False) as server:
        assert server.process.wait(PATIENCE) == 1
    assert "numpy<2" in (tmp_path / "log").read_text()
