"""`(words:1.2)` in a prompt, as the WebUI weighs it. Other brackets are text, as is one after `\\`."""

import re
from itertools import groupby

from ait_diffusion.runtime.errors import RequestError

MAX_WEIGHT = 100
_BRACKET = re.compile(r"(\\[()]|\(|:\s*[-+]?(?:\d+(?:\.\d*)?|\.\d+)\s*\)|\))", re.ASCII)


def split_weights(prompt: str) -> list[tuple[str, float]]:
    """Each run of text with its weight. Nested weights multiply."""
    texts: list[str] = []
    weights: list[float] = []
    opened: list[int] = []
    for piece in filter(None, _BRACKET.split(prompt)):
        is_bracket = _BRACKET.fullmatch(piece)
        if piece == "(":
            opened.append(len(texts))
        elif is_bracket and piece[0] == "\\":
            piece = piece[1:]
        elif is_bracket and opened:
            start = opened.pop()
            if piece != ")":
                texts[start] = ""
                weights[start:] = [weight * float(piece[1:-1]) for weight in weights[start:]]
                continue
        texts.append(piece)
        weights.append(1.0)
    if not all(abs(weight) <= MAX_WEIGHT for weight in weights):
        raise RequestError(
            f"a weight in the prompt is above {MAX_WEIGHT}",
            fix="write it as (words:1.2), or put a backslash before a bracket that is text",
        )
    runs = groupby((pair for pair in zip(texts, weights, strict=True) if pair[0]), lambda pair: pair[1])
    return [("".join(text for text, _ in run), weight) for weight, run in runs]


def escape_weights(text: str) -> str:
    """A prompt whose text is `text`."""
    return re.sub(r"[()]", r"\\\g<0>", text)
