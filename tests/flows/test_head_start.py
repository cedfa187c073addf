"""Tokenizing that begins while a corpus is still being read."""

import threading

import pytest
from jobs import before_calls, figures, same_figures, stored_files
from sample_corpora import documents, write_jsonl

from pplflow.config.errors import InputError
from pplflow.corpora import shards
from pplflow.tasks import ingest


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "MAX_SHARD_BYTES", 300)
    return write_jsonl(tmp_path / "news.jsonl", documents(12))


@pytest.fixture
def tokenizing(monkeypatch, warm_workers):
    """Set once a worker is asked to tokenize."""
    asked = threading.Event()
    before_calls(monkeypatch, warm_workers, "tokenize_shards", lambda *_: asked.set())
    return asked


def test_it_begins_before_the_reading_ends_and_changes_no_figure(
    run, checkpoint, corpus, tokenizing, tmp_path, monkeypatch
):
    def cut_then_wait(documents):
        yield from shards.cut_shards(documents)
        assert tokenizing.wait(120)

    run(checkpoint(), corpus, store="undisturbed")
    tokenizing.clear()
    monkeypatch.setattr(ingest, "_SHARDS_PER_PART", 1)
    monkeypatch.setattr(ingest, "_SHARDS_IN_WRITING", 1)
    monkeypatch.setattr(ingest, "cut_shards", cut_then_wait)

    run(checkpoint(), corpus)

    assert figures(tmp_path / "store") == same_figures(figures(tmp_path / "undisturbed"))


def test_a_corpus_that_was_only_touched_needs_no_tokenizer(
    run, checkpoint, corpus, tokenizing, monkeypatch
):
    model = checkpoint()
    run(model, corpus)
    tokenizing.clear()
    monkeypatch.setattr(ingest, "_SHARDS_PER_PART", 1)
    corpus.write_bytes(corpus.read_bytes())

    run(model, corpus)

    assert not tokenizing.is_set()


def test_a_bad_last_row_still_stops_the_run_before_scoring(
    run, checkpoint, corpus, tmp_path, monkeypatch
):
    monkeypatch.setattr(ingest, "_SHARDS_PER_PART", 1)
    corpus.write_bytes(corpus.read_bytes() + b"{oops\n")

    with pytest.raises(InputError, match="line 13"):
        run(checkpoint(), corpus)

    assert not stored_files(tmp_path / "store")
