"""The pipeline as a diffusers folder in the cache, named by its content, so that it is written only once."""

import hashlib
import json
import re
import shutil
import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from ait_diffusion.compile.checkpoint.folder import CONTROLNETS, INDEX
from ait_diffusion.compile.checkpoint.ip_adapter import cross_attention_widths, to_file_format
from ait_diffusion.compile.in_memory.peft_layers import base_weights
from ait_diffusion.runtime import paths
from ait_diffusion.runtime.adapters.ip_adapter import ADAPTER_FILE, ENCODER_FOLDER
from ait_diffusion.runtime.errors import UnsupportedError
from ait_diffusion.runtime.sampling.schedulers import stated_config

SCHEDULER_FILE = "scheduler/scheduler_config.json"
Weights = dict[str, dict[str, Tensor]]  # By file.


def networks_of(pipe: Any) -> dict[str, nn.Module]:
    """By their folder in a checkpoint, and out of torch.compile's wrappers."""

    def unwrapped(network: Any) -> Any:
        return getattr(network, "_orig_mod", network)

    names = ("unet", "vae", "text_encoder", "text_encoder_2", "safety_checker", "controlnet")
    networks = {name: unwrapped(getattr(pipe, name, None)) for name in names}
    if several := getattr(networks["controlnet"], "nets", None):
        if len(several) > len(CONTROLNETS):
            raise UnsupportedError(f"a bundle has at most {len(CONTROLNETS)} ControlNets")
        networks |= dict(zip(CONTROLNETS, map(unwrapped, several), strict=False))
    if networks["unet"] is not None and ip_processors(networks["unet"]):
        networks[ENCODER_FOLDER] = unwrapped(pipe.image_encoder)
    return {name: network for name, network in networks.items() if network is not None}


def ip_processors(unet: Any) -> list[Any]:
    processors = [unet.get_submodule(name).processor for name in cross_attention_widths(unet)]
    return [processor for processor in processors if hasattr(processor, "to_k_ip")]


def export(pipe: Any, networks: Mapping[str, Any], more: Weights, *, by_scheduler: bool) -> Path:
    """`more` are further files to write. Unless `by_scheduler`, a folder with another scheduler will do."""
    root = paths.cache() / "pipelines"
    root.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(dir=root, prefix=".writing-"))
    try:
        _write_settings(pipe, networks, scratch)
        weights = more | _weights(networks)
        files = sorted(path for path in scratch.rglob("*") if path.is_file())
        digest = hashlib.sha256(_digest(weights))
        for path in files:
            if by_scheduler or path != scratch / SCHEDULER_FILE:
                content = path.read_bytes()
                digest.update(content if by_scheduler or path.name != INDEX else _without_scheduler(content))
        name = re.sub(r"[^\w.-]+", "-", Path(pipe.config.get("_name_or_path") or "").name).strip("._-")
        folder = root / f"{name[:60] or 'pipeline'}-{digest.hexdigest()[:12]}"
        if not folder.exists():
            for file, tensors in weights.items():
                (scratch / file).parent.mkdir(exist_ok=True)
                save_file({key: x.cpu().contiguous() for key, x in tensors.items()}, scratch / file)
            with suppress(
                OSError
            ):  # Another process has written the same. If not, the build says what is missing.
                scratch.rename(folder)
        return folder
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _without_scheduler(index: bytes) -> bytes:
    return json.dumps(json.loads(index) | {"scheduler": None}).encode()


def _diffusers_class(value: object) -> str:
    """A program's own class cannot go into a bundle, so this is the one that it extends."""
    return next(kind.__name__ for kind in type(value).__mro__ if kind.__module__.startswith("diffusers."))


def _write_settings(pipe: Any, networks: Mapping[str, Any], folder: Path) -> None:
    """Every file but the weights."""
    index: dict[str, Any] = {"_class_name": _diffusers_class(pipe)}
    if "force_zeros_for_empty_prompt" in pipe.config:
        index["force_zeros_for_empty_prompt"] = pipe.config.force_zeros_for_empty_prompt
    for part, network in networks.items():
        library = (
            "stable_diffusion" if part == "safety_checker" else type(network).__module__.partition(".")[0]
        )
        index[part] = [library, type(network).__name__]
        config = json.loads(network.to_json_string()) if library == "diffusers" else network.config.to_dict()
        if config.get("encoder_hid_dim_type") == "ip_image_proj":
            config["encoder_hid_dim_type"] = None
        (folder / part).mkdir()
        (folder / part / "config.json").write_text(json.dumps(config, indent=1, sort_keys=True, default=str))
    for part in ("tokenizer", "tokenizer_2", "feature_extractor"):
        if (value := getattr(pipe, part, None)) is not None:
            index[part] = ["transformers", type(value).__name__]
            value.save_pretrained(folder / part)
    index["scheduler"] = ["diffusers", _diffusers_class(pipe.scheduler)]
    (folder / SCHEDULER_FILE).parent.mkdir()
    (folder / SCHEDULER_FILE).write_text(stated_config(pipe.scheduler))
    (folder / INDEX).write_text(json.dumps(index, indent=1, sort_keys=True))


def _weights(networks: Mapping[str, Any]) -> Weights:
    weights = {f"{part}/model.safetensors": base_weights(network) for part, network in networks.items()}
    if processors := ip_processors(unet := networks["unet"]):
        projections = unet.encoder_hid_proj.image_projection_layers
        if len(projections) > 1 or ENCODER_FOLDER not in networks:
            raise UnsupportedError("a bundle takes one IP-Adapter, with its image encoder", fix="load it so")
        matrices = [(each.to_k_ip[0].weight.detach(), each.to_v_ip[0].weight.detach()) for each in processors]
        weights[ADAPTER_FILE] = to_file_format(projections[0], matrices)
    return weights


def _digest(weights: Weights) -> bytes:
    def one(item: tuple[str, Tensor]) -> bytes:
        name, tensor = item
        digest = hashlib.sha256(f"{name} {tensor.dtype} {tensor.shape}".encode())
        digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        return digest.digest()

    with ThreadPoolExecutor() as pool:
        items = [
            (f"{file} {key}", x)
            for file, tensors in sorted(weights.items())
            for key, x in sorted(tensors.items())
        ]
        return b"".join(pool.map(one, items))
