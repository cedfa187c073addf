"""The encoder's rate beside the tokenizer's own, and the time to fit the n-gram baseline."""

import argparse
import json
import math
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from pplflow.config.corpus import CorpusConfig
from pplflow.corpora.reader import read_corpus
from pplflow.scoring.encoder import Encoder, load_tokenizer
from pplflow.scoring.ngram import fit_ngram
from pplflow.scoring.protocols import resolve_protocol
from pplflow.scoring.sources import locate_tokenizer

CORPORA = {
    "articles": {"path": "wikitext2/articles.detokenized.jsonl"},
    "news in ten languages": {"path": "multilingual/ntrex_docs.jsonl.gz"},
    "sentences": {"path": "multilingual/ntrex_sentences.en.txt", "unit": "line"},
}
NGRAM_TOKENS = 10_000_000
ROUNDS = 3


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--skip-ngram", action="store_true")
    arguments = parser.parse_args()
    tokenizer = load_tokenizer(locate_tokenizer(arguments.tokenizer))
    encoder = Encoder(tokenizer, resolve_protocol("sliding", limit=None))

    def own(texts: list[str]) -> list[list[int]]:
        return tokenizer(texts, return_attention_mask=False, verbose=False)["input_ids"]

    def bare(texts: list[str]) -> list[list[int]]:
        return [each.ids for each in tokenizer.backend_tokenizer.encode_batch_fast(texts)]

    ways = {"pplflow": partial(encoder.encode, "text"), "tokenizer(texts)": own, "backend": bare}
    everything = []
    for name, options in CORPORA.items():
        config = CorpusConfig(**options | {"path": str(arguments.data / options["path"])})
        texts = [document.text for document in read_corpus(config).documents]
        everything += texts
        tokens = sum(map(len, bare(texts)))
        rounds = [[seconds(partial(way, texts)) for way in ways.values()] for _ in range(ROUNDS)]
        rates = [round(tokens / min(times)) for times in zip(*rounds, strict=True)]
        print(f"{name}, tokens per second: {json.dumps(dict(zip(ways, rates, strict=True)))}")
    if not arguments.skip_ngram:
        tokens = sum(map(len, bare(everything)))
        copies = math.ceil(NGRAM_TOKENS / tokens)
        with tempfile.TemporaryDirectory() as folder:
            taken = seconds(partial(fit_ngram, everything * copies, tokenizer, folder, 3))
        print(f"n-gram of order 3 on {tokens * copies:,} tokens: {taken:.1f} s")


if __name__ == "__main__":
    main()
