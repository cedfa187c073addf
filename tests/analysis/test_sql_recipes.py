"""Run the recipes of docs/sql.md as they stand there, against figures worked out in numpy."""

import re
from pathlib import Path

import numpy as np
import pytest
from pytest import approx
from synthetic_store import START, Corpus, SyntheticStore, documents

from pplflow.corpora.documents import Document
from pplflow.storage import connect
from pplflow.storage.records import record_log

PAGE = (Path(__file__).parents[2] / "docs/sql.md").read_text(encoding="utf-8")
RECIPES = dict(re.findall(r"^### ([^\n]+).*?```sql\n(.*?)```", PAGE, re.DOTALL | re.MULTILINE))

LOOP = Document(" ".join(["start", *["a", "b", "c"] * 13]), "loop", "en", "web")
NEWS = Corpus(
    "news",
    [
        *documents("es", 2, words=40),
        *documents("en", 3, domain="law", words=40),
        *documents("en", 3, domain="code", words=40),
        LOOP,
    ],
)
QUIZ = Corpus("quiz", documents("en", 10, domain="quiz"), "choice")
ES, EN, LAW, CODE, WEB = slice(2), slice(2, 9), slice(2, 5), slice(5, 8), [0, 1, 8]

rng = np.random.default_rng(0)
DIFFICULTY = rng.integers(64, 192, (9, 40)) / 64  # exact in float32, and so are the losses
DIFFICULTY[CODE] += 1
DIFFICULTY[8, 11:] = 1 / 64
LOSSES = {100: DIFFICULTY + 1, 200: DIFFICULTY, 300: DIFFICULTY + 1 / 16, 400: DIFFICULTY + 1 / 8}
LOSSES[400][1, 16:32] += 4
CORRECT = {100: 3, 200: 8, 300: 6, 400: 7}
SCORES = {100: 11.0, 200: 30.5, 300: 29.0, 400: 20.25}
MEMBERS = {"model-a": 45.2, "model-b": 38.7, "model-c": 42.1}
spread = rng.uniform(-2, 2, (3, 9, 40))
spread -= spread.mean(axis=(1, 2), keepdims=True)
MEMBER_LOSSES = spread + np.log(list(MEMBERS.values()))[:, None, None]


def ppl(losses):
    return np.exp(np.mean(losses))


def worse_languages(rows):
    before, after = LOSSES[300], LOSSES[400]
    assert rows == [
        approx((name, ppl(before[at]), ppl(after[at]), ppl(after[at]) / ppl(before[at]) - 1))
        for name, at in (("es", ES), ("en", EN))
    ]


def worse_documents(rows):
    opening = NEWS.documents[1].text[:60]
    figures = ppl(LOSSES[300][1]), ppl(LOSSES[400][1]), 16 * 4 + 40 / 16
    assert rows[0] == approx(("es-web-1", *figures, opening))
    assert len(rows) == 9


def worse_tokens(rows):
    tokens = np.array([[piece.decode() for piece in pieces] for pieces in NEWS.pieces[ES]])
    change = (LOSSES[400] - LOSSES[300])[ES]
    expected = {t: ((tokens == t).sum(), change[tokens == t].sum()) for t in tokens.flat}
    assert [row[1:] for row in rows] == [expected[row[0]] for row in rows]
    assert rows[0][2] == max(nats for _, nats in expected.values())


def learning_rate(rows):
    assert rows == [(0.31, 0.4, 9.0, 350)]


def one_document(rows):
    assert "".join(token for _, token, _ in rows) == NEWS.documents[0].text
    assert [nll for *_, nll in rows] == list(LOSSES[400][0])


def by_position(rows):
    parts = {at: LOSSES[400][:, at : at + 16] for at in (0, 16, 32)}
    assert rows == [approx(("news", at, part.size, ppl(part))) for at, part in parts.items()]


def hardest_segments(rows):
    text = b"".join(NEWS.pieces[1][16:32]).decode()
    assert rows[0] == approx(("es-web-1", 16, ppl(LOSSES[400][1, 16:32]), text))


def macro_average(rows):
    _, _, macro, micro = rows[-1]
    assert macro == approx(np.sqrt(ppl(LOSSES[400][ES]) * ppl(LOSSES[400][EN])))
    assert micro == approx(ppl(LOSSES[400]))


def early_stopping(rows):
    (found,) = [row[2:] for row in rows if row[0] == "run"]
    assert found == approx(("run/checkpoint-200", ppl(LOSSES[200]), 2, True))


def adaptation(rows):
    code, law = (ppl(LOSSES[400][at]) / ppl(LOSSES[400][WEB]) for at in (CODE, LAW))
    assert rows == [approx(("code", code, False)), approx(("law", law, True))]


def ensemble_weights(rows):
    assert rows == [("model-a", 45.2, 0.3085), ("model-b", 38.7, 0.3603), ("model-c", 42.1, 0.3312)]


def ensemble_perplexity(rows):
    weights = [1 / value for value in MEMBERS.values()]
    mixture = np.average(np.exp(-MEMBER_LOSSES), axis=0, weights=weights)
    assert rows == [approx((ppl(-np.log(mixture)), 38.7))]


def repetition(rows):
    # The first run of eight inside the loop ends at position 8, and comes again three later.
    assert rows == [approx(("loop", 29 / 40, ppl(LOSSES[400][8]), ppl(LOSSES[400][8, :11])))]


def correlation(documents, metric):
    losses = [losses[documents].mean() for losses in LOSSES.values()]
    return np.corrcoef(losses, list(metric.values()))[0, 1]


def with_accuracy(rows):
    domains = {"code": CODE, "law": LAW, "web": WEB}
    assert sorted(rows) == [
        approx(("run", name, "quiz", 4, correlation(at, CORRECT))) for name, at in domains.items()
    ]


def with_own_metric(rows):
    assert sorted(rows) == [
        approx(("run", name, 4, correlation(at, SCORES))) for name, at in (("en", EN), ("es", ES))
    ]


EXPECTATIONS = {
    "Which language got worse since the previous checkpoint?": worse_languages,
    "Which documents carry the change?": worse_documents,
    "Which tokens carry it?": worse_tokens,
    "What did the learning rate do in between?": learning_rate,
    "Read one document token by token": one_document,
    "Does the model gain from a longer context?": by_position,
    "Find the hardest segments": hardest_segments,
    "Count every language the same": macro_average,
    "Pick the best checkpoint, and decide whether to stop": early_stopping,
    "Has the model adapted to a domain?": adaptation,
    "Weigh an ensemble": ensemble_weights,
    "Score that ensemble": ensemble_perplexity,
    "Find documents that are easy only because they repeat themselves": repetition,
    "Does perplexity predict accuracy?": with_accuracy,
    "Does it predict your own metric?": with_own_metric,
}


@pytest.fixture(scope="module")
def connection(tmp_path_factory):
    store = SyntheticStore(tmp_path_factory.mktemp("store"))
    for step, losses in LOSSES.items():
        correct = {QUIZ: np.arange(10) < CORRECT[step]}
        store.add(step, {NEWS: losses, QUIZ: np.ones((10, 20))}, correct=correct)
    for name, losses in zip(MEMBERS, MEMBER_LOSSES, strict=True):
        store.add(None, {NEWS: losses}, series=name, checkpoint=name)
    log = [(at, "learning_rate", 9.0 if at == 350 else at / 1000) for at in range(10, 500, 10)]
    record_log(store.store, "run", log, START)
    with connect(store.location) as connection:
        yield connection


@pytest.mark.parametrize("title", RECIPES | EXPECTATIONS)
def test_a_recipe_answers_its_question(title, connection, tmp_path, monkeypatch):
    lines = [f"run/checkpoint-{step},{score}\n" for step, score in SCORES.items()]
    (tmp_path / "metrics.csv").write_text("".join(["checkpoint,score\n", *lines]))
    monkeypatch.chdir(tmp_path)
    EXPECTATIONS[title](connection.execute(RECIPES[title]).fetchall())


def test_every_view_macro_and_column_is_documented(connection):
    def names(query):
        return {name for (name,) in connection.execute(query).fetchall()}

    ours = "WHERE schema_name = 'main' AND NOT internal"
    views = names(f"SELECT view_name FROM duckdb_views() {ours}")
    macros = names(f"SELECT function_name FROM duckdb_functions() {ours}")
    calls = re.findall(r"FROM (\w+\(.*\))", "".join(RECIPES.values()))
    columns = {
        name for table in [*views, *calls] for name in connection.sql(f"FROM {table}").columns
    }
    documented = set(re.findall(r"`(\w+)[`(]", PAGE.partition("## Recipes")[0]))
    assert (views | macros | columns) - documented == set()
