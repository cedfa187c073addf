"""The verdict on every slice at every checkpoint of a series, in the units that people read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

from pplflow.analysis.baselines import MIN_HISTORY
from pplflow.analysis.lineage import Checkpoint
from pplflow.analysis.rule import Judged, Limits, Reason, judge
from pplflow.analysis.scored import METRICS, Scored, Slice, as_change, as_level
from pplflow.analysis.statistics import ALPHA, MIN_CLUSTERS, Flags, Floats, Indices
from pplflow.analysis.timeline import Timeline

Verdict = Literal["broken", "regressed", "watch", "unjudged", "ok"]
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)  # worst first

_MEANINGS: dict[Reason, tuple[Verdict | Literal[""], str]] = {
    Reason.ABSENT: ("", ""),
    Reason.SHORT_HISTORY: ("unjudged", "too little history to see more than a gross jump"),
    Reason.RESTARTED: ("unjudged", "its documents or settings changed, so history starts again"),
    Reason.TOO_SMALL: ("unjudged", "too few documents and tokens to see more than a gross jump"),
    Reason.NO_BASELINE: ("unjudged", "nothing to compare with in the pinned baseline"),
    Reason.WITHIN: ("ok", "within its limit"),
    Reason.ONCE: ("watch", "above its noise, once"),
    Reason.UNSURE: ("watch", "above its limit, but its documents disagree"),
    Reason.JUMP: ("regressed", "worse than its baseline by more than its limit"),
    Reason.LASTING: ("regressed", "above its noise for two checkpoints or more"),
    Reason.BEHIND: ("regressed", "got worse while the other slices improved"),
    Reason.UNRESOLVED: ("regressed", "the setup changed, and nothing shows that it recovered"),
    Reason.NOT_FINITE: ("broken", "the loss is not finite"),
}
_VERDICT_OF, _REASON_OF = np.array([_MEANINGS[reason] for reason in Reason], object).T


@dataclass(frozen=True)
class Track:
    """One metric of one slice."""

    slice: Slice
    metric: str  # ppl, acc, acc_norm or acc_ppl

    def __str__(self) -> str:
        return str(self.slice) if self.metric == "ppl" else f"{self.metric} of {self.slice}"


@dataclass(frozen=True)
class SliceVerdict:
    """One cell of a `VerdictHistory`, with None for what is not known."""

    corpus: str
    language: str
    domain: str
    metric: str
    verdict: Verdict
    reason: str
    value: float  # not finite if it is broken or no longer scored
    baseline: float | None
    change: float | None
    detectable: float | None
    last_good: str | None
    last_good_step: int | None


@dataclass(frozen=True, eq=False)
class VerdictHistory:
    """The arrays are checkpoints x tracks, with NaN for what is not known.

    A change of 0.7 is 70% more perplexity; one of -0.1 is ten points of accuracy less.
    """

    checkpoints: Sequence[Checkpoint]
    commits: Sequence[Scored]  # the one that was judged, per checkpoint
    tracks: Sequence[Track]
    codes: Indices  # values of `Reason`
    value: Floats  # perplexity or accuracy, as measured
    baseline: Floats  # what `value` is held to
    band: Floats  # the worst value that is still noise
    change: Floats  # of `value` against `baseline`
    detectable: Floats  # the size of the smallest change that is an alarm at once
    last_good: Indices  # into `checkpoints`; -1 unless the verdict is red and there was one

    @property
    def verdicts(self) -> NDArray[np.object_]:
        """A `Verdict` each, or "" where the checkpoint was not scored on the slice."""
        return _VERDICT_OF[self.codes]  # type: ignore[no-any-return]

    @property
    def reasons(self) -> NDArray[np.object_]:
        return _REASON_OF[self.codes]  # type: ignore[no-any-return]

    @property
    def red(self) -> Flags:
        return self.codes >= Reason.JUMP

    def tally(self) -> list[dict[str, str | int | None]]:
        """Per checkpoint, how many tracks have each verdict."""
        verdicts = self.verdicts
        counts = {name: np.count_nonzero(verdicts == name, axis=1).tolist() for name in VERDICTS}
        return [
            {"checkpoint": checkpoint.name, "step": checkpoint.step}
            | {name: counts[name][at] for name in VERDICTS}
            for at, checkpoint in enumerate(self.checkpoints)
        ]

    def slices_at(self, at: int) -> list[SliceVerdict]:
        """One checkpoint's verdicts, worst first."""
        rows = []
        for number, track in enumerate(self.tracks):
            cell = at, number
            verdict, reason = _MEANINGS[Reason(self.codes[cell])]
            if verdict:
                good = self.checkpoints[self.last_good[cell]] if self.last_good[cell] >= 0 else None
                known = {
                    name: None if math.isnan(value := getattr(self, name)[cell]) else float(value)
                    for name in ("baseline", "change", "detectable")
                }
                row = SliceVerdict(
                    track.slice.corpus,
                    track.slice.language,
                    track.slice.domain,
                    track.metric,
                    verdict,
                    reason,
                    float(self.value[cell]),
                    **known,
                    last_good=good.name if good else None,
                    last_good_step=good.step if good else None,
                )
                rows.append(row)
        return sorted(rows, key=_severity)


def _severity(row: SliceVerdict) -> tuple[int, float]:
    return VERDICTS.index(row.verdict), (row.change or 0) * (-1 if row.metric == "ppl" else 1)


def no_history() -> VerdictHistory:
    numbers, indices = np.empty((0, 0)), np.empty((0, 0), np.intp)
    return VerdictHistory([], [], [], indices, numbers, numbers, numbers, numbers, numbers, indices)


def judge_timeline(
    timeline: Timeline, checkpoints: Sequence[Checkpoint], tolerance: float | None
) -> VerdictHistory:
    """`tolerance` is in percent."""
    columns = np.flatnonzero((timeline.setups[: timeline.length] >= 0).any(axis=0))
    is_loss = columns % len(METRICS) == 0
    share = None if tolerance is None else tolerance / 100
    for_loss = Limits(math.log(1.2), math.log(1.05), share and math.log1p(share), math.log(2))
    for_accuracy = Limits(0.1, None, share, 1)
    judged = Judged.blank((timeline.length, len(columns)))
    for family, limits in ((is_loss, for_loss), (~is_loss, for_accuracy)):
        if family.any():
            for name, values in vars(_judge(timeline, columns[family], limits)).items():
                getattr(judged, name)[:, family] = values

    means = timeline.means[: timeline.length, columns]
    all_slices = timeline.commits[0][0].all_slices
    labels = (divmod(int(column), len(METRICS)) for column in columns)
    return VerdictHistory(
        checkpoints,
        [commits[0] for commits in timeline.commits[: timeline.length]],
        [Track(all_slices[number], METRICS[metric]) for number, metric in labels],
        judged.reasons,
        value=as_level(means, is_loss),
        baseline=as_level(means - judged.change, is_loss),
        band=as_level(means - judged.change + judged.band, is_loss),
        change=as_change(judged.change, is_loss),
        detectable=np.abs(as_change(judged.detectable, is_loss)),
        last_good=_last_good(judged),
    )


def restarted_lately(history: VerdictHistory) -> list[tuple[Checkpoint, int]]:
    """Where history started again too recently to be long enough, and for how many tracks."""
    counts = np.count_nonzero(history.codes[-MIN_HISTORY:] == Reason.RESTARTED, axis=1)
    recent = zip(history.checkpoints[-MIN_HISTORY:], counts.tolist(), strict=True)
    return [(checkpoint, count) for checkpoint, count in recent if count]


def dropped_lately(history: VerdictHistory) -> list[Slice]:
    """The slices that a recent checkpoint has and the newest lacks."""
    scored = history.codes[-MIN_HISTORY:] != Reason.ABSENT
    gone = scored.any(axis=0) & ~scored[-1:].any(axis=0)
    return sorted({history.tracks[track].slice for track in np.flatnonzero(gone).tolist()})


def _judge(timeline: Timeline, columns: Indices, limits: Limits) -> Judged:
    newest, pinned, is_pinned = timeline.length - 1, None, bool(timeline.commits[-1])
    if is_pinned:
        pinned = np.array([timeline.change(-1, at, columns) for at in range(timeline.length)])
        pinned[~np.isfinite(pinned)] = np.nan  # anything is better than an infinite loss
        # A baseline says nothing about itself, or about what came before it.
        names = [commits[0].checkpoint for commits in timeline.commits]
        if names[-1] in names[:-1]:
            pinned[: names.index(names[-1]) + 1] = np.nan
    judged = judge(
        timeline.curves(columns),
        limits,
        lambda at, slices, ends, lengths: timeline.test(at, ends, lengths, columns[slices]),
        pinned,
    )
    if newest or is_pinned:
        # With few documents it is their disagreement, not the noise, that hides a change.
        ones = np.ones(len(columns), np.intp)
        against = timeline.length if is_pinned else newest - 1
        paired = timeline.test(newest, ones * against, ones, columns)
        margin = paired.margin(ALPHA / len(columns))
        tested = (paired.clusters >= MIN_CLUSTERS) & ~np.isnan(margin)
        margin = np.fmin(margin, limits.certain) * (tested | ~timeline.enough[newest, columns])
        judged.detectable[newest] = np.fmax(judged.detectable[newest], margin)
    judged.detectable[np.isnan(judged.change)] = np.nan
    return judged


def _last_good(judged: Judged) -> Indices:
    last_good = np.full(judged.reasons.shape, -1)
    latest = np.full(judged.reasons.shape[1], -1)
    for at, reasons in enumerate(judged.reasons):
        red = reasons >= Reason.JUMP
        latest = np.where(reasons == Reason.BEHIND, np.minimum(latest, judged.since[at]), latest)
        last_good[at, red] = latest[red]
        latest[(reasons > Reason.ABSENT) & (reasons <= Reason.WITHIN)] = at
    return last_good
