"""The packer, on seeded random windows that often start alike."""

import numpy as np
import pytest
from tiny_architectures import window_of

from pplflow.scoring.batches import by_prefix, pack


def random_case(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(2, 30, rng.integers(1, 40))
    windows = [window_of(rng.integers(2, size=n), rng.integers(n - 1)) for n in lengths]
    order = by_prefix(windows, range(len(windows))) if seed % 2 else range(len(windows))
    budget = int(rng.integers(0, 120))
    return windows, budget, list(pack(windows, order, budget))


def test_every_window_is_packed_once_and_within_the_budget():
    for windows, budget, batches in map(random_case, range(200)):
        assert sorted(m for batch in batches for m in batch.members) == list(range(len(windows)))
        assert all(len(batch.ids) <= budget or len(batch.members) == 1 for batch in batches)


def test_each_target_is_predicted_from_exactly_its_own_context():
    for windows, _, batches in map(random_case, range(100)):
        for batch in batches:
            members = [windows[member] for member in batch.members]
            contexts = [w.inputs[: position + 1] for w in members for position in w.positions]
            assert batch.targets.tolist() == [target for w in members for target in w.targets]
            for row, context in zip(batch.scored[batch.sources], contexts, strict=True):
                visible = np.flatnonzero(batch.until[: row + 1] > row)
                assert batch.ids[visible].tolist() == context.tolist()
                assert batch.positions[visible].tolist() == list(range(len(context)))


@pytest.mark.parametrize("seed", range(5))
def test_no_prefix_is_computed_twice(seed):
    windows, _, _ = random_case(seed)
    (batch,) = pack(windows, by_prefix(windows, range(len(windows))), 10_000)
    prefixes = {tuple(w.inputs[: n + 1]) for w in windows for n in range(len(w.inputs))}
    assert len(batch.ids) == len(prefixes)


def test_a_start_token_alone_is_not_shared_between_long_windows():
    windows = [window_of([1, *range(first, first + 200)]) for first in (5, 6)]
    (batch,) = pack(windows, range(2), 1000)
    assert len(batch.ids) == 400


def test_many_endings_of_one_context_do_not_make_one_huge_batch():
    windows = [window_of([*range(100), ending], 99) for ending in range(1000)]
    batches = list(pack(windows, range(1000), 200))
    assert max(sum(map(len, batch.paths)) for batch in batches) <= 800
