"""Build the store that the query benchmarks run on: 1,000 checkpoints of 200 slices.

python benchmarks/big_store.py FOLDER
"""

import argparse
import sys
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from synthetic_store import Corpus, SyntheticStore, documents

CHECKPOINTS, CORPORA, DOCUMENTS, TOKENS = 1000, 20, 12, 16
LANGUAGES = ["en", "de", "es", "fr", "ru", "ar", "hi", "ja", "zh", "sw"]
SERIES = "run"
# From this checkpoint on, one slice in each of the first three corpora gets steadily worse.
INCIDENT = 900


def big_store(folder: Path) -> str:
    """The store in `folder`, built unless it is there already."""
    if (done := folder / "built").exists():
        return str(folder)
    rng = np.random.default_rng(0)
    store = SyntheticStore(folder)
    corpora = [
        Corpus(
            f"corpus-{number:02}",
            [
                document
                for language in LANGUAGES
                for document in documents(language, DOCUMENTS, domain=f"d{number}", words=TOKENS)
            ],
        )
        for number in range(CORPORA)
    ]
    shape = (CORPORA, len(LANGUAGES), DOCUMENTS, TOKENS)
    difficulty = rng.gamma(4, 0.6, shape)
    for number in range(1, CHECKPOINTS + 1):
        wobble = rng.normal(0, 0.005) + rng.normal(0, 0.005, (*shape[:2], 1, 1))
        losses = difficulty * (1 + number**-0.4) * rng.lognormal(0, 0.02, shape) + wobble
        losses[:3, LANGUAGES.index("es")] += 0.4 * np.clip((number - INCIDENT) / 5, 0, 1)
        per_document = losses.reshape(CORPORA, -1, TOKENS)
        store.add(number * 100, dict(zip(corpora, per_document, strict=True)), series=SERIES)
    done.touch()
    return str(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    print(big_store(parser.parse_args().folder))
