"""Reproduce reference figures through `Scorer`, and exit with 1 if one is missed.

python benchmarks/conformance.py --data DIR                    everything
python benchmarks/conformance.py --data DIR sliding published:2   a section, or one entry of it
"""

import argparse
import json
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from pplflow.config.corpus import CorpusConfig
from pplflow.corpora.documents import Document
from pplflow.corpora.reader import read_corpus
from pplflow.scoring import Scorer

Entry = dict[str, Any]

# lm-evaluation-harness divides by WikiText-2's size before it is detokenized.
ORIGINAL_WORDS = 241_335
ORIGINAL_BYTES = 1_290_527

HELLASWAG_ROW_STEP = 20


@dataclass(frozen=True)
class Figure:
    name: str
    measured: float
    expected: float
    tolerance: float = 0.0

    @property
    def holds(self) -> bool:
        return abs(self.measured - self.expected) <= self.tolerance


def documents(path: Path, **options: Any) -> list[Document]:
    return list(read_corpus(CorpusConfig(path=str(path), **options)).documents)


def compared(measured: dict[str, float], expected: Entry, relative: float) -> Iterator[Figure]:
    for name, value in measured.items():
        if name in expected:
            tolerance = 0 if name == "tokens" else relative * expected[name]
            yield Figure(name, value, expected[name], tolerance)


def sliding(scorer: Scorer, path: Path, entry: Entry) -> Iterator[Figure]:
    texts = {document.doc_id: document.text for document in documents(path)}
    scores = scorer.score(texts[doc_id] for doc_id in entry["documents"])
    for (doc_id, expected), score in zip(entry["documents"].items(), scores, strict=True):
        measured = {"tokens": len(score.nll), "nll_sum": score.nll_sum}
        for it in compared(measured, expected, entry["relative_tolerance"]):
            yield Figure(f"{doc_id} {it.name}", it.measured, it.expected, it.tolerance)


def published(scorer: Scorer, path: Path, entry: Entry) -> Iterator[Figure]:
    if path.suffix == ".jsonl":
        texts = [document.text for document in documents(path)]
    else:
        texts = [path.read_text(encoding="utf-8")]
    if entry["protocol"] == "llama.cpp":  # only as many chunks as the reference run had
        chunks = entry["tokens"] // (entry["window"] // 2 - 1)
        ids = scorer.tokenizer.encode(texts[0], verbose=False)[: chunks * entry["window"] + 1]
        texts = [b"".join(scorer.token_bytes(ids)).decode()]
    scores = scorer.score(texts)
    tokens = sum(len(score.nll) for score in scores)
    nll_sum = sum(score.nll_sum for score in scores)
    measured = {
        "tokens": tokens,
        "nll_sum": nll_sum,
        "ppl": math.exp(nll_sum / tokens),
        "word_ppl_by_original_count": math.exp(nll_sum / ORIGINAL_WORDS),
        "bpb_by_original_count": nll_sum / math.log(2) / ORIGINAL_BYTES,
    }
    yield from compared(measured, entry, entry["relative_tolerance"])


def conditional(scorer: Scorer, path: Path, entry: Entry) -> Iterator[Figure]:
    expected = np.array(entry["nll_sum"])
    if "greedy" in entry:
        items = documents(path, completion="last-word")[: len(expected)]
        scores = scorer.score_completions((item.text, item.endings[0]) for item in items)
        nll = np.array([score.nll_sum for score in scores])
        shares = {"greedy": [score.greedy for score in scores]}
    else:
        items = list(islice(documents(path), 0, None, HELLASWAG_ROW_STEP))
        choices = scorer.score_choices((item.text, item.endings) for item in items)
        nll = np.array([[score.nll_sum for score in endings] for endings in choices])
        lengths = np.array([[len(ending) - 1 for ending in item.endings] for item in items])
        answers = [item.answer for item in items]
        shares = {"acc": nll.argmin(1) == answers, "acc_norm": (nll / lengths).argmin(1) == answers}
    gap = float(np.abs(nll - expected).max())
    yield Figure(f"largest gap in {nll.size} summed losses", gap, 0, entry["absolute_tolerance"])
    for name, hits in shares.items():
        yield Figure(name, float(np.mean(hits)), entry[name], 1e-9)


SECTIONS: dict[str, Callable[[Scorer, Path, Entry], Iterator[Figure]]] = {
    "sliding": sliding,
    "published": published,
    "conditional": conditional,
}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True, help="holds reference.json")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("only", nargs="*", metavar="SECTION[:INDEX]")
    arguments = parser.parse_args()
    reference = json.loads((arguments.data / "reference.json").read_bytes())
    entries = {
        f"{section}:{index}": (section, entry)
        for section in SECTIONS
        for index, entry in enumerate(reference[section])
    }
    if unknown := set(arguments.only) - {*entries, *SECTIONS}:
        parser.error(f"unknown {', '.join(unknown)}: choose from {', '.join(entries)}")
    missed = 0
    for key, (section, entry) in entries.items():
        if arguments.only and {key, section}.isdisjoint(arguments.only):
            continue
        settings = {name: entry[name] for name in ("protocol", "window", "stride") if name in entry}
        scorer = Scorer(entry["model"], device=arguments.device, dtype="float32", **settings)
        print(f"{key}  {entry['model']}  {entry['input']}  {scorer.protocol.name}  {scorer.path}")
        path = arguments.data / entry["input"].partition(",")[0]
        for figure in SECTIONS[section](scorer, path, entry):
            missed += not figure.holds
            print(
                f"  {'ok' if figure.holds else 'MISSED':6} {figure.name:36} "
                f"{figure.measured:12.8g}  expected {figure.expected:.8g} ± {figure.tolerance:.2g}",
                flush=True,
            )
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
