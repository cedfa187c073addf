"""Pack windows end to end, with no padding, so that a prefix they share is computed once.

A batch is a prefix tree written out depth first, one row per token. Row `k` is visible to the
rows from `k` up to `until[k]`, which are exactly the tokens that follow it in some window:

    windows   a b c d      ids        a b c d e f
              a b e        positions  0 1 2 3 2 0
              f            until      5 5 4 4 5 6
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from pplflow.scoring.sequences import TokenIds, Window

Indices = NDArray[np.int64]

# A prefix below this share of a window saves less than gathering scattered keys costs.
_LEAST_SHARED = 1 / 64
# A shared prefix is still read once for each window: cap that at a multiple of the budget.
_MOST_READS = 4


@dataclass(frozen=True, slots=True)
class Batch:
    members: list[int]  # which of the windows it holds
    paths: list[Indices]  # per member: the rows of its inputs
    ids: Indices  # per row
    positions: Indices  # per row
    until: Indices  # per row
    scored: Indices  # the rows that predict a target, ascending
    targets: Indices  # those of all members, one after another
    sources: Indices  # per target: the entry of `scored` that predicts it

    @property
    def longest(self) -> int:
        return int(self.positions.max()) + 1


def by_prefix(windows: Sequence[Window], members: Iterable[int]) -> list[int]:
    """Order windows so that those which start alike are neighbours."""
    return sorted(members, key=lambda member: windows[member].inputs.tobytes())


def pack(windows: Sequence[Window], order: Iterable[int], budget: int) -> Iterator[Batch]:
    """Fill batches of at most `budget` rows, in order. A longer window gets its own batch."""
    members: list[int] = []
    paths: list[Indices] = []
    rows = reads = 0
    for member in order:
        inputs = windows[member].inputs
        shared = _shared_length(windows[members[-1]].inputs, inputs) if members else 0
        full = rows + len(inputs) - shared > budget or reads + len(inputs) > _MOST_READS * budget
        if members and full:
            yield _build(windows, members, paths, rows)
            members, paths, rows, reads, shared = [], [], 0, 0, 0
        path = np.arange(rows - shared, rows - shared + len(inputs))
        if shared:
            path[:shared] = paths[-1][:shared]
        members.append(member)
        paths.append(path)
        rows += len(inputs) - shared
        reads += len(inputs)
    if members:
        yield _build(windows, members, paths, rows)


def alone(window: Window) -> Batch:
    return next(pack([window], [0], 0))


def send(array: NDArray[np.integer], device: torch.device) -> torch.Tensor:
    """Copy to the device without waiting for the work that is queued there."""
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def _shared_length(earlier: TokenIds, inputs: TokenIds) -> int:
    length = min(len(earlier), len(inputs))
    differs = earlier[:length] != inputs[:length]
    first = int(differs.argmax())
    shared = first if differs[first] else length
    return shared if shared >= _LEAST_SHARED * len(inputs) else 0


def _build(windows: Sequence[Window], members: list[int], paths: list[Indices], rows: int) -> Batch:
    ids, positions, until = np.zeros((3, rows), dtype=np.int64)
    predicting = []
    end = 0
    for member, path in zip(members, paths, strict=True):
        end = max(end, int(path[-1]) + 1)
        ids[path] = windows[member].inputs
        positions[path] = np.arange(len(path))
        until[path] = end
        predicting.append(path[windows[member].positions])
    scored, sources = np.unique(np.concatenate(predicting), return_inverse=True)
    targets = np.concatenate([windows[member].targets for member in members], dtype=np.int64)
    return Batch(members, paths, ids, positions, until, scored, targets, sources)
