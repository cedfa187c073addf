import os
import random
import shutil
import subprocess

import numpy as np
import pytest
from commands import PPLFLOW, pplflow
from jobs import figures, flip_a_byte, same_figures, small_shards, stored_files
from synthetic_store import Corpus, SyntheticStore, documents

from pplflow.config.errors import InputError
from pplflow.storage.verify import verify


@pytest.fixture
def store(tmp_path):
    """A store whose checkpoints are long gone."""
    news, synthetic = Corpus("news", documents("en", 5)), SyntheticStore(tmp_path / "st[o]re")
    for step in (1, 2):
        synthetic.add(step, {news: [np.full(count, step) for count in news.tokens]})
    return tmp_path / "st[o]re"


def contents(store):
    return {path: path.read_bytes() for path in store.rglob("*") if path.is_file()}


def test_a_sound_store_is_left_as_it_is(store):
    before = contents(store)

    result = pplflow("store", "verify", "--store", store)

    assert (result.returncode, contents(store)) == (0, before)


def test_any_flipped_byte_is_found_and_the_file_kept_aside(store):
    rng = random.Random(0)
    for path in sorted(store.rglob("*.parquet")):
        sound = path.read_bytes()
        flip_a_byte(path, rng.randrange(len(sound)))
        flipped, name = path.read_bytes(), str(path.relative_to(store))

        [fault] = verify(store)[1]

        assert (fault.path, fault.problem) == (name, "damaged")
        assert [kept.read_bytes() for kept in store.glob(f"damaged/{name}.*")] == [flipped]
        assert not path.exists() or path.read_bytes() == sound
        path.write_bytes(sound)


def test_any_missing_file_is_found(store):
    for path in [*store.rglob("*.parquet"), store / "store.json"]:
        sound = path.read_bytes()
        path.unlink()

        [fault] = verify(store)[1]

        assert (fault.path, fault.problem) == (str(path.relative_to(store)), "missing")
        path.write_bytes(sound)


def test_a_damaged_score_file_costs_only_its_own_losses(store, sql):
    sums = sql("FROM documents ORDER BY ALL", store)
    flip_a_byte(min(stored_files(store)))

    result = pplflow("store", "verify", "--store", store)

    [(whole,)] = sql("SELECT DISTINCT step FROM tokens", store)
    assert result.returncode == 1
    assert f"run/checkpoint-{3 - whole}" in result.stdout
    assert sql("FROM documents ORDER BY ALL", store) == sums


@pytest.mark.parametrize("harm", [flip_a_byte, lambda path: path.unlink()], ids=["flip", "delete"])
def test_a_lost_summary_is_restored_without_its_checkpoint(store, harm):
    before = figures(store)
    harm(min(stored_files(store, "evaluations/*")))

    assert [fault.outcome for fault in verify(store)[1]] == ["restored"]
    assert figures(store) == before


def test_a_folder_that_is_no_store_is_refused(tmp_path):
    with pytest.raises(InputError, match="no store"):
        verify(tmp_path)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "pattern", ["texts/*", "labels/*", "tokens/*", "vocabularies/*", "scores/*/*", "sums/*"]
)
def test_the_next_run_recomputes_only_what_was_set_aside(
    run, sql, checkpoint, tmp_path, prefect_url, monkeypatch, pattern
):
    from pplflow.config.loading import Flags, load_config
    from pplflow.flows.launch import launch

    model, corpora, store = checkpoint(), small_shards(tmp_path, 2), tmp_path / "store"
    run(model, corpora)
    expected, victim = figures(store), min(stored_files(store, pattern))
    flip_a_byte(victim)
    verify(store)
    others = stored_files(store, "*/*") | stored_files(store)

    monkeypatch.setenv("PREFECT_API_URL", prefect_url)
    launch(load_config(None, Flags([str(model)], [*map(str, corpora)], store="store")))

    now = stored_files(store, "*/*") | stored_files(store)
    assert now == others | {victim: now[victim]}
    assert figures(store) == same_figures(expected)
    assert verify(store)[1] == []


def test_a_moved_or_copied_store_answers_from_its_own_files(run, checkpoint, tmp_path):
    model, corpora = checkpoint(), small_shards(tmp_path, 1)
    run(model, corpora)
    expected = figures(tmp_path / "store")
    shutil.copytree(tmp_path / "store", tmp_path / "copy")
    (tmp_path / "store").rename(tmp_path / "it's moved")
    run(checkpoint("other", seed=1), corpora)  # other figures at the old path

    for store in ("copy", "it's moved"):
        assert figures(tmp_path / store) == expected
        assert verify(store)[1] == []
        assert not run(model, corpora, store=store)[0].is_new


@pytest.mark.slow
def test_a_read_only_store_answers_and_is_verified(run, checkpoint, tmp_path):
    model, [corpus], store = checkpoint(), small_shards(tmp_path, 1), tmp_path / "store"
    run(model, corpus)
    shutil.rmtree(store / "copies")
    for path in [store, *store.rglob("*")]:
        path.chmod(path.stat().st_mode & ~0o222)
    # Root writes anyway, unless it gives up that right.
    user = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []

    def command(*arguments):
        line = [*user, PPLFLOW, *arguments, "--store", store]
        return subprocess.run(line, capture_output=True, text=True)

    assert "doc-0-5" in command("sql", "SELECT DISTINCT doc_id FROM tokens").stdout
    assert command("store", "verify").returncode == 0
    assert command("run", "--model", model, "--corpus", corpus).returncode == 0
    refused = command("store", "prune")
    assert (refused.returncode, len(refused.stderr.splitlines())) == (1, 1)


def test_sums_made_again_fit_their_summary_whatever_the_order_of_the_corpora(
    run, checkpoint, tmp_path
):
    model, corpora, store = checkpoint(), small_shards(tmp_path, 2), tmp_path / "store"
    run(model, corpora)
    expected = figures(store)
    min(stored_files(store, "sums/*")).unlink()

    run(model, corpora[::-1])

    assert figures(store) == same_figures(expected)


def test_a_summary_lost_with_its_twin_is_reported(store):
    summary = min(stored_files(store, "evaluations/*"))
    twin = f"copies/evaluations/{summary.name}.copy"
    summary.unlink()
    flip_a_byte(store / twin)

    assert [(fault.path, fault.outcome) for fault in verify(store)[1]] == [(twin, "set aside")]
    assert pplflow("store", "prune", "--store", store).returncode == 0
