"""The model archive, and the server configuration that goes with it."""

import json
import tempfile
import time
import zipfile
from pathlib import Path

from pydantic import ValidationError

from ait_diffusion.handlers.packaging import Files, check_name, payload, requirements, write_folder
from ait_diffusion.handlers.service.admission import MAX_REQUESTS
from ait_diffusion.handlers.torchserve import entry
from ait_diffusion.runtime.bundle.bundle import Bundle
from ait_diffusion.runtime.bundle.manifest import Manifest
from ait_diffusion.runtime.errors import BundleError, RequestError
from ait_diffusion.runtime.paths import MANIFEST

ARCHIVE_MANIFEST = "MAR-INF/MANIFEST.json"
HANDLER = "ait_handler.py"
MODEL_CONFIG = "model-config.yaml"
REPACKAGE = "ait-diffusion package --bundle DIR --output FILE.mar"
HEADER = "# Written by ait-diffusion package.\n"
SERVER_REQUIREMENTS = ["torchserve==0.12.0", "pyyaml>=6"]  # TorchServe needs PyYAML without saying so

# The front end sends a worker all that is queued as one message, and hangs if that does not fit in its heap.
QUEUE_SIZE, MAX_REQUEST_BYTES = 32, 6 * 2**20

# The front end logs several lines for each call of the handler, which is called many times a second.
LOGGING = """\
appender.out.type=Console
appender.out.name=out
appender.out.layout.type=PatternLayout
appender.out.layout.pattern=%d{ISO8601} %-5p %t %m%n
rootLogger.level=warn
rootLogger.appenderRef.out.ref=out
logger.worker.name=MODEL_LOG
logger.worker.level=info
logger.server.name=org.pytorch.serve.ModelServer
logger.server.level=info
# Its errors quote the body of a form.
logger.requests.name=org.pytorch.serve.http.HttpRequestHandler
logger.requests.level=off
"""


def model_files(bundle: Bundle, name: str) -> dict[str, Path | str]:
    config: dict[str, object] = {
        "continuousBatching": True,
        # Open requests per worker: more than the service admits, so that it gets to refuse by their work.
        "batchSize": MAX_REQUESTS + QUEUE_SIZE,
        "maxBatchDelay": 1,  # 0 would mean the default, 100 ms
        "startupTimeout": 900,
        "responseTimeout": 3600,
        "maxRetryTimeoutInSec": 60,
    }
    if bundle.manifest.device_type == "cpu":  # one worker already uses every core
        config |= {"deviceType": "cpu", "minWorkers": 1, "maxWorkers": 1}
    model = {"modelName": name, "modelVersion": "1.0", "handler": HANDLER, "configFile": MODEL_CONFIG}
    created = time.strftime("%d/%m/%Y %H:%M:%S")
    manifest = {"createdOn": created, "runtime": "python", "model": model, "archiverVersion": "0.12.0"}
    return {
        ARCHIVE_MANIFEST: json.dumps(manifest, indent=2),
        MODEL_CONFIG: "".join(f"{key}: {json.dumps(value)}\n" for key, value in config.items()),
        HANDLER: Path(entry.__file__),
        **payload(bundle),
    }


def server_files(stem: str, model: str, ports: tuple[int, int, int]) -> dict[str, str]:
    """The configuration for a TorchServe that runs in the folder that holds these files and `model`."""
    addresses = zip(("inference", "management", "metrics"), ports, strict=True)
    settings = {
        **{f"{api}_address": f"http://127.0.0.1:{port}" for api, port in addresses},
        "grpc_inference_port": 0,  # gRPC cannot be switched off; 0 takes any free loopback port
        "grpc_management_port": 0,
        "model_store": ".",
        "load_models": model,
        "allowed_urls": "none",
        "token_expiration_min": 365 * 24 * 60,
        "job_queue_size": QUEUE_SIZE,
        "max_request_size": MAX_REQUEST_BYTES,
        "max_response_size": 2**30,  # a larger reply would kill the worker
        "metrics_mode": "prometheus",
        "model_metrics_auto_detect": "true",
        "disable_system_metrics": "true",  # they need nvgpu; the worker reports GPU memory itself
        "vmargs": f"-XX:+ExitOnOutOfMemoryError -Dlog4j.configurationFile={stem}.log4j2.properties",
    }
    return {
        f"{stem}.properties": HEADER + "".join(f"{key}={value}\n" for key, value in settings.items()),
        f"{stem}.log4j2.properties": HEADER + LOGGING,
    }


def write_archive(files: Files, path: Path) -> None:
    # Stored, not deflated: weights hardly compress, and every start would pay for unpacking them.
    with zipfile.ZipFile(path, "w", zipfile.ZIP_STORED, strict_timestamps=False) as archive:
        for name, content in files.items():
            if isinstance(content, str):
                archive.writestr(name, content)
            else:
                archive.write(content, name)


def check_archive(path: Path) -> str:
    """Return the model's name, or say which file the archive lacks. Java checks the CRCs as it unpacks."""
    try:
        with zipfile.ZipFile(path) as archive:
            sizes = {info.filename: info.file_size for info in archive.infolist()}
            for name in (ARCHIVE_MANIFEST, MODEL_CONFIG, HANDLER, f"bundle/{MANIFEST}"):
                if name not in sizes:
                    raise BundleError(f"{path} has no {name}", fix=REPACKAGE)
            manifest = Manifest.model_validate_json(archive.read(f"bundle/{MANIFEST}"))
            model: str = json.loads(archive.read(ARCHIVE_MANIFEST))["model"]["modelName"]
    except (ValidationError, json.JSONDecodeError, KeyError):
        raise BundleError(f"{path} has a manifest that this version cannot read", fix=REPACKAGE) from None
    except (OSError, zipfile.BadZipFile) as error:
        raise BundleError(f"{path} is not a whole model archive", cause=str(error), fix=REPACKAGE) from None
    for name, file in manifest.files.items():
        if (size := sizes.get(f"bundle/{name}")) != file.size:
            problem = "has no" if size is None else "has a damaged"
            raise BundleError(f"{path} {problem} bundle/{name}", fix=REPACKAGE)
    return model


def package(bundle: Bundle, output: Path, name: str | None = None) -> Path:
    """Write the archive and, beside it, its requirements and its configuration, whose path is returned."""
    if output.suffix != ".mar":
        raise RequestError(f"{output} does not end in .mar, so TorchServe would not load it")
    name = check_name(name or output.stem)
    try:
        stem = check_name(output.stem)
    except RequestError as error:
        raise RequestError(error.what, cause=error.cause, fix="give --output another file name") from None
    bundle.check_hashes()
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output.parent, prefix=".package-") as scratch:
        draft = Path(scratch) / output.name
        write_archive(model_files(bundle, name), draft)
        check_archive(draft)
        draft.replace(output)
    # An operator edits these files, so those that exist are kept.
    files = server_files(stem, output.name, (8080, 8081, 8082))
    write_folder(
        {file: text for file, text in files.items() if not (output.parent / file).exists()}, output.parent
    )
    # These must match the archive, so they are replaced, unless the file is someone else's.
    pins = output.with_suffix(".requirements.txt")
    if not pins.exists() or pins.read_bytes().startswith(HEADER.encode()):
        pins.write_text(HEADER + "\n".join([*requirements(bundle), *SERVER_REQUIREMENTS, ""]))
    return output.with_suffix(".properties")
