"""From token sequences to their losses: plan the windows, run them, put the losses together."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias, TypeVar

import numpy as np

from pplflow.config.choices import DTypeName, Kind
from pplflow.config.errors import InputError
from pplflow.scoring.engine import Engine
from pplflow.scoring.loading import load_model
from pplflow.scoring.memory import return_freed_memory
from pplflow.scoring.ngram import NgramModel, is_ngram
from pplflow.scoring.protocols import Protocol
from pplflow.scoring.sequences import Losses, TokenSequence
from pplflow.scoring.sources import Source
from pplflow.scoring.windows import windows

AnyEngine: TypeAlias = Engine | NgramModel
Item = TypeVar("Item")

# With a small stride, a document's windows are many times its size, so they are made as needed.
_INPUTS_PER_CALL = 1 << 20


def load_engine(
    source: Source,
    protocol: Protocol,
    *,
    device: str,
    dtype: DTypeName,
    temperature: float = 1.0,
    batch_tokens: int | None = None,
    trust_remote_code: bool = False,
) -> AnyEngine:
    check_temperature(temperature)
    if is_ngram(source.base or source.folder):
        return NgramModel(source.folder, temperature)
    return_freed_memory()
    model = load_model(
        source.folder,
        device=device,
        dtype=dtype,
        trust_remote_code=trust_remote_code,
        base=source.base,
    )
    return Engine(model, window=protocol.window, temperature=temperature, batch_tokens=batch_tokens)


def check_temperature(temperature: float) -> None:
    if not 0 < temperature < math.inf:
        raise InputError(f"A temperature of {temperature} has no meaning. Choose one above 0.")


def score_sequences(
    engine: AnyEngine,
    protocol: Protocol,
    sequences: Sequence[TokenSequence],
    kind: Kind,
    *,
    on_progress: Callable[[int], None] | None = None,
) -> list[Losses]:
    """One loss for each scored token. Narrowing `scored` to a part changes none of them."""
    if not sequences:
        return []
    greedy = kind == "completion"
    planned = (window for each in sequences for window in windows(each, protocol, kind))
    losses = [Losses(np.empty(0, dtype=np.float32), np.empty(0, dtype=np.bool_))]
    for group in in_groups(planned, lambda window: len(window.inputs), _INPUTS_PER_CALL):
        losses += engine.score(group, greedy=greedy, on_progress=on_progress)
    cuts = np.cumsum([np.count_nonzero(each.scored) for each in sequences[:-1]], dtype=np.int64)
    nll = np.split(np.concatenate([each.nll for each in losses]), cuts)
    if kind == "choice":
        nll = _tied(sequences, nll)
    if not greedy:
        return [Losses(each) for each in nll]
    hits = np.concatenate([each.greedy for each in losses if each.greedy is not None])
    return [Losses(*each) for each in zip(nll, np.split(hits, cuts), strict=True)]


def _tied(sequences: Sequence[TokenSequence], values: Sequence[Item]) -> list[Item]:
    """Equal endings must tie, and rounding would part those that ran in different batches."""
    first: dict[object, Item] = {}
    keys = ((each.prefix, each.ids.tobytes(), each.scored.tobytes()) for each in sequences)
    return [first.setdefault(key, value) for key, value in zip(keys, values, strict=True)]


def in_groups(
    items: Iterable[Item], size_of: Callable[[Item], int], budget: int
) -> Iterator[list[Item]]:
    """Consecutive items, each group closed once their sizes reach the budget."""
    group: list[Item] = []
    size = 0
    for item in items:
        group.append(item)
        size += size_of(item)
        if size >= budget:
            yield group
            group, size = [], 0
    if group:
        yield group
