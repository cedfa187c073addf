import os
import shutil
import time
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from commands import pplflow
from jobs import figures, flip_a_byte, small_shards, stored_files
from synthetic_store import Corpus, SyntheticStore, documents

from pplflow.storage.inventory import running
from pplflow.storage.prune import prune
from pplflow.storage.store import Store, StoreError
from pplflow.storage.verify import verify

NEWS = Corpus("news", documents("en", 5))


def add(store, step, corpus=NEWS, **options):
    store.add(step, {corpus: [np.full(count, step) for count in corpus.tokens]}, **options)


def everything(store):
    return stored_files(store, "*/*") | stored_files(store) | dict.fromkeys(store.glob("staging/*"))


def prune_now(store, hours=0, days=None, announce=id):
    age = None if days is None else timedelta(days)
    grace = timedelta(hours=hours)
    return prune(store, grace=grace, losses_older_than=age, dry_run=False, announce=announce)


@pytest.fixture
def store(tmp_path):
    """An old evaluation, and one from today."""
    synthetic = SyntheticStore(tmp_path / "store")
    add(synthetic, 1)
    add(synthetic, 2, committed_at=datetime.now(UTC))
    return tmp_path / "store"


@pytest.fixture
def abandoned(store, tmp_path):
    """The files of a run that was killed just before its commit."""
    before = everything(store)
    add(
        SyntheticStore(tmp_path / "killed"), 3, Corpus("web", documents("de", 5), tokenizer="bytes")
    )
    uncommitted = shutil.ignore_patterns("evaluations", "_schema.parquet")
    shutil.copytree(tmp_path / "killed", store, ignore=uncommitted, dirs_exist_ok=True)
    (store / "staging").mkdir()
    (store / "staging" / ("0" * 32)).write_bytes(b"half a fi")
    return everything(store).keys() - before


def test_abandoned_work_is_marked_first_and_deleted_after_the_grace(store, abandoned, monkeypatch):
    before, expected = everything(store), figures(store)
    assert prune_now(store, hours=12) == prune_now(store, hours=12) == 0
    assert everything(store) == before

    tomorrow = time.time() + 86_400
    monkeypatch.setattr("time.time", lambda: tomorrow)

    assert prune_now(store, hours=12) == len(abandoned) == 7
    assert everything(store).keys() == before.keys() - abandoned
    assert figures(store) == expected
    assert verify(store)[1] == []


def test_it_says_what_it_will_delete_before_it_does(store, abandoned):
    def announce(pruning):
        assert {store / file.path for file in pruning.files} == abandoned
        assert all(path.exists() for path in abandoned)
        announced.append(pruning)

    announced = []
    prune_now(store, announce=announce)

    assert announced
    assert not any(path.exists() for path in abandoned)


def test_a_dry_run_lists_and_changes_nothing(store, abandoned):
    before = sorted(store.rglob("*"))

    options = ["--dry-run", "--grace", 0, "--losses-older-than", 30]
    result = pplflow("store", "prune", "--store", store, *options)

    assert result.returncode == 0
    for words in ("abandoned work", "old token losses", "run/checkpoint-1"):
        assert words in result.stdout
    assert sorted(store.rglob("*")) == before


def test_old_losses_leave_the_view_whole_and_their_sums_stay(store, sql):
    sums = sql("FROM documents ORDER BY ALL")

    for hours, files in ((12, 2), (0, 1)):
        prune_now(store, hours, days=30)

        assert len(stored_files(store)) == files
        assert sql("SELECT DISTINCT step FROM tokens") == [(2,)]
        assert sql("FROM documents ORDER BY ALL") == sums
        assert verify(store)[1] == []


def test_a_job_that_starts_after_the_listing_keeps_its_files(store, abandoned):
    [scores] = [path for path in abandoned if "scores" in path.parts]
    with ExitStack() as job:

        def start(_):
            job.enter_context(running(Store.open(store)))
            job.enter_context(Store.open(store).lock(scores.parent.name))

        assert prune_now(store, announce=start) == 0


def test_a_commit_made_after_the_listing_keeps_its_files(store, abandoned, tmp_path):
    def commit(_):
        shutil.copytree(tmp_path / "killed/evaluations", store / "evaluations", dirs_exist_ok=True)

    assert prune_now(store, announce=commit) == 0
    assert verify(store)[1] == []


def test_files_are_not_taken_for_abandoned_because_another_is_missing(store):
    verify(store)
    before = everything(store)
    min(stored_files(store, "sums/*")).unlink()
    assert prune_now(store) == 0

    min(stored_files(store, "evaluations/*")).unlink()
    with pytest.raises(StoreError, match="verify"):
        prune_now(store)

    assert len(everything(store)) == len(before) - 2


def test_old_memos_and_idle_locks_go_and_a_users_own_files_stay(store):
    old, new = "0" * 32, "1" * 32
    Store.open(store).note(old, 1)
    Store.open(store).note(new, 1)
    os.utime(store / f"memos/{old}.json", (0, 0))
    (store / "staging").mkdir(exist_ok=True)
    own = [store / name for name in ("sums/mine.parquet", "staging/mine", "memos/mine.json")]
    for path in own:
        os.utime(shutil.copy(min(stored_files(store, "sums/*")), path), (0, 0))
    with Store.open(store).lock("0" * 32):
        pass

    prune_now(store)

    assert [Store.open(store).recall(key) for key in (old, new)] == [None, 1]
    assert not (store / "locks" / ("0" * 32)).exists()
    assert all(path.exists() for path in own)


def test_losses_that_a_newer_evaluation_shares_are_kept(run, sql, checkpoint, tmp_path):
    corpora, store = small_shards(tmp_path, 2), tmp_path / "store"
    run(checkpoint("parent/checkpoint-1"), corpora)
    prune_now(store, hours=12, days=0)
    run(checkpoint("fork/checkpoint-1"), corpora[0])

    assert prune_now(store) == 1
    assert sql("SELECT series, count(*) FROM tokens GROUP BY ALL") == sql(
        "SELECT series, tokens FROM evaluations WHERE new_tokens = 0"
    )


def test_no_run_scores_pruned_losses_again(run, sql, checkpoint, tmp_path):
    model, corpora, store = checkpoint(), small_shards(tmp_path, 2), tmp_path / "store"
    run(model, corpora)
    prune_now(store, days=0)
    assert not run(model, corpora)[0].is_new

    flip_a_byte(min(stored_files(store, "tokens/*")))
    flip_a_byte(min(stored_files(store, "pruned/*")))
    shutil.rmtree(store / "memos")
    verify(store)
    run(model, corpora)

    assert stored_files(store) == {}
    assert verify(store)[1] == []
    assert sql("SELECT count(*) FROM documents") == [(12,)]
