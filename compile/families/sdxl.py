"""SDXL base: two text encoders, and a time embedding that also takes the pooled prompt and the sizes."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from ait_diffusion.compile.checkpoint.checkpoint import Checkpoint
from ait_diffusion.compile.checkpoint.folder import INDEX, read_json
from ait_diffusion.compile.families.sd import StableDiffusion
from ait_diffusion.compile.models.clip import Clip
from ait_diffusion.compile.models.controlnet import ControlNet
from ait_diffusion.compile.models.step_network import StepNetwork
from ait_diffusion.compile.models.unet import UNet
from ait_diffusion.runtime.bundle.manifest import CFG_BATCH, TensorSpec

NUM_TIME_IDS = 6  # The original size, the crop's corner and the target size.


class SdxlClip(Clip):
    def _outputs(self, model: Any, last_hidden_state: Tensor, earlier: list[Tensor]) -> dict[str, Tensor]:
        """SDXL reads the penultimate layer, with no final norm."""
        return super()._outputs(model, earlier[0], earlier[1:])


class SdxlSecondClip(SdxlClip):
    name, title, part = "clip_2", "second CLIP", "text_encoder_2"
    tokenizer = "tokenizer_2"

    def _outputs(self, model: Any, last_hidden_state: Tensor, earlier: list[Tensor]) -> dict[str, Tensor]:
        pooled = model.text_projection(last_hidden_state)  # At every position: the runtime picks the EOS.
        return super()._outputs(model, last_hidden_state, earlier) | {"pooled": pooled}


class SizeConditioned(StepNetwork):
    time_inputs = (*StepNetwork.time_inputs, "pooled", "sizes")
    time_axis = CFG_BATCH  # The prompt is mixed into the time embedding.

    def network(self, get: Callable[[str], nn.Module]) -> nn.Module:
        network = super().network(get)
        network.add_time_proj = nn.Identity()  # The runtime computes these sinusoids.
        return network

    def inputs(self) -> dict[str, TensorSpec]:
        return super().inputs() | {
            "pooled": self._spec(CFG_BATCH, self.checkpoint.config("text_encoder_2")["projection_dim"]),
            "sizes": self._spec(
                CFG_BATCH, NUM_TIME_IDS * self.checkpoint.config("unet")["addition_time_embed_dim"]
            ),
        }

    def _added_conditioning(self, inputs: Mapping[str, Tensor]) -> dict[str, Any]:
        return {"text_embeds": inputs["pooled"], "time_ids": inputs["sizes"]}


class SdxlUNet(SizeConditioned, UNet):
    pass


class SdxlControlNet(SizeConditioned, ControlNet):
    pass


class StableDiffusionXL(StableDiffusion):
    name = "sdxl"
    text_encoders = (SdxlClip, SdxlSecondClip)
    unet, controlnet = SdxlUNet, SdxlControlNet
    addition_embed_type = "text_time"
    reference_pipelines = "StableDiffusionXL"

    @staticmethod
    def matches(checkpoint: Checkpoint) -> bool:
        return checkpoint.has("text_encoder_2")

    @property
    def vae_overflows_fp16(self) -> bool:
        return bool(self.checkpoint.config("vae")["force_upcast"])

    @property
    def zeros_for_empty_negative_prompt(self) -> bool:
        return bool(read_json(self.checkpoint.folder / INDEX).get("force_zeros_for_empty_prompt", True))

    def _problems(self) -> Iterator[str]:
        yield from super()._problems()
        unet = self.checkpoint.config("unet")
        if not unet["flip_sin_to_cos"] or unet["freq_shift"]:
            yield "its UNet embeds sizes in a way of its own"
