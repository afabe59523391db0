"""One class for each model family: which networks it has, and all that a build does differently for it."""

from ait_diffusion.compile.checkpoint.checkpoint import Checkpoint
from ait_diffusion.compile.families.lcm import LatentConsistency
from ait_diffusion.compile.families.sd import StableDiffusion
from ait_diffusion.compile.families.sdxl import StableDiffusionXL

FAMILIES = (StableDiffusionXL, LatentConsistency, StableDiffusion)  # The first that matches is taken.


def family_of(checkpoint: Checkpoint) -> StableDiffusion:
    return next(family for family in FAMILIES if family.matches(checkpoint))(checkpoint)
