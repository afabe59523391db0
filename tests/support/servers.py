"""What the tests of the three servers share."""

import base64
import io
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from string import Template
from types import SimpleNamespace

import httpx
import numpy as np
import psutil
from PIL import Image

from tests.support.commands import ROOT

PATIENCE = 240  # seconds; only a hang gets there
CLIENT = httpx.Client(
    timeout=PATIENCE, trust_env=False, limits=httpx.Limits(max_connections=None, max_keepalive_connections=0)
)
QUICK = {"prompt": "a red circle on blue", "num_inference_steps": 3, "seed": 1}
ENDLESS = {"prompt": "x", "num_inference_steps": 500, "num_images_per_prompt": 64, "scheduler": "euler"}

# A CPU has no sticky faults, and the demo model generates small images. Appended to a packaged
# pipeline.py, this gives it those on request, chosen by seed.
STICKY, NOT_FINITE, NOISE = 6001, 6002, 7000
FAULTS = f"""

import types as _types, numpy as _numpy, PIL.Image as _Image
from ait_diffusion.runtime import errors as _errors
_step, _finish = Pipeline.step, Pipeline.finish

def _faulty_step(self, jobs):
    if any(job.seed == {STICKY} and job.step for job in jobs):
        raise _errors.DeviceError("unet failed on cuda:0", cause="an illegal memory access was encountered")
    _step(self, jobs)

def _faulty_finish(self, job):
    if job.seed == {NOT_FINITE}:
        raise _errors.ModuleError("the VAE returned non-finite numbers")
    if {NOISE} <= job.seed < {NOISE} + 64:
        noise = _numpy.random.default_rng(job.seed).integers(256, size=(512, 512, 3), dtype="uint8")
        return _types.SimpleNamespace(image=_Image.fromarray(noise), seed=job.seed, flagged=False)
    return _finish(self, job)

Pipeline.step, Pipeline.finish = _faulty_step, _faulty_finish
"""


def pixels(image):
    if isinstance(image, str):
        image = base64.b64decode(image)
    return np.asarray(Image.open(io.BytesIO(image)) if isinstance(image, bytes) else image, dtype=int)


def assert_same(images, expected):
    """Equal but for rounding, which differs with the size of the batch."""
    assert len(images) == len(expected)
    for image, reference in zip(images, expected, strict=True):
        assert pixels(image).shape == pixels(reference).shape
        assert np.abs(pixels(image) - pixels(reference)).max() <= 2


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return value


def post(server, values=None, path=None, **arguments):
    headers = {**server.headers, **arguments.pop("headers", {})}
    return CLIENT.post(server.root + path if path else server.url, json=values, headers=headers, **arguments)


def get(server, path):
    return CLIENT.get(server.root + path, headers=server.headers)


@contextmanager
def streaming(server, values):
    """The lines of a stream, which has begun. Leaving the block hangs up."""
    with CLIENT.stream("POST", server.url, json={**values, "stream": True}, headers=server.headers) as reply:
        assert reply.status_code == 200, reply.read()
        yield map(json.loads, reply.iter_lines())


def send_without_waiting(server, values):
    url, body = httpx.URL(server.url), json.dumps(values)
    headers = {**server.headers, "Host": url.host, "Content-Length": len(body)}
    lines = [f"POST {url.path} HTTP/1.1", *(f"{name}: {text}" for name, text in headers.items()), "", body]
    connection = socket.create_connection((url.host, url.port))
    connection.sendall("\r\n".join(lines).encode())
    return connection


def encoded(image, kind="PNG"):
    image.save(file := io.BytesIO(), kind)
    return file.getvalue()


@cache
def large_upload():
    """A legal request of 14 MB."""
    noise = np.random.default_rng(0).integers(256, size=(1870, 1870, 3), dtype="uint8")
    return {**QUICK, "image": base64.b64encode(encoded(Image.fromarray(noise), "BMP")).decode()}


@cache
def huge_image():
    """A request with a small file that takes seconds to decode."""
    return {**QUICK, "image": base64.b64encode(encoded(Image.new("RGB", (8192, 8192), "red"))).decode()}


def metric(url, name, label="", headers=None):
    """The sum of a Prometheus metric's series that have `label`."""
    lines = CLIENT.get(url, headers=headers).text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(f"{name}{{") and label in line)


def descendants(pid, word=""):
    found = []
    for process in psutil.Process(pid).children(recursive=True):
        try:
            if word in " ".join(process.cmdline()):
                found.append(process)
        except psutil.NoSuchProcess:
            continue
    return found


def workers(server):
    return descendants(server.process.pid, "service.worker") or descendants(
        server.process.pid, "service_worker"
    )


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def start_cli(home, *arguments, env=None, **pipes):
    """The package is found through the working folder, so a worker has only the code that it was given."""
    environment = {**os.environ, "AIT_DIFFUSION_HOME": str(home), "HF_HUB_OFFLINE": "1", **(env or {})}
    environment.pop("PYTHONPATH", None)
    command = [sys.executable, "-m", "ait_diffusion", *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, env=environment, text=True, stdout=subprocess.PIPE, **pipes)


def failed_serve(home, *arguments):
    """The exit status and the messages of a `serve` that must not start."""
    with start_cli(home, "serve", "--port", 0, *arguments, stderr=subprocess.PIPE) as process:
        try:
            output, errors = process.communicate(timeout=PATIENCE)
        finally:
            process.kill()
    assert "Ready" not in output
    return process.returncode, errors


@contextmanager
def serving(home, *arguments, env=None):
    """`ait-diffusion serve`, known only by what it prints. It must stop cleanly and leave nothing running."""
    stderr = Path(home, "serve.stderr")
    with (
        stderr.open("w") as errors,
        start_cli(home, "serve", "--port", 0, *arguments, env=env, stderr=errors) as process,
    ):
        try:
            assert any(line.startswith("Ready") for line in process.stdout), stderr.read_text()
            printed = [process.stdout.readline().strip() for _ in range(4)]
            log, metrics, curl, page = (Template(line).safe_substitute(env or {}) for line in printed)
            curl, started = shlex.split(curl), descendants(process.pid)
            headers = dict(word.split(": ") for word in curl if word.startswith("Authorization"))
            yield SimpleNamespace(
                process=process,
                printed=printed,
                curl=curl,
                url=curl[-1],
                root=curl[-1].partition("/predictions")[0],
                page=page.split()[1],
                headers=headers,
                key=headers.get("Authorization", "").removeprefix("Bearer "),
                log=Path(log.split(maxsplit=1)[1]),
                stderr=stderr,
                metrics=metrics.split()[1],
            )
            started += descendants(process.pid) if process.poll() is None else []
        finally:
            process.send_signal(signal.SIGTERM)
        assert process.wait(PATIENCE) == 0, stderr.read_text()
    until(lambda: not any(map(alive, started)))
