"""The values that pass between the tokenizer, the window planner and the engine."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

TokenIds = NDArray[np.int32]


@dataclass(frozen=True, slots=True)
class TokenSequence:
    """A document's tokens, or those of its context followed by one ending."""

    prefix: tuple[int, ...]  # the start token, if any: read by the model but never a target
    ids: TokenIds
    scored: NDArray[np.bool_]  # per id: whether its loss counts
    # Whether the start token also replaces the first input of every later window. It has no
    # default, because whoever stores a sequence must store this too.
    prefix_repeats: bool


@dataclass(frozen=True, slots=True)
class Encoded:
    """A token sequence, with the size of the source text that its scored tokens stand for."""

    sequence: TokenSequence
    bytes: int
    words: int
    altered: bool  # the tokenizer dropped or rewrote some of the text


@dataclass(frozen=True, slots=True)
class Window:
    """One forward pass: the output at `inputs[positions[i]]` predicts `targets[i]`."""

    inputs: TokenIds
    positions: NDArray[np.int32]  # ascending
    targets: TokenIds


@dataclass(frozen=True, slots=True)
class Losses:
    """One entry per scored token, in order."""

    nll: NDArray[np.float32]
    greedy: NDArray[np.bool_] | None = None  # whether it was the most likely token, if asked for
