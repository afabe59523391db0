"""A bundle on disk, and the checks that come before any of its code is loaded."""

import hashlib
import json
import logging
import os
import shlex
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import TYPE_CHECKING, Self

from pydantic import ValidationError

from ait_diffusion.runtime.bundle.manifest import FORMAT_VERSION, File, Manifest, Range
from ait_diffusion.runtime.errors import BundleError, RequestError
from ait_diffusion.runtime.paths import DEFAULT_MODEL, MANIFEST, chosen_bundle, find_bundle

if TYPE_CHECKING:
    import torch

DEMO_NOTICE = (
    'note: no bundle was named, so this uses demo, a toy that draws only shapes such as "a red circle on '
    f'blue". For real pictures: compile.py --model {DEFAULT_MODEL}'
)


def _crc32(file: BufferedReader, also: Callable[[bytes], object] = len) -> int:
    """`also` sees each chunk."""
    crc32 = 0
    while chunk := file.read(1 << 20):
        crc32 = zlib.crc32(chunk, crc32)
        also(chunk)
    return crc32


def describe_file(path: Path) -> File:
    with path.open("rb") as file:
        sha256 = hashlib.sha256()
        crc32 = _crc32(file, sha256.update)
        return File(size=file.tell(), sha256=sha256.hexdigest(), crc32=crc32)


def describe_files(folder: Path, names: Iterable[str]) -> dict[str, File]:
    with ThreadPoolExecutor() as pool:
        futures = {name: pool.submit(describe_file, folder / name) for name in names}
    return {name: future.result() for name, future in futures.items()}


def _read_manifest(path: Path) -> Manifest:
    rebuild = "build the bundle again with compile.py"
    try:
        fields = json.loads(path.read_bytes())
        version = fields.get("format_version") if isinstance(fields, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise BundleError(
                f"{path} has format version {version}, and this ait-diffusion reads up to {FORMAT_VERSION}",
                fix=f"upgrade ait-diffusion, or {rebuild}",
            )
        return Manifest.model_validate(fields)
    except OSError as error:
        raise BundleError(
            f"{path.parent} is not a bundle",
            cause=f"{path.name}: {error.strerror}",
            fix="build one with: compile.py --model MODEL --out FOLDER",
        ) from None
    except ValidationError as error:
        first = error.errors()[0]
        cause = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
        raise BundleError(f"{path} is not a bundle's manifest", cause=cause, fix=rebuild) from None
    except ValueError as error:
        raise BundleError(f"{path} is not valid JSON", cause=str(error), fix=rebuild) from None


@dataclass(frozen=True)
class Bundle:
    path: Path
    manifest: Manifest

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Self:
        """Read the manifest, and check that every file is there at its full size."""
        folder = Path(path).expanduser().resolve()
        bundle = cls(folder, _read_manifest(folder / MANIFEST))
        for name, file in bundle.manifest.files.items():
            if not (folder / name).is_file():
                raise bundle.damaged(f"{name} is missing")
            if (size := (folder / name).stat().st_size) != file.size:
                raise bundle.damaged(f"{name} has {size} bytes instead of {file.size}")
        return bundle

    @classmethod
    def find(cls, name: str | os.PathLike[str] | None = None) -> Self:
        """Open the bundle that `find_bundle` gives, and say so if that is the toy model, unasked."""
        bundle = cls.open(find_bundle(name))
        if bundle.manifest.source == "demo" and not chosen_bundle(name):
            logging.getLogger(__name__).warning(DEMO_NOTICE)
        return bundle

    def check_hashes(self, names: Iterable[str] | None = None) -> None:
        def check(name: str) -> None:
            with self.reading(name) as file:
                if hashlib.file_digest(file, "sha256").hexdigest() != self.manifest.files[name].sha256:
                    raise self.mismatch(name)

        with ThreadPoolExecutor() as pool:
            list(pool.map(check, self.manifest.files if names is None else names))

    def check_crcs(self) -> None:
        """Several times faster than `check_hashes`, for a manifest that has them."""
        for name, expected in self.manifest.files.items():
            with self.reading(name) as file:
                if _crc32(file) != expected.crc32:
                    raise self.mismatch(name)

    @contextmanager
    def reading(self, name: str) -> Iterator[BufferedReader]:
        try:
            with (self.path / name).open("rb") as file:
                yield file
        except OSError as error:
            raise BundleError(
                f"cannot read {name} in the bundle {self.path}", cause=str(error.strerror)
            ) from None

    def mismatch(self, name: str) -> BundleError:
        return self.damaged(f"{name} does not match its checksum in the manifest")

    def check_host(self, device: "str | torch.device | None" = None) -> "torch.device":
        """The device to run on, if this host can run the bundle's native code there."""
        import torch

        from ait_diffusion.runtime.device import host

        manifest = self.manifest

        def require(what: str, built: str, found: str, other_fix: str = "") -> None:
            if built != found:
                raise BundleError(
                    f"the bundle {self.path} cannot run here",
                    cause=f"it was built for {what} {built}, and this is {found}",
                    fix=f"{other_fix}build it here: {self.build_command()}",
                )

        if manifest.device_type == "cuda" and not torch.cuda.device_count():
            require("the GPU architecture", manifest.architecture, "a host where torch sees no GPU")
        found = host.find_device(device or manifest.device_type)
        require("the device type", manifest.device_type, found.type)
        if manifest.backend == "inductor":
            # A CPU module runs on any build of its torch release, with or without CUDA.
            built, ours = (
                version.split("+")[0] if found.type == "cpu" else version
                for version in (manifest.versions["torch"], str(torch.__version__))
            )
            require("torch", built, ours, f"install torch=={built}, or ")
        require("the architecture", manifest.architecture, host.architecture(found))
        if missing := sorted(set(manifest.cpu_features) - set(host.cpu_features())):
            require("a processor with", ", ".join(missing), "one without")
        return found

    def check_size(self, width: int | None, height: int | None) -> tuple[int, int]:
        """The size to generate at, or a RequestError with the command that builds it."""
        widths, heights = self.manifest.width, self.manifest.height
        width, height = width or widths.native, height or heights.native
        if width % widths.multiple or height % heights.multiple:
            raise RequestError(f"{width}x{height}: this bundle draws multiples of {widths.multiple} pixels")
        if width not in widths or height not in heights:
            wider = Range(min=min(width, widths.min), max=max(width, widths.max))
            higher = Range(min=min(height, heights.min), max=max(height, heights.max))
            raise RequestError(
                f"{width}x{height} is out of range: "
                f"the bundle was built for width {widths} and height {heights}",
                fix=self.build_command(wider, higher, in_place=True),
            )
        return width, height

    def build_command(
        self, width: Range | None = None, height: Range | None = None, *, in_place: bool = False
    ) -> str:
        """`in_place` replaces this bundle with one for the same kind of device."""
        manifest = self.manifest
        words = ["compile.py", "--model", manifest.source]
        words += ["--revision", manifest.revision] if manifest.revision else []
        for name, value in manifest.changes.items():
            words += [
                f"--{name.rstrip('_0123456789').replace('_', '-')}",
                value,
            ]  # Without a ControlNet's number.
        for option, files in {"--lora": manifest.loras, "--textual-inversion": manifest.inversions}.items():
            words += [f"{option}={name}={self.path / file}" for name, file in files.items()]
        if "vae_encoder" not in manifest.modules:
            words.append("--no-vae-encoder")
        if not manifest.safety_checker:
            words.append("--no-safety-checker")
        if manifest.device_type == "cuda":
            words += ["--backend", manifest.backend]
        if in_place:
            words += ["--out", str(self.path)]
            words += (
                ["--device", manifest.device_type] if manifest.verified else ["--arch", manifest.architecture]
            )
        words += ["--width", str(width or manifest.width), "--height", str(height or manifest.height)]
        return shlex.join([*words, "--batch-size", str(manifest.max_batch)])

    def damaged(self, cause: str) -> BundleError:
        fix = f"copy it again, or rebuild it: {self.build_command(in_place=True)}"
        return BundleError(f"the bundle {self.path} is damaged", cause=cause, fix=fix)
