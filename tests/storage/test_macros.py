import random
from datetime import timedelta

import duckdb
import numpy as np
import pytest
from pytest import approx
from synthetic_store import START, Corpus, SyntheticStore, documents

from pplflow.analysis.lineage import checkpoints_of, surviving
from pplflow.analysis.scored import read_scored
from pplflow.corpora.documents import Document
from pplflow.storage import connect
from pplflow.storage.prune import prune
from pplflow.storage.records import record_log

NEWS = Corpus("news", documents("en", 2))
A, B = "'run/checkpoint-1'", "'run/checkpoint-2'"
ON_TOKENS = [
    f"token_changes({A}, {B})",
    f"loss_by_position({A})",
    f"segments({A}, 4)",
    f"repetition({A})",
    f"ensemble_perplexity([{A}, {B}])",
]
ON_PAIRS = [
    f"document_changes({A}, {B})",
    f"token_changes({A}, {B})",
    f"ensemble_weights([{A}, {B}])",
    f"ensemble_perplexity([{A}, {B}])",
]


def flat(loss, corpus=NEWS):
    return {corpus: [np.full(count, loss) for count in corpus.tokens]}


@pytest.fixture
def store(tmp_path):
    return SyntheticStore(tmp_path / "store")


def test_a_change_is_never_taken_across_setups(store, sql):
    for step, (loss, window) in enumerate([(3, 64), (1, 128), (2, 64), (1.5, 128)], 1):
        store.add(step, flat(loss), window=window)
    changes = sql("SELECT previous_step, nll_change FROM changes(slices) ORDER BY step")
    assert changes == [(None, None), (None, None), (1, -1), (2, 0.5)]
    stops = sql("SELECT best_step, stop FROM early_stopping(ppl_by_checkpoint, 1) ORDER BY ALL")
    assert stops == [(2, True), (3, False)]


@pytest.mark.parametrize("other", [{"window": 64}, {"tokenizer": "bytes"}], ids=str)
def test_checkpoints_that_were_scored_differently_do_not_pair(store, sql, other):
    store.add(1, flat(2))
    corpus = Corpus("news", NEWS.documents, tokenizer=other.get("tokenizer", "words"))
    store.add(2, flat(1, corpus), window=other.get("window", 1024))
    for call in ON_PAIRS:
        with pytest.raises(duckdb.Error, match=r"share no corpus|one setup"):
            sql(f"FROM {call}")


def test_documents_pair_by_their_text_and_not_by_their_id(store, sql):
    def corpus(*texts):
        return Corpus("news", [Document(t, str(n), "en", "web") for n, t in enumerate(texts)])

    store.add(1, {corpus("one a", "two b"): [np.ones(2), np.full(2, 2.0)]})
    store.add(2, {corpus("new c", "one a"): [np.ones(2), np.full(2, 4.0)]})
    assert sql(f"SELECT text, nll_sum_change FROM document_changes({A}, {B})") == [("one a", 6)]
    tokens = sql(f"SELECT token, nll_change FROM token_changes({A}, {B}) ORDER BY position")
    assert tokens == [("one", 3), (" a", 3)]


def test_a_misspelt_name_is_an_error_and_not_an_empty_result(store, sql):
    store.add(2, flat(1))
    calls = [*ON_TOKENS, *ON_PAIRS, f"training_between({A}, {B})", f"domain_adaptation({A})"]
    for call in calls:
        with pytest.raises(duckdb.Error, match="run/checkpoint-1"):
            sql(f"FROM {call}")


def test_pruned_token_losses_are_an_error_and_documents_still_compare(store, sql):
    store.add(1, flat(2))
    store.add(2, flat(1), committed_at=START + timedelta(days=36500))
    week = timedelta(days=7)
    prune(store.location, grace=week, losses_older_than=week, dry_run=False, announce=print)
    for call in ON_TOKENS:
        with pytest.raises(duckdb.Error, match="pruned"):
            sql(f"FROM {call}")
    assert sql(f"SELECT sum(nll_sum_change) FROM document_changes({A}, {B})") == [(-40,)]


def test_a_broken_checkpoint_is_never_best_adapted_weighted_or_averaged_away(store, sql):
    corpus = Corpus("news", documents("en", 1) + documents("es", 1, domain="law"))
    store.add(1, flat(2, corpus))
    store.add(2, {corpus: [np.full(20, np.inf), np.ones(20)]})
    store.add(3, {corpus: [np.ones(20), np.full(20, np.nan)]})
    assert sql("SELECT best_step, stop FROM early_stopping(ppl_by_checkpoint, 2)") == [(1, True)]
    assert sql("SELECT step FROM domain_adaptation('web') WHERE adapted") == [(1,)]
    assert sql("SELECT step FROM macro_average(slices) WHERE isfinite(macro_ppl)") == [(1,)]
    members = f"[{A}, {B}, 'run/checkpoint-3']"
    weights = sql(f"SELECT weight FROM ensemble_weights({members}) ORDER BY checkpoint")
    assert weights == [(1,), (0,), (0,)]
    assert sql(f"SELECT ppl FROM ensemble_perplexity({members})") == [approx((np.exp(2),))]


def test_a_mixture_survives_probabilities_too_small_for_a_float(store, sql):
    losses = np.ones((2, 20))
    losses[0, 0] = 900
    store.add(1, {NEWS: losses})
    store.add(2, {NEWS: losses})
    assert sql(f"SELECT nll_sum FROM ensemble_perplexity([{A}, {B}])") == [approx((939,))]


def test_gains_that_are_too_small_do_not_reset_the_patience(store, sql):
    for step, loss in enumerate([2, 1.999, 1.998], 1):
        store.add(step, flat(loss))
    query = "SELECT best_step, without_gain, stop FROM early_stopping(slices, 2, min_gain := {})"
    assert sql(query.format(0)) == [(3, 0, False)]
    assert sql(query.format(0.01)) == [(3, 2, True)]


def test_a_macro_average_leaves_out_all_but_plain_text(store, sql):
    store.add(1, flat(2) | flat(9, Corpus("talk", documents("de", 2), "chat")))
    for view in ("slices", "ppl_by_corpus", "ppl_by_language"):
        assert sql(f"SELECT members, macro_nll FROM macro_average({view})") == [(1, 2)]


def test_a_segment_may_cut_a_character(store, sql):
    store.add(1, flat(1, Corpus("news", [Document("東京都", "0", "ja", "web")], tokenizer="bytes")))
    (first,), _, _ = sql(f"SELECT text FROM segments({A}, 4) ORDER BY first_position")
    assert first.startswith("東")


def test_sql_and_check_agree_on_the_order_of_checkpoints_and_on_rollbacks(store):
    rng = random.Random(0)
    for series in map(str, range(25)):
        for number in range(6):
            written = START + timedelta(minutes=rng.choice([0, 20, 90, 400]) + rng.random())
            store.add(
                rng.choice([None, 1, 2, 3, 4, 5]),
                {NEWS: [1.0, 1.0]},
                series=series,
                checkpoint=f"{series}/{number}",
                written_at=written,
                committed_at=written + timedelta(minutes=rng.choice([1, 600])),
            )
    with connect(store.location) as connection:
        commits = read_scored(connection)
        query = "SELECT series, list(checkpoint ORDER BY place) FROM {} GROUP BY series"
        found = dict(
            connection.sql(query.format("stored.lineage('stored.evaluations')")).fetchall()
        )
    assert 25 < sum(map(len, found.values())) < 150
    for series, names in found.items():
        kept, _ = surviving(checkpoints_of(c for c in commits if c.series == series))
        assert names == [checkpoint.name for checkpoint in kept]


def test_the_training_log_is_never_read_across_series(store, sql):
    store.add(1, flat(2))
    other = store.add(3, flat(2), series="other")
    record_log(store.store, "run", [(2, "loss", 1.0)], START)
    with pytest.raises(duckdb.Error, match="not two steps of one series"):
        sql(f"FROM training_between({A}, '{other}')")


def test_an_abandoned_checkpoint_keeps_the_training_log_that_led_to_it(store, sql):
    store.add(1, flat(2))
    for name, rate in (("run/checkpoint-2", 0.9), ("run/again", 0.1)):
        store.add(2, flat(2), checkpoint=name)
        record_log(store.store, "run", [(2, "rate", rate)], store.now - timedelta(hours=1))
    assert sql(f"SELECT highest FROM training_between({A}, {B})") == [(0.9,)]
    assert sql(f"SELECT highest FROM training_between({A}, 'run/again')") == [(0.1,)]


def test_a_document_changes_from_itself_and_not_from_its_neighbour(store, sql):
    store.add(1, {NEWS: [20.0, 40.0]})
    store.add(2, {NEWS: [40.0, 100.0]})
    changes = sql("SELECT nll_change FROM changes(documents) ORDER BY step, doc_id")
    assert changes == [(None,), (None,), (1,), (3,)]


def test_a_question_without_an_answer_is_an_error(store, sql):
    store.add(1, flat(np.nan))
    with pytest.raises(duckdb.Error, match="every member is broken"):
        sql(f"FROM ensemble_perplexity([{A}])")
    with pytest.raises(duckdb.Error, match="at least 1"):
        sql(f"FROM repetition({A}, length := 0)")
