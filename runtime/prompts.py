"""Prompts to token ids."""

import threading
from pathlib import Path

import torch
from torch import Tensor

from ait_diffusion.runtime.manifest import ModuleSpec
from ait_diffusion.runtime.options import Options


class Tokenizer:
    def __init__(self, folder: Path, clip: ModuleSpec) -> None:
        from transformers import CLIPTokenizer

        self._tokenizer = CLIPTokenizer.from_pretrained(folder)
        self._length = int(clip.inputs["token_ids"].shape[1])
        self._lock = threading.Lock()  # A call changes the Rust tokenizer's settings.

    def encode(self, options: Options) -> tuple[Tensor, list[str]]:
        """[rows, tokens] ids of the negative prompt, if guidance needs it, and the prompt; and warnings."""
        texts = {"negative_prompt": options.negative_prompt or ""} if options.guidance_scale > 1 else {}
        texts["prompt"] = options.prompt
        rows, notes = [], []
        for name, text in texts.items():
            with self._lock:
                *ids, end = self._tokenizer(text, verbose=False).input_ids
            if (excess := len(ids) + 1 - self._length) > 0:
                notes.append(f"the last {excess} tokens of the {name} were cut: CLIP reads {self._length}")
            rows.append([*ids[: self._length - 1], end, *[self._tokenizer.pad_token_id] * -excess])
        return torch.tensor(rows), notes
