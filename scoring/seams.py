"""Tokenize a very long text in parts, cut only where that changes no token.

In one piece, a tokenizer needs a hundred times the text's size in memory, and uses one core.
"""

import re
from collections.abc import Callable, Sequence
from itertools import pairwise

Tokenize = Callable[[Sequence[str]], list[list[int]]]

_PART_CHARACTERS = 1 << 15
_PARTS_PER_CALL = 32
_CHECKED_CHARACTERS = 512  # on each side of a seam: far more than any token spans
_TRIES_PER_SEAM = 2

# Before a space between two words, or after a line break between two.
_CANDIDATE = re.compile(r"(?<=\S)(?= \S)|(?<=\S\n)(?=\S)|(?<=\S\n\n)(?=\S)")


def ids_in_parts(text: str, tokenize: Tokenize) -> list[int]:
    starts = range(_PART_CHARACTERS, len(text), _PART_CHARACTERS)
    seams = [seam for start in starts if (seam := _seam_after(text, start, tokenize))]
    parts = [text[start:end] for start, end in pairwise([0, *seams, len(text)])]
    ids = []
    for at in range(0, len(parts), _PARTS_PER_CALL):
        for part in tokenize(parts[at : at + _PARTS_PER_CALL]):
            ids += part
    return ids


def _seam_after(text: str, start: int, tokenize: Tokenize) -> int | None:
    candidates = _CANDIDATE.finditer(text, start, start + _PART_CHARACTERS // 2)
    for _, candidate in zip(range(_TRIES_PER_SEAM), candidates, strict=False):
        at = candidate.start()
        before, after = text[at - _CHECKED_CHARACTERS : at], text[at : at + _CHECKED_CHARACTERS]
        left, right, joined = tokenize([before, after, before + after])
        if left + right == joined:
            return at
    return None
