"""Several jobs, readers and a prune on one store."""

import shutil
from datetime import timedelta

import pytest
from jobs import Job, between_shards, figures, flags, same_figures, small_shards, stored_files

from pplflow.storage import connect
from pplflow.storage.prune import prune
from pplflow.storage.store import Store
from pplflow.storage.verify import verify


def prune_at_once(store):
    return prune(store, grace=timedelta(0), losses_older_than=None, dry_run=False, announce=id)


@pytest.mark.slow
def test_two_runs_share_the_work_and_a_reader_sees_only_whole_evaluations(
    run, sql, checkpoint, tmp_path, prefect_url
):
    models = [checkpoint(f"run/checkpoint-{step}", seed=step) for step in range(4)]
    corpora, store = small_shards(tmp_path, 8), tmp_path / "store"
    run(models, corpora, store="alone")
    [(tokens,)] = sql("SELECT DISTINCT tokens FROM evaluations", tmp_path / "alone")
    arguments = [*flags("--model", models), *flags("--corpus", corpora), "--store", store]
    queries = [
        "SELECT tokens FROM ppl_by_checkpoint",
        "SELECT sum(tokens) FROM documents GROUP BY checkpoint",
        "SELECT count(*) FROM tokens GROUP BY checkpoint",
    ]

    seen = set()
    with (
        Job(*arguments, PREFECT_API_URL=prefect_url) as first,
        Job(*arguments, PREFECT_API_URL=prefect_url) as second,
    ):
        first.when((store / "views.sql").exists)
        lasting = connect(store)
        while None in (first.process.poll(), second.process.poll()):
            for connection in (lasting, connect(store)):
                for query in queries:
                    rows = connection.execute(query).fetchall()
                    assert set(rows) <= {(tokens,)}
                    seen.add(len(rows))
            prune_at_once(store)
        first.succeed()
        second.succeed()

    assert len(seen) > 1
    assert sql("SELECT count(*), sum(new_tokens) FROM evaluations") == [(4, 4 * tokens)]
    assert figures(store) == same_figures(figures(tmp_path / "alone"))


@pytest.mark.slow
def test_two_runs_that_find_other_weights_in_one_folder_keep_both(
    run, sql, checkpoint, tmp_path, prefect_url, warm_workers, monkeypatch
):
    model, corpora = checkpoint("run/latest"), small_shards(tmp_path, 2)

    def overtake():
        shutil.rmtree(model)
        checkpoint("run/latest", seed=1)
        arguments = ["--model", model, *flags("--corpus", corpora), "--store", tmp_path / "store"]
        with Job(*arguments, PREFECT_API_URL=prefect_url) as job:
            job.succeed()

    between_shards(monkeypatch, warm_workers, overtake)
    [slower] = run(model, corpora)

    assert slower.name.startswith("run/latest@")
    assert sql("SELECT count(DISTINCT checkpoint), count(DISTINCT ppl) FROM ppl_by_checkpoint") == [
        (2, 2)
    ]


def test_a_run_leaves_for_last_what_another_is_scoring(run, sql, checkpoint, tmp_path, monkeypatch):
    models = [checkpoint(f"run/checkpoint-{step}", seed=step) for step in (2, 1)]
    corpora = small_shards(tmp_path, 1)
    newest, _ = run(models, corpora, store="other")
    held = Store.create("store").lock(newest.evaluation.scorer)
    held.__enter__()

    def release(message, *_):
        assert "waiting" in message
        assert sql("SELECT step FROM evaluations") == [(1,)]
        held.__exit__(None, None, None)

    monkeypatch.setattr("pplflow.flows.dispatch.log.info", release)
    standings = run(models, corpora)

    assert [standing.evaluation.step for standing in standings] == [2, 1]


def test_prune_spares_the_abandoned_work_that_a_job_has_taken_up(
    run, checkpoint, tmp_path, warm_workers, monkeypatch
):
    model, corpora, store = checkpoint(), small_shards(tmp_path, 4), tmp_path / "store"
    run(model, corpora)
    expected = figures(store)
    for path in [*stored_files(store, "evaluations/*"), *[*stored_files(store)][:2]]:
        path.unlink()  # as if that run had been killed
    shutil.rmtree(store / "copies")
    deleted = []

    between_shards(monkeypatch, warm_workers, lambda: deleted.append(prune_at_once(store)))
    run(model, corpora)

    assert deleted == [0]
    assert figures(store) == same_figures(expected)
    assert verify(store)[1] == []
