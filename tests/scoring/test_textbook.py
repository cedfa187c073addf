import math

import numpy as np
import pytest
import torch

from pplflow.config.errors import InputError
from pplflow.scoring import ensemble_weights, perplexity, segment_perplexity

LOGITS = [[2.0, 4.5, 1.0, 0.5, 0.1], [0.5, 0.2, 3.8, 0.1, 0.1], [0.1, 0.1, 0.1, 5.0, 0.1]]


@pytest.mark.parametrize("convert", [list, np.array, torch.tensor])
def test_the_worked_example(convert):
    found = perplexity(convert(LOGITS), convert([1, 2, 3]))
    assert type(found) is float
    assert found == pytest.approx(1.094373, abs=1e-6)
    assert math.log(found) == pytest.approx(0.090182, abs=1e-6)


def test_perplexity_is_the_inverse_geometric_mean_of_the_probabilities():
    logits = np.log([[0.5, 0.5], [0.5, 0.5], [0.4, 0.6]])
    assert perplexity(logits, [0, 0, 0]) == pytest.approx(2.154435, abs=1e-6)


def test_a_uniform_model_s_perplexity_is_its_vocabulary_size():
    assert perplexity(np.zeros((2, 100, 30000), "f"), np.ones((2, 100), int)) == pytest.approx(
        30000
    )


def test_ensemble_weights_favour_the_lower_perplexity():
    assert ensemble_weights([45.2, 38.7, 42.1]) == pytest.approx([0.3085, 0.3603, 0.3312], abs=1e-4)


def test_huge_logits_are_stable_and_a_huge_loss_is_infinite():
    assert perplexity(np.array(LOGITS) + 1e6, [1, 2, 3]) == pytest.approx(1.094373, abs=1e-6)
    assert perplexity([[1e30, 1e30, -math.inf]], [0]) == pytest.approx(2)
    assert perplexity([[800.0, 0.0]], [1]) == math.inf


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_masked_positions_are_left_out_and_the_logits_are_untouched(dtype):
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(3, 7, 11, generator=generator).to(dtype)
    labels = torch.randint(11, (3, 7), generator=generator)
    mask = torch.rand(3, 7, generator=generator) < 0.7
    ignored = labels.masked_fill(~mask, -100)
    loss = torch.nn.functional.cross_entropy(logits.double().transpose(1, 2), ignored)
    logits[~mask] = math.nan
    before = logits.clone()
    logits.requires_grad_()
    assert perplexity(logits, ignored) == pytest.approx(loss.exp().item())
    assert perplexity(logits, labels, mask.long()) == pytest.approx(loss.exp().item())
    assert torch.equal(logits[mask], before[mask])


def test_the_last_short_segment_is_kept():
    rng = np.random.default_rng(0)
    logits, labels = rng.normal(size=(2, 10, 5)), rng.integers(5, size=(2, 10))
    labels[1, 4:9] = -100
    found = segment_perplexity(logits, labels, 4)
    assert found.shape == (2, 3)
    assert found[0] == pytest.approx(
        [perplexity(logits[0, at : at + 4], labels[0, at : at + 4]) for at in (0, 4, 8)]
    )
    assert math.isnan(found[1, 1])
    assert found[1, 2] == pytest.approx(perplexity(logits[1, 9:], labels[1, 9:]))


@pytest.mark.parametrize(
    ("labels", "mask", "cause"),
    [
        ([1, 2], None, "do not fit"),
        ([1, 2, 5], None, "from 0 to 4"),
        ([1, 2, -1], None, "from 0 to 4"),
        ([1, 2, 3], [1], "mask has shape"),
        ([1, 2, 3], [0, 0, 0], "No position"),
    ],
)
def test_labels_that_do_not_fit_are_refused(labels, mask, cause):
    with pytest.raises(InputError, match=cause):
        perplexity(LOGITS, labels, mask)
