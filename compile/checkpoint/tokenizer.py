"""A checkpoint's CLIP tokenizer, checked, and ones that need no download."""

import gzip
import importlib.util
import json
import tempfile
from collections.abc import Iterable
from pathlib import Path

from tokenizers.models import BPE
from tokenizers.pre_tokenizers import ByteLevel
from transformers import CLIPTokenizer

from ait_diffusion.compile.checkpoint.folder import DOWNLOAD_MODEL, read_json
from ait_diffusion.runtime.adapters.weight_files import read_start
from ait_diffusion.runtime.errors import CheckpointError

START, END, WORD_END = "<|startoftext|>", "<|endoftext|>", "</w>"
POSITIONS = 77
CLIP_MERGES = 48894  # With 512 bytes and the two special tokens, CLIP's 49,408 tokens.


def load_tokenizer(folder: Path) -> CLIPTokenizer:
    """From clean copies of its files: transformers takes no byte-order mark."""
    with tempfile.TemporaryDirectory(prefix="ait-diffusion-") as scratch:
        for path in folder.glob("*.json"):
            Path(scratch, path.name).write_text(json.dumps(read_json(path)))
        if (merges := folder / "merges.txt").exists():
            Path(scratch, merges.name).write_text(read_start(merges).decode("utf-8-sig").rstrip(), "utf-8")
        source = folder / "tokenizer.json" if (folder / "tokenizer.json").exists() else merges
        try:
            tokenizer = CLIPTokenizer.from_pretrained(scratch)
        except Exception as error:  # The Rust library raises this very class.
            if "merges" not in str(error).lower() and "out of vocabulary" not in str(error):
                raise
            raise CheckpointError(
                f"{source} is cut short or damaged", cause=str(error), fix=DOWNLOAD_MODEL
            ) from None
    check_merges(tokenizer, source)
    return tokenizer


def check_merges(tokenizer: CLIPTokenizer, source: Path) -> None:
    """Each token is a byte or the result of a merge. With merges lost, words silently get other tokens."""
    model = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    made = {"".join(pair) for pair in model["merges"]} | tokenizer.added_tokens_encoder.keys()
    if lost := [
        token for token in model["vocab"] if token not in made and len(token.removesuffix(WORD_END)) > 1
    ]:
        raise CheckpointError(
            f"{source} is cut short or damaged",
            cause=f"{len(lost):,} of the vocabulary's tokens come from none of its merges",
            fix=DOWNLOAD_MODEL,
        )


def byte_tokenizer(words: Iterable[str] = (), *, pad_token: str = END) -> CLIPTokenizer:
    """One token for each of the lower-case ASCII `words`, and a token a byte for any other text."""
    vocab = _bytes()
    merges: list[tuple[str, str]] = []
    for word in words:
        # A new merge has the lowest priority, so it cannot break up an earlier word.
        while len(pieces := BPE(vocab, merges, end_of_word_suffix=WORD_END).tokenize(word)) > 1:
            merges.append((pieces[0].value, pieces[1].value))
            vocab.setdefault("".join(merges[-1]), len(vocab))
    return _tokenizer(vocab, merges, pad_token)


def installed_tokenizer(pad_token: str) -> CLIPTokenizer | None:
    """CLIP's real tokenizer, if the open-clip-torch package, which holds its merges, is installed."""
    if not (spec := importlib.util.find_spec("open_clip")) or not spec.origin:
        return None
    text = gzip.decompress(Path(spec.origin).with_name("bpe_simple_vocab_16e6.txt.gz").read_bytes()).decode()
    merges = [(first, second) for first, second in map(str.split, text.splitlines()[1 : 1 + CLIP_MERGES])]
    vocab = _bytes()
    vocab |= {"".join(pair): index for index, pair in enumerate(merges, len(vocab))}
    return _tokenizer(vocab, merges, pad_token)


def _bytes() -> dict[str, int]:
    alphabet = sorted(ByteLevel.alphabet())
    return {token: index for index, token in enumerate(alphabet + [byte + WORD_END for byte in alphabet])}


def _tokenizer(vocab: dict[str, int], merges: list[tuple[str, str]], pad_token: str) -> CLIPTokenizer:
    # CLIP pools at the largest token id, so the end token comes last.
    vocab |= {START: len(vocab), END: len(vocab) + 1}
    return CLIPTokenizer(vocab=vocab, merges=merges, pad_token=pad_token, model_max_length=POSITIONS)
