import json
import math
import re

import pytest
import typer
from tiny_models import save_tiny_checkpoint
from typer.testing import CliRunner

from pplflow.cli.score import score
from pplflow.config.errors import InputError
from pplflow.scoring import Scorer


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture
def run(folder):
    app = typer.Typer()
    app.command()(score)

    def invoke(*arguments, stdin=None, colour=False):
        env = {"FORCE_COLOR": "1" if colour else None, "NO_COLOR": None, "TERM": "xterm-256color"}
        arguments = ["--model", str(folder), *arguments]
        return CliRunner().invoke(app, arguments, stdin, env, catch_exceptions=False).stdout

    return invoke


def test_json_holds_the_scorer_s_figures_for_each_text(run, folder):
    texts = ["The sun rises.", "Der Hund schläft, 東."]
    records = json.loads(run("--json", *texts))
    for text, record, expected in zip(texts, records, Scorer(folder).score(texts), strict=True):
        assert "".join(record["token_texts"]) == record["text"] == text
        assert record["token_nll"] == pytest.approx(expected.nll)
        assert (record["ppl"], record["bpb"]) == pytest.approx((expected.ppl, expected.bpb))
        assert record["ppl"] == pytest.approx(math.exp(record["nll"]))
        assert record["ppl"] == pytest.approx(2 ** record["bits"])


def test_standard_input_is_one_text(run):
    (record,) = json.loads(run("--json", "--no-start-token", stdin="The sun\nrises"))
    assert "".join(record["token_texts"]) == " sun\nrises"


def test_an_infinite_perplexity_is_still_valid_json(run):
    output = run("--json", "--temperature", "0.001", "The sun rises.")
    assert json.loads(output, parse_constant=pytest.fail)[0]["ppl"] == "inf"


def test_without_colours_each_token_is_followed_by_its_loss(run, folder):
    (expected,) = Scorer(folder).score(["The東"])
    output = run("The東")
    assert output.startswith(f"The[{expected.nll[0]:.1f}]東[{expected.nll[1:].sum():.1f}]\n")
    assert f"perplexity {expected.ppl:.2f}" in output


def test_text_is_coloured_and_never_obeyed(run):
    output = run("[bold]a\x1b[2J :smile:", colour=True)
    plain, colours = re.subn(r"\x1b\[[0-9;]*m", "", output)
    assert colours > 10
    assert plain.startswith("[bold]a\\x1b[2J :smile:\n")


@pytest.mark.parametrize(
    ("arguments", "stdin", "cause"),
    [
        ([], b"", "no text"),
        ([], b"caf\xe9", "not UTF-8"),
        (["--no-start-token", "a"], b"", "short"),
    ],
)
def test_input_with_nothing_to_score_is_refused(run, arguments, stdin, cause):
    with pytest.raises(InputError, match=cause):
        run(*arguments, stdin=stdin)
