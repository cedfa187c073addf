"""The window planner: which tokens each forward pass reads, and which it scores."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from pplflow.config.choices import Kind
from pplflow.scoring.protocols import Protocol, resolve_protocol
from pplflow.scoring.sequences import TokenSequence, Window

# (start, first, end): read tokens [start, end - 1) and score tokens [first, end).
Span = tuple[int, int, int]


def plan(length: int, protocol: Protocol) -> Iterator[Span]:
    """Cut a sequence of `length` tokens, its start token included, into windows."""
    done = 0
    for start in range(0, length, protocol.stride):
        end = start + protocol.span
        if end > length:
            if protocol.last_window == "dropped":
                return
            if protocol.last_window == "reaches-back":
                start = max(length - protocol.span, 0)
            end = length
        first = max(start + protocol.warmup, done)
        if first < end:
            yield start, first, end
        if end == length:
            return
        done = end


def scores_every_token(protocol: Protocol) -> bool:
    """Whether each token but the very first is a target, whatever the length."""
    return protocol.stride + protocol.warmup <= protocol.span


def target_mask(length: int, protocol: Protocol) -> NDArray[np.bool_]:
    """Which tokens of a sequence the protocol scores."""
    mask = np.zeros(length, dtype=np.bool_)
    if scores_every_token(protocol):
        mask[1:] = True
    else:
        for _, first, end in plan(length, protocol):
            mask[first:end] = True
    return mask


def is_cut(sequence_length_with_prefix: int, protocol: Protocol) -> bool:
    """Whether a context with an ending is too long for one window, and is cut on the left."""
    return sequence_length_with_prefix - 1 > protocol.window


def windows(sequence: TokenSequence, protocol: Protocol, kind: Kind) -> Iterator[Window]:
    """The forward passes that give one loss for each scored token, in order."""
    tokens = np.concatenate((np.array(sequence.prefix, dtype=np.int32), sequence.ids))
    scored = np.concatenate((np.zeros(len(sequence.prefix), dtype=np.bool_), sequence.scored))
    missing = np.count_nonzero(scored)
    for start, first, end in _spans(len(tokens), protocol, kind):
        if not missing:
            return
        targets = np.flatnonzero(scored[first:end]) + first
        if not len(targets):
            continue
        inputs = tokens[start : end - 1]
        if start and sequence.prefix_repeats:
            inputs = np.concatenate((tokens[:1], inputs[1:]))
        missing -= len(targets)
        yield Window(inputs, (targets - start - 1).astype(np.int32), tokens[targets])
    if missing:
        raise ValueError(f"{missing} tokens are marked as scored, but {protocol.name} skips them")


def _spans(length: int, protocol: Protocol, kind: Kind) -> Iterator[Span]:
    if kind == "text":
        return plan(length, protocol)
    sliding = resolve_protocol("sliding", limit=None, window=protocol.window)
    return plan(length, sliding) if kind == "chat" else _plan_from_the_end(length, sliding)


def _plan_from_the_end(length: int, protocol: Protocol) -> Iterator[Span]:
    """Full windows, the last one closing with the sequence, so a context is cut on the left."""
    steps = max(math.ceil((length - protocol.span) / protocol.stride), 0)
    done = 1
    for end in range(length - steps * protocol.stride, length + 1, protocol.stride):
        yield max(end - protocol.span, 0), done, end
        done = end
