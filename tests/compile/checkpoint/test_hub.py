"""The real huggingface_hub client against a stand-in hub on loopback."""

import hashlib
import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants, hf_api

from ait_diffusion.compile.checkpoint.resolve import HUB_IDS, resolve
from ait_diffusion.compile.checkpoint.seeded import write_seeded, write_seeded_ip_adapter
from ait_diffusion.runtime.drop_in.downloads import find_weights
from ait_diffusion.runtime.errors import CheckpointError

REPO, COMMIT = HUB_IDS["sd-v1-5"], "c0ffee" * 6 + "abcd"
UNET = "unet/diffusion_pytorch_model.safetensors"
ROUTE = r"/(?:api/models/)?([^/]+/[^/]+)/(resolve|tree|revision)/([^/]+)/?(.*)"


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        repo, action, revision, name = re.fullmatch(ROUTE, unquote(urlsplit(self.path).path)).groups()
        files = self.server.files
        if repo == "someone/gated" and self.headers.get("Authorization") != "Bearer let-me-in":
            self.reply(403, error="GatedRepo")
        elif repo not in (REPO, "someone/gated"):
            self.reply(404, error="RepoNotFound")
        elif revision not in ("main", "v1", COMMIT):
            self.reply(404, error="RevisionNotFound")
        elif action == "revision":
            listing = [{"rfilename": name} for name in files]
            self.reply(200, json.dumps({"id": repo, "sha": COMMIT, "siblings": listing}).encode())
        elif action == "tree":
            tree = [dict(type="file", path=n, size=len(d), oid=digest(d)) for n, d in files.items()]
            self.reply(200, json.dumps(tree).encode())
        elif name in files:
            self.server.asked.add(name)
            self.reply(200, files[name])
        else:
            self.reply(404, error="EntryNotFound")

    do_HEAD = do_GET

    def reply(self, status, body=b"", error=""):
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": digest(body), "X-Repo-Commit": COMMIT}
        for key, value in (headers | {"X-Error-Code": error}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = write_seeded("sd-v1-5", tmp_path_factory.mktemp("repo"), narrow=True)
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.*")}


@pytest.fixture
def hub(files, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.asked = dict(files), set()
        url = f"http://127.0.0.1:{server.server_port}"
        settings = dict(
            ENDPOINT=url,
            HUGGINGFACE_CO_URL_TEMPLATE=url + "/{repo_id}/resolve/{revision}/{filename}",
            HF_HUB_CACHE=str(tmp_path / "cache"),
            HF_HUB_OFFLINE=False,
            HF_HUB_DISABLE_IMPLICIT_TOKEN=True,
            HF_HUB_DISABLE_TELEMETRY=True,
        )
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_only_the_needed_files_are_downloaded(hub, files):
    spare = ["v1-5-pruned.ckpt", "unet/diffusion_pytorch_model.bin", "safety_checker/model.safetensors"]
    spare += [UNET.replace(".", f".{variant}.") for variant in ("fp16", "non_ema")]
    index = json.loads(files["model_index.json"]) | {"safety_checker": ["stable_diffusion", "Checker"]}
    hub.files |= dict.fromkeys(spare, b"large") | {"model_index.json": json.dumps(index).encode()}
    checkpoint = resolve("sd-v1-5", revision="v1", safety_checker=False)
    assert hub.asked == set(files)
    assert (checkpoint.name, checkpoint.source, checkpoint.revision) == ("sd-v1-5", REPO, COMMIT)
    assert checkpoint.weight_files("unet")[0].read_bytes() == files[UNET]


def test_a_repository_with_only_fp16_files(hub):
    hub.files = {name.replace(".safetensors", ".fp16.safetensors"): data for name, data in hub.files.items()}
    assert resolve(REPO).pipeline().unet.config.sample_size == 16


def test_a_gated_repository_needs_its_token(hub):
    with pytest.raises(CheckpointError, match=r"(?s)gated.*HF_TOKEN"):
        resolve("someone/gated")
    assert resolve("someone/gated", token="let-me-in").name == "someone--gated"


def test_what_the_hub_does_not_have_is_named(hub):
    with pytest.raises(CheckpointError, match="no such folder, and the hub has no such repository"):
        resolve("someone/typo")
    with pytest.raises(CheckpointError, match="no revision 'v9'"):
        resolve(REPO, revision="v9")
    del hub.files["model_index.json"]
    with pytest.raises(CheckpointError, match=r"no model_index\.json"):
        resolve(REPO)


@pytest.mark.parametrize("offline", ["by choice", "by accident"])
def test_offline_the_cache_serves_a_whole_model_and_explains_any_other(hub, monkeypatch, offline):
    online = resolve("sd-v1-5")
    if offline == "by choice":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    else:
        hub.shutdown()
        hub.server_close()
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the client's retries
    assert resolve("sd-v1-5") == online
    shutil.rmtree(online.folder / "vae")
    for model in ("sd-v1-5", "sdxl"):
        with pytest.raises(CheckpointError, match=r"(?s)cannot be reached.*--model demo"):
            resolve(model)


def test_an_ip_adapter_and_the_image_encoder_beside_it(hub, narrow_checkpoint, tmp_path):
    (models := tmp_path / "repo/models").mkdir(parents=True)
    write_seeded_ip_adapter("sd-v1-5", models / "adapter.safetensors", narrow=True)
    needed = {str(path.relative_to(models.parent)): path.read_bytes() for path in models.rglob("*.*")}
    hub.files = needed | dict.fromkeys(
        ["models/other.bin", "models/image_encoder/pytorch_model.bin"], b"large"
    )
    checkpoint = resolve(str(narrow_checkpoint), ip_adapter=f"{REPO}/models/adapter.safetensors")
    checkpoint.ip_adapter.check(checkpoint.meta_model("unet"))
    assert hub.asked == set(needed)
    with pytest.raises(CheckpointError, match=r"it has no models/absent\.bin"):
        resolve(str(narrow_checkpoint), ip_adapter=f"{REPO}/models/absent.bin")


def test_a_lora_by_its_repository_alone_or_with_its_name(hub):
    hub.files = {"README.md": b"", "ink.safetensors": b"ink", "old/a.bin": b"a", "old/b.bin": b"b"}
    assert find_weights(REPO, "pytorch_lora_weights").read_bytes() == b"ink"
    assert find_weights(REPO, "pytorch_lora_weights", "b.bin", "old", revision="v1").read_bytes() == b"b"
    with pytest.raises(CheckpointError, match="give weight_name"):
        find_weights(REPO, "pytorch_lora_weights", subfolder="old")
