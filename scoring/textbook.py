"""Perplexity from logits that you already have, as numpy arrays or torch tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pplflow.config.errors import InputError

IGNORED_LABEL = -100
_LOGITS_PER_BLOCK = 1 << 22


def perplexity(logits: Any, labels: Any, mask: Any = None) -> float:
    """The exponential of the mean loss, where `logits[..., i, :]` predicts `labels[..., i]`.

    Nothing is shifted. A label of -100 or a false entry of `mask` leaves a position out.
    """
    nll, counted = _losses(logits, labels, mask)
    if not counted.any():
        raise InputError("No position is left to score. Check the mask and the labels.")
    return float(exp_of_mean(nll.sum(), counted.sum()))


def segment_perplexity(logits: Any, labels: Any, length: int) -> NDArray[np.float64]:
    """The perplexity of each run of `length` positions, shaped (sequences, segments).

    The last segment may be short. One whose labels are all -100 gets NaN.
    """
    if length < 1:
        raise InputError(f"A segment holds at least one position, not {length}.")
    nll, counted = _losses(logits, labels, None)
    starts = np.arange(0, nll.shape[-1], length)
    return exp_of_mean(
        np.add.reduceat(nll, starts, axis=-1),
        np.add.reduceat(counted, starts, axis=-1, dtype=np.int64),
    )


def ensemble_weights(perplexities: Sequence[float]) -> NDArray[np.float64]:
    """Weights that sum to one, each in inverse proportion to a model's perplexity."""
    values = np.asarray(perplexities, dtype=np.float64)
    if not (values > 0).all() or not np.isfinite(values).any():
        raise InputError("Perplexities must be positive, and at least one must be finite.")
    weights: NDArray[np.float64] = (1 / values) / (1 / values).sum()
    return weights


def exp_of_mean(total: Any, count: Any) -> NDArray[np.float64]:
    """Infinite past the range of a float, and NaN for a count of zero."""
    with np.errstate(all="ignore"):
        result: NDArray[np.float64] = np.exp(np.divide(total, count, dtype=np.float64))
    return result


def _losses(logits: Any, labels: Any, mask: Any) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """Each position's loss, zero where it does not count, and where it counts."""
    logits = logits if hasattr(logits, "shape") else np.asarray(logits)
    labels = _array(labels)
    if not labels.ndim or tuple(logits.shape[:-1]) != labels.shape:
        raise InputError(
            f"Logits of shape {tuple(logits.shape)} do not fit labels of shape {labels.shape}. "
            "Give one row of logits for each label."
        )
    counted = labels != IGNORED_LABEL
    if mask is not None:
        mask = _array(mask)
        if mask.shape != labels.shape:
            raise InputError(
                f"The mask has shape {mask.shape}. Give it the labels' {labels.shape}."
            )
        counted &= mask.astype(np.bool_)
    size = logits.shape[-1]
    targets = labels[counted]
    if ((targets < 0) | (targets >= size) | (targets % 1 != 0)).any():
        raise InputError(f"Labels must be whole numbers from 0 to {size - 1}, or {IGNORED_LABEL}.")
    nll = np.zeros(labels.shape)
    places = np.argwhere(counted)
    step = max(_LOGITS_PER_BLOCK // max(size, 1), 1)  # float64 copies of one block at a time
    for start in range(0, len(places), step):
        block = tuple(places[start : start + step].T)
        rows = _array(logits[block]).astype(np.float64, copy=False)
        rows -= rows.max(axis=1, keepdims=True)
        chosen = rows[np.arange(len(rows)), labels[block].astype(np.int64)]
        nll[block] = np.log(np.exp(rows).sum(axis=1)) - chosen
    return nll, counted


def _array(values: Any) -> NDArray[Any]:
    if hasattr(values, "detach"):  # a tensor, on any device, perhaps in a type that numpy lacks
        values = values.detach().cpu()
        values = (values.double() if values.is_floating_point() else values).numpy()
    return np.asarray(values)
