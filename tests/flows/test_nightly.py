import json
import os
import re
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
import synthetic_store
from commands import PPLFLOW, pplflow
from sample_corpora import documents, write_jsonl

from pplflow.config.errors import PplflowError
from pplflow.flows import evaluate
from pplflow.flows.nightly import nightly

SERIES = [{"checkpoints": "run/checkpoint-*"}]


@pytest.fixture
def configure(tmp_path, run):
    """Write the config. Flows then run from another folder."""
    write_jsonl(tmp_path / "news.jsonl", documents(4))
    (tmp_path / "elsewhere").mkdir()
    os.chdir(tmp_path / "elsewhere")

    def configure(**settings):
        corpora = [{"path": "news.jsonl"}]
        defaults = {"name": "suite", "store": "store", "corpora": corpora, "series": SERIES}
        (tmp_path / "nightly.yaml").write_text(json.dumps(defaults | settings))
        return str(tmp_path / "nightly.yaml")

    return configure


@pytest.fixture
def night(configure):
    return lambda **settings: nightly(configure(**settings), return_state=True)


@pytest.fixture
def trained(checkpoint):
    def trained(step, seed=0, run="run"):
        folder = checkpoint(f"{run}/checkpoint-{step}", seed=seed)
        log = [{"step": past, "loss": 1 / past} for past in range(1, step + 1)]
        state = {"global_step": step, "log_history": log}
        (folder / "trainer_state.json").write_text(json.dumps(state))
        return folder

    return trained


@pytest.fixture
def history(tmp_path):
    """Commit a series' past from its Spanish losses. Its next checkpoint is still being written."""

    def history(spanish):
        texts = synthetic_store.documents("en", 30) + synthetic_store.documents("es", 30)
        corpus, rng = synthetic_store.Corpus("news", texts), np.random.default_rng(0)
        store = synthetic_store.SyntheticStore(tmp_path / "store")
        for step, loss in enumerate(spanish, 1):
            losses = np.repeat([3.0, loss], 30) - 0.01 * step + rng.normal(0, 0.002, 60)
            store.add(step, {corpus: losses * corpus.tokens})
        (tmp_path / "run/checkpoint-99").mkdir(parents=True)
        return [{"name": "run", **SERIES[0]}]

    return history


def age(folder, hours):
    for path in [folder, *folder.iterdir()]:
        os.utime(path, (time.time() - hours * 3600,) * 2)


def headline(report):
    return re.search(r"(?s)<h1>.*?</p>", report.read_text())[0]


def verdict_table(state):
    from prefect import get_client
    from prefect.client.schemas.filters import FlowRunFilter

    own = FlowRunFilter(id={"any_": [state.state_details.flow_run_id]})
    with get_client(sync_client=True) as client:
        artifacts = client.read_artifacts(flow_run_filter=own)
    [artifact] = [each for each in artifacts if each.description.startswith("Verdict")]
    return artifact.description, [tuple(row.values()) for row in json.loads(artifact.data)]


def test_a_young_series_is_neither_an_alarm_nor_called_healthy(night, trained, sql):
    trained(1)
    trained(2)

    state = night()

    assert (state.is_completed(), state.name) == (True, "Unjudged")
    assert "2 scored" in state.message
    assert sql("SELECT step FROM evaluations ORDER BY committed_at") == [(2,), (1,)]
    assert sql("SELECT step, name, value FROM training_log ORDER BY step") == [
        (1, "loss", 1),
        (2, "loss", 0.5),
    ]
    assert sql("SELECT DISTINCT verdict FROM verdicts") == [("unjudged",)]


def test_a_half_written_checkpoint_waits_and_history_outlives_rotation(night, trained, sql):
    oldest = trained(1)
    (trained(2) / "trainer_state.json").unlink()

    first = night()
    assert first.is_completed()
    assert ("pending", "run/checkpoint-2: it is still being written") in verdict_table(first)[1]
    assert sql("SELECT step FROM evaluations") == [(1,)]
    assert sql("FROM failures") == []

    trained(2)
    shutil.rmtree(oldest)
    assert night().is_completed()
    assert sql("SELECT step FROM ppl_by_checkpoint ORDER BY step") == [(1,), (2,)]


def test_a_broken_checkpoint_fails_the_night_after_the_others_are_scored(night, trained, sql):
    trained(1)
    (trained(2) / "model.safetensors").write_bytes(b"junk")

    state = night()

    assert state.is_failed()
    assert state.message.startswith("Failed: run/checkpoint-2: ")
    assert state.message.count("Failed: ") == 1
    assert sql("SELECT step FROM evaluations") == [(1,)]
    assert sql("SELECT checkpoint FROM failures") == [("run/checkpoint-2",)]

    trained(2)
    assert night().is_completed()
    assert sql("FROM failures") == []


def test_a_scored_folder_whose_weights_were_cleared_away_is_not_broken(night, trained, sql):
    oldest = trained(1)
    trained(2)
    night()
    (oldest / "model.safetensors").unlink()
    age(oldest, hours=2)

    assert "0 pending, 0 failed" in night().message
    assert sql("SELECT step FROM ppl_by_checkpoint ORDER BY step") == [(1,), (2,)]


def test_an_empty_glob_fails_the_night_but_not_the_other_series(night, trained, sql):
    trained(1)

    state = night(series=[{"checkpoints": "typo/checkpoint-*"}, *SERIES])

    assert state.is_failed()
    assert "typo/checkpoint-*" in state.message
    assert sql("SELECT checkpoint FROM evaluations") == [("run/checkpoint-1",)]


def test_a_series_that_fell_silent_fails_the_night(night, trained):
    age(trained(1), hours=40)

    assert night(series=[{**SERIES[0], "max_age_hours": 48}]).is_completed()
    state = night(series=[{**SERIES[0], "max_age_hours": 36}])

    assert state.is_failed()
    assert state.message.startswith("Stale: run: ")
    assert "40.0 hours" in state.message


def test_a_config_that_an_edit_broke_fails_the_night_by_name(night):
    state = night(scoring={"windw": 8})

    assert state.is_failed()
    assert "unknown key 'scoring.windw'" in state.message
    assert verdict_table(state)[0] == "Verdict: failed"


@pytest.mark.parametrize(
    ("spanish", "name", "outcome", "verdict"),
    [
        ([3] * 14, "Completed", "ok", "ok"),
        ([3] * 13 + [3.5], "Failed", "regressed", "regressed"),
        ([3] * 13 + [np.nan], "Failed", "regressed", "broken"),
    ],
)
def test_the_verdict_decides_the_state(night, history, sql, spanish, name, outcome, verdict):
    state = night(series=history(spanish))

    assert state.name == name
    title, rows = verdict_table(state)
    assert (title, rows[0][0]) == (f"Verdict: {outcome}", outcome)
    assert ("last good: step 13" in state.message) == (outcome == "regressed")
    assert sql("SELECT language, verdict FROM verdicts WHERE step = 14 ORDER BY ALL") == [
        ("en", "ok"),
        ("es", verdict),
    ]


def test_the_report_of_a_night_that_could_score_nothing_leads_with_that(night, history, tmp_path):
    series = history([3] * 14)
    assert night(series=series).name == "Completed"
    assert "No regression" in headline(tmp_path / "suite.html")
    (tmp_path / "news.jsonl").unlink()

    assert night(series=series, report="pages/morning.html").is_failed()

    assert "news.jsonl" in headline(tmp_path / "pages/morning.html")


def test_a_report_that_cannot_be_written_fails_the_night(night, history):
    state = night(series=history([3] * 14), report="elsewhere")

    assert state.is_failed()
    assert "elsewhere is not a file" in state.message


def test_the_first_night_may_find_nothing_ready(night, tmp_path):
    (tmp_path / "run/checkpoint-1").mkdir(parents=True)

    assert night().name == "Unjudged"
    assert "run/checkpoint-1" in (tmp_path / "suite.html").read_text()


def test_a_regression_is_told_even_when_nothing_can_be_scored(night, history, tmp_path):
    series = history([3] * 13 + [3.5])
    (tmp_path / "news.jsonl").unlink()

    state = night(series=series)

    assert [status for status, _ in verdict_table(state)[1]][:2] == ["regressed", "failed"]


def test_models_outside_the_run_leave_a_healthy_night_green(
    night, configure, history, checkpoint, tmp_path
):
    series = [*history([3] * 14), {"checkpoints": str(checkpoint("reference"))}]
    broken = tmp_path / "other/checkpoint-1"
    shutil.copytree(tmp_path / "reference", broken)
    (broken / "model.safetensors").write_bytes(b"junk")
    (broken / "trainer_state.json").write_text("{}")
    with pytest.raises(PplflowError, match="other/checkpoint-1"):
        evaluate(configure(series=series), model="other/checkpoint-1")

    assert night(series=series).name == "Completed"


def test_asking_for_a_half_written_model_is_no_success(configure, trained):
    trained(1)
    (trained(2) / "trainer_state.json").unlink()

    with pytest.raises(PplflowError, match="still being written"):
        evaluate(configure(), model="run/checkpoint-2")


def test_a_dry_run_lists_the_work_and_writes_nothing(configure, trained, tmp_path):
    trained(1)
    (trained(2) / "trainer_state.json").unlink()

    listing = pplflow("run", configure(), "--dry-run").stdout.splitlines()

    assert [" ".join(line.split()) for line in listing[2:]] == [
        "run run/checkpoint-2 2 pending: it is still being written",
        "run run/checkpoint-1 1 to score",
    ]
    assert not (tmp_path / "store").exists()


def test_files_that_cannot_be_read_hold_up_no_other_checkpoint(configure, checkpoint, tmp_path):
    checkpoint("run/step-1")
    (checkpoint("run/step-2") / "model.safetensors").chmod(0)
    (tmp_path / "run/lost+found").mkdir(mode=0)
    # Root reads anyway, unless it gives up that right.
    user = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (os.geteuid() == 0)
    config = configure(series=[{"checkpoints": "run/*"}])

    listing = subprocess.check_output([*user, PPLFLOW, "run", config, "--dry-run"], text=True)

    assert listing.count("to score") == 2


QUIET_NIGHT = """
import json, sys
seen = []
sys.addaudithook(lambda event, arguments: event in ("open", "subprocess.Popen") and
    seen.append(str(arguments[:2])))
from pplflow.flows.nightly import nightly
from pplflow.flows.temporary_server import talking_to
with talking_to(sys.argv[2]):
    message = nightly(sys.argv[1], return_state=True).message
print(json.dumps([message, seen, sorted(sys.modules)]))
"""


def test_a_quiet_night_imports_no_torch_and_opens_no_weights(
    night, configure, trained, checkpoint, prefect_url
):
    trained(1)
    age(checkpoint("bare/step-1"), hours=2)  # in its first hour, headers tell if it is whole
    series = [*SERIES, {"checkpoints": "bare/step-*"}]
    assert "2 scored" in night(series=series).message

    command = [sys.executable, "-c", QUIET_NIGHT, configure(series=series), prefect_url]
    message, seen, modules = json.loads(subprocess.check_output(command))

    assert "0 scored, 0 pending, 0 failed" in message
    assert any("nightly.yaml" in each for each in seen)
    assert [each for each in seen if "model.safetensors" in each or "worker_process" in each] == []
    assert {"torch", "transformers"}.isdisjoint(modules)
