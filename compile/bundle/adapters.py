"""The LoRAs and textual inversions that go into a bundle, checked before any long work."""

from dataclasses import dataclass, field
from pathlib import Path

from ait_diffusion.compile.bundle.lora_recipes import lora_targets
from ait_diffusion.compile.models.clip import Clip
from ait_diffusion.compile.models.component import Component
from ait_diffusion.compile.settings import Settings
from ait_diffusion.runtime.adapters.lora import LORA_PARTS
from ait_diffusion.runtime.adapters.lora_file import Adapter, lora_file, read_adapter, save_adapter
from ait_diffusion.runtime.adapters.textual_inversion import (
    Inversion,
    add_word,
    read_inversion,
    save_inversion,
)


@dataclass
class BundledAdapters:
    adapters: dict[str, Adapter] = field(default_factory=dict)
    textual_inversions: list[Inversion] = field(default_factory=list)

    @property
    def loras(self) -> dict[str, str]:
        return {name: lora_file(name) for name in self.adapters}

    @property
    def inversions(self) -> dict[str, str]:
        return {
            each.word: f"inversions/{number}.safetensors"
            for number, each in enumerate(self.textual_inversions)
        }

    def copy_to(self, folder: Path) -> None:
        for name, adapter in self.adapters.items():
            save_adapter(adapter, folder / self.loras[name])
        for inversion in self.textual_inversions:
            save_inversion(inversion, folder / self.inversions[inversion.word])


def read_adapters(settings: Settings, components: list[Component]) -> BundledAdapters:
    shapes = {}
    if settings.loras:
        shapes = {c.part: lora_targets(c.meta_model()) for c in reversed(components) if c.part in LORA_PARTS}
    widths = [c.config["hidden_size"] for c in reversed(components) if isinstance(c, Clip)]
    inversions = [read_inversion(path, word, widths) for word, path in settings.inversions]
    words: dict[str, Inversion] = {}
    for inversion in inversions:
        words = add_word(words, inversion)  # It refuses a word that is taken.
    loras = {name: read_adapter(path, shapes) for name, path in settings.loras.items()}
    return BundledAdapters(loras, inversions)
