"""Jobs are killed, stopped and starved, and the next one ends with an undisturbed run's figures."""

import json
import random
import signal
import subprocess
import time

import pytest
from commands import PPLFLOW
from jobs import (
    Job,
    descendants,
    figures,
    flags,
    is_alive,
    same_figures,
    small_shards,
    stored_files,
    wait_for,
)
from prefect_api import Api
from sample_corpora import documents, write_jsonl

from pplflow.storage.verify import verify

pytestmark = pytest.mark.slow

WORKER = "pplflow.tasks.worker_process"


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def endless(tmp_path):
    """With a stride of 1, the first corpus takes a moment and each of the others a long while."""
    books = [
        write_jsonl(tmp_path / f"book-{seed}.jsonl", documents(3, seed=seed, words=14_000))
        for seed in range(3)
    ]
    return small_shards(tmp_path, 1) + books


def test_twenty_kills_lose_only_the_shards_in_flight(
    run, sql, checkpoint, tmp_path, store, prefect_url
):
    models = [checkpoint(f"run/checkpoint-{step}", seed=step) for step in range(3)]
    corpora = small_shards(tmp_path, 12)
    run(models, corpora, store="undisturbed")
    expected = figures(tmp_path / "undisturbed")
    arguments = [*flags("--model", models), *flags("--corpus", corpora), "--store", store]

    def written(store):
        return stored_files(store, "*/*") | stored_files(store)

    rng, total, kept = random.Random(6), len(written(tmp_path / "undisturbed")), {}
    for number, moment in enumerate(sorted(rng.sample(range(total - 8), 20))):
        # Every fifth job starts a Prefect server of its own, which must go with it.
        with Job(*arguments, **({"PREFECT_API_URL": prefect_url} if number % 5 else {})) as job:
            if len(kept) >= moment:
                time.sleep(rng.uniform(0.2, 2))  # somewhere in its start
            job.when(lambda moment=moment: len(written(store)) >= moment)
            time.sleep(rng.uniform(0, 0.02))
            job.signal(signal.SIGKILL)
        assert job.process.returncode == -signal.SIGKILL
        assert kept.items() <= written(store).items()
        kept = written(store)
        if shown := figures(store):
            committed = {row[0] for row in shown}
            assert shown == same_figures([row for row in expected if row[0] in committed])

    [(unscored,)] = sql(
        "SELECT sum(list_count(nll)) FROM stored.scores WHERE filename[-77:] NOT IN "
        f"{[str(path)[-77:] for path in kept]}",
        tmp_path / "undisturbed",
    )
    [(before,)] = sql("SELECT sum(new_tokens) FROM evaluations")
    run(models, corpora)

    assert kept.items() <= written(store).items()
    assert sql("SELECT count(*), sum(new_tokens) FROM evaluations") == [(3, before + unscored)]
    assert figures(store) == same_figures(expected)
    assert verify(store)[1] == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "sigterm"])
def test_a_stopped_run_abandons_its_shards_and_blames_nobody(
    sql, checkpoint, store, endless, number
):
    arguments = ["--model", checkpoint(), *flags("--corpus", endless), "--stride", 1]
    with Job(*arguments, "--store", store) as job:
        job.when(lambda: stored_files(store))
        errors = job.signal(number)

    assert job.process.returncode == 130
    assert "Traceback" not in errors
    assert "warning" not in errors
    assert len(stored_files(store)) == 1
    assert sql("FROM evaluations") == sql("FROM failures") == []


def test_a_cancel_from_prefect_ends_the_run_and_its_worker(
    sql, checkpoint, store, endless, tmp_path
):
    config = {
        "name": "suite",
        "store": str(store),
        "corpora": [{"path": str(path)} for path in endless],
        "series": [{"checkpoints": str(checkpoint())}],
        "scoring": {"stride": 1},
        "schedule": {"cron": "0 2 29 2 *"},
    }
    (tmp_path / "suite.yaml").write_text(json.dumps(config))
    command = [PPLFLOW, "serve", tmp_path / "suite.yaml", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as serve:
        try:
            api = Api(serve.stdout.readline().split()[-1])
            flow_run = api.start("evaluate/suite")
            wait_for(lambda: stored_files(store))
            [worker] = descendants(serve.pid, WORKER)
            processes = [worker, worker.parent()]
            api.post(f"flow_runs/{flow_run}/set_state", state={"type": "CANCELLING"})
            assert api.final_state(flow_run)["type"] == "CANCELLED"
            wait_for(lambda: not any(map(is_alive, processes)), 25)  # Prefect kills after 30
        finally:
            serve.terminate()
            serve.communicate()

    assert len(stored_files(store)) == 1
    assert sql("FROM evaluations") == sql("FROM failures") == []


def test_two_workers_give_one_workers_figures_though_one_is_killed(
    run, checkpoint, tmp_path, store, prefect_url
):
    models = [checkpoint(f"run/checkpoint-{step}", seed=step) for step in range(2)]
    corpora = small_shards(tmp_path, 12)
    run(models, corpora, store="undisturbed")

    arguments = [*flags("--model", models), *flags("--corpus", corpora), "--store", store]
    with Job(*arguments, *flags("--device", ["cpu"] * 2), PREFECT_API_URL=prefect_url) as job:
        job.when(lambda: len(stored_files(store)) >= 2)
        victim, _ = job.children(WORKER)
        victim.kill()
        errors = job.succeed()

    assert "died (status -9), and was replaced" in errors
    assert figures(store) == same_figures(figures(tmp_path / "undisturbed"))


def test_a_full_disk_is_one_line_and_no_checkpoints_fault(
    run, sql, checkpoint, tmp_path, store, prefect_url
):
    model = checkpoint()
    corpus = write_jsonl(tmp_path / "news.jsonl", documents(40, words=200))
    run(model, corpus, store="undisturbed")
    [scores] = stored_files(tmp_path / "undisturbed")
    room_for_all_else = ["prlimit", f"--fsize={scores.stat().st_size // 2}"]

    arguments = ["--model", model, "--corpus", corpus, "--store", store]
    with Job(*arguments, prefix=room_for_all_else, PREFECT_API_URL=prefect_url) as job:
        errors = job.finish()

    assert job.process.returncode == 1
    assert "Traceback" not in errors
    assert errors.splitlines()[-1].startswith(f"error: cannot write {store}/scores/")
    assert sql("FROM evaluations") == sql("FROM failures") == []
    assert list((store / "staging").iterdir()) == []
    run(model, corpus)
    assert figures(store) == same_figures(figures(tmp_path / "undisturbed"))
