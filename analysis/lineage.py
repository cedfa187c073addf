"""Put a series' checkpoints in order, and leave out those that a rollback abandoned."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from pplflow.analysis.scored import Scored

# Copying a run writes its checkpoints in any order, but one soon after another.
_CLEARLY_LATER = timedelta(hours=1)


@dataclass(frozen=True)
class Checkpoint:
    name: str
    step: int | None
    written_at: datetime
    seen_at: datetime  # when it was first scored, or failed

    def __str__(self) -> str:
        return self.name if self.step is None else f"step {self.step}"

    def is_behind(self, other: "Checkpoint") -> bool:
        """Whether it was written after `other`, yet is at its step or below."""
        if self.step is None or other.step is None:
            return False
        return self.step <= other.step and self.written_at > other.written_at

    def undoes(self, other: "Checkpoint") -> bool:
        """Whether training surely went back from `other` before it wrote this one."""
        clearly_later = self.written_at - other.written_at >= _CLEARLY_LATER
        return self.is_behind(other) and (clearly_later or self.written_at > other.seen_at)


@dataclass(frozen=True)
class Rollback:
    to: Checkpoint
    abandoned: tuple[Checkpoint, ...]


def checkpoints_of(commits: Iterable[Scored]) -> list[Checkpoint]:
    """From commits, oldest first. The first one dates the weights: a later copy does not."""
    found: dict[str, Checkpoint] = {}
    for commit in commits:
        checkpoint = Checkpoint(
            commit.checkpoint, commit.step, commit.written_at, commit.committed_at
        )
        found.setdefault(commit.checkpoint, checkpoint)
    return list(found.values())


def in_order(checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
    """By step. One without a step follows the steps that were written before it."""
    steps = [(c.written_at, c.step) for c in checkpoints if c.step is not None]

    def place(checkpoint: Checkpoint) -> tuple[int, bool, datetime]:
        if checkpoint.step is not None:
            return checkpoint.step, False, checkpoint.written_at
        earlier = (step for written_at, step in steps if written_at <= checkpoint.written_at)
        return max(earlier, default=-1), True, checkpoint.seen_at

    return sorted(checkpoints, key=place)


def surviving(checkpoints: Sequence[Checkpoint]) -> tuple[list[Checkpoint], list[Rollback]]:
    kept: list[Checkpoint] = []
    rollbacks = []
    lowest, highest = float("inf"), float("-inf")
    for checkpoint in sorted(checkpoints, key=lambda checkpoint: checkpoint.written_at):
        if (step := checkpoint.step) is not None:
            # Below every known step there was nothing to go back to: that is an archive restored.
            if lowest <= step <= highest and any(map(checkpoint.undoes, kept)):
                # That includes those written just before a quick restart.
                undone = set(filter(checkpoint.is_behind, kept))
                rollbacks.append(Rollback(checkpoint, tuple(in_order(list(undone)))))
                kept = [other for other in kept if other not in undone]
            lowest, highest = min(lowest, step), max(highest, step)
        kept.append(checkpoint)
    return in_order(kept), rollbacks
