import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pplflow.config.errors import InputError
from pplflow.scoring.protocols import joins_corpus, resolve_protocol
from pplflow.scoring.sequences import TokenSequence
from pplflow.scoring.windows import is_cut, plan, target_mask, windows

START = -1
seeded = settings(derandomize=True, max_examples=300, deadline=None)


def protocol_of(name, window, stride=None):
    return resolve_protocol(name, limit=None, window=window, stride=stride)


def sequence_of(length, protocol, *, prefix=(START,), repeats=False):
    """Each id is its own position, so a window shows where it was cut."""
    scored = target_mask(len(prefix) + length, protocol)[len(prefix) :]
    return TokenSequence(prefix, np.arange(length, dtype=np.int32), scored, repeats)


def cut_up(sequence, protocol, kind="text"):
    return [(w.inputs.tolist(), w.targets.tolist()) for w in windows(sequence, protocol, kind)]


def contexts(sequence, protocol, kind="text"):
    """For each target in order: itself, its window, and the position that predicts it."""
    return [
        (target, window.inputs.tolist(), position)
        for window in windows(sequence, protocol, kind)
        for position, target in zip(window.positions.tolist(), window.targets.tolist(), strict=True)
    ]


@st.composite
def protocols(draw):
    name = draw(st.sampled_from(["sliding", "lm-eval", "transformers", "llama.cpp"]))
    window = draw(st.integers(3, 12))
    has_stride = name in ("sliding", "transformers")
    return protocol_of(name, window, draw(st.integers(1, window)) if has_stride else None)


@pytest.mark.parametrize("length", [0, 1, 7, 8, 9, 16, 17])
@pytest.mark.parametrize("stride", [1, 4, 8])
def test_sliding_scores_every_token_once_from_windows_at_multiples_of_the_stride(length, stride):
    protocol = protocol_of("sliding", 8, stride)
    planned = cut_up(sequence_of(length, protocol), protocol)
    assert [target for _, targets in planned for target in targets] == list(range(length))
    inputs = [START, *range(length - 1)]
    for k, (read, _) in enumerate(planned):
        assert read == inputs[k * stride : k * stride + 8]


def test_lm_eval_reaches_back_to_fill_its_last_window():
    protocol = protocol_of("lm-eval", 4)
    assert cut_up(sequence_of(10, protocol), protocol) == [
        ([START, 0, 1, 2], [0, 1, 2, 3]),
        ([3, 4, 5, 6], [4, 5, 6, 7]),
        ([5, 6, 7, 8], [8, 9]),
    ]


def test_transformers_never_scores_the_first_token_of_a_window():
    disjoint, strided = protocol_of("transformers", 4), protocol_of("transformers", 4, 2)
    assert cut_up(sequence_of(9, disjoint, prefix=()), disjoint) == [
        ([0, 1, 2], [1, 2, 3]),
        ([4, 5, 6], [5, 6, 7]),
    ]
    assert cut_up(sequence_of(7, strided, prefix=()), strided) == [
        ([0, 1, 2], [1, 2, 3]),
        ([2, 3, 4], [4, 5]),
        ([4, 5], [6]),
    ]


def test_llama_cpp_scores_second_halves_and_drops_the_tail():
    protocol = protocol_of("llama.cpp", 6)
    assert cut_up(sequence_of(16, protocol, repeats=True), protocol) == [
        ([START, 0, 1, 2, 3], [3, 4]),
        ([START, 6, 7, 8, 9], [9, 10]),
    ]
    assert target_mask(6 * 1024 + 1000, protocol_of("llama.cpp", 1024)).sum() == 6 * 511


@seeded
@given(protocols(), st.integers(0, 60), st.sampled_from([(), (START,)]))
def test_each_target_follows_the_input_that_predicts_it(protocol, length, prefix):
    sequence = sequence_of(length, protocol, prefix=prefix)
    found = contexts(sequence, protocol)
    assert [target for target, _, _ in found] == np.flatnonzero(sequence.scored).tolist()
    for target, inputs, position in found:
        assert len(inputs) <= protocol.window
        assert inputs[: position + 1] == list(range(target - position - 1, target))


@seeded
@given(protocols(), st.integers(0, 60))
def test_the_mask_is_exactly_what_the_plan_scores(protocol, length):
    planned = [at for _, first, end in plan(length, protocol) for at in range(first, end)]
    assert planned == np.flatnonzero(target_mask(length, protocol)).tolist()


@seeded
@given(
    protocols(),
    st.sampled_from(["text", "choice", "completion", "chat"]),
    st.integers(1, 60),
    st.integers(1, 20),
    st.booleans(),
)
def test_dividing_a_document_changes_no_target_s_window(protocol, kind, length, size, repeats):
    whole = sequence_of(length, protocol, repeats=repeats)
    parts = [
        replace(whole, scored=whole.scored & (whole.ids // size == part))
        for part in range(length // size + 1)
    ]
    divided = [each for part in parts for each in contexts(part, protocol, kind)]
    assert divided == contexts(whole, protocol, kind)
    assert all(len(w.targets) for part in parts for w in windows(part, protocol, kind))


@seeded
@given(protocols(), st.integers(1, 40), st.integers(1, 40))
def test_an_ending_sees_the_end_of_its_context_under_every_protocol(protocol, context, ending):
    ids = np.arange(context + ending, dtype=np.int32)
    sequence = TokenSequence((), ids, ids >= context, False)
    found = contexts(sequence, protocol, "choice")
    assert found == contexts(sequence, protocol_of("sliding", protocol.window, 1), "choice")
    assert [target for target, _, _ in found] == ids[context:].tolist()
    assert all(position + 1 >= min(target, protocol.window // 2) for target, _, position in found)
    last_inputs = found[-1][1]
    assert last_inputs == ids[:-1][-protocol.window :].tolist()
    assert is_cut(len(ids), protocol) == (last_inputs[0] != 0)


def test_a_token_that_no_window_scores_is_an_error_and_not_a_shifted_loss():
    protocol = protocol_of("llama.cpp", 6)
    sequence = replace(sequence_of(16, protocol), scored=np.ones(16, dtype=bool))
    with pytest.raises(ValueError, match="skips them"):
        cut_up(sequence, protocol)


@pytest.mark.parametrize(("limit", "window"), [(1024, 1024), (131072, 2048), (None, 2048)])
def test_the_window_defaults_to_the_limit_but_at_most_2048(limit, window):
    sliding = resolve_protocol("sliding", limit=limit)
    assert (sliding.window, sliding.stride) == (window, window // 2)
    assert resolve_protocol("transformers", limit=limit).stride == window


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("sliding", {"window": 65}, "above the model's limit of 64"),
        ("sliding", {"window": 8, "stride": 9}, "above the window"),
        ("sliding", {"stride": 0}, "never advances"),
        ("sliding", {"window": 0}, "scores nothing"),
        ("transformers", {"window": 1}, "scores nothing"),
        ("llama.cpp", {"window": 2}, "scores nothing"),
        ("lm-eval", {"stride": 32}, "whole window"),
        ("llama.cpp", {"stride": 32}, "whole window"),
        ("rolling", {}, "no protocol 'rolling'"),
    ],
)
def test_impossible_settings_are_refused(name, options, cause):
    with pytest.raises(InputError, match=cause):
        resolve_protocol(name, limit=64, **options)


def test_only_the_two_stream_protocols_join_a_corpus():
    names = ["sliding", "lm-eval", "transformers", "llama.cpp"]
    assert [joins_corpus(name) for name in names] == [False, False, True, True]


def test_planning_and_locating_import_nothing_heavy():
    code = (
        "import sys, pplflow.scoring.windows, pplflow.scoring.sources, pplflow.cli.score\n"
        "from pplflow.scoring import perplexity\n"
        "assert not {'torch', 'transformers', 'huggingface_hub', 'pydantic'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
