"""What a night found, and what that comes to."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Literal

from pplflow.tasks.survey import CheckpointsFailedError, Standing

Outcome = Literal["regressed", "failed", "stale", "unjudged", "ok"]


@dataclass
class Night:
    """Each stage adds what it finds, as sentences, so that one's failure hides no other's news."""

    standings: list[Standing] = field(default_factory=list)
    regressions: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    stale: list[str] = field(default_factory=list)
    unjudged: list[str] = field(default_factory=list)

    @property
    def findings(self) -> list[tuple[Outcome, str]]:
        """The gravest first."""
        failed = any(standing.error for standing in self.standings)
        broken = [str(CheckpointsFailedError(self.standings))] if failed else []
        kinds: dict[Outcome, list[str]] = {
            "regressed": self.regressions,
            "failed": self.errors + broken,
            "stale": self.stale,
            "unjudged": self.unjudged,
        }
        return [(kind, sentence) for kind, sentences in kinds.items() for sentence in sentences]

    @property
    def outcome(self) -> Outcome:
        return self.findings[0][0] if self.findings else "ok"

    @property
    def needs_attention(self) -> bool:
        """Nobody can mend a series for being young, and alarms that ask nothing get ignored."""
        return self.outcome not in ("ok", "unjudged")

    @property
    def counts(self) -> dict[str, int]:
        return {
            "scored": sum(standing.is_new for standing in self.standings),
            "pending": sum(bool(standing.waiting) for standing in self.standings),
            "failed": sum(bool(standing.error) for standing in self.standings),
        }

    @property
    def summary(self) -> str:
        counts = ", ".join(f"{count} {status}" for status, count in self.counts.items())
        sentences = [f"{kind.capitalize()}: {text.rstrip('.')}." for kind, text in self.findings]
        return " ".join([*sentences, f"Checkpoints: {counts}."])


def stale_series(standings: Sequence[Standing]) -> list[str]:
    """A training run that has died writes no bad checkpoint, so only its silence tells."""
    newest: dict[str, tuple[datetime, float]] = {}
    for standing in standings:
        series, limit = standing.candidate.series, standing.candidate.max_age_hours
        if limit and standing.evaluation:
            written = (standing.evaluation.written_at, limit)
            newest[series] = max(newest.get(series, written), written)
    return [
        f"the newest scored checkpoint of {series} is {age:,.1f} hours old (the limit is {limit:g})"
        for series, (written_at, limit) in newest.items()
        if (age := (datetime.now(UTC) - written_at) / timedelta(hours=1)) > limit
    ]
