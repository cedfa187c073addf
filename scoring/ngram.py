"""An n-gram baseline: what a model that only counts gets on the same tokens."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file
from transformers import PreTrainedTokenizerBase

from pplflow.config.errors import InputError
from pplflow.scoring.arguments import Location, as_tokenizer, each_text
from pplflow.scoring.folders import CONFIG, read_json
from pplflow.scoring.sequences import Losses, Window
from pplflow.scoring.tokenizing import TextTokenizer

Integers = NDArray[np.int64]

_MODEL_TYPE = "pplflow-ngram"
_WEIGHTS = "model.safetensors"
_DISCOUNT = 0.75
_TEXTS_PER_BATCH = 256


def is_ngram(folder: Path) -> bool:
    return read_json(folder / CONFIG).get("model_type") == _MODEL_TYPE


def fit_ngram(
    texts: Iterable[str],
    tokenizer: Location | PreTrainedTokenizerBase,
    folder: Location,
    order: int = 3,
) -> None:
    """Count the n-grams of the texts, and save them as a checkpoint with its tokenizer."""
    folder = Path(folder)
    if order not in (1, 2, 3):
        raise InputError(f"An n-gram baseline has an order of 1, 2 or 3, not {order}.")
    in_use = folder.is_file() or (folder.is_dir() and any(folder.iterdir()))
    if in_use and not ((folder / CONFIG).is_file() and is_ngram(folder)):
        raise InputError(f"{folder} is in use for something else. Name a new folder.")
    tokenizer = as_tokenizer(tokenizer)
    splitter = TextTokenizer(tokenizer)
    size = len(splitter.pieces)
    if size**order >= 2**63:
        raise InputError(f"A vocabulary of {size} is too large for order {order}. Lower the order.")
    tokens, depths = _token_stream(texts, splitter)
    if not depths.any():
        raise InputError("There is no text to fit the n-gram baseline on. Name a corpus with some.")
    tensors = {}
    keys = tokens.copy()  # each n-gram as a number in base `size`, its last token lowest
    for n in range(1, order + 1):
        if n > 1:
            keys[n - 1 :] += tokens[: 1 - n] * size ** (n - 1)
        found = np.unique(keys[depths >= max(n - 1, 1)], return_counts=True)
        tensors[f"{n}.keys"], tensors[f"{n}.counts"] = found
    folder.mkdir(parents=True, exist_ok=True)
    config = {"model_type": _MODEL_TYPE, "order": order, "vocab_size": size, "discount": _DISCOUNT}
    (folder / CONFIG).write_text(json.dumps(config, indent=2))
    (folder / _WEIGHTS).unlink(missing_ok=True)  # incomplete until the new counts are there
    tokenizer.save_pretrained(folder)
    save_file(tensors, folder / _WEIGHTS)


def _token_stream(
    texts: Iterable[str], splitter: TextTokenizer
) -> tuple[Integers, NDArray[np.int8]]:
    """All documents' tokens, and how many tokens of its own document precede each, up to two."""
    tokens, depths = [np.empty(0, dtype=np.int32)], bytearray()
    remaining = each_text(texts)
    while batch := list(islice(remaining, _TEXTS_PER_BATCH)):
        stream: list[int] = []
        for ids in splitter.ids(batch, parse_specials=False):
            length = len(splitter.start) + len(ids)
            stream += [*splitter.start, *ids]
            depths += b"\0\1"[:length].ljust(length, b"\2")
        tokens.append(np.array(stream, dtype=np.int32))
    return np.concatenate(tokens, dtype=np.int64), np.frombuffer(depths, dtype=np.int8)


@dataclass(frozen=True, slots=True)
class _Counts:
    keys: Integers  # ascending, so the n-grams of one context lie together
    running: Integers  # running[i] is the sum of the counts before keys[i]

    def within(self, low: Integers, high: Integers) -> tuple[Integers, Integers]:
        """How many different n-grams have keys in [low, high), and their total count."""
        first, stop = self.keys.searchsorted(low), self.keys.searchsorted(high)
        return stop - first, self.running[stop] - self.running[first]


class NgramModel:
    """Interpolated absolute discounting down to a uniform model, with the engine's interface."""

    path = "n-gram"
    fallback_reason: str | None = None

    def __init__(self, folder: Path, temperature: float = 1.0) -> None:
        config, tensors = read_json(folder / CONFIG), load_file(folder / _WEIGHTS)
        self._size: int = config["vocab_size"]
        self._discount: float = config["discount"]
        self._temperature = temperature
        self._orders = [
            _Counts(tensors[f"{n}.keys"], np.concatenate(([0], tensors[f"{n}.counts"].cumsum())))
            for n in range(1, config["order"] + 1)
        ]

    def probabilities(
        self, inputs: Integers, positions: Integers, targets: Integers
    ) -> NDArray[np.float64]:
        """Of each target, after the input at its position. One position serves all targets."""
        probability = np.full(len(targets), 1 / self._size)
        contexts = np.zeros(len(positions), dtype=np.int64)
        for length, counts in enumerate(self._orders):
            if length:
                earliest = np.maximum(positions - length + 1, 0)
                contexts = contexts + inputs[earliest] * self._size**length
            kinds, total = counts.within(contexts, contexts + self._size)
            _, count = counts.within(contexts + targets, contexts + targets + 1)
            mass = np.maximum(count - self._discount, 0) + self._discount * kinds * probability
            known = (total > 0) & (positions + 1 >= length)
            probability = np.where(known, mass / np.maximum(total, 1), probability)
        return probability

    def score(
        self,
        windows: Sequence[Window],
        *,
        greedy: bool = False,
        on_progress: Callable[[int], None] | None = None,
    ) -> list[Losses]:
        losses = []
        for window in windows:
            losses.append(self._score_window(window, greedy))
            if on_progress:
                on_progress(len(window.targets))
        return losses

    def _score_window(self, window: Window, greedy: bool) -> Losses:
        inputs, positions, targets = (
            each.astype(np.int64) for each in (window.inputs, window.positions, window.targets)
        )
        if (largest := max(inputs.max(), targets.max())) >= self._size:
            raise InputError(
                f"Token id {largest} is past the n-gram baseline's vocabulary of {self._size}. "
                "Use the tokenizer that it was fitted with."
            )
        if not greedy and self._temperature == 1:
            return Losses(-np.log(self.probabilities(inputs, positions, targets)).astype("float32"))
        nll, best = np.empty(len(targets), dtype=np.float32), np.empty_like(targets)
        for at, target in enumerate(targets):
            following = self.probabilities(inputs, positions[at : at + 1], np.arange(self._size))
            logits = np.log(following / following.max()) / self._temperature
            nll[at], best[at] = np.log(np.exp(logits).sum()) - logits[target], logits.argmax()
        return Losses(nll, best == targets if greedy else None)
