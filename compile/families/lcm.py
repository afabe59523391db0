"""Latent consistency models. Their networks are Stable Diffusion's, with the guidance scale as an input."""

from ait_diffusion.compile.checkpoint.checkpoint import Checkpoint
from ait_diffusion.compile.families.sd import StableDiffusion
from ait_diffusion.runtime.options import Task


class LatentConsistency(StableDiffusion):
    name = "lcm"

    @staticmethod
    def matches(checkpoint: Checkpoint) -> bool:
        return checkpoint.pipeline_class.startswith("LatentConsistency")

    def reference_pipeline_class(self, task: Task) -> str:
        """SD's pipelines embed the guidance scale too and take any scheduler, but their strength differs."""
        if task == "img2img" and not self.checkpoint.has("controlnet"):
            return "LatentConsistencyModelImg2ImgPipeline"
        return super().reference_pipeline_class(task)
