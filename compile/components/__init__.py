"""The stock networks of a checkpoint: how each is called, which modules it becomes, and at what shapes."""

from ait_diffusion.compile.checkpoint import Checkpoint
from ait_diffusion.compile.components.base import Component, Dims
from ait_diffusion.compile.components.text import Clip, Clip2
from ait_diffusion.compile.components.unet import Control, Unet
from ait_diffusion.compile.components.vae import Vae, VaeEncoder
from ait_diffusion.compile.target import Target

__all__ = ["Clip", "Clip2", "Component", "Control", "Dims", "Unet", "Vae", "VaeEncoder", "components_of"]


def components_of(checkpoint: Checkpoint, target: Target) -> list[Component]:
    """The slowest to build come first."""
    kinds: list[type[Component]] = [Unet, Vae, *[VaeEncoder] * target.vae_encoder, Clip2, Clip, Control]
    return [kind(checkpoint, target) for kind in kinds if checkpoint.has(kind.part)]
