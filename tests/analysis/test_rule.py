import numpy as np
import pytest

from pplflow.analysis.rule import Curves, Limits, Reason, judge
from pplflow.analysis.statistics import Estimates, clustered, holm, median


def reasons(levels):
    """With no documents to test on, the curves alone decide."""
    yes = np.ones(levels.shape, bool)
    curves = Curves(levels, np.zeros(levels.shape, int), ~yes, yes, yes)
    limits = Limits(gross=0.18, behind=0.05)
    return judge(curves, limits, lambda at, slices, *_: Estimates.unknown(len(slices))).reasons


def red(levels):
    return reasons(levels) >= Reason.JUMP


def learning(seed, checkpoints=40, slices=12, wobble=0.01):
    rng = np.random.default_rng(seed)
    age = np.arange(1, checkpoints + 1)[:, None]
    curves = 2 + rng.uniform(1, 4, slices) * age ** -rng.uniform(0.2, 0.6, slices)
    return curves + rng.normal(0, wobble, curves.shape)


@pytest.mark.parametrize("wobble", [0, 0.001, 0.01, 0.03])
def test_runs_whose_slices_learn_at_their_own_pace_raise_few_alarms(wobble):
    nights = np.concatenate([red(learning(seed, wobble=wobble))[8:] for seed in range(10)])
    assert nights.any(axis=1).mean() <= 0.02


def test_a_long_plateau_is_not_held_to_its_luckiest_nights():
    levels = np.random.default_rng(0).normal(3, 0.02, (400, 200))
    assert red(levels).any(axis=1).mean() <= 0.02


def test_a_verdict_does_not_depend_on_later_checkpoints():
    levels = learning(0)
    levels[20:25, 3] += 0.3
    levels[28, 5] = np.nan
    whole = reasons(levels)
    for length in (5, 21, 29):
        assert (reasons(levels[:length]) == whole[:length]).all()


def test_an_incident_does_not_become_the_new_normal_however_wild_it_is():
    rng = np.random.default_rng(0)
    levels = rng.normal(3, 0.01, (150, 4))
    levels[20:, 0] += rng.uniform(0.2, 1, 130)
    assert red(levels)[20:, 0].all()


def test_a_small_rise_is_watched_once_and_red_when_it_lasts():
    levels = 3 + 0.01 * np.sin(np.arange(22.0))[:, None]
    levels[20:] = 3.02
    assert list(reasons(levels)[19:, 0]) == [Reason.WITHIN, Reason.ONCE, Reason.LASTING]


def test_a_slice_that_stalls_while_the_others_learn_is_found_and_stays_red():
    levels = 5 - 0.02 * np.arange(60)[:, None] + np.random.default_rng(0).normal(0, 0.01, (60, 8))
    levels[20:, 2] += 0.02 * np.arange(40)
    found = reasons(levels)
    assert (found[30:, 2] == Reason.BEHIND).all()
    assert not np.delete(found >= Reason.JUMP, 2, axis=1).any()


def test_a_slice_that_has_learnt_all_it_can_is_not_behind():
    steps = np.arange(60)[:, None]
    levels = 5 - 0.02 * steps + np.random.default_rng(0).normal(0, 0.01, (60, 8))
    levels[:, 0] = 2 + np.exp(-steps[:, 0] / 6)
    assert not red(levels).any()


def test_a_leap_is_not_progress_that_the_slice_must_repeat():
    levels = 5 - 0.01 * np.arange(50)[:, None] + np.random.default_rng(0).normal(0, 0.01, (50, 8))
    levels[16:, 0] -= 0.5
    assert not red(levels).any()


def test_a_mended_spike_is_not_progress_that_the_slice_must_repeat():
    levels = learning(1)
    levels[10:16, 0] += 1
    assert not red(levels)[17:].any()


@pytest.mark.parametrize("size", [30, 200])
def test_intervals_cover_the_truth_though_documents_differ_in_length_and_effect(size):
    rng, trials = np.random.default_rng(0), 4000
    tokens = np.ceil(rng.lognormal(5, 1, trials * size))
    changes = tokens * rng.normal(0.02, 0.05, len(tokens)) + rng.normal(0, tokens**0.5 / 2)
    found = clustered(changes, tokens, np.repeat(np.arange(trials), size), trials)
    assert 0.93 <= np.mean(np.abs(found.mean - 0.02) <= found.margin()) <= 0.97


def test_documents_of_one_length_get_the_textbook_t_interval():
    changes = np.array([1.0, 2, 4, 9])
    found = clustered(changes, np.ones(4), np.zeros(4, int), 1)
    assert found.margin() == pytest.approx(3.182446 * changes.std(ddof=1) / 2)


def test_holm_steps_down_and_skips_what_was_not_tested():
    adjusted = holm(np.array([0.04, np.nan, 0.01, 0.03]))
    np.testing.assert_allclose(adjusted, [0.06, np.nan, 0.03, 0.06])


def test_the_median_skips_gaps():
    values = np.array([[1, np.nan, 5], [2, np.nan, np.nan], [9, np.nan, 6]])
    np.testing.assert_array_equal(median(values), [2, np.nan, 5.5])
