"""Whole commands, start-up included.

python benchmarks/commands.py --data DIR [start] [tiny] [many] [long]
"""

import argparse
import gzip
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import count, islice
from pathlib import Path

BIN = Path(sys.executable).parent
MODEL = "openai-community/gpt2"
CHECKPOINTS = 30


def seconds(program: str, *arguments: object, cwd: Path) -> float:
    started = time.perf_counter()
    command = [BIN / program, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{command} failed:\n{done.stderr[-2000:]}")
    return time.perf_counter() - started


def median(runs: int, timed: Callable[[], float]) -> float:
    return statistics.median(timed() for _ in range(runs))


def tiny_corpus(data: Path, scratch: Path) -> Path:
    lines = (data / "multilingual/udhr.jsonl").read_bytes().splitlines(keepends=True)
    (scratch / "tiny.jsonl").write_bytes(b"".join(lines[:10]))
    return scratch / "tiny.jsonl"


def start(data: Path, scratch: Path) -> None:
    run = ("run", "--model", MODEL, "--corpus", tiny_corpus(data, scratch))
    seconds("pplflow", *run, cwd=scratch)
    commands = {
        "--help": ("--help",),
        "sql": ("sql", "SELECT checkpoint, language, ppl, bpb FROM ppl_by_language ORDER BY ALL"),
        "run, with nothing new": run,
        "score": ("score", "--model", MODEL, "The sun rises in the east."),
    }
    for name, arguments in commands.items():
        taken = median(3, lambda words=arguments: seconds("pplflow", *words, cwd=scratch))
        print(f"pplflow {name}: {taken:.2f} s")


def tiny(data: Path, scratch: Path) -> None:
    corpus, stores = tiny_corpus(data, scratch), count()
    task = {
        "task": "tiny",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(corpus)}},
        "test_split": "test",
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{text}}",
        "metric_list": [{"metric": "bits_per_byte"}],
    }
    (scratch / "tasks").mkdir()
    (scratch / "tasks/tiny.yaml").write_text(json.dumps(task))
    ours = ("run", "--model", MODEL, "--corpus", corpus, "--protocol", "lm-eval", "--device", "cpu")
    theirs = ("--model_args", f"pretrained={MODEL}", "--device", "cpu", "--tasks", "tiny")
    pairs = [
        (
            seconds("pplflow", *ours, "--store", f"store-{next(stores)}", cwd=scratch),
            seconds("lm_eval", *theirs, "--include_path", "tasks", cwd=scratch),
        )
        for _ in range(3)
    ]
    for name, taken in zip(("pplflow run", "lm_eval"), zip(*pairs, strict=True), strict=True):
        print(f"ten documents, {name}: {statistics.median(taken):.1f} s")


def many(data: Path, scratch: Path) -> None:
    from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    for step in range(CHECKPOINTS + 1):
        folder = scratch / ("many" if step else "one") / f"checkpoint-{step}"
        GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=32, n_head=2)).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    corpus = tiny_corpus(data, scratch)
    one, all_ = (
        seconds("pplflow", "run", "--model", f"{series}/*", "--corpus", corpus, cwd=scratch)
        for series in ("one", "many")
    )
    each = (all_ - one) / (CHECKPOINTS - 1)
    print(
        f"{CHECKPOINTS} checkpoints: {all_:.1f} s; each after the first, scoring too: {each:.2f} s"
    )


def long(data: Path, scratch: Path) -> None:
    """The command against `Scorer` on the same text; the difference is all that is not scoring."""
    from pplflow.scoring import Scorer

    with gzip.open(data / "multilingual/ntrex_docs.jsonl.gz") as file:
        lines = list(islice(file, 0, None, 8))
    (scratch / "long.jsonl").write_bytes(b"".join(lines))
    whole = seconds("pplflow", "run", "--model", MODEL, "--corpus", "long.jsonl", cwd=scratch)
    scorer, texts = Scorer(MODEL), [json.loads(line)["text"] for line in lines]
    started = time.perf_counter()
    scorer.score(texts)
    scoring = time.perf_counter() - started
    print(
        f"run: {whole:.0f} s; Scorer.score alone: {scoring:.0f} s; rest: {1 - scoring / whole:.1%}"
    )


def main() -> None:
    sections = {section.__name__: section for section in (start, tiny, many, long)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(sections)}")
    parser.add_argument("--data", type=Path, required=True)
    arguments = parser.parse_args()
    for name in arguments.sections or sections:
        with tempfile.TemporaryDirectory() as scratch:
            sections[name](arguments.data.absolute(), Path(scratch))


if __name__ == "__main__":
    main()
