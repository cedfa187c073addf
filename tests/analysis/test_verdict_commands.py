import json

import numpy as np
import pytest
from commands import pplflow
from synthetic_store import Corpus, SyntheticStore, documents
from typer.testing import CliRunner

from pplflow.analysis import check_store, compare_checkpoints
from pplflow.cli.main import app
from pplflow.config.check import CheckConfig
from pplflow.config.errors import InputError, PplflowError

UNRULY = "[red]\x1b[2J"
NEWS = Corpus("news", documents("en", 20) + documents(UNRULY, 20))
LAST_TWO = ("run/checkpoint-11", "run/checkpoint-12")


@pytest.fixture
def store(tmp_path):
    """The second language jumps at the last of twelve checkpoints."""
    store, rng = SyntheticStore(tmp_path / "store"), np.random.default_rng(0)
    for step in range(1, 13):
        losses = rng.normal(3, 0.1, (40, 20))
        losses[20:] += 0.5 * (step == 12)
        store.add(step, {NEWS: losses})
    return store


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def test_check_exits_3_names_the_incident_and_writes_nothing(store, tmp_path):
    files = sorted(tmp_path.rglob("*"))
    done = pplflow("check", "--store", store.location)
    assert (done.returncode, done.stderr) == (3, "")
    assert "new: [red]\\x1b[2J/web in news: perplexity +6" in done.stdout
    assert "last good: step 11" in done.stdout
    assert "\x1b" not in done.stdout
    assert sorted(tmp_path.rglob("*")) == files


def test_replay_shows_every_checkpoint(store):
    (found,) = json.loads(invoke("check", "--store", store.location, "--replay", "--json").stdout)
    assert [row["regressed"] for row in found["replay"]] == [0] * 11 + [1]
    assert (found["exit_status"], found["slices"][0]["last_good_step"]) == (3, 11)
    assert "run/checkpoint-7 " in invoke("check", "--store", store.location, "--replay").stdout


def test_a_config_gives_the_store_suite_series_and_limits_and_flags_win(store, tmp_path):
    store.fail(1, "not in the config", series="other")
    store.fail(13, "not in the suite", suite="other")
    config = tmp_path / "suite.yaml"
    config.write_text(
        "{name: suite, store: store, corpora: [{path: news.jsonl}], check: {tolerance: 99},\n"
        " series: [{name: run, checkpoints: gone/*, max_age_hours: 24}]}"
    )
    assert invoke("check", "--config", config).stdout.startswith("STALE")
    assert invoke("check", "--config", config, "--max-age-hours", 1e9).exit_code == 0
    assert invoke("check", "--config", config, "--tolerance", 10).exit_code == 3


def test_compare_exits_3_only_past_a_gate(store):
    plain = invoke("compare", *LAST_TWO, "--store", store.location)
    assert plain.exit_code == 0
    assert "20 of 20 documents worse" in plain.stdout
    assert "\x1b" not in plain.stdout
    gated = invoke("compare", *LAST_TWO, "--store", store.location, "--fail-above", 5, "--json")
    assert gated.exit_code == 3
    assert [row["exceeds"] for row in json.loads(gated.stdout)["slices"]] == [True, False]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["check", "typo"], "no checkpoint of series 'typo'"),
        (["check", "--tolerance", "nan"], "--tolerance takes"),
        (["check", "--baseline", ""], "the baseline '' is no checkpoint"),
        (["compare", "run/checkpoint-1", "typo"], "no checkpoint 'typo'"),
        (["compare", *LAST_TWO, "--suite", "typo"], "in suite 'typo'"),
        (["compare", *LAST_TWO, "--fail-above", "-1"], "--fail-above takes"),
    ],
)
def test_bad_input_is_refused(store, arguments, message):
    with pytest.raises(InputError, match=message):
        invoke(*arguments, "--store", store.location)


def test_a_missing_store_is_never_green(tmp_path):
    with pytest.raises(InputError, match="has no checkpoint"):
        invoke("check", "--store", tmp_path / "nothing")


@pytest.mark.parametrize("table", ["sums", "evaluations"])
def test_a_damaged_store_gives_no_verdict(store, tmp_path, table):
    for file in (tmp_path / "store" / table).glob("[0-9a-f]*"):
        file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(PplflowError, match="store verify"):
        check_store(store.location)


def test_what_the_pipeline_stores_is_compared_as_sql_would(run, checkpoint, sql, tmp_path):
    texts = [f"第{n}章 🙂 The cat sat on the mat." for n in range(12)]
    records = {
        "text": [{"text": text} for text in texts],
        "cloze": [{"prompt": text, "completion": " The sun"} for text in texts],
        "quiz": [
            {"activity_label": "a", "ctx": text, "endings": ["east", "der Hund"], "label": n % 2}
            for n, text in enumerate(texts)
        ],
        "chat": [
            {"messages": [{"role": r, "content": text} for r in ("user", "assistant")]}
            for text in texts
        ],
    }
    for name, rows in records.items():
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    names = [f"run/checkpoint-{step}" for step in (1, 2)]
    run(
        [checkpoint(name, seed) for seed, name in enumerate(names)], [f"{n}.jsonl" for n in records]
    )

    store = str(tmp_path / "store")
    found = compare_checkpoints(store, *names, explained=4)
    expected = sql(
        "SELECT corpus, 'ppl', ppl FROM ppl_by_corpus WHERE step = 2 UNION ALL "
        "SELECT corpus, name, value FROM (UNPIVOT accuracy ON acc, acc_norm, acc_ppl) "
        "WHERE step = 2"
    )
    expected = pytest.approx({(corpus, metric): value for corpus, metric, value in expected})
    assert {(row.corpus, row.metric): row.candidate for row in found.slices} == expected
    (gate,) = check_store(store, settings=CheckConfig(baseline=names[0], tolerance=1))
    assert {(row.corpus, row.metric): row.value for row in gate.slices} == expected
    assert len(found.explanations) == 4
    for cause in found.explanations:
        assert cause.passages
        assert not any("\N{REPLACEMENT CHARACTER}" in passage.text for passage in cause.passages)
