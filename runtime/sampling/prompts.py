"""Prompts to token ids, in as many chunks as they need. Host work only."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ait_diffusion.runtime.adapters.textual_inversion import Inversion
from ait_diffusion.runtime.bundle.limits import MAX_PROMPT_CHUNKS
from ait_diffusion.runtime.bundle.manifest import Manifest, numbered
from ait_diffusion.runtime.errors import RequestError
from ait_diffusion.runtime.options import Options
from ait_diffusion.runtime.sampling.tensors import read_tensor
from ait_diffusion.runtime.sampling.tokenizer import WordTokenizer


@dataclass(frozen=True)
class Prompts:
    """The rows of a request: the negative prompt, if guidance is on, then the prompt."""

    token_ids: dict[str, Tensor]  # [chunks, cfg_batch, positions] for each encoder.
    weights: dict[str, Tensor]  # In that shape, for the encoders whose text has any.
    pooled_positions: list[int]  # Where SDXL pools each row: usually at the end of its first chunk.
    clip_skip: int
    words: list[str]  # The textual inversions that were used, other than a LoRA's own.
    word_vectors: dict[str, Tensor]  # What each encoder's spare token embeddings must hold for `token_ids`.
    given_embeds: dict[
        int, dict[str, Tensor]
    ]  # By row: "text" and "pooled", in place of the encoders' results.

    @property
    def cfg_batch(self) -> int:
        return len(self.pooled_positions)

    @property
    def tokens(self) -> int:
        chunks, _, positions = self.token_ids["clip"].shape
        return chunks * positions


class PromptEncoder:
    def __init__(self, folder: Path, manifest: Manifest, text_encoders: Mapping[str, str]) -> None:
        self._manifest = manifest
        self._tokenizers = {
            name: WordTokenizer(folder / part, manifest.modules[name], place)
            for place, (name, part) in enumerate(text_encoders.items())
        }
        self._positions = int(manifest.modules["clip"].inputs["token_ids"].shape[1])
        self.words: dict[str, Inversion] = {}  # Replaced whole, since other threads may be reading it.

    def encode(self, options: Options, uses_cfg: bool, lora_words: Iterable[Inversion] = ()) -> Prompts:
        names = ["negative_prompt", "prompt"] if uses_cfg else ["prompt"]
        chunk_size, clip_skip = self._positions - 2, options.clip_skip or 0
        if clip_skip and f"skip{clip_skip}" not in self._manifest.modules["clip"].outputs:
            raise RequestError(f"clip_skip: this model's CLIP has too few layers to skip {clip_skip}")
        given = {
            row: embeds for row, name in enumerate(names) if (embeds := self._given_embeds(options, name))
        }
        own_words = self.words
        words = {inversion.word: inversion for inversion in lora_words} | own_words
        tokenized = {
            encoder: tokenizer.tokenize(_texts(options, names, index), words, MAX_PROMPT_CHUNKS * chunk_size)
            for index, (encoder, tokenizer) in enumerate(self._tokenizers.items())
        }

        chunks = max(
            1,
            *(math.ceil(len(row) / chunk_size) for each in tokenized.values() for row in each.rows),
            *(len(embeds["text"]) // self._positions for embeds in given.values()),
        )
        if uses_cfg and options.negative_prompt is None and self._manifest.text.zero_negative:
            width, pooled_width = self._widths()
            zeros = {
                "text": torch.zeros(chunks * self._positions, width),
                "pooled": torch.zeros(pooled_width),
            }
            given.setdefault(0, zeros)
        spans = [slice(i * chunk_size, (i + 1) * chunk_size) for i in range(chunks)]
        token_ids = {
            name: torch.tensor([[self._chunk(name, row[span]) for row in each.rows] for span in spans])
            for name, each in tokenized.items()
        }
        weights = {
            name: torch.tensor(
                [[self._padded(row[span], 1.0, 1.0, 1.0) for row in each.weights] for span in spans]
            )
            for name, each in tokenized.items()
            if any(weight != 1 for row in each.weights for weight in row)
        }
        last = next(reversed(self._tokenizers))
        order = [self._tokenizers[last].eos_id]
        if self._manifest.text.pools_at_largest_id:
            order = self._tokenizers[last].pooling_order(tokenized[last], words)
        pooled = [next(row.index(x) for x in order if x in row) for row in token_ids[last][0].tolist()]
        used = sorted({own_words[word].word for word in tokenized[last].words if word in own_words})
        vectors = {name: torch.cat(each.vectors) for name, each in tokenized.items() if each.vectors}
        return Prompts(token_ids, weights, pooled, clip_skip, used, vectors, given)

    def _chunk(self, encoder: str, ids: list[int]) -> list[int]:
        tokenizer = self._tokenizers[encoder]
        return self._padded(ids, tokenizer.bos_id, tokenizer.eos_id, tokenizer.pad_id)

    def _padded(self, values: list[Any], start: float, end: float, padding: float) -> list[Any]:
        return [start, *values, end, *[padding] * (self._positions - 2 - len(values))]

    def _widths(self) -> tuple[int, int]:
        """Of the text, and of the pooled text, or 0 in a model that takes none."""
        inputs = self._manifest.modules["conditioning"].inputs
        return int(inputs["text"].shape[-1]), int(inputs["pooled"].shape[-1]) if "pooled" in inputs else 0

    def _given_embeds(self, options: Options, name: str) -> dict[str, Tensor]:
        text_name, pooled_name = f"{name}_embeds", name.replace("prompt", "pooled_prompt_embeds")
        if getattr(options, text_name) is None:
            return {}
        width, pooled_width = self._widths()
        lengths = range(self._positions, self._positions * MAX_PROMPT_CHUNKS + 1, self._positions)
        given = {"text": read_tensor(text_name, getattr(options, text_name), [(n, width) for n in lengths])}
        if (getattr(options, pooled_name) is not None) != bool(pooled_width):
            raise RequestError(f"this model {'needs' if pooled_width else 'takes no'} {pooled_name}")
        if pooled_width:
            given["pooled"] = read_tensor(pooled_name, getattr(options, pooled_name), [(pooled_width,)])
        return given


def _texts(options: Options, names: list[str], encoder: int) -> dict[str, str]:
    """By the name of their option. The second encoder reads `prompt_2`, if there is one."""
    own = [numbered(name, encoder) if getattr(options, numbered(name, encoder)) else name for name in names]
    return {name: getattr(options, name) or "" for name in own}
