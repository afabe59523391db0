"""The LoRAs and textual inversions that go into a bundle, checked before any long work."""

from dataclasses import dataclass, field
from pathlib import Path

from ait_diffusion.compile.components import Clip, Component
from ait_diffusion.compile.recipes_file import lora_targets
from ait_diffusion.compile.settings import Settings
from ait_diffusion.runtime.inversion import Inversion, check_room, read_inversion, save_inversion
from ait_diffusion.runtime.lora import PARTS
from ait_diffusion.runtime.lora_file import Adapter, lora_file, read_adapter, save_adapter


@dataclass
class Additions:
    adapters: dict[str, Adapter] = field(default_factory=dict)
    words: list[Inversion] = field(default_factory=list)

    @property
    def loras(self) -> dict[str, str]:
        return {name: lora_file(name) for name in self.adapters}

    @property
    def inversions(self) -> dict[str, str]:
        return {each.word: f"inversions/{number}.safetensors" for number, each in enumerate(self.words)}

    def copy_to(self, folder: Path) -> None:
        for name, adapter in self.adapters.items():
            save_adapter(adapter, folder / self.loras[name])
        for inversion in self.words:
            save_inversion(inversion, folder / self.inversions[inversion.word])


def check_additions(settings: Settings, components: list[Component]) -> Additions:
    shapes = {c.part: lora_targets(c.skeleton()) for c in components if c.part in PARTS and settings.loras}
    widths = {c.name: c.config["hidden_size"] for c in components if isinstance(c, Clip)}
    words = [read_inversion(path, word, widths) for word, path in settings.inversions]
    check_room(words)
    return Additions({name: read_adapter(path, shapes) for name, path in settings.loras.items()}, words)
