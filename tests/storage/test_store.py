import json
import random
import shutil

import duckdb
import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sample_corpora import documents, write_jsonl

from pplflow.config.errors import InputError
from pplflow.scoring.sequences import Encoded, Losses, TokenSequence
from pplflow.storage import connect, layout, parquet, shards
from pplflow.storage.keys import key_of
from pplflow.storage.schemas import SCHEMAS
from pplflow.storage.store import Store

VIEWS = "SELECT view_name FROM duckdb_views() WHERE schema_name = 'main' AND NOT internal"


@pytest.mark.parametrize("created", [False, True])
def test_an_empty_store_answers_with_no_rows(tmp_path, created):
    if created:
        Store.create(tmp_path / "store")
    connection = connect(tmp_path / "store")

    views = [name for (name,) in connection.execute(VIEWS).fetchall()]

    assert {"ppl_by_language", "slices", "documents", "tokens", "evaluations"} <= set(views)
    assert all(connection.execute(f"FROM {view}").fetchall() == [] for view in views)
    assert (tmp_path / "store").exists() == created


def test_an_open_connection_sees_later_commits(run, checkpoint, tmp_path):
    connection = connect(Store.create(tmp_path / "store").location)
    run(checkpoint(), write_jsonl(tmp_path / "a.jsonl", documents(2)))
    assert connection.execute("SELECT documents FROM ppl_by_checkpoint").fetchall() == [(2,)]


def test_views_sql_works_in_a_plain_duckdb_wherever_the_store_lies(run, sql, checkpoint, tmp_path):
    run(checkpoint(), write_jsonl(tmp_path / "a.jsonl", documents(4)))
    query = "SELECT text, token, tokens.nll FROM tokens JOIN documents USING (doc_id) ORDER BY ALL"
    expected = sql(query)
    odd = shutil.move(tmp_path / "store", tmp_path / "it's [1] step=5 *")
    script = (odd / "views.sql").read_text()

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(odd)
        assert duckdb.connect().execute(script).execute(query).fetchall() == expected
    assert sql(query, odd) == expected
    assert len({text for text, *_ in expected}) == 4
    assert str(tmp_path) not in script


def test_work_with_no_summary_is_invisible(run, sql, checkpoint, tmp_path):
    run(checkpoint(), write_jsonl(tmp_path / "a.jsonl", documents(2)))
    [summary] = (tmp_path / "store/evaluations").glob("[0-9a-f]*")
    summary.unlink()

    for view in ("ppl_by_checkpoint", "documents", "tokens", "evaluations"):
        assert sql(f"FROM {view}") == []


@pytest.mark.parametrize("opener", [connect, Store.create])
def test_a_newer_format_is_refused(tmp_path, opener):
    (tmp_path / layout.MARKER).write_text(json.dumps({"format": layout.FORMAT_VERSION + 1}))
    with pytest.raises(InputError, match="upgrade pplflow"):
        opener(tmp_path)


def test_someone_elses_folder_is_not_taken_over(tmp_path):
    (tmp_path / "logs").mkdir()
    with pytest.raises(InputError, match="not a store"):
        Store.create(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["logs"]


def test_keys_never_change():
    assert (
        key_of("text", ["é", 1, None], {"b": 1.0, "a": True}) == "2cc33729409dccbc3fc9141f193b8b8d"
    )


def test_the_seal_notices_any_flipped_bit():
    data = parquet.encode(SCHEMAS["vocabularies"], [shards.vocabulary_table([b"a", b"\xe6"])])
    rng = random.Random(0)
    assert parquet.is_intact(data)
    for index in range(len(data)):
        flipped = bytearray(data)
        flipped[index] ^= 1 << rng.randrange(8)
        assert not parquet.is_intact(bytes(flipped))


def sequence_of(length, rng):
    ids = rng.integers(50_000, size=length, dtype=np.int32)
    return TokenSequence((0,), ids, rng.random(length) < 0.7, prefix_repeats=True)


PIECE = layout.PIECE_TOKENS
LENGTHS = st.sampled_from([0, 1, 7, PIECE - 1, PIECE, PIECE + 1, 2 * PIECE + 1])


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.lists(LENGTHS, min_size=1, max_size=4))
def test_the_parts_of_a_token_shard_hold_every_scored_token_once(lengths):
    rng = np.random.default_rng(0)
    sequences = [sequence_of(length, rng) for length in lengths]
    table = shards.token_table([[Encoded(s, 1, 1, False)] for s in sequences], [()] * len(lengths))
    table = parquet.decode(parquet.encode(SCHEMAS["tokens"], [table]))

    seen = [np.zeros(length, int) for length in lengths]
    for part, count in enumerate(shards.scored_per_part(table)):
        pieces = shards.pieces_of(table, part)
        assert sum(piece.sequence.scored.sum() for piece in pieces) == count
        for piece in pieces:
            assert np.array_equal(piece.sequence.ids, sequences[piece.row].ids)
            seen[piece.row] += piece.sequence.scored

    assert all(np.array_equal(times, s.scored) for times, s in zip(seen, sequences, strict=True))


def test_losses_take_under_four_bytes_each(tmp_path):
    rng = np.random.default_rng(0)
    sequence = TokenSequence((0,), np.zeros(PIECE, np.int32), np.ones(PIECE, bool), False)
    losses = Losses(rng.exponential(3, PIECE).astype(np.float32))
    table = shards.score_table([shards.Piece(0, 0, 0, sequence)], [losses], "cpu", "tuned")

    Store.create(tmp_path).write("scores/a/b.parquet", [table])

    assert (tmp_path / "scores/a/b.parquet").stat().st_size < 4 * PIECE
    assert pq.read_table(tmp_path / "scores/a/b.parquet")["nll"].to_pylist() == [list(losses.nll)]
