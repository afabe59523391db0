"""CLIP's tokenizer, and the words that textual inversions add to it."""

import json
import re
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, count, takewhile
from pathlib import Path
from typing import cast

from tokenizers import Tokenizer
from torch import Tensor

from ait_diffusion.runtime.adapters.textual_inversion import Inversion, normalize
from ait_diffusion.runtime.bundle.limits import SPARE_TOKENS
from ait_diffusion.runtime.bundle.manifest import ModuleSpec
from ait_diffusion.runtime.errors import RequestError
from ait_diffusion.runtime.sampling.emphasis import split_weights


@dataclass
class Tokenized:
    rows: list[list[int]] = field(default_factory=list)  # The ids of each text, with no special tokens.
    weights: list[list[float]] = field(default_factory=list)  # Of each of those.
    words: dict[str, range] = field(default_factory=dict)  # The spare ids of each word that was used.
    vectors: list[Tensor] = field(default_factory=list)  # For those ids, in order.


def _with_continuations(word: str, words: Container[str]) -> Iterator[str]:
    """diffusers stores a word of several vectors as WORD, WORD_1, WORD_2 and so on."""
    yield word
    yield from takewhile(words.__contains__, (f"{word}_{number}" for number in count(1)))


class WordTokenizer:
    def __init__(self, folder: Path, encoder: ModuleSpec, place: int) -> None:
        """`place` is the encoder's among the model's."""
        # Without transformers, whose import takes nearly as long as torch's.
        self._tokenizer = tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.no_truncation()
        tokenizer.no_padding()
        config = json.loads((folder / "tokenizer_config.json").read_bytes())
        self.bos_id, self.eos_id, self.pad_id = (
            cast(int, tokenizer.token_to_id(config[f"{name}_token"])) for name in ("bos", "eos", "pad")
        )
        self._place = place
        (table,) = (spec for name, spec in encoder.weights.items() if name.endswith("token_embedding_weight"))
        self._first_spare_id = int(table.shape[0]) - SPARE_TOKENS
        # A checkpoint can have textual inversions saved in it.
        added = {token.content: number for number, token in tokenizer.get_added_tokens_decoder().items()}
        self._expansions = {
            added[word]: [added[each] for each in _with_continuations(word, added)] for word in added
        }

    def tokenize(self, texts: Mapping[str, str], words: Mapping[str, Inversion], limit: int) -> Tokenized:
        """`texts` are by the name of their option."""
        result = Tokenized()
        for name, text in texts.items():
            ids: list[int] = []
            weights: list[float] = []
            for run, weight in split_weights(text):
                ids += self._ids(run, words, result)
                weights += [weight] * (len(ids) - len(weights))
            if len(ids) > limit:
                raise RequestError(
                    f"the {name} has {len(ids)} tokens, and the limit is {limit}", fix="shorten it"
                )
            result.rows.append(ids)
            result.weights.append(weights)
        if sum(map(len, result.vectors)) > SPARE_TOKENS:
            raise RequestError(
                f"the prompts' textual inversions have more than {SPARE_TOKENS} vectors in all"
            )
        return result

    def pooling_order(self, tokenized: Tokenized, words: Mapping[str, Inversion]) -> list[int]:
        """The tokens that an encoder which pools at the largest id would choose in diffusers, best first."""
        loaded = [
            tokenized.words[word] for word in words if word in tokenized.words and words[word].is_pooled
        ]
        saved = sorted(token for token in self._expansions if token > self.eos_id)
        return [self.eos_id, *saved, *chain(*loaded)][::-1]

    def _ids(self, text: str, words: Mapping[str, Inversion], result: Tokenized) -> Iterator[int]:
        for index, piece in enumerate(self._split(text, words)):
            if index % 2:
                for word in _with_continuations(piece, words):
                    yield from self._spare_ids(word, words[word], result)
            else:
                yield from self._plain_ids(piece)

    def _split(self, text: str, words: Mapping[str, Inversion]) -> list[str]:
        """Plain text at the even indices, and words at the odd ones.

        As in diffusers, a word counts wherever it stands. But one that CLIP already has a token for, which
        diffusers refuses, does not count inside a longer word.
        """
        normalized = normalize(text)
        present = sorted((word for word in words if word in normalized), key=len, reverse=True)
        if not present:
            return [text]
        known = {word for word in present if self._tokenizer.token_to_id(word) is not None}
        patterns = [
            rf"(?<![a-z]){re.escape(word)}(?![a-z])" if word in known else re.escape(word) for word in present
        ]
        return re.split(f"({'|'.join(patterns)})", normalized)

    def _plain_ids(self, text: str) -> list[int]:
        ids = self._tokenizer.encode(text, add_special_tokens=False).ids
        return [each for token in ids for each in self._expansions.get(token, [token])]

    def _spare_ids(self, word: str, inversion: Inversion, result: Tokenized) -> range:
        if word not in result.words:
            start = self._first_spare_id + sum(map(len, result.vectors))
            result.vectors.append(inversion.vectors[self._place])
            result.words[word] = range(start, start + len(result.vectors[-1]))
        return result.words[word]
