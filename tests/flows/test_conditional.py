import math
import random

import numpy as np
import pytest
from sample_corpora import WORDS, documents, write_jsonl

from pplflow.scoring import Scorer

CHOICE_FIELDS = {
    "context_field": "question",
    "endings_field": "options",
    "answer_field": "right",
    "answer_format": "from-0",
    "category_field": "topic",
}


def items(count, context_words=4):
    rng = random.Random(0)

    def words(most):
        return " ".join(rng.choices(WORDS, k=rng.randint(most // 2 + 1, most)))

    return [
        {
            "id": f"{number:02}",
            "question": words(context_words),
            "options": [f"{letter} {words(3)}" for letter in "abc"],
            "right": rng.randrange(3),
            "topic": ["even", "odd"][number % 2],
        }
        for number in range(count)
    ]


@pytest.fixture
def run_choices(run, checkpoint, tmp_path):
    def run_choices(rows):
        run(checkpoint(), write_jsonl(tmp_path / "quiz.jsonl", rows), corpus_settings=CHOICE_FIELDS)

    return run_choices


def test_each_accuracy_follows_its_definition(run_choices, sql, checkpoint):
    rows = items(40)
    run_choices(rows)

    pairs = [(row["question"], [f" {option}" for option in row["options"]]) for row in rows]
    scored = Scorer(str(checkpoint())).score_choices(pairs)
    nll = np.array([[ending.nll.sum(dtype=float) for ending in item] for item in scored])
    tokens = np.array([[len(ending.nll) for ending in item] for item in scored])
    characters = np.array([[len(option) for option in row["options"]] for row in rows])
    right = np.array([row["right"] for row in rows])
    hits = [(nll / divisor).argmin(1) == right for divisor in (1, characters, tokens)]
    chosen = np.arange(len(rows)), right

    assert len({tuple(each) for each in hits}) == 3
    assert sql("SELECT items, acc, acc_norm, acc_ppl, acc_stderr, ppl FROM accuracy") == [
        pytest.approx(
            (
                40,
                *(each.mean() for each in hits),
                hits[0].std(ddof=1) / math.sqrt(40),
                math.exp(nll[chosen].sum() / tokens[chosen].sum()),
            ),
            rel=1e-5,
        )
    ]
    assert sql("SELECT category, acc FROM accuracy_by_category ORDER BY ALL") == [
        ("even", pytest.approx(hits[0][::2].mean())),
        ("odd", pytest.approx(hits[0][1::2].mean())),
    ]
    stored = sql("SELECT sum(nll) FROM tokens GROUP BY doc_id, ending ORDER BY doc_id, ending")
    np.testing.assert_allclose(np.ravel(stored), nll.ravel(), atol=1e-3)


def test_a_tie_is_not_a_win(run_choices, sql):
    run_choices([row | {"options": [row["options"][0]] * 3} for row in items(30)])

    assert sql("SELECT acc, acc_norm, acc_ppl FROM accuracy") == [(0, 0, 0)]
    assert sql("SELECT count(prediction) FROM predictions") == [(0,)]


def test_unlabelled_items_get_predictions_and_no_accuracy(run, sql, checkpoint, tmp_path):
    fields = {"context_field": "question", "endings_field": "options"}
    run(checkpoint(), write_jsonl(tmp_path / "quiz.jsonl", items(5)), corpus_settings=fields)

    assert sql("SELECT items, labelled, acc, ppl FROM accuracy") == [(5, 0, None, None)]
    assert sql("SELECT count(prediction) FROM predictions") == [(5,)]


def test_a_context_too_long_for_the_window_is_counted(run_choices, sql, caplog):
    run_choices(items(3, context_words=200) + items(2))

    assert sql("SELECT items, cut FROM accuracy") == [(5, 3)]
    assert "3 contexts were too long" in caplog.text


def test_only_a_completion_is_scored(run, sql, checkpoint, tmp_path):
    rows = [{"text": "the river runs"}, {"text": "seven and stops"}]
    corpus = write_jsonl(tmp_path / "cloze.jsonl", rows)
    run(checkpoint(), corpus, corpus_settings={"completion": "last-word"})

    assert sql(
        "SELECT string_agg(token, '' ORDER BY position) FROM tokens GROUP BY doc_id ORDER BY ALL"
    ) == [(" runs",), (" stops",)]
    [(total,)] = sql("SELECT sum(nll) FROM tokens")
    assert sql("SELECT kind, labelled, acc, item_ppl FROM accuracy") == [
        ("completion", 2, 0, pytest.approx(math.exp(total / 2)))
    ]


def test_a_chat_with_nothing_to_score_is_reported(run, sql, checkpoint, tmp_path, caplog):
    model = checkpoint()
    call = {"role": "assistant", "function_call": {"name": "look", "arguments": "{}"}}
    answers = [call, {"role": "assistant", "content": "runs"}]
    chats = [{"messages": [{"role": "user", "content": "the river"}, each]} for each in answers]

    run(model, write_jsonl(tmp_path / "chat.jsonl", chats))

    assert sql("SELECT tokens > 0 FROM documents ORDER BY doc_id") == [(False,), (True,)]
    assert "1 documents have no token to score" in caplog.text


def test_only_the_assistant_counts_and_never_in_a_pooled_figure(run, sql, checkpoint, tmp_path):
    chat = [{"role": "user", "content": "the river"}, {"role": "assistant", "content": "runs"}]
    corpora = [
        write_jsonl(tmp_path / "chat.jsonl", [{"messages": chat}]),
        write_jsonl(tmp_path / "news.jsonl", documents(2)),
    ]
    run(checkpoint(), corpora)

    [(said,)] = sql(
        "SELECT string_agg(token, '' ORDER BY position) FROM tokens WHERE kind = 'chat'"
    )
    assert said.startswith("runs")
    assert sql("SELECT corpus, kind FROM ppl_by_corpus ORDER BY ALL") == [
        ("chat", "chat"),
        ("news", "text"),
    ]
    assert sql("SELECT tokens, ppl FROM ppl_by_checkpoint") == [
        pytest.approx(sql("SELECT tokens, ppl FROM ppl_by_corpus WHERE corpus = 'news'")[0])
    ]
    assert sql("SELECT language FROM ppl_by_language ORDER BY ALL") == [("de",), ("en",)]
