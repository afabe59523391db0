"""Whether a bundle is already what a build would make. It is decided without importing diffusers."""

from collections.abc import Iterator
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import torch

from ait_diffusion.compile import cache
from ait_diffusion.compile.backends.aitemplate import install
from ait_diffusion.compile.checkpoint.checkpoint import Checkpoint
from ait_diffusion.compile.checkpoint.folder import INDEX
from ait_diffusion.compile.settings import Settings
from ait_diffusion.runtime.bundle.bundle import Bundle
from ait_diffusion.runtime.device import host
from ait_diffusion.runtime.errors import BundleError


def build_key(settings: Settings, checkpoint: Checkpoint, backend: str, device: str) -> str:
    """Changes with the options, the input files, the device, this package and the libraries."""
    toolchain: list[object] = [torch.__version__, version("diffusers"), version("transformers")]
    if backend == "aitemplate":
        toolchain += [install.versions(), install.digest()]
    if not settings.arch:
        found = host.find_device(device)
        toolchain += [host.device_name(found), host.cpu_features() if found.type == "cpu" else []]
    return cache.make_key(
        replace(settings, backend=backend, out=None, token=None, jobs=None, timeout=None, force=False),
        checkpoint,
        [_stamp(file) for file in _input_files(settings, checkpoint)],
        toolchain,
        cache.source_digest("**/*.py", "../runtime/**/*.py"),
    )


def current_bundle(out: Path, key: str) -> Bundle | None:
    """The bundle in `out`, if it has that key and is whole. One with fallbacks is worth another try."""
    try:
        bundle = Bundle.open(out)
        if bundle.manifest.build_key != key or any(
            spec.fallbacks for spec in bundle.manifest.modules.values()
        ):
            return None
        bundle.check_crcs()
    except BundleError:
        return None
    return bundle


def _input_files(settings: Settings, checkpoint: Checkpoint) -> Iterator[Path]:
    yield from (checkpoint.folder / INDEX, *checkpoint.files.values())
    folders = [checkpoint.folders.get(part, checkpoint.folder / part) for part in checkpoint.parts]
    if adapter := checkpoint.ip_adapter:
        yield from filter(None, (adapter.file, adapter.processor))
        folders.append(adapter.encoder)
    for given in (*settings.loras.values(), *(path for _, path in settings.inversions)):
        path = given.expanduser()
        if path.is_dir():
            folders.append(path)
        elif path.is_file():  # PEFT's settings, or SDXL's second embedding, can lie beside it.
            yield from (path, *path.parent.glob("adapter_config.json"))
            yield from sorted(path.parent.glob("learned_embeds*"))
    for folder in folders:
        yield from sorted(filter(Path.is_file, folder.glob("*")))


def _stamp(file: Path) -> tuple[object, ...]:
    """With the change time, which no copy can preserve."""
    stat = file.stat()
    return str(file.absolute()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
