"""What every packaged model carries: the bundle, and the code that runs it."""

import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

import ait_diffusion
from ait_diffusion.runtime.bundle.bundle import Bundle, describe_files
from ait_diffusion.runtime.errors import RequestError
from ait_diffusion.runtime.paths import MANIFEST

# Each name inside the package, with the file to copy or the text to write.
Files = Mapping[str, Path | str]


def check_name(name: str) -> str:
    """A model's name goes into URLs, paths and configuration files."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}", name) or ".." in name:
        raise RequestError(
            f"{name!r} cannot be a model's name",
            cause="a name is letters, digits, '_', '-' and single dots, and starts with a letter or digit",
            fix="give another with --name",
        )
    return name


@contextmanager
def with_loras(bundle: Bundle, loras: Mapping[str, Path]) -> Iterator[Bundle]:
    """`bundle` with these LoRAs for requests to name, as a folder of links that lasts for the block."""
    if not loras:
        yield bundle
        return
    from ait_diffusion.runtime.adapters.lora import (
        LoraRegistry,  # Needs torch, which packaging otherwise does not.
    )
    from ait_diffusion.runtime.adapters.lora_file import lora_file, save_adapter

    registry, added = LoraRegistry(bundle), {name: lora_file(name) for name in loras}
    with tempfile.TemporaryDirectory(prefix="ait-diffusion-") as scratch:
        folder = Path(scratch)
        for name, source in loras.items():
            save_adapter(registry.read(source), folder / added[name])
        for file in bundle.manifest.files.keys() - added.values():
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).symlink_to(bundle.path / file)
        manifest = bundle.manifest.model_copy(deep=True)
        manifest.loras |= added
        manifest.files |= describe_files(folder, added.values())
        (folder / MANIFEST).write_text(manifest.model_dump_json(indent=1))
        yield Bundle(folder, manifest)


def payload(bundle: Bundle) -> dict[str, Path | str]:
    package = Path(ait_diffusion.__file__).parent
    sources = [package / "__init__.py"]
    for folder in ("runtime", "handlers"):
        sources += sorted((package / folder).rglob("*.py"))
    return {
        **{f"ait_diffusion/{path.relative_to(package)}": path for path in sources},
        **{f"bundle/{name}": bundle.path / name for name in [MANIFEST, *bundle.manifest.files]},
    }


def requirements(bundle: Bundle) -> list[str]:
    """The package's dependencies at the versions installed here, and the torch that built the bundle."""
    needed = [line for line in metadata.requires("ait-diffusion") or [] if "extra ==" not in line]
    names = [re.split(r"[^\w.-]", line)[0] for line in needed]
    lines = {name: f"{name}=={metadata.version(name)}" for name in names}
    lines["torch"] = f"torch=={bundle.manifest.versions['torch']}"
    lines["cuda-bindings"] = "cuda-bindings"  # A CUDA build of torch chooses its version.
    # PyPI has no version with a label such as +cu130, so pip would refuse it.
    return [line.replace("+", "  # the build +") for line in lines.values()]


def write_folder(files: Files, folder: Path) -> None:
    for name, content in files.items():
        target = folder / name
        target.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            target.write_text(content, encoding="utf-8")
        else:
            shutil.copyfile(content, target)
