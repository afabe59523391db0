"""A CLIP tokenizer that needs no download."""

from collections.abc import Iterable

from tokenizers.models import BPE
from tokenizers.pre_tokenizers import ByteLevel
from transformers import CLIPTokenizer

START, END, WORD_END = "<|startoftext|>", "<|endoftext|>", "</w>"
POSITIONS = 77


def byte_tokenizer(words: Iterable[str] = (), *, pad_token: str = END) -> CLIPTokenizer:
    """One token for each of the lower-case ASCII `words`, and a token a byte for any other text."""
    alphabet = sorted(ByteLevel.alphabet())
    vocab = {token: index for index, token in enumerate(alphabet + [byte + WORD_END for byte in alphabet])}
    merges: list[tuple[str, str]] = []
    for word in words:
        # A new merge has the lowest priority, so it cannot break up an earlier word.
        while len(pieces := BPE(vocab, merges, end_of_word_suffix=WORD_END).tokenize(word)) > 1:
            merges.append((pieces[0].value, pieces[1].value))
            vocab.setdefault("".join(merges[-1]), len(vocab))
    # CLIP pools at the largest token id, so the end token comes last.
    vocab |= {START: len(vocab), END: len(vocab) + 1}
    return CLIPTokenizer(vocab=vocab, merges=merges, pad_token=pad_token, model_max_length=POSITIONS)
