"""The LoRAs that a pipeline applies when a request names none, kept as diffusers keeps its adapters."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ait_diffusion.runtime.adapters.lora import LoraSet
from ait_diffusion.runtime.adapters.lora_file import Adapter


@dataclass(frozen=True)
class LoraStack:
    """Replaced whole, since other threads may be reading it."""

    files: LoraSet = ()  # Of `set_loras`.
    loaded: Mapping[str, tuple[Adapter, float]] = field(default_factory=dict)  # By name, with its weight.
    active: tuple[str, ...] = ()
    is_enabled: bool = True
    fused: LoraSet = ()  # These stay when they are unloaded, and no call's scale applies to them.

    def unfused(self) -> LoraSet:
        fused = {adapter for adapter, _ in self.fused}
        active = [self.loaded[name] for name in self.active] if self.is_enabled else []
        return tuple(pair for pair in active if pair[0] not in fused)

    def current(self, scale: float) -> LoraSet:
        scaled = [(adapter, weight * scale) for adapter, weight in (*self.files, *self.unfused())]
        return tuple(pair for pair in (*self.fused, *scaled) if pair[1])
