"""What the report says, read from its HTML. test_report_in_browser.py looks at the drawn page."""

import html
import re

import numpy as np
import pytest
from commands import pplflow
from synthetic_store import START, Corpus, SyntheticStore, documents

from pplflow.analysis.check import check_store
from pplflow.analysis.report import write_report
from pplflow.config.errors import InputError, PplflowError

NEWS = Corpus("news", documents("en", 12) + documents("es", 12))
SPANISH = slice(12, 24)


def losses(step):
    return 2 + 1 / step + np.random.default_rng(step).normal(0, 0.02, (24, 20))


@pytest.fixture
def store(tmp_path):
    """Ten healthy checkpoints."""
    store = SyntheticStore(tmp_path / "store")
    for step in range(1, 11):
        store.add(step, {NEWS: losses(step)})
    return store


def words(file):
    page = re.sub(r"<(script|style).*?</\1>", "", file.read_text("utf-8"), flags=re.DOTALL)
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page)).split())


@pytest.fixture
def report(tmp_path):
    def report(**options):
        write_report(str(tmp_path / "store"), tmp_path / "report.html", **options)
        return words(tmp_path / "report.html")

    return report


def test_a_healthy_run_is_called_well_although_a_reference_model_has_no_history(store, report):
    store.add(None, {NEWS: losses(1)}, series="gpt2", checkpoint="gpt2")
    text = report()
    assert text.startswith("All is well")
    assert "scored 11 pending 0 failed 0" in text
    assert "with no alarm" in text


def test_the_worst_series_gives_the_verdict(store, report):
    store.add(1, {NEWS: losses(1)}, series="young")
    store.add(2, {NEWS: losses(2) + 1}, series="young")
    text = report()
    assert text.startswith("Regression")
    assert "young on suite" in text


def test_green_is_not_shown_when_the_newest_checkpoint_failed(store, report):
    store.fail(11, "a tensor is missing")
    text = report(pending=[(f"run/checkpoint-{step}", "being written") for step in range(12, 17)])
    assert text.startswith("Scoring failed")
    assert "scored 10 pending 5 failed 1" in text
    assert "a tensor is missing" in text
    assert "run/checkpoint-16 being written" in text


def test_a_failure_that_a_rollback_abandoned_is_not_counted(store, report):
    store.fail(11, "a tensor is missing")
    store.add(10, {NEWS: losses(10)}, checkpoint="run/again")
    assert "scored 10 pending 0 failed 0" in report()


def test_no_passage_is_called_quiet_in_a_run_that_was_never_well(tmp_path, report):
    store = SyntheticStore(tmp_path / "store")
    for step in (1, 2):
        store.add(step, {NEWS: losses(step) * np.nan})
    text = report()
    assert text.startswith("Broken checkpoint")
    assert "no alarm" not in text


def test_documents_are_not_called_worse_across_a_new_protocol(store, report):
    store.add(11, {NEWS: losses(11) + 1}, window=64)
    assert "got worse" not in report()


def test_a_suite_with_no_slice_to_judge_still_has_a_report(tmp_path, report):
    store, quiz = SyntheticStore(tmp_path / "store"), Corpus("quiz", documents("en", 12), "choice")
    for step in (1, 2):
        store.add(step, {quiz: [None] * 12})
    text = report()
    assert text.startswith("No verdict yet")
    assert "scored 2 pending 0 failed 0" in text


def test_a_series_with_nothing_but_a_failure_is_reported(tmp_path, report):
    SyntheticStore(tmp_path / "store").fail(1, "a tensor is missing")
    assert report().startswith("Scoring failed")


def test_only_the_checks_that_are_given_are_reported(store, report):
    store.fail(11, "a tensor is missing", suite="other")
    text = report(checks=check_store(store.location, suite="suite"))
    assert text.startswith("All is well")
    assert "failed 0" in text


def test_an_empty_store_says_what_to_do(tmp_path, report):
    SyntheticStore(tmp_path / "store")
    text = report(pending=[("run/checkpoint-1", "it is still being written")])
    assert text.startswith("Nothing scored yet")
    assert "scored 0 pending 1 failed 0" in text


@pytest.mark.parametrize("loss", [np.nan, np.inf])
def test_a_loss_that_is_not_finite_is_broken_and_its_token_is_marked(store, report, tmp_path, loss):
    broken = losses(11)
    broken[12, 0] = loss
    store.add(11, {NEWS: broken})
    assert report().startswith("Broken checkpoint")
    assert re.search(r'class="lost"[^>]*>es-web-0<', (tmp_path / "report.html").read_text("utf-8"))


def test_without_token_losses_the_incident_is_still_told(store, report):
    worse = losses(11)
    worse[SPANISH] += 0.5
    store.add(11, {NEWS: worse.sum(axis=1)})
    text = report()
    assert "12 of 12 documents got worse" in text
    assert "token losses of run/checkpoint-11 have been pruned" in text


def test_a_fall_in_accuracy_is_an_incident(tmp_path, report):
    store, quiz = SyntheticStore(tmp_path / "store"), Corpus("quiz", documents("en", 100), "choice")
    for step, right in enumerate([80, 81, 40], 1):
        store.add(step, {quiz: np.ones((100, 20))}, correct={quiz: np.arange(100) < right})
    text = report()
    assert text.startswith("Regression")
    assert "acc_norm 40.00% 81.00% -41.0 points" in text


def test_a_reader_of_the_old_report_never_gets_part_of_the_new(store, report, tmp_path):
    (tmp_path / "report.html").write_text("old")
    with (tmp_path / "report.html").open() as reader:
        report()
        assert reader.read() == "old"
    assert {path.name for path in tmp_path.iterdir()} == {"store", "report.html"}


def test_a_place_that_cannot_take_the_report_is_named(store, tmp_path):
    with pytest.raises(InputError, match="is not a file"):
        write_report(store.location, tmp_path)
    with pytest.raises(PplflowError, match="cannot write the report"):
        write_report(store.location, tmp_path / "store/store.json/report.html")


def test_with_a_config_the_command_lists_what_is_pending_and_applies_its_limits(store, tmp_path):
    store.fail(3, "scored since", written_at=START)
    store.add(1, {NEWS: losses(1) * np.nan}, series="tried once")
    for step in (10, 11):
        (tmp_path / f"run/checkpoint-{step}").mkdir(parents=True)
    (tmp_path / "pplflow.yaml").write_text(
        "name: suite\nstore: store\ncorpora: [{path: news.jsonl}]\n"
        "series: [{name: run, checkpoints: run/checkpoint-*, max_age_hours: 24}]"
    )
    done = pplflow("report", "--config", "pplflow.yaml", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "pplflow-report.html\n"), done.stderr
    text = words(tmp_path / "pplflow-report.html")
    assert text.startswith("No new checkpoint")
    assert "scored 10 pending 1 failed 0" in text
    assert "run/checkpoint-11 it is still being written" in text
