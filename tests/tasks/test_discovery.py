import json
import os
import random
import shutil
import time

import pytest

from pplflow.config.errors import InputError
from pplflow.config.suite import Config
from pplflow.tasks.discovery import discover, reason_to_wait, training_log, without_empty_globs

SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
HEADER = json.dumps({"w": {"dtype": "F32", "shape": [4], "data_offsets": [0, 16]}}).encode()
WEIGHTS = len(HEADER).to_bytes(8, "little") + HEADER + bytes(16)


def trainer_files(step):
    """A sharded checkpoint's files, in the order in which Trainer writes them."""
    index = {"weight_map": {f"w{number}": shard for number, shard in enumerate(SHARDS)}}
    return {
        "config.json": b"{}",
        **dict.fromkeys(SHARDS, WEIGHTS),
        "model.safetensors.index.json": json.dumps(index).encode(),
        "tokenizer.json": b"{}",
        "training_args.bin": b"arguments",
        "optimizer.pt": b"moments",
        "trainer_state.json": json.dumps({"global_step": step}).encode(),
    }


def save(folder, step=None, without=()):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in trainer_files(step).items():
        if name not in without and (step is not None or not name.startswith("train")):
            (folder / name).write_bytes(content)
    return folder


def suite(*patterns, **settings):
    series = [{"checkpoints": str(pattern), **settings} for pattern in patterns]
    return Config.model_validate({"corpora": [{"path": "a.jsonl"}], "series": series})


def waits(folder, **settings):
    found = discover(suite(folder.parent / "*", **settings))
    return reason_to_wait(next(c for c in found if c.location == str(folder)))


@pytest.mark.parametrize(
    "name",
    ["checkpoint-120", "global_step120", "iter_0000120", "epoch=3-step=120", "120", "step120-hf"],
)
def test_the_step_is_read_from_the_folders_name(tmp_path, name):
    save(tmp_path / "run" / name)

    [found] = discover(suite(tmp_path / "run/*"))

    assert (found.series, found.name, found.step) == ("run", f"run/{name}", 120)


def test_a_number_in_a_models_name_is_no_step(tmp_path):
    save(tmp_path / "llama-3")
    save(tmp_path / "gpt2")

    assert [(c.series, c.step) for c in discover(suite(tmp_path / "*"))] == [
        ("gpt2", None),
        ("llama-3", None),
    ]


def test_trainers_state_wins_over_the_name(tmp_path):
    save(tmp_path / "run/checkpoint-1", step=500)
    save(tmp_path / "run/latest", step=700)

    assert [c.step for c in discover(suite(tmp_path / "run/*"))] == [700, 500]


def test_each_series_newest_goes_before_any_backlog(tmp_path):
    for folder in ("old/step-900", "old/step-1000", "old/step-80", "young/step-5", "young/step-10"):
        save(tmp_path / folder)

    found = discover(suite(tmp_path / "old/*", tmp_path / "young/*"))

    assert [candidate.step for candidate in found] == [1000, 10, 900, 5, 80]


def test_links_logs_and_files_beside_checkpoints_are_not_checkpoints(tmp_path):
    (tmp_path / "latest").symlink_to(save(tmp_path / "checkpoint-1"))
    (tmp_path / "logs").mkdir()
    (tmp_path / "checkpoint-2").write_text("a file")

    assert [c.step for c in discover(suite(tmp_path / "*"))] == [1]


def test_a_folder_waits_at_every_moment_of_its_writing(tmp_path):
    save(tmp_path / "checkpoint-1", step=1)
    folder = tmp_path / "checkpoint-2"
    folder.mkdir()

    for name, content in trainer_files(2).items():
        assert waits(folder), name
        (folder / name).write_bytes(content[:-1])
        assert waits(folder), name
        (folder / name).write_bytes(content)

    assert waits(folder) is None


@pytest.mark.parametrize("seed", range(12))
def test_a_folder_waits_once_rotation_has_taken_a_needed_file(tmp_path, seed):
    folder = save(tmp_path / "checkpoint-1", step=1)
    save(tmp_path / "checkpoint-2", step=2)
    [_, candidate] = discover(suite(tmp_path / "*"))
    names = list(trainer_files(1))
    random.Random(seed).shuffle(names)

    for gone, name in enumerate(names, 1):
        (folder / name).unlink()
        is_whole = set(names[:gone]) <= {"optimizer.pt", "training_args.bin"}
        assert (reason_to_wait(candidate) is None) == is_whole, names[:gone]
    shutil.rmtree(folder)

    assert reason_to_wait(candidate) == "it is being deleted"


def test_without_trainer_a_folder_is_ready_when_its_files_are(tmp_path):
    save(tmp_path / "step-1")
    folder = save(tmp_path / "step-2", without=["tokenizer.json"])
    assert waits(folder)
    assert waits(folder, tokenizer="elsewhere") is None

    assert waits(save(folder)) is None


def test_a_run_that_saves_no_tokenizer_does_not_wait_for_one(tmp_path):
    save(tmp_path / "checkpoint-1", step=1, without=["tokenizer.json"])

    assert waits(save(tmp_path / "checkpoint-2", step=2, without=["tokenizer.json"])) is None


@pytest.mark.parametrize("damaged", [SHARDS[0], "model.safetensors.index.json"])
def test_a_finished_folder_with_damaged_weights_is_not_excused(tmp_path, damaged):
    folder = save(tmp_path / "checkpoint-1", step=1)
    (folder / damaged).write_bytes(b"junk")

    assert waits(folder) is None


def test_an_abandoned_folder_does_not_wait_for_ever(tmp_path):
    folder = save(tmp_path / "checkpoint-1", without=SHARDS)
    for path in [folder, *folder.iterdir()]:
        os.utime(path, (time.time() - 7200,) * 2)

    assert waits(folder) is None


def test_a_dangling_link_is_no_reason_to_wait(tmp_path):
    folder = save(tmp_path / "checkpoint-1", step=1)
    (folder / "wandb").symlink_to(tmp_path / "gone")

    assert waits(folder) is None


def test_a_glob_that_matches_nothing_is_an_error_that_can_be_set_aside(tmp_path):
    save(tmp_path / "run/checkpoint-1")
    config = suite(tmp_path / "typo/checkpoint-*", tmp_path / "run/checkpoint-*")
    with pytest.raises(InputError, match=r"matches .*typo/checkpoint-\*") as caught:
        discover(config)

    rest, errors = without_empty_globs(config)

    assert errors == [str(caught.value)]
    assert [candidate.name for candidate in discover(rest)] == ["run/checkpoint-1"]


def test_two_runs_never_share_a_derived_series(tmp_path):
    save(tmp_path / "a/output/checkpoint-1")
    save(tmp_path / "b/output/checkpoint-2")

    with pytest.raises(InputError, match="give each its own name"):
        discover(suite(tmp_path / "*/output/checkpoint-*"))


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        ([{"step": 5, "loss": 2.5, "note": "text"}, {"loss": 1}, 7], [(5, "loss", 2.5)]),
        (7, []),
        (None, []),
    ],
)
def test_the_training_log_keeps_the_numbers_that_have_a_step(tmp_path, history, expected):
    folder = save(tmp_path / "checkpoint-5")
    (folder / "trainer_state.json").write_text(json.dumps({"log_history": history}))

    assert training_log(*discover(suite(folder))) == expected
