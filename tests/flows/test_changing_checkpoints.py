"""A training run deletes and overwrites checkpoints while they are being scored."""

import json
import os
import shutil

import pytest
from jobs import before_calls, between_shards, figures, same_figures, small_shards
from sample_corpora import documents, write_jsonl
from tiny_models import tiny_model, tiny_tokenizer

from pplflow.tasks.survey import CheckpointsFailedError


@pytest.fixture
def corpora(tmp_path):
    return small_shards(tmp_path, 3)


def before_call(monkeypatch, workers, name, action):
    pending = [action]
    before_calls(monkeypatch, workers, name, lambda *_: pending and pending.pop()())


def test_a_checkpoint_deleted_once_it_is_loaded_is_finished(
    run, checkpoint, corpora, tmp_path, warm_workers, monkeypatch
):
    model = checkpoint("run/checkpoint-1")
    run(model, corpora, store="undisturbed")
    between_shards(monkeypatch, warm_workers, lambda: shutil.rmtree(model))

    run(model, corpora)

    assert figures(tmp_path / "store") == same_figures(figures(tmp_path / "undisturbed"))


def test_a_checkpoint_deleted_before_it_is_loaded_has_not_failed(
    run, sql, checkpoint, corpora, warm_workers, monkeypatch
):
    models = [checkpoint(f"run/checkpoint-{step}", seed=step) for step in (2, 1)]
    before_call(monkeypatch, warm_workers, "tokenize_shards", lambda: shutil.rmtree(models[0]))

    gone, other = run(models, corpora)

    assert (bool(gone.waiting), other.is_new) == (True, True)
    assert sql("FROM failures") == []


def test_weights_overwritten_in_place_are_never_mixed(
    run, sql, checkpoint, corpora, tmp_path, warm_workers, monkeypatch
):
    model = checkpoint("run/checkpoint-1")
    between_shards(monkeypatch, warm_workers, lambda: checkpoint(model, seed=1))

    [standing] = run(model, corpora)

    assert standing.waiting
    assert sql("FROM evaluations") == sql("FROM failures") == []
    # What was stored before the change is the first weights' alone.
    run(checkpoint(model, seed=0), corpora)
    run(model, corpora, store="undisturbed")
    assert figures(tmp_path / "store") == same_figures(figures(tmp_path / "undisturbed"))


def test_a_model_named_on_its_own_that_changes_is_an_error_but_no_failure(
    run, sql, checkpoint, corpora, warm_workers, monkeypatch
):
    between_shards(monkeypatch, warm_workers, lambda: checkpoint(seed=1))

    with pytest.raises(CheckpointsFailedError, match="changed while"):
        run(checkpoint(), corpora)

    assert sql("FROM evaluations") == sql("FROM failures") == []


@pytest.mark.slow
def test_weights_cut_short_in_the_middle_of_a_shard_are_pending(
    run, sql, checkpoint, tmp_path, monkeypatch
):
    model = checkpoint("run/checkpoint-1")
    corpus = write_jsonl(tmp_path / "book.jsonl", documents(1, words=1500))
    monkeypatch.setattr(
        "pplflow.flows.progress.Meter.advance",
        lambda *_: os.truncate(model / "model.safetensors", 0),
    )

    [standing] = run(model, corpus, stride=1)

    assert standing.waiting
    assert sql("FROM evaluations") == sql("FROM failures") == sql("FROM stored.scores") == []


def test_weight_files_from_two_saves_are_not_committed(
    run, sql, checkpoint, corpora, tmp_path, warm_workers, monkeypatch
):
    model = checkpoint("run/checkpoint-1")
    (model / "model.safetensors").unlink()
    tiny_model(seed=0).save_pretrained(model, max_shard_size="100KB")
    tiny_model(seed=1).save_pretrained(tmp_path / "next", max_shard_size="100KB")
    first, *others = sorted((tmp_path / "next").glob("*.safetensors"))
    first.replace(model / first.name)

    def finish_the_save():
        for file in others:
            file.replace(model / file.name)

    between_shards(monkeypatch, warm_workers, finish_the_save)
    [standing] = run(model, corpora)

    assert standing.waiting
    assert sql("FROM evaluations") == []


def shorten_the_context(model):
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 16}))


def change_the_start_token(model):
    tiny_tokenizer(bos="<|turn|>").save_pretrained(model)


@pytest.mark.parametrize(
    ("call", "change"),
    [("describe_model", shorten_the_context), ("describe_tokenizer", change_the_start_token)],
)
def test_nothing_read_during_a_change_is_remembered(
    run, checkpoint, corpora, tmp_path, warm_workers, monkeypatch, call, change
):
    model = checkpoint("run/checkpoint-1")
    before_call(monkeypatch, warm_workers, call, lambda: change(model))
    [standing] = run(model, corpora)
    assert standing.waiting

    run(checkpoint(model), corpora)

    run(checkpoint("copy/run/checkpoint-1"), corpora, store="undisturbed")
    assert figures(tmp_path / "store") == same_figures(figures(tmp_path / "undisturbed"))


def write_state(folder, step):
    (folder / "trainer_state.json").write_text(json.dumps({"global_step": step}))


def test_weights_saved_while_a_folder_awaits_its_turn_get_their_own_step(
    run, sql, checkpoint, corpora, warm_workers, monkeypatch
):
    first, latest = checkpoint("run/checkpoint-9", seed=2), checkpoint("other/latest")
    write_state(latest, 1)
    before_call(
        monkeypatch, warm_workers, "describe_model", lambda: write_state(checkpoint(latest, 1), 2)
    )

    run([first, latest], corpora)

    assert sql("SELECT step FROM evaluations WHERE series = 'other'") == [(2,)]


def test_new_weights_are_not_committed_under_the_last_saves_step(
    run, sql, checkpoint, corpora, warm_workers, monkeypatch
):
    latest = checkpoint("run/latest")
    write_state(latest, 1)
    between_shards(monkeypatch, warm_workers, lambda: write_state(latest, 2))

    [standing] = run(latest, corpora)

    assert standing.waiting
    run(latest, corpora)
    assert sql("SELECT checkpoint, step FROM evaluations") == [("run/latest", 2)]
