"""One class for each model family: all that sampling does differently for it."""

from ait_diffusion.runtime.bundle.manifest import FamilyName, Manifest
from ait_diffusion.runtime.families.lcm import LatentConsistency
from ait_diffusion.runtime.families.sd import StableDiffusion
from ait_diffusion.runtime.families.sdxl import StableDiffusionXL

FAMILIES: dict[FamilyName, type[StableDiffusion]] = {
    "sd": StableDiffusion,
    "sdxl": StableDiffusionXL,
    "lcm": LatentConsistency,
}


def family_of(manifest: Manifest) -> StableDiffusion:
    return FAMILIES[manifest.family](manifest)
