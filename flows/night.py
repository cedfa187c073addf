"""What a night found, and what that comes to."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, get_args

from pplflow.analysis.check import SeriesCheck, exit_status
from pplflow.analysis.verdicts import no_history
from pplflow.tasks.survey import CheckpointsFailedError, Standing

Outcome = Literal["regressed", "failed", "stale", "unjudged", "watch", "recovered", "ok"]
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)  # the gravest first
# Nobody can mend a series for being young, and alarms that ask for nothing get ignored.
ALARMS: tuple[Outcome, ...] = ("regressed", "failed", "stale")


@dataclass
class Night:
    """Each stage adds what it finds, so that one's failure hides no other's news."""

    standings: Sequence[Standing] = ()
    checks: Sequence[SeriesCheck] = ()
    errors: list[str] = field(default_factory=list)

    @property
    def failures(self) -> list[str]:
        if any(standing.error for standing in self.standings):
            return [*self.errors, str(CheckpointsFailedError(self.standings))]
        return self.errors

    def checks_to_report(self, suite: str) -> list[SeriesCheck]:
        """A report of the store alone would be green after a night that could score nothing."""
        is_told = not self.errors and any(check.status == "failed" for check in self.checks)
        if is_told or not self.failures:
            return list(self.checks)
        first, *others = self.failures
        run = SeriesCheck(
            "Nightly run", suite, "failed", first, None, [], [], None, others, no_history()
        )
        return [run, *self.checks]

    @property
    def findings(self) -> list[tuple[Outcome, str]]:
        """Sentences, the gravest first. There is always one."""
        found: list[tuple[Outcome, str]] = [("failed", failure) for failure in self.failures]
        failed = {standing.candidate.series for standing in self.standings if standing.error}
        # When `pplflow check` is content, what is unjudged is only a model kept for reference.
        is_content = exit_status(self.checks) == 0
        for check in self.checks:
            for outcome, sentence in _findings_of(check):
                is_told = outcome == "failed" and check.series in failed
                if not (is_told or (outcome == "unjudged" and is_content)):
                    found.append((outcome, f"{check.series}: {sentence}"))
        found.sort(key=lambda finding: OUTCOMES.index(finding[0]))
        return found or [("unjudged", "No checkpoint is ready yet.")]

    @property
    def outcome(self) -> Outcome:
        return self.findings[0][0]

    @property
    def pending(self) -> list[tuple[str, str]]:
        return [(each.name, each.waiting) for each in self.standings if each.waiting]

    @property
    def counts(self) -> dict[str, int]:
        return {
            "scored": sum(standing.is_new for standing in self.standings),
            "pending": len(self.pending),
            "failed": sum(bool(standing.error) for standing in self.standings),
        }

    @property
    def summary(self) -> str:
        news = [finding for finding in self.findings if finding[0] != "ok"] or self.findings
        counts = ", ".join(f"{count} {status}" for status, count in self.counts.items())
        sentences = [f"{outcome.capitalize()}: {text.rstrip('.')}." for outcome, text in news]
        return " ".join([*sentences, f"Checkpoints: {counts}."])


def _findings_of(check: SeriesCheck) -> Iterator[tuple[Outcome, str]]:
    open_ = [incident.summary for incident in check.incidents if incident.state != "recovered"]
    outcome = "regressed" if check.status == "broken" else check.status
    yield outcome, " ".join([check.summary, *open_])
    for incident in check.incidents:
        if incident.state == "recovered" and incident.is_current:
            yield "recovered", incident.summary
