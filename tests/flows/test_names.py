import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file
from sample_corpora import documents, write_jsonl

from pplflow.config.errors import InputError
from pplflow.tasks.survey import CheckpointsFailedError


@pytest.fixture
def corpus(tmp_path):
    return write_jsonl(tmp_path / "news.jsonl", documents(4))


def test_step_folders_form_a_series_and_the_newest_goes_first(run, sql, checkpoint, corpus):
    checkpoint("run-7/checkpoint-900")
    checkpoint("run-7/checkpoint-1000", seed=1)

    run("run-7/checkpoint-*", corpus)

    assert sql("SELECT series, checkpoint, step FROM evaluations ORDER BY committed_at") == [
        ("run-7", "run-7/checkpoint-1000", 1000),
        ("run-7", "run-7/checkpoint-900", 900),
    ]


def test_an_overwritten_folder_is_a_new_checkpoint(run, sql, checkpoint, corpus):
    run(checkpoint("run/latest"), corpus)
    [old] = sql("SELECT checkpoint, ppl FROM ppl_by_checkpoint")

    run(checkpoint("run/latest", seed=1), corpus)
    [unchanged] = run("run/latest", corpus)

    first, second = sql("SELECT checkpoint, ppl FROM ppl_by_checkpoint ORDER BY checkpoint")
    assert first == old
    assert second[0].startswith("run/latest@")
    assert second[1] != old[1]
    assert not unchanged.is_new


def test_a_forked_run_gets_its_parents_checkpoints_for_free(run, sql, checkpoint, corpus):
    run(checkpoint("parent/checkpoint-1"), corpus)
    run(checkpoint("fork/checkpoint-1"), corpus)

    assert sql("SELECT series, new_tokens > 0 FROM evaluations ORDER BY committed_at") == [
        ("parent", True),
        ("fork", False),
    ]


def test_an_unrelated_run_may_not_take_a_derived_series_name(run, sql, checkpoint, corpus):
    run(checkpoint("a/output/checkpoint-1"), corpus)
    stranger = checkpoint("b/output/checkpoint-1", seed=1)

    with pytest.raises(InputError, match="--series"):
        run(stranger, corpus)
    run(stranger, corpus, names={"series": "b"})

    assert sql("SELECT checkpoint FROM evaluations ORDER BY ALL") == [
        ("b/checkpoint-1",),
        ("output/checkpoint-1",),
    ]


def test_a_moved_run_keeps_its_series(run, sql, checkpoint, corpus, tmp_path):
    run(checkpoint("a/output/checkpoint-1"), corpus)
    shutil.move(tmp_path / "a", tmp_path / "b")
    checkpoint("b/output/checkpoint-2", seed=1)

    run("b/output/checkpoint-*", corpus)

    assert sql("SELECT series, step FROM evaluations ORDER BY ALL") == [
        ("output", 1),
        ("output", 2),
    ]


def test_an_unrelated_corpus_may_not_take_a_derived_suite_name(run, sql, checkpoint, corpus):
    model = checkpoint()
    run(model, corpus)
    stranger = write_jsonl(corpus.parent / "other/news.jsonl", documents(4, seed=9))

    with pytest.raises(InputError, match="--suite"):
        run(model, stranger)
    run(model, stranger, names={"suite": "other"})

    assert sql("SELECT suite FROM ppl_by_checkpoint ORDER BY ALL") == [("news",), ("other",)]


def test_a_failure_shows_until_that_folder_is_scored_again(run, sql, checkpoint, corpus):
    latest = checkpoint("run/latest")
    run(latest, corpus)
    with pytest.raises(CheckpointsFailedError):
        run(latest, corpus, window=10_000)
    assert sql("FROM failures") == []  # these very weights are in the store

    save_file({"stranger": np.zeros(1)}, latest / "model.safetensors")
    with pytest.raises(CheckpointsFailedError):
        run(latest, corpus)
    assert sql("SELECT checkpoint FROM failures") == [("run/latest",)]

    run(checkpoint("run/latest", seed=1), corpus)
    assert sql("FROM failures") == []
