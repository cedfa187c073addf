import math
from collections import Counter

import numpy as np
import pytest
from tiny_models import TRAINING_TEXT, VOCABULARY_SIZE, save_tiny_checkpoint, tiny_tokenizer

from pplflow.config.errors import InputError
from pplflow.scoring import Scorer, fit_ngram
from pplflow.scoring.limits import context_limit
from pplflow.scoring.ngram import NgramModel
from pplflow.scoring.sources import is_complete, locate, model_files

HELD_OUT = "The cat sets in the sun, 東."


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("ngram")
    for order in (1, 2, 3):
        fit_ngram(iter(TRAINING_TEXT), tiny_tokenizer(), root / str(order), order)
    return {order: root / str(order) for order in (1, 2, 3)}


def by_the_definition(order, history, token):
    documents = [[0, *ids] for ids in tiny_tokenizer()(TRAINING_TEXT).input_ids]
    probability = 1 / VOCABULARY_SIZE
    for length in range(min(order, len(history) + 1)):
        context = history[len(history) - length :]
        following = Counter(
            ids[at]
            for ids in documents
            for at in range(max(length, 1), len(ids))
            if ids[at - length : at] == context
        )
        if following:
            kept = max(following[token] - 0.75, 0)
            probability = (kept + 0.75 * len(following) * probability) / following.total()
    return probability


@pytest.mark.parametrize("order", [1, 2, 3])
def test_probabilities_sum_to_one_after_seen_and_unseen_contexts(folders, order):
    model = NgramModel(folders[order])
    inputs = np.array([0, *tiny_tokenizer().encode(HELD_OUT), VOCABULARY_SIZE - 1])
    for position in range(len(inputs)):
        following = model.probabilities(inputs, np.array([position]), np.arange(VOCABULARY_SIZE))
        assert following.min() > 0
        assert following.sum() == pytest.approx(1, abs=1e-12)


@pytest.mark.parametrize("order", [1, 2, 3])
def test_the_scorer_gives_the_losses_of_the_definition(folders, order):
    (score,) = Scorer(folders[order], window=8).score([HELD_OUT])
    ids = [0, *score.token_ids.tolist()]
    expected = [-math.log(by_the_definition(order, ids[:at], ids[at])) for at in range(1, len(ids))]
    assert score.nll == pytest.approx(expected, rel=1e-6)


def test_temperature_and_greedy_use_the_whole_distribution(folders):
    scorer = Scorer(folders[3], temperature=2)
    right, wrong = scorer.score_completions([("The sun", " rises"), ("The sun", " cat")])
    assert (right.greedy, wrong.greedy) == (True, False)
    inputs = np.array(tiny_tokenizer().encode("The sun"))
    last, everything = np.array([len(inputs) - 1]), np.arange(VOCABULARY_SIZE)
    roots = np.sqrt(NgramModel(folders[3]).probabilities(inputs, last, everything))
    assert right.nll[0] == pytest.approx(-math.log(roots[right.token_ids[0]] / roots.sum()))


def test_the_baseline_is_a_checkpoint_like_any_other(folders):
    source = locate(str(folders[2]))
    assert is_complete(source.folder)
    assert context_limit(source) is None
    assert [path.name for path in model_files(source)] == ["config.json", "model.safetensors"]


def test_fitting_replaces_only_an_earlier_baseline(tmp_path):
    model = save_tiny_checkpoint(tmp_path / "model")
    with pytest.raises(InputError, match="in use"):
        fit_ngram(TRAINING_TEXT, tiny_tokenizer(), model, 2)
    for text in ("a", "b"):
        fit_ngram([text], model, tmp_path / "baseline", 3)
    unseen, seen = Scorer(tmp_path / "baseline").score(["a", "b"])
    assert seen.ppl < unseen.ppl


@pytest.mark.parametrize(
    ("texts", "order", "cause"),
    [([""], 2, "no text"), (["a"], 4, "1, 2 or"), ("The sun", 2, "not one string")],
)
def test_nothing_is_written_for_bad_input(tmp_path, texts, order, cause):
    with pytest.raises(InputError, match=cause):
        fit_ngram(texts, tiny_tokenizer(), tmp_path / "baseline", order)
    assert not (tmp_path / "baseline").exists()
