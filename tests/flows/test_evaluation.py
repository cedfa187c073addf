import math
import shutil

import numpy as np
import pytest
from sample_corpora import documents, write_jsonl

from pplflow.config.errors import InputError
from pplflow.scoring import Scorer
from pplflow.storage.layout import PIECE_TOKENS


@pytest.fixture
def corpus(tmp_path):
    return write_jsonl(tmp_path / "news.jsonl", documents(12))


def score_files(tmp_path):
    return {path: path.stat().st_mtime_ns for path in (tmp_path / "store/scores").glob("*/*")}


def test_every_token_in_the_store_has_the_scorers_loss(run, sql, checkpoint, corpus):
    run(checkpoint(), corpus, window=16, stride=5)

    rows = documents(12)
    expected = Scorer(str(checkpoint()), window=16, stride=5).score([row["text"] for row in rows])
    for row, scored in zip(rows, expected, strict=True):
        stored = sql(
            "SELECT position, token_id, nll, token_bytes FROM tokens "
            f"WHERE doc_id = '{row['id']}' ORDER BY position"
        )
        positions, ids, nll, token_bytes = zip(*stored, strict=True)
        assert positions == tuple(range(len(ids)))
        assert list(ids) == list(scored.token_ids)
        np.testing.assert_allclose(nll, scored.nll, atol=1e-4)
        assert b"".join(token_bytes).decode() == row["text"]


def test_every_level_divides_sums_and_never_averages_perplexities(run, sql, checkpoint, tmp_path):
    rows = documents(6, words=4) + documents(3, seed=1, words=200, languages=["fr", "en"])
    run(checkpoint(), write_jsonl(tmp_path / "news.jsonl", rows))

    for language in ("en", "de", "fr"):
        texts = [row["text"] for row in rows if row["language"] == language]
        [(tokens, nll)] = sql(
            f"SELECT count(*), sum(nll) FROM tokens WHERE language = '{language}'"
        )
        size = sum(len(text.encode()) for text in texts)
        words = sum(len(text.split()) for text in texts)
        expected = (len(texts), tokens, size, math.exp(nll / tokens), nll / size / math.log(2))
        for view in ("ppl_by_language", "slices"):
            [stored] = sql(
                f"SELECT documents, tokens, bytes, ppl, bpb, word_ppl FROM {view} "
                f"WHERE language = '{language}'"
            )
            assert stored == pytest.approx((*expected, math.exp(nll / words)))
    [overall] = sql("SELECT exp(avg(nll)) FROM tokens")
    for view in ("ppl_by_checkpoint", "ppl_by_corpus", "ppl_by_domain"):
        assert sql(f"SELECT ppl FROM {view}") == [pytest.approx(overall)]


def test_a_second_run_scores_nothing_and_adds_no_row(run, sql, checkpoint, corpus, tmp_path):
    model = checkpoint()
    [first] = run(model, corpus)
    files = score_files(tmp_path)

    [second] = run(model, corpus)

    assert (first.is_new, second.is_new) == (True, False)
    assert score_files(tmp_path) == files
    assert sql("SELECT count(*) FROM evaluations") == [(1,)]


def test_a_document_split_among_tasks_scores_as_one(run, sql, checkpoint, tmp_path):
    [row] = documents(1, words=PIECE_TOKENS // 2)
    model = checkpoint()
    run(model, write_jsonl(tmp_path / "book.jsonl", [row, *documents(2)[1:]]), window=50, stride=47)

    [whole] = Scorer(str(model), window=50, stride=47).score([row["text"]])
    stored = sql(f"SELECT nll FROM tokens WHERE doc_id = '{row['id']}' ORDER BY position")
    assert len(whole.nll) > PIECE_TOKENS
    np.testing.assert_allclose(np.ravel(stored), whole.nll, atol=1e-4)
    assert sql(f"SELECT tokens, bytes, nll_sum FROM documents WHERE doc_id = '{row['id']}'") == [
        (len(whole.nll), len(row["text"].encode()), pytest.approx(whole.nll.sum(dtype=float)))
    ]


def test_an_undone_edit_is_committed_again_without_scoring(run, sql, checkpoint, corpus):
    model = checkpoint()
    run(model, corpus)
    before = sql("SELECT * FROM ppl_by_checkpoint")
    run(model, write_jsonl(corpus, documents(13)))
    assert sql("SELECT documents FROM ppl_by_checkpoint") == [(13,)]

    run(model, write_jsonl(corpus, documents(12)))

    assert sql("SELECT * FROM ppl_by_checkpoint") == before
    assert sql("SELECT superseded, new_tokens > 0 FROM evaluations ORDER BY committed_at") == [
        (True, True),
        (True, True),
        (False, False),
    ]


def test_moving_or_relabelling_a_corpus_scores_nothing(run, sql, checkpoint, corpus, tmp_path):
    model = checkpoint()
    run(model, corpus)
    files = score_files(tmp_path)
    relabelled = [row | {"id": row["id"] + "x", "language": "nl"} for row in documents(12)]
    corpus.unlink()

    run(model, write_jsonl(tmp_path / "elsewhere/news.jsonl", relabelled))

    assert score_files(tmp_path) == files
    assert sql("SELECT language, documents FROM ppl_by_language") == [("nl", 12)]


def test_appending_scores_only_the_shards_with_new_documents(run, sql, checkpoint, tmp_path):
    model, rows = checkpoint(), documents(150, words=300)
    run(model, write_jsonl(tmp_path / "web.jsonl", rows), stride=64)
    run(model, write_jsonl(tmp_path / "web.jsonl", rows + documents(4, seed=1)), stride=64)

    [(new, total)] = sql("SELECT new_tokens, tokens FROM evaluations WHERE NOT superseded")
    [(appended,)] = sql("SELECT sum(tokens) FROM documents WHERE doc_id LIKE 'doc-1-%'")
    [(in_last_shard,)] = sql(
        "SELECT sum(tokens) FROM stored.documents WHERE token_shard IN "
        "(SELECT token_shard FROM stored.documents WHERE doc_id LIKE 'doc-1-%')"
    )
    assert appended <= new == in_last_shard < total


def test_repeated_ids_and_texts_neither_vanish_nor_multiply(run, sql, checkpoint, tmp_path):
    rows = [{"id": "same", "text": text} for text in ("one text", "one text", "another", "")]
    run(checkpoint(), write_jsonl(tmp_path / "twins.jsonl", rows))

    assert sql("SELECT text, occurrence FROM documents ORDER BY ALL") == [
        ("another", 0),
        ("one text", 0),
        ("one text", 1),
    ]
    assert sql(
        "SELECT count(*) FROM tokens JOIN documents USING (checkpoint, corpus, doc_id)"
    ) == sql("SELECT tokens FROM ppl_by_checkpoint")
    assert sql("SELECT empty_documents FROM evaluations") == [(1,)]


def test_other_fields_stay_queryable(run, sql, checkpoint, tmp_path):
    rows = [{"text": "a", "origin": {"site": "it's"}}, {"text": "b", "origin": {"site": "007"}}]
    run(checkpoint(), write_jsonl(tmp_path / "web.jsonl", rows))

    assert sql("SELECT meta ->> '$.origin.site' FROM documents ORDER BY text") == [
        ("it's",),
        ("007",),
    ]


def test_a_malformed_row_stops_the_run_and_leaves_the_figures(run, sql, checkpoint, corpus):
    model = checkpoint()
    run(model, corpus)
    before = sql("FROM evaluations")
    corpus.write_text(corpus.read_text() + '{"text": \n')

    with pytest.raises(InputError, match=r"news\.jsonl.*13"):
        run(model, corpus)

    assert sql("FROM evaluations") == before


def test_settings_that_change_the_losses_get_rows_of_their_own(run, sql, checkpoint, corpus):
    model = checkpoint()
    for settings in ({}, {"window": 16}, {"temperature": 2}, {"sample": 2}):
        run(model, corpus, **settings)

    assert sql("SELECT protocol FROM ppl_by_checkpoint ORDER BY ALL") == [
        ("sliding window=16 stride=8 float32",),
        ("sliding window=64 stride=32 float32",),
        ("sliding window=64 stride=32 float32 sample=2",),
        ("sliding window=64 stride=32 float32 temperature=2.0",),
    ]
    assert sql("SELECT count(DISTINCT setup), count(DISTINCT ppl) FROM ppl_by_checkpoint") == [
        (4, 4)
    ]
    assert len(list(model.parent.glob("store/tokens/[0-9a-f]*"))) == 2  # all documents; the sample


def test_a_series_keeps_its_first_precision(run, sql, checkpoint, corpus):
    run(checkpoint("run/checkpoint-1"), corpus, dtype="bfloat16")
    run(checkpoint("run/checkpoint-2", seed=1), corpus)

    assert sql("SELECT DISTINCT dtype FROM evaluations") == [("bfloat16",)]


@pytest.mark.parametrize("protocol", ["lm-eval", "transformers", "llama.cpp"])
def test_other_protocols_store_what_the_scorer_gives(run, sql, checkpoint, corpus, protocol):
    model = checkpoint()
    run(model, corpus, protocol=protocol, window=16)

    texts = [row["text"] for row in documents(12)]
    texts = texts if protocol == "lm-eval" else ["\n\n".join(texts)]
    nll = np.concatenate(
        [s.nll for s in Scorer(str(model), protocol=protocol, window=16).score(texts)]
    )
    expected = [(len(nll), pytest.approx(nll.sum(dtype=float)))]
    assert sql("SELECT tokens, nll_sum FROM ppl_by_checkpoint") == expected
    assert sql("SELECT count(*), sum(nll) FROM tokens") == expected


def test_a_corpus_too_short_for_its_protocol_is_an_error(run, checkpoint, tmp_path):
    with pytest.raises(Exception, match="no token to score") as caught:
        run(checkpoint(), write_jsonl(tmp_path / "a.jsonl", [{"text": "a"}]), protocol="llama.cpp")
    assert caught.value.exit_status == 2


def test_nan_weights_show_at_every_level(run, sql, checkpoint, corpus, caplog):
    from safetensors.torch import load_file, save_file

    model = checkpoint()
    weights = load_file(model / "model.safetensors")
    weights["model.norm.weight"] = weights["model.norm.weight"] * math.nan
    save_file(weights, model / "other", {"format": "pt"})
    shutil.move(model / "other", model / "model.safetensors")

    run(model, corpus)

    for view in ("ppl_by_checkpoint", "ppl_by_language", "documents"):
        assert sql(f"SELECT bool_and(isnan(ppl)) FROM {view}") == [(True,)]
    assert sql("SELECT count(*) FROM tokens WHERE nll > 1e30") == sql("SELECT count(*) FROM tokens")
    assert "the checkpoint is broken" in caplog.text
