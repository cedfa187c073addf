import json
import os
import pty
import subprocess

import pytest
from commands import PPLFLOW, pplflow
from sample_corpora import documents, write_jsonl


@pytest.fixture
def corpus(tmp_path):
    return write_jsonl(tmp_path / "news.jsonl", documents(6))


def test_a_run_needs_no_set_up_and_a_second_one_loads_nothing(checkpoint, corpus, tmp_path):
    command = ("run", "--model", checkpoint("tiny"), "--corpus", corpus)

    first = pplflow(*command, cwd=tmp_path)
    # Every process of the run, a worker too, lists what it imports.
    second = pplflow(*command, cwd=tmp_path, PYTHONPROFILEIMPORTTIME="1")
    query = pplflow("sql", "FROM ppl_by_language", "--format", "json", cwd=tmp_path)

    assert first.returncode == second.returncode == 0, first.stderr
    fields, *progress = first.stderr.splitlines()
    assert "text from 'text'" in fields
    assert progress
    assert all("tokens/s" in line and "left" in line for line in progress)
    for row in json.loads(query.stdout):
        expected = ["tiny", row["language"], "news", f"{row['tokens']:,}", f"{row['bpb']:.4f}"]
        assert expected in [line.split()[:5] for line in first.stdout.splitlines()]
    assert second.stdout == first.stdout
    imported = {line.rpartition("|")[2].strip() for line in second.stderr.splitlines()}
    assert "duckdb" in imported
    assert not imported & {"torch", "transformers", "prefect"}


def test_a_terminal_gets_a_progress_bar(checkpoint, corpus, tmp_path, prefect_url):
    screen, terminal = pty.openpty()
    process = subprocess.Popen(
        [PPLFLOW, "run", "--model", checkpoint("[red]tiny"), "--corpus", corpus],
        cwd=tmp_path,
        env=os.environ | {"PREFECT_API_URL": prefect_url, "TERM": "xterm", "COLUMNS": "120"},
        stdout=subprocess.DEVNULL,
        stderr=terminal,
    )
    os.close(terminal)
    shown = b""
    with os.fdopen(screen, "rb", 0) as stream, pytest.raises(OSError, match="Input/output"):
        while chunk := stream.read(4096):
            shown += chunk

    assert process.wait() == 0
    assert all(part in shown.decode() for part in ("[red]tiny", "━", "100%", "tokens/s"))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--model", "model", "--corpus", "absent.jsonl"], "absent.jsonl"),
        (["--model", "no/such/model", "--corpus", "news.jsonl"], "no/such/model"),
        (["--model", "nobody/nothing", "--corpus", "news.jsonl"], "nobody/nothing"),
        (["--model", "runs/checkpoint-*", "--corpus", "news.jsonl"], "runs/checkpoint-*"),
        (["--model", "model", "--corpus", "news.jsonl", "--window", 8, "--stride", 9], "stride 9"),
        (["--corpus", "news.jsonl"], "--model"),
        (["typo.yaml"], "unknown key 'scorring'"),
        (["absent.yaml"], "absent.yaml"),
    ],
)
def test_bad_input_gets_one_line_before_any_work(checkpoint, corpus, tmp_path, arguments, cause):
    checkpoint()
    (tmp_path / "typo.yaml").write_text("corpora: [{path: news.jsonl}]\nscorring: {}")

    result = pplflow("run", *arguments, cwd=tmp_path, HF_HUB_OFFLINE="1")

    assert result.returncode == 2
    [line] = result.stderr.splitlines()
    assert cause in line
    assert not (tmp_path / "pplflow-store").exists()


def test_a_dry_run_lists_what_would_be_scored_and_writes_nothing(run, checkpoint, corpus, tmp_path):
    run(checkpoint("run/checkpoint-1"), corpus)
    checkpoint("run/checkpoint-2", seed=1)
    (tmp_path / "run/checkpoint-3").mkdir()
    files = sorted((tmp_path / "store").rglob("*"))

    result = pplflow(
        "run", "--model", "run/checkpoint-*", "--corpus", corpus, "--store", "store", "--dry-run"
    )

    assert [
        line.split(maxsplit=3)[2:] for line in map(str.strip, result.stdout.splitlines()[2:])
    ] == [
        ["3", "pending: it is still being written"],
        ["2", "to score"],
        ["1", "up to date"],
    ]
    assert sorted((tmp_path / "store").rglob("*")) == files


def test_an_ngram_baseline_is_stored_like_any_checkpoint(run, sql, checkpoint, corpus, tmp_path):
    train = write_jsonl(tmp_path / "train.jsonl", documents(50, seed=1))
    fitted = pplflow("ngram", "--corpus", train, "--tokenizer", checkpoint(), "--output", "trigram")
    assert fitted.returncode == 0, fitted.stderr

    run(["trigram", "model"], corpus)

    assert sql("SELECT checkpoint FROM ppl_by_checkpoint ORDER BY ppl") == [
        ("trigram",),
        ("model",),
    ]
