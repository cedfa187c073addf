"""Reading, tokenizing and writing shards: the rate, how it scales, and what an edit costs.

python benchmarks/ingest.py --data DIR [rate] [scale] [edits] [book]
"""

import argparse
import gzip
import json
import multiprocessing
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path
from statistics import median

import psutil

from pplflow.config.corpus import CorpusConfig
from pplflow.config.suite import ScoringConfig
from pplflow.scoring.protocols import resolve_protocol
from pplflow.scoring.sources import locate_tokenizer, tokenizer_files
from pplflow.storage import connect
from pplflow.storage.store import Store
from pplflow.tasks.fingerprints import fingerprint
from pplflow.tasks.head_start import head_start
from pplflow.tasks.host import TokenizerSpec, describe_tokenizer
from pplflow.tasks.ingest import shard_corpus, tokenize_corpus
from pplflow.tasks.workers import Workers

TOKENIZER = "openai-community/gpt2"
PPLFLOW = Path(sys.executable).with_name("pplflow")
MB = 1_000_000

Row = dict[str, str]


def rows(data: Path, size: float, sentences: int, seed: int = 0) -> Iterator[Row]:
    """Distinct documents, each of about so many NTREX sentences in one language."""
    by_language: dict[str, list[str]] = {}
    with gzip.open(data / "multilingual/ntrex_docs.jsonl.gz") as lines:
        for article in map(json.loads, lines):
            by_language.setdefault(article["language"], []).extend(article["text"].split("\n"))
    rng, number = random.Random(seed), 0
    while size > 0:
        language = rng.choice(list(by_language))
        chosen = rng.choices(by_language[language], k=rng.randint(1, 2 * sentences - 1))
        text = f"{' '.join(chosen)} ({seed}.{number})"
        yield {"id": f"{seed}-{number}", "language": language, "text": text}
        size, number = size - len(text.encode()), number + 1


def write(path: Path, documents: Iterable[Row]) -> Path:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in documents)
    return path


class PeakMemory(threading.Thread):
    """The highest resident size of a process and its children together, in MB."""

    def __init__(self, process: psutil.Process) -> None:
        super().__init__(daemon=True)
        self.process, self.peak = process, 0.0
        self.start()

    def run(self) -> None:
        while self.process.is_running():
            with suppress(psutil.Error):
                family = [self.process, *self.process.children(recursive=True)]
                self.peak = max(self.peak, sum(p.memory_info().rss for p in family) / MB)
            time.sleep(0.5)


def ingest(corpus: Path) -> tuple[float, float]:
    """Seconds and peak memory of the flow's first two stages, once the tokenizer is loaded."""
    protocol = resolve_protocol("sliding", limit=1024)
    source = locate_tokenizer(TOKENIZER)
    with tempfile.TemporaryDirectory() as folder, closing(Workers(["cpu"])) as workers:
        store = Store.create(folder)
        files = fingerprint(store, tokenizer_files(source))
        spec = TokenizerSpec(source, files, protocol, trust_remote_code=False)
        encoding = workers.call(describe_tokenizer, spec, ["text"])["text"]
        memory, started = PeakMemory(psutil.Process()), time.perf_counter()
        with head_start(store, workers, lambda _: (spec, encoding)) as on_part:
            sharded = shard_corpus(store, CorpusConfig(path=str(corpus)), ScoringConfig(), on_part)
        tokenize_corpus(store, workers, sharded, spec, encoding)
        return time.perf_counter() - started, memory.peak


def ingest_afresh(corpus: Path) -> tuple[float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(ingest, corpus).result()


def alone(encode: Callable[[list[str]], object], documents: list[Row]) -> float:
    texts, started = (row["text"] for row in documents), time.perf_counter()
    while batch := list(islice(texts, 1000)):
        encode(batch)
    return time.perf_counter() - started


def rate(data: Path, scratch: Path, size: int) -> None:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    contenders = {
        "tokenizer(texts)": lambda texts: tokenizer(texts, verbose=False),
        "encode_batch_fast alone": tokenizer.backend_tokenizer.encode_batch_fast,
    }
    for name, sentences in (("articles", 16), ("sentences", 1)):
        documents = list(rows(data, size * MB, sentences))
        corpus = write(scratch / f"{name}.jsonl", documents)
        rounds = [
            (ingest_afresh(corpus)[0], *(alone(each, documents) for each in contenders.values()))
            for _ in range(3)
        ]
        seconds, *others = map(median, zip(*rounds, strict=True))
        print(f"{name}: pplflow {size / seconds:.2f} MB/s")
        for contender, theirs in zip(contenders, others, strict=True):
            print(f"  {contender}: {size / theirs:.2f} MB/s; pplflow is at {theirs / seconds:.0%}")


def scale(data: Path, scratch: Path, size: int) -> None:
    for megabytes in (5 * size, 50 * size):
        seconds, peak = ingest_afresh(write(scratch / "big.jsonl", rows(data, megabytes * MB, 16)))
        print(
            f"{megabytes} MB: {seconds:.1f} s, {megabytes / seconds:.2f} MB/s, peak {peak:.0f} MB"
        )


def score(data: Path, scratch: Path, corpus: Path) -> tuple[int, int, float]:
    """Run the real command, with a unigram model: tokens scored anew, all tokens, peak memory."""
    model, store = scratch / "unigram", scratch / "store"
    if not model.exists():
        fit = ["--corpus", data / "books/alice29.txt", "--tokenizer", TOKENIZER, "--order", "1"]
        subprocess.run([PPLFLOW, "ngram", *fit, "--output", model], check=True, capture_output=True)
    with connect(store) as connection:
        before = connection.execute("SELECT count(*) FROM evaluations").fetchall()[0][0]
    command = [PPLFLOW, "run", "--model", model, "--corpus", corpus, "--store", store]
    run = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    memory = PeakMemory(run)
    if run.wait():
        raise SystemExit(f"failed: {command}")
    with connect(store) as connection:
        query = "SELECT new_tokens, tokens FROM evaluations ORDER BY committed_at"
        commits = connection.execute(query).fetchall()
    return sum(new for new, _ in commits[before:]), commits[-1][1], memory.peak


def edits(data: Path, scratch: Path, size: int) -> None:
    original = list(rows(data, size * MB, 16))
    middle = len(original) // 2
    edited = original[middle] | {"text": "Corrected. " + original[middle]["text"]}
    versions = {
        "first run": original,
        "1% appended": original + list(rows(data, size * MB / 100, 16, seed=1)),
        "one edited": [*original[:middle], edited, *original[middle + 1 :]],
        "relabelled": [row | {"id": f"x{row['id']}", "language": "any"} for row in original],
    }
    corpora = [(name, scratch, documents) for name, documents in versions.items()]
    (scratch / "elsewhere").mkdir()
    for name, folder, documents in [*corpora, ("moved", scratch / "elsewhere", original)]:
        new, total, _ = score(data, scratch, write(folder / "web.jsonl", documents))
        print(f"{name}: scored {new:,} of {total:,} tokens ({new / total:.2%})")


def book(data: Path, scratch: Path, size: int) -> None:
    text = "\n".join(row["text"] for row in rows(data, size * MB, 16))
    (scratch / "book.txt").write_text(text, encoding="utf-8")
    started = time.perf_counter()
    _, total, peak = score(data, scratch, scratch / "book.txt")
    seconds = time.perf_counter() - started
    print(f"one {size} MB document: {total:,} tokens in {seconds:.0f} s, peak {peak:.0f} MB")


def main() -> None:
    sections = {section.__name__: section for section in (rate, scale, edits, book)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(sections)}")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--size", type=int, default=20, help="MB; `scale` takes 5x and 50x that")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.sections or sections:
            sections[name](arguments.data, Path(scratch), arguments.size)


if __name__ == "__main__":
    main()
