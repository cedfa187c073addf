"""How often `check` is right, and how often the intervals of `compare` hold the truth.

    python benchmarks/verdicts.py --data FOLDER

FOLDER holds history/document_losses.parquet: four training runs of a small model, two of them
healthy. Each variant of a run is written to a real store and judged by `check_store`.
"""

import argparse
import sys
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow.parquet as pq

from pplflow.analysis.check import check_store
from pplflow.analysis.statistics import clustered
from pplflow.analysis.verdicts import VerdictHistory
from pplflow.corpora.documents import Document

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from synthetic_store import Corpus, SyntheticStore, documents

FIRST_JUDGED = 900
DRIFT_STARTS, DRIFT_LENGTH = (1000, 1200, 1500, 1800), 12


@dataclass(frozen=True)
class Run:
    corpus: Corpus
    steps: np.ndarray
    losses: np.ndarray  # checkpoints x documents

    def judged(self) -> VerdictHistory:
        with TemporaryDirectory() as folder:
            store = SyntheticStore(folder)
            for step, losses in zip(self.steps, self.losses, strict=True):
                store.add(int(step), {self.corpus: losses})
            return check_store(folder)[0].history

    def plateau(self) -> "Run":
        steps, losses = self.steps[self.steps >= 900], self.losses[self.steps >= 900]
        design = np.column_stack([np.ones(len(steps)), np.log(steps)])
        trend = design @ np.linalg.lstsq(design, losses)[0]
        return Run(self.corpus, steps, losses - trend + losses.mean(axis=0))

    def drifting(self, number: int, start: int, rate: float) -> "Run":
        """One slice's perplexity gains `rate` per checkpoint after `start`."""
        age = np.maximum(np.cumsum(self.steps >= start) - 1, 0)
        tokens = self.corpus.tokens * (self.corpus.slices[1] == number)
        losses = self.losses + np.log1p(rate) * np.outer(age, tokens)
        keep = age <= DRIFT_LENGTH
        return replace(self, steps=self.steps[keep], losses=losses[keep])


def read_runs(data: Path) -> dict[str, Run]:
    table = pq.read_table(data / "history" / "document_losses.parquet")
    order = ["series", "step", "language", "domain", "doc_id"]
    table = table.sort_by([(name, "ascending") for name in order])
    steps = np.unique(table["step"])
    names = table["series"].unique().to_pylist()
    losses = np.asarray(table["nll_sum"], float).reshape(len(names), len(steps), -1)
    first = table.slice(0, losses.shape[-1])
    corpus = Corpus(
        "history",
        [
            Document(f"text {n}", str(row["doc_id"]), row["language"], row["domain"])
            for n, row in enumerate(first.to_pylist())
        ],
        sizes=(first["tokens"].to_pylist(), first["bytes"].to_pylist()),
    )
    return {name: Run(corpus, steps, run) for name, run in zip(names, losses, strict=True)}


def alarms(title: str, nights: list[np.ndarray]) -> None:
    red = np.concatenate([night.any(axis=1) for night in nights])
    print(f"{title}: alarms on {red.sum()} of {len(red)} nights")


def quiet_nights(healthy: list[Run]) -> None:
    alarms("healthy", [run.judged().red[run.steps >= FIRST_JUDGED] for run in healthy])
    alarms("trend removed", [run.plateau().judged().red[-13:] for run in healthy])
    rng = np.random.default_rng(0)
    corpus = Corpus("flat", [d for n in range(200) for d in documents(f"l{n}", 10, words=2)])
    wobble = rng.normal(size=(300, 200)) * rng.uniform(0.01, 0.03, 200)
    flat = Run(corpus, np.arange(300), (3 + wobble[:, corpus.slices[1]]) * corpus.tokens)
    alarms("simulated plateau of 200 slices", [flat.judged().red[8:]])


def incidents(runs: dict[str, Run]) -> None:
    for name, language, spike in (("incident-a", "es", 2300), ("incident-b", "de", 1900)):
        run = runs[name]
        history = run.judged()
        own = np.array([track.slice.language == language for track in history.tracks])
        red = run.steps[history.red[:, own].any(axis=1)]
        others = run.steps[history.red[:, ~own].any(axis=1)]
        print(f"{name}: {language} red at {red.tolist()}, others at {others.tolist()}")
        print(f"  the spike before step {spike}: {history.red[run.steps == spike].sum()} of 11 red")


def drift(healthy: list[Run], rate: float) -> None:
    delays = []
    for run, start in product(healthy, DRIFT_STARTS):
        for number, labels in enumerate(run.corpus.slices[0]):
            history = run.drifting(number, start, rate).judged()
            names = [(track.slice.language, track.slice.domain) for track in history.tracks]
            red = history.red[-DRIFT_LENGTH:, names.index(labels)]
            delays.append(red.argmax() + 1 if red.any() else np.inf)
    print(
        f"drift of {rate:.0%} per checkpoint: found within {DRIFT_LENGTH} in "
        f"{np.isfinite(delays).sum()} of {len(delays)} cases, median after {np.median(delays):g}"
    )


def coverage(runs: dict[str, Run], trials: int = 200) -> None:
    """Draw documents of a slice with replacement: the truth is the whole slice's change."""
    rng = np.random.default_rng(0)
    for size in (10, 30, 100, 1000):
        real = []
        for run in runs.values():
            numbers = run.corpus.slices[1]
            for number in np.unique(numbers):
                first, second = rng.choice(len(run.steps), 2, replace=False)
                change = (run.losses[second] - run.losses[first])[numbers == number]
                tokens = run.corpus.tokens[numbers == number].astype(float)
                drawn = rng.integers(len(tokens), size=(trials, size))
                real.append(covers(change[drawn], tokens[drawn], change.sum() / tokens.sum()))
        # Lengths that differ a hundredfold, with an effect per document and one per token.
        tokens = np.ceil(rng.lognormal(5, 1, (4000, size)))
        change = tokens * rng.normal(0.02, 0.05, tokens.shape) + rng.normal(0, tokens**0.5 / 2)
        print(
            f"coverage with {size} documents: {np.mean(real):.1%} on the runs, "
            f"{covers(change, tokens, 0.02):.1%} with log-normal lengths"
        )


def covers(changes: np.ndarray, tokens: np.ndarray, truth: float) -> float:
    trials, size = changes.shape
    found = clustered(changes.ravel(), tokens.ravel(), np.repeat(np.arange(trials), size), trials)
    return float(np.mean(np.abs(found.mean - truth) <= found.margin()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    all_runs = read_runs(parser.parse_args().data)
    healthy_runs = [all_runs["healthy-a"], all_runs["healthy-b"]]
    quiet_nights(healthy_runs)
    incidents(all_runs)
    coverage(all_runs)
    drift(healthy_runs, 0.02)
