"""The text encoders."""

from typing import Any

import torch
from torch import Tensor

from ait_diffusion.compile.components.base import Component
from ait_diffusion.compile.graph.program import Program
from ait_diffusion.runtime.inversion import SPARE_TOKENS
from ait_diffusion.runtime.manifest import TensorSpec
from ait_diffusion.runtime.options import MAX_CLIP_SKIP
from ait_diffusion.runtime.recipes import Weight


class Clip(Component):
    """Beside the text it returns the earlier layers' results, which `clip_skip` chooses among."""

    name, title, part = "clip", "CLIP", "text_encoder"

    def inputs(self) -> dict[str, TensorSpec]:
        return {"token_ids": TensorSpec(shape=["texts", self.tokens], dtype="int64")}

    def call(self, model: Any, token_ids: Tensor) -> dict[str, Tensor]:
        encoder, states = getattr(model, "text_model", model), []
        hooks = [
            layer.register_forward_hook(lambda _, __, output: states.append(output))
            for layer in encoder.encoder.layers
        ]
        last = encoder(token_ids, position_ids=torch.arange(self.tokens, device=token_ids.device)[None])[0]
        for hook in hooks:
            hook.remove()
        # SDXL reads the last layer but one, and no final norm.
        text, *earlier = states[-2::-1] if self.checkpoint.family == "sdxl" else [last, *states[-2::-1]]
        outputs = {"text": text} | {f"skip{n}": state for n, state in enumerate(earlier[:MAX_CLIP_SKIP], 1)}
        if isinstance(self, Clip2):  # At every position: the runtime knows where each prompt ends.
            outputs["pooled"] = model.text_projection(last)
        return outputs

    def programs(self) -> dict[str, Program]:
        programs = super().programs()
        (lookup,) = (node for node in programs[self.name].nodes() if node.op == "gather")
        lookup.args["x"] = Weight.of(
            "stack", lookup.args["x"], Weight.of("zeros", SPARE_TOKENS, lookup.width)
        )
        return programs

    def axes(self, module: str, tensor: str) -> list[int | str]:
        return ["texts", self.tokens]

    def _draw(self, name: str, size: tuple[int, ...], generator: torch.Generator) -> Tensor:
        return torch.randint(self.config["vocab_size"], size, generator=generator)


class Clip2(Clip):
    name, title, part = "clip_2", "second CLIP", "text_encoder_2"
