"""Seeded, meaningless corpora for pipeline tests."""

import json
import random

WORDS = ["the", "river", "runs", "über", "naïve", "東京", "ставок", "seven", "and", "🙂", "stops"]


def documents(count, *, seed=0, words=30, languages=("en", "de")):
    rng = random.Random(seed)
    return [
        {
            "id": f"doc-{seed}-{number}",
            "language": languages[number % len(languages)],
            "domain": "news",
            "text": " ".join(rng.choices(WORDS, k=rng.randint(words // 2 + 1, words))),
        }
        for number in range(count)
    ]


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), "utf-8")
    return path
