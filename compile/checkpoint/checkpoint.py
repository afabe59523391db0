"""A model on the local disk, and its diffusers and transformers modules."""

import importlib
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ait_diffusion.compile.checkpoint.folder import (
    CONTROLNETS,
    DOWNLOAD_MODEL,
    INDEX,
    NETWORKS,
    find_weights,
    named_parts,
    read_json,
)
from ait_diffusion.compile.checkpoint.ip_adapter import IpAdapterFiles
from ait_diffusion.compile.checkpoint.state_dict import Misfit, fill, state_dict_for
from ait_diffusion.runtime.adapters.weight_files import read_weights
from ait_diffusion.runtime.errors import CheckpointError
from ait_diffusion.runtime.utils.quiet import no_loading_bars

# The class of each part that can be given apart from the model.
SEPARATE_PARTS = {"vae": "AutoencoderKL"} | dict.fromkeys(CONTROLNETS, "ControlNetModel")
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
    changes: dict[str, str] = field(default_factory=dict)  # "vae", "controlnet", "ip_adapter" and so on
    folders: dict[str, Path] = field(default_factory=dict)  # of the parts that are not in `folder`
    files: dict[str, Path] = field(default_factory=dict)  # of the parts whose weights are in a single file
    ip_adapter: IpAdapterFiles | None = None

    @property
    def controlnets(self) -> list[str]:
        return list(filter(self.has, CONTROLNETS))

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
            stated = read_json(file := self.part_folder(part) / kind.config_name)
        for name, value in stated.items():
            if isinstance(value, str) and isinstance(defaults.get(name), int | float):
                raise CheckpointError(f"{name} in {file} is text, not a number or a flag", fix="correct it")
        return defaults | stated

    def weight_files(self, part: str) -> list[Path]:
        return [self.files[part]] if part in self.files else find_weights(self.part_folder(part))

    def weight_bytes(self, part: str) -> int:
        """The size of the part's weights on disk, in the precision in which they are stored."""
        return sum(path.stat().st_size for path in self.weight_files(part))

    def load(self, part: str, dtype: torch.dtype = torch.float32) -> nn.Module:
        """The reference module on the CPU, for inference."""
        if part == "safety_checker":
            return self._load_safety_checker(dtype)
        return fill(self.meta_model(part), self.state_dict(part), dtype)

    def state_dict(self, part: str) -> dict[str, torch.Tensor]:
        """Checked against the part's configuration. The tensors are mapped, so this reads little."""
        try:
            with self._reading(part):
                return state_dict_for(
                    self.meta_model(part), part, self._file_content(part), self.config(part)
                )
        except Misfit as misfit:
            raise self._misfit(part, str(misfit)) from None

    def tokenizer(self, part: str) -> Any:
        from ait_diffusion.compile.checkpoint.tokenizer import load_tokenizer

        with self._reading(part):
            return load_tokenizer(self.part_folder(part))

    def feature_extractor(self) -> Any:
        from transformers import CLIPImageProcessorPil

        with self._reading("feature_extractor"):
            settings = read_json(self.part_folder("feature_extractor") / "preprocessor_config.json")
            return CLIPImageProcessorPil.from_dict(settings)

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
        index, arguments = read_json(self.folder / INDEX), {}
        overrides = {"requires_safety_checker": False, "add_watermarker": False} | overrides
        for name, parameter in inspect.signature(kind).parameters.items():
            if name in overrides:
                arguments[name] = overrides[name]
            elif self.has(name) and (part := self._pipeline_part(name, dtype)) is not None:
                arguments[name] = part
            elif isinstance(index.get(name), bool):
                arguments[name] = index[name]
            elif parameter.default is parameter.empty:
                arguments[name] = None
        with self._reading("pipeline"):
            return kind(**arguments)

    def _pipeline_part(self, part: str, dtype: torch.dtype) -> Any:
        """None for one that no build reads, such as an image encoder."""
        if part == "controlnet" and len(self.controlnets) > 1:
            return [self.load(each, dtype) for each in self.controlnets]
        if part in NETWORKS:
            return self.load(part, dtype)
        if part.startswith("tokenizer"):
            return self.tokenizer(part)
        if part == "scheduler":
            with self._reading(part):
                return self._class(part).from_config(self.scheduler_config())
        return self.feature_extractor() if part == "feature_extractor" else None

    def _file_content(self, part: str) -> dict[str, Any]:
        return {
            key: value for file in self.weight_files(part) for key, value in read_weights(file)[0].items()
        }

    def _load_safety_checker(self, dtype: torch.dtype) -> nn.Module:
        """Through transformers, which has renamed its layers between versions."""
        part = "safety_checker"
        with self._reading(part):
            module, report = self._class(part).from_pretrained(
                None,
                config=self._transformers_config(part),
                state_dict=self._file_content(part),
                dtype=dtype,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # so that they are reported below, by name
            )
        if wrong := sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]):
            raise self._misfit(part, f"{len(wrong)} are missing or of another shape: {', '.join(wrong[:3])}")
        return module.eval().requires_grad_(False)

    def _misfit(self, part: str, cause: str) -> CheckpointError:
        if part not in self.files:
            return CheckpointError(
                f"the weights in {self.part_folder(part)} do not fit its config.json",
                cause=cause,
                fix="take both from the same model",
            )
        fix = "use a file made for this model's family" + (", or add --vae" if part == "vae" else "")
        return CheckpointError(
            f"{self.files[part].name} does not hold the weights of this {part}", cause=cause, fix=fix
        )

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
                fix=DOWNLOAD_MODEL,
            )
        return self.folder / part

    def class_name(self, part: str) -> str:
        return str(self._class(part).__name__)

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
        for part in filter(self.has, ("tokenizer", "tokenizer_2")):
            self.tokenizer(part)
        if self.has("feature_extractor"):
            self.feature_extractor()
        self._class("scheduler")

    def _transformers_config(self, part: str) -> Any:
        return self._class(part).config_class.from_dict(read_json(self.folder / part / "config.json"))

    @contextmanager
    def _reading(self, part: str) -> Iterator[None]:
        """The libraries report a bad file with any kind of exception."""
        try:
            with no_loading_bars():
                yield
        except (CheckpointError, MemoryError, Misfit):
            raise
        except Exception as error:
            raise CheckpointError(
                f"cannot load the {part} of {self.source}",
                cause=f"{type(error).__name__}: " + str(error).strip().partition("\n")[0],
                fix=f"check the files in {self.folders.get(part, self.folder / part)}",
            ) from error
