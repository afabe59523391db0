"""diffusers' methods for LoRAs, textual inversions and the IP-Adapter."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from ait_diffusion.runtime.adapters.ip_adapter import layer_scales
from ait_diffusion.runtime.adapters.lora import LoraSet, Source
from ait_diffusion.runtime.adapters.lora_stack import LoraStack
from ait_diffusion.runtime.adapters.textual_inversion import read_inversion
from ait_diffusion.runtime.drop_in.downloads import find_weights
from ait_diffusion.runtime.engine import Engine
from ait_diffusion.runtime.errors import RequestError, UnsupportedError
from ait_diffusion.runtime.options import Options, check_lora_scales

Names = str | Sequence[str]


class Loaders(Engine):
    """LoRAs are always merged, at the next step. So fusing one only changes what later methods do to it."""

    _has_baked_loras = False  # Whether any were fused into the weights that the bundle was built from.

    def load_lora_weights(
        self,
        pretrained_model_name_or_path_or_dict: Source,
        adapter_name: str | None = None,
        hotswap: bool = False,
        **where: Any,
    ) -> None:
        """From a file, a folder, a hub id or a state dict. It becomes the active one, at a weight of 1."""
        self.executor.check_usable()
        source, loaded = pretrained_model_name_or_path_or_dict, self._loras.loaded
        name = adapter_name or next(
            name for number in count(len(loaded)) if (name := f"default_{number}") not in loaded
        )
        if (name in loaded) != hotswap:
            raise RequestError(
                f"a LoRA named {name} is {'not' if hotswap else 'already'} loaded",
                fix="give another adapter_name; hotswap=True replaces one that is loaded",
            )
        if not isinstance(source, Mapping):
            source = find_weights(source, "pytorch_lora_weights", **where)
        pair = self._registry.add(name, source), 1.0
        active = self._loras.active if hotswap else (name,)
        self._loras = replace(self._loras, loaded={**loaded, name: pair}, active=active)

    def set_adapters(
        self, adapter_names: Names, adapter_weights: float | Sequence[float | None] | None = None
    ) -> None:
        """The bundle's LoRAs, and those of `load_lora`, can be named too."""
        names = _listed(adapter_names)
        weights = adapter_weights if isinstance(adapter_weights, Sequence) else [adapter_weights] * len(names)
        if len(weights) != len(names):
            raise RequestError(f"got {len(names)} adapter names and {len(weights)} weights")
        if any(isinstance(weight, Mapping) for weight in weights):
            raise UnsupportedError(
                "set_adapters takes one number for each LoRA, and no weights by block",
                fix="set those on the diffusers pipeline, before compile_pipeline",
            )
        scales = [1.0 if weight is None else float(weight) for weight in weights]
        check_lora_scales(scales)
        chosen = {
            name: (self._registry.choose({name: 1})[0][0], x) for name, x in zip(names, scales, strict=True)
        }
        self._loras = replace(self._loras, loaded={**self._loras.loaded, **chosen}, active=tuple(chosen))

    def get_active_adapters(self) -> list[str]:
        return list(self._loras.active)

    def get_list_adapters(self) -> dict[str, list[str]]:
        parts: dict[str, list[str]] = {}
        for name, (adapter, _) in self._loras.loaded.items():
            for part in dict.fromkeys(update.part for update in adapter.updates):
                parts.setdefault(part, []).append(name)
        return parts

    def delete_adapters(self, adapter_names: Names) -> None:
        names = self._known(adapter_names)
        loaded = {name: pair for name, pair in self._loras.loaded.items() if name not in names}
        active = tuple(name for name in self._loras.active if name in loaded)
        # Like PEFT, fall back on the first that is left.
        self._loras = replace(
            self._loras, loaded=loaded, active=active or tuple(loaded)[: len(self._loras.active[:1])]
        )
        for name in names:
            self._registry.remove(name)

    def unload_lora_weights(self) -> None:
        names, self._loras = self._loras.loaded, LoraStack(fused=self._loras.fused)
        for name in names:
            self._registry.remove(name)

    def disable_lora(self) -> None:
        self._loras = replace(self._loras, is_enabled=False, fused=self._fused_and_unloaded())

    def enable_lora(self) -> None:
        self._loras = replace(self._loras, is_enabled=True)

    def fuse_lora(
        self, *, lora_scale: float = 1.0, safe_fusing: bool = False, adapter_names: Names | None = None
    ) -> None:
        """Every LoRA was checked as it was loaded, which is what `safe_fusing` asks."""
        check_lora_scales([lora_scale])
        stack = self._loras
        names = stack.active if adapter_names is None else tuple(self._known(adapter_names))
        # As in diffusers, the active ones keep this scale when they are unfused.
        scaled = {name: (stack.loaded[name][0], stack.loaded[name][1] * lora_scale) for name in stack.active}
        stack = replace(stack, loaded={**stack.loaded, **scaled})
        self._loras = replace(
            stack, fused=stack.fused + replace(stack, active=names, is_enabled=True).unfused()
        )

    def unfuse_lora(self) -> None:
        if self._has_baked_loras:
            raise UnsupportedError(
                "a LoRA that was fused before the build cannot be unfused",
                fix="leave out fuse_lora before compile_pipeline: LoRAs cost a step nothing here",
            )
        self._loras = replace(self._loras, fused=self._fused_and_unloaded())

    def load_textual_inversion(self, path: Any, token: Any = None, **where: Any) -> Any:
        """Teach prompts a word, and return it: `token`, else the word in the file, else the file's name.

        `path` is a file, a folder or a hub id. Lists of paths and tokens give a list of words.
        """
        if isinstance(path, list):
            tokens = [token] * len(path) if token is None else _listed(token)
            if len(tokens) != len(path):
                raise RequestError(f"got {len(path)} textual inversions and {len(tokens)} tokens")
            return [self.load_textual_inversion(*pair, **where) for pair in zip(path, tokens, strict=True)]
        if not isinstance(path, str | os.PathLike):
            raise UnsupportedError("load_textual_inversion takes no tensors", fix="give the file, SDXL's too")
        inversion = read_inversion(find_weights(path, "learned_embeds", **where), token, self._text_widths)
        self._add_word(inversion)
        return inversion.word

    def set_ip_adapter_scale(self, scale: Any) -> None:
        """A number, or a dictionary by block, for later calls that give no `ip_adapter_scale`."""
        if not self._ip_adapter:
            raise RequestError("this bundle has no IP-Adapter", fix="build it with --ip-adapter FILE")
        scale = scale[0] if isinstance(scale, list) and len(scale) == 1 else scale
        checked = Options.parse({"prompt": "", "ip_adapter_scale": scale}).ip_adapter_scale
        self._ip_adapter_scales = layer_scales(checked, self._ip_adapter.spec)

    def _known(self, adapter_names: Names) -> list[str]:
        names = _listed(adapter_names)
        if unknown := [name for name in names if name not in self._loras.loaded]:
            raise RequestError(f"there is no LoRA named {unknown[0]}", fix="load it with load_lora_weights")
        return names

    def _fused_and_unloaded(self) -> LoraSet:
        loaded = {adapter for adapter, _ in self._loras.loaded.values()}
        return tuple(pair for pair in self._loras.fused if pair[0] not in loaded)


def _listed(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
