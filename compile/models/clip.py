"""The CLIP text encoder."""

from typing import Any

import torch
from torch import Tensor

from ait_diffusion.compile.example_inputs import RandomTensors
from ait_diffusion.compile.graph.program import Program
from ait_diffusion.compile.models.component import Component
from ait_diffusion.runtime.bundle.limits import MAX_CLIP_SKIP, SPARE_TOKENS
from ait_diffusion.runtime.bundle.manifest import TensorSpec
from ait_diffusion.runtime.bundle.recipes import WeightRecipe


class Clip(Component):
    """Beside the text embeddings it returns earlier layers' hidden states, for `clip_skip`."""

    name, title, part = "clip", "CLIP", "text_encoder"
    tokenizer = "tokenizer"  # Its tokenizer's folder in a checkpoint.

    def inputs(self) -> dict[str, TensorSpec]:
        return {"token_ids": TensorSpec(shape=["texts", self.tokens], dtype="int64")}

    def call(self, model: Any, token_ids: Tensor) -> dict[str, Tensor]:
        encoder = getattr(model, "text_model", model)
        hidden_states: list[Tensor] = []
        hooks = [
            layer.register_forward_hook(lambda _, __, output: hidden_states.append(output))
            for layer in encoder.encoder.layers
        ]
        position_ids = torch.arange(self.tokens, device=token_ids.device)[None]
        last_hidden_state = encoder(token_ids, position_ids=position_ids)[0]
        for hook in hooks:
            hook.remove()
        return self._outputs(model, last_hidden_state, earlier=hidden_states[-2::-1])

    def _outputs(self, model: Any, last_hidden_state: Tensor, earlier: list[Tensor]) -> dict[str, Tensor]:
        """`earlier` runs from the penultimate layer back to the first."""
        skips = {f"skip{n}": state for n, state in enumerate(earlier[:MAX_CLIP_SKIP], 1)}
        return {"text": last_hidden_state} | skips

    def programs(self) -> dict[str, Program]:
        programs = super().programs()
        (lookup,) = (node for node in programs[self.name].nodes() if node.op == "gather")
        spare_rows = WeightRecipe.of("zeros", SPARE_TOKENS, lookup.width)
        lookup.args["x"] = WeightRecipe.of("stack", lookup.args["x"], spare_rows)
        return programs

    def axes(self, module: str, tensor: str) -> list[int | str]:
        return ["texts", self.tokens]

    def _example(self, name: str, shape: tuple[int, ...], random: RandomTensors) -> Tensor:
        return random.integers(shape, torch.int64, self.config["vocab_size"])
