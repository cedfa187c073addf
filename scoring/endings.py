"""A context with endings: only the endings are scored."""

from collections.abc import Sequence
from itertools import islice

import numpy as np

from pplflow.config.errors import InputError
from pplflow.scoring.sequences import Encoded, TokenSequence
from pplflow.scoring.tokenizing import TextTokenizer


def encode_endings(
    tokenizer: TextTokenizer, contexts: Sequence[str], endings: Sequence[Sequence[str]]
) -> list[list[Encoded]]:
    """Tokenize each context together with each of its endings, as the model would meet them."""
    # A space belongs to the word after it, so one that closes the context goes with the ending.
    items = [
        [context.rstrip(" "), *(context + ending for ending in each)]
        for context, each in zip(contexts, endings, strict=True)
    ]
    ids = iter(tokenizer.ids([text for item in items for text in item], parse_specials=False))
    return [_encode_item(tokenizer, item, list(islice(ids, len(item)))) for item in items]


def common_prefix_length(first: Sequence[object], second: Sequence[object]) -> int:
    low, high = 0, min(len(first), len(second))
    if first[:high] == second[:high]:
        return high
    while high - low > 1:  # halving leaves the comparisons to C
        middle = (low + high) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle
    return low


def _encode_item(tokenizer: TextTokenizer, texts: list[str], ids: list[list[int]]) -> list[Encoded]:
    (context, *wholes), (context_ids, *whole_ids) = texts, ids
    if not wholes:
        raise InputError(f"The context {context[:40]!r} has no endings. Give it at least one.")
    # Where an ending merges with the context's last token, all endings are scored from that
    # token on. Otherwise only that ending would pay for it.
    shared = min(common_prefix_length(context_ids, each) for each in whole_ids)
    prefix = tokenizer.own_bos if shared else tokenizer.start
    if not shared and not prefix:
        raise InputError(
            f"Nothing comes before the ending in {wholes[0][:40]!r}, and the tokenizer has no "
            "start token. Give it a context."
        )
    encoded = []
    sources = [whole.encode() for whole in wholes]
    alterations = tokenizer.alters(sources, [np.array(each, np.int32) for each in whole_ids])
    for whole, source, each, altered in zip(wholes, sources, whole_ids, alterations, strict=True):
        if shared == len(context_ids):
            ending = whole[len(context) :]
        else:
            cut = tokenizer.boundaries(source, each, parse_specials=False)[shared]
            ending = source[cut:].decode(errors="ignore")
        is_empty = len(each) == shared or each == context_ids
        tokens = [*each, _end_of_text(tokenizer, context)] if is_empty else each
        scored = np.zeros(len(tokens), dtype=np.bool_)
        scored[shared:] = True
        sequence = TokenSequence(
            prefix, np.array(tokens, dtype=np.int32), scored, bool(tokenizer.own_bos)
        )
        encoded.append(Encoded(sequence, len(ending.encode()), len(ending.split()), altered))
    return encoded


def _end_of_text(tokenizer: TextTokenizer, context: str) -> int:
    """An empty ending says that the text stops here. With no token it would cost nothing."""
    if tokenizer.eos is None:
        raise InputError(
            f"An ending of {context[:40]!r} has no tokens, and the tokenizer has no EOS to stand "
            "for it. Remove that ending."
        )
    return tokenizer.eos
