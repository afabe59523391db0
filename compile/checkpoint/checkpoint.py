"""A model on the local disk, and its diffusers and transformers modules."""

import importlib
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from json import JSONDecodeError
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ait_diffusion.compile.checkpoint import single_file
from ait_diffusion.compile.checkpoint.folder import INDEX, NETWORKS, find_weights, named_parts, read_json
from ait_diffusion.runtime.adapters.weight_files import DOWNLOAD_AGAIN
from ait_diffusion.runtime.errors import CheckpointError
from ait_diffusion.runtime.utils.quiet import no_loading_bars

# The class of each part that can be given apart from the model.
SEPARATE_PARTS = {"vae": "AutoencoderKL", "controlnet": "ControlNetModel"}
# model_index.json names code to import, so only these libraries are taken from it.
_LIBRARIES = {
    "diffusers": "diffusers",
    "transformers": "transformers",
    "stable_diffusion": "diffusers.pipelines.stable_diffusion",
}


@dataclass(frozen=True)
class Checkpoint:
    """A model on the local disk. It holds no tensors, so it can be sent to a build process."""

    name: str  # safe as a folder name
    source: str
    revision: str | None  # the commit, for a model from the hub
    folder: Path
    pipeline_class: str
    parts: tuple[str, ...]
    changes: dict[str, str] = field(default_factory=dict)  # "vae", "controlnet" and "prediction_type"
    folders: dict[str, Path] = field(default_factory=dict)  # of the parts that are not in `folder`
    files: dict[str, Path] = field(default_factory=dict)  # of the parts whose weights are in a single file

    @property
    def is_inpainting(self) -> bool:
        """Whether the UNet also takes a mask and the masked image's latents."""
        return bool(self.config("unet")["in_channels"] > self.config("vae")["latent_channels"])

    def scheduler_config(self) -> dict[str, Any]:
        """Only the stated settings, which diffusers tells from defaults when it swaps schedulers."""
        config = read_json(self.folder / "scheduler/scheduler_config.json")
        config["_class_name"] = read_json(self.folder / INDEX)["scheduler"][1]
        return config | {key: value for key, value in self.changes.items() if key == "prediction_type"}

    def has(self, part: str) -> bool:
        return part in self.parts

    def config(self, part: str) -> dict[str, Any]:
        """The configuration of a network or the scheduler, with its class's defaults filled in."""
        kind = self._class(part)
        with self._reading(part):
            if not hasattr(kind, "config_name"):  # a transformers class
                return self._transformers_config(part).to_dict()
            parameters = inspect.signature(kind).parameters.values()
            defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
            return defaults | read_json(self.part_folder(part) / kind.config_name)

    def weight_files(self, part: str) -> list[Path]:
        return [self.files[part]] if part in self.files else find_weights(self.part_folder(part))[1]

    def weight_bytes(self, part: str) -> int:
        """The size of the part's weights on disk, in the precision in which they are stored."""
        return sum(path.stat().st_size for path in self.weight_files(part))

    def load(self, part: str, dtype: torch.dtype = torch.float32) -> nn.Module:
        """The reference module on the CPU, for inference."""
        if part in self.files:
            return single_file.fill(self.meta_model(part), self.tensors_in_file(part), dtype)
        variant, files = find_weights(self.part_folder(part))
        with self._reading(part):
            module, report = self._class(part).from_pretrained(
                self.part_folder(part),
                dtype=dtype,
                variant=variant,
                use_safetensors=files[0].suffix == ".safetensors",  # both libraries unpickle weights only
                local_files_only=True,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # so that they are reported below, by name
            )
        wrong = sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])])
        if wrong:
            raise CheckpointError(
                f"the weights of the {part} do not fit its config.json",
                cause=f"{len(wrong)} missing from {files[0]} or of another shape: {', '.join(wrong[:3])}",
                fix=DOWNLOAD_AGAIN,
            )
        return module.eval().requires_grad_(False)

    def meta_model(self, part: str, dtype: torch.dtype = torch.float32) -> nn.Module:
        """What `load` returns, but on the meta device, and without reading any weights."""
        kind = self._class(part)
        with self._reading(part), torch.device("meta"):
            if hasattr(kind, "config_name"):
                module = kind.from_config(read_json(self.part_folder(part) / kind.config_name))
            else:
                module = kind(self._transformers_config(part))
        return nn.Module.to(module, dtype).eval().requires_grad_(False)

    def pipeline(self, dtype: torch.dtype = torch.float32, **overrides: Any) -> Any:
        """The diffusers pipeline, with `overrides` in place of its parts."""
        kind = self._import("diffusers", self.pipeline_class)
        # Loaded one by one, since a folder may hold some parts in fp16 only.
        parts = {p: self.load(p, dtype) for p in NETWORKS if self.has(p) and p not in overrides} | overrides
        checker = parts.pop("safety_checker", None)
        if "safety_checker" in inspect.signature(kind).parameters:
            parts |= dict(safety_checker=None, requires_safety_checker=False)
            if not self.has("feature_extractor"):
                parts.setdefault("feature_extractor", None)
        with self._reading("pipeline"):
            pipe = kind.from_pretrained(self.folder, local_files_only=True, **parts)
        if kind := self.changes.get("prediction_type"):
            pipe.scheduler = type(pipe.scheduler).from_config(pipe.scheduler.config, prediction_type=kind)
        if checker is not None:  # given to from_pretrained, it would be printed whole in a warning
            pipe.register_modules(safety_checker=checker)
        return pipe

    def tensors_in_file(self, part: str) -> dict[str, torch.Tensor]:
        with self._reading(part):
            return single_file.find_weights(self.files[part], part, self.meta_model(part), self.config(part))

    def part_folder(self, part: str) -> Path:
        if part in self.folders:
            return self.folders[part]
        if not self.has(part):
            raise CheckpointError(
                f"{self.source} has no {part}",
                cause=f"its parts are {', '.join(self.parts) or 'not listed'}",
                fix="choose a Stable Diffusion model",
            )
        if not any((self.folder / part).glob("*")):
            raise CheckpointError(
                f"the {part} of {self.source} is missing",
                cause=f"{INDEX} lists it, but there are no files in {self.folder / part}",
                fix=DOWNLOAD_AGAIN,
            )
        return self.folder / part

    def _class(self, part: str) -> Any:
        if part in self.folders:
            return self._import("diffusers", SEPARATE_PARTS[part])
        return self._import(*named_parts(read_json(self.part_folder(part).parent / INDEX))[part])

    def _import(self, library: str, name: str) -> Any:
        if library in _LIBRARIES:
            kind = getattr(importlib.import_module(_LIBRARIES[library]), name, None)
            if isinstance(kind, type):
                return kind
        raise CheckpointError(
            f"{self.source} needs {library}.{name}",
            cause="that is not a class of the installed diffusers or transformers, and no other code is run",
            fix="choose a Stable Diffusion model",
        )

    def check_uncompiled_parts(self) -> None:
        """Load the parts that run uncompiled, so that a slip in their files stops a build at its start."""
        from transformers import CLIPImageProcessorPil, CLIPTokenizer

        kinds = dict(
            tokenizer=CLIPTokenizer, tokenizer_2=CLIPTokenizer, feature_extractor=CLIPImageProcessorPil
        )
        for part in filter(self.has, kinds):
            with self._reading(part):
                kinds[part].from_pretrained(self.folder / part)
        with self._reading("scheduler"):
            self._class("scheduler").from_config(read_json(self.folder / "scheduler/scheduler_config.json"))

    def _transformers_config(self, part: str) -> Any:
        return self._class(part).config_class.from_dict(read_json(self.folder / part / "config.json"))

    @contextmanager
    def _reading(self, part: str) -> Iterator[None]:
        """The libraries report a bad file with any kind of exception."""
        try:
            with no_loading_bars():
                yield
        except (CheckpointError, MemoryError):
            raise
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            if isinstance(error.__context__, JSONDecodeError):
                cause += f" {error.__context__}"
            raise CheckpointError(
                f"cannot load the {part} of {self.source}",
                cause=f"{type(error).__name__}: {cause}",
                fix=f"check the files in {self.folder}, or {DOWNLOAD_AGAIN}",
            ) from error
