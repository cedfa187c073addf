"""The engine against the obvious scorer, and the ways it could give a wrong number."""

import copy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from tiny_architectures import (
    LIMIT,
    VOCABULARY,
    largest_difference,
    mixed_windows,
    obvious_losses,
    tiny_model,
    window_of,
)

from pplflow.config.errors import InputError, PplflowError
from pplflow.scoring import attention, head
from pplflow.scoring.engine import Engine
from pplflow.scoring.sequences import Window

WINDOWS = mixed_windows()
TUNED = (
    "llama mistral qwen2 qwen2_moe qwen3 qwen3_moe mixtral gemma2 gemma3_text gemma3 phi3 olmo2 "
    "granite gpt2 gpt_neox cohere minicpm3 gpt_oss phi phimoe opt deepseek_v3"
)
PLAIN = "bloom mpt mamba rwkv jamba qwen3_next llama4_text roberta bart"


def error(engine, model, windows=WINDOWS):
    return largest_difference(engine.score(windows), obvious_losses(model, windows))


@pytest.fixture(scope="module")
def llama():
    return tiny_model("llama")


@pytest.mark.parametrize("model_type", TUNED.split())
def test_common_architectures_are_tuned_and_give_their_own_losses(model_type):
    model = tiny_model(model_type)
    engine = Engine(model, window=LIMIT)
    assert error(engine, model) < 1e-4
    assert (engine.path, engine.fallback_reason) == ("tuned", None)


@pytest.mark.parametrize("model_type", PLAIN.split())
def test_models_that_cannot_be_packed_say_so_and_give_their_own_losses(model_type, caplog):
    model = tiny_model(model_type)
    engine = Engine(model, window=LIMIT)
    assert engine.path == "plain"
    assert engine.fallback_reason in caplog.text
    assert error(engine, model) < 1e-4


@pytest.mark.parametrize("batch_tokens", [1, 64, 300, 10_000])
def test_losses_depend_on_neither_order_nor_batch_size(llama, batch_tokens):
    engine = Engine(llama, window=LIMIT, batch_tokens=batch_tokens)
    assert error(engine, llama) < 1e-4
    assert error(engine, llama, WINDOWS[::-1]) < 1e-4


@pytest.mark.parametrize("seed", range(6))
def test_random_trees_of_windows_under_a_sliding_span(seed, monkeypatch):
    if seed % 2:  # as for very long windows
        monkeypatch.setattr(attention, "_MOST_KEPT_MASK_CELLS", 0)
    rng = np.random.default_rng(seed)
    texts = [rng.integers(VOCABULARY, size=150)]
    for _ in range(25):
        prefix = texts[rng.integers(len(texts))][: rng.integers(1, 150)]
        texts.append([*prefix, *rng.integers(VOCABULARY, size=rng.integers(1, 60))])
    windows = [window_of(text, rng.integers(len(text) - 1)) for text in texts]
    model = tiny_model("mistral")
    assert error(Engine(model, window=LIMIT), model, windows) < 1e-4


def test_a_context_is_read_once_for_all_its_endings():
    model = tiny_model("gpt2")
    engine = Engine(model, window=LIMIT)
    rows = []
    model.transformer.wte.register_forward_hook(lambda _, ids, __: rows.append(ids[0].numel()))
    engine.score([window_of([*range(50), *[ending] * 6], 49) for ending in range(4)])
    assert rows == [50 + 4 * 5]


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("temperature", [1.0, 0.3])
@pytest.mark.parametrize("model_type", ["phi", "gemma2", "cohere", "granite"])
def test_biased_capped_and_scaled_heads_in_small_blocks(
    model_type, temperature, plain, monkeypatch
):
    monkeypatch.setattr(head, "_CPU_BLOCK", (100, 48))
    settings = {"granite": {"logits_scaling": 8.0}}.get(model_type, {})
    model = tiny_model(model_type, tie_word_embeddings=False, **settings)
    model.set_attn_implementation("eager")
    engine = Engine(model, window=LIMIT, temperature=temperature, plain=plain)
    model.lm_head.weight.data *= 20  # only now do the logits reach the cap
    windows = [Window(w.inputs, w.positions, likeliest(model, w)) for w in WINDOWS[:3]] + WINDOWS
    actual, expected = (
        engine.score(windows, greedy=True),
        obvious_losses(model, windows, temperature),
    )
    assert engine.path == ("plain" if plain else "tuned")
    assert largest_difference(actual, expected) < 1e-3
    assert all(each.nll.min() >= 0 for each in actual)
    assert actual[1].greedy.all()
    assert all((a.greedy == e.greedy).all() for a, e in zip(actual, expected, strict=True))


def likeliest(model, window):
    logits = model(torch.tensor(window.inputs).long()[None]).logits[0]
    return logits[window.positions].argmax(1).int().numpy()


def test_a_soft_cap_on_attention_is_applied():
    model = tiny_model("gemma2", attn_logit_softcapping=0.2)
    eager = copy.deepcopy(model)
    eager.set_attn_implementation("eager")
    for plain in (False, True):
        assert error(Engine(model, window=LIMIT, plain=plain), eager) < 1e-4


def test_logits_changed_in_an_unknown_way_come_from_the_model_itself():
    model = tiny_model("llama")
    model.lm_head.register_forward_hook(lambda _, __, logits: logits.clamp(-50, 50))
    engine = Engine(model, window=LIMIT)
    model.lm_head.weight.data *= 100
    assert "logits" in engine.fallback_reason
    assert error(engine, model) < 1e-3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_probe_notices_a_layer_that_reads_across_windows(dtype):
    model = tiny_model("llama").to(dtype)
    model.model.layers[1].register_forward_hook(lambda _, __, hidden: hidden.cumsum(1))
    assert "off its own losses" in Engine(model, window=LIMIT).fallback_reason


@pytest.mark.parametrize("model_type", ["plbart", "roberta"])
def test_misplaced_positions_cannot_hide_in_bfloat16_rounding(model_type):
    assert Engine(tiny_model(model_type).bfloat16(), window=LIMIT).path == "plain"


def test_a_mask_that_differs_only_in_long_windows_moves_to_the_plain_path():
    model = tiny_model("llama4_text", attn_temperature_tuning=False)
    with pytest.MonkeyPatch.context() as patch:  # hide the chunks from the check of the config
        patch.setattr(model.config, "layer_types", ["full_attention"] * 4)
        engine = Engine(model, window=LIMIT)
    assert engine.path == "tuned"
    assert error(engine, model) < 1e-4
    assert "mask" in engine.fallback_reason


def test_longrope_gives_a_short_text_the_same_losses_beside_a_long_one():
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "factor": 4.0, **factors}
    model = tiny_model("phi3", rope_parameters=rope, original_max_position_embeddings=69)
    engine = Engine(model, window=LIMIT)
    windows = [*WINDOWS, window_of(range(70)), window_of(range(71))]
    assert error(engine, model, windows) < 1e-4
    assert engine.path == "tuned"


@pytest.mark.parametrize(("limit", "path"), [(LIMIT, "tuned"), (69, "plain")])
def test_dynamic_rope_forgets_a_long_text(limit, path):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    model = tiny_model("llama", rope_parameters=rope, max_position_embeddings=limit)
    expected = [obvious_losses(copy.deepcopy(model), [window])[0] for window in WINDOWS]
    engine = Engine(model, window=LIMIT)
    for _ in range(2):
        assert largest_difference(engine.score(WINDOWS), expected) < 1e-4
    assert engine.path == path


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gemma2", "qwen3_moe"])
def test_bfloat16_is_tuned_and_as_near_float32_as_the_model_itself(model_type):
    model = tiny_model(model_type).bfloat16()
    engine = Engine(model, window=LIMIT)
    exact = obvious_losses(copy.deepcopy(model).float(), WINDOWS)[1].nll
    ours, own = engine.score(WINDOWS)[1].nll, obvious_losses(model, WINDOWS)[1].nll
    assert (engine.path, ours.dtype) == ("tuned", np.float32)
    assert np.abs(ours - exact).mean() < 1.5 * np.abs(own - exact).mean()
    assert (torch.tensor(ours).bfloat16().float().numpy() != ours).any()


def test_a_model_that_rounds_badly_is_still_tuned():
    model = tiny_model("gpt_neox", hidden_size=96)
    for layer in model.gpt_neox.layers:  # huge attention logits, as pythia-70m has
        layer.attention.query_key_value.bias.data.view(4, 3, 24)[:, :2, 6:] += 100
    model.set_attn_implementation("eager")
    engine = Engine(model, window=LIMIT)
    assert engine.path == "tuned"
    assert 1e-4 < error(engine, model) < 2e-2


def test_bert_is_refused_whatever_its_config_says():
    model = tiny_model("bert", is_decoder=False)
    model.config.is_causal = False
    model.config.is_decoder = True
    with pytest.raises(InputError, match="not causal"):
        Engine(model, window=LIMIT)


@pytest.mark.parametrize("tokens", [[1, VOCABULARY, 2], [1, 2, VOCABULARY], [1, -1, 2]])
def test_an_id_past_the_embeddings_is_refused(llama, tokens):
    with pytest.raises(InputError, match="160 embeddings"):
        Engine(llama, window=LIMIT).score([window_of(tokens)])


def test_nan_weights_give_nan_losses():
    model = tiny_model("llama")
    model.model.layers[0].mlp.up_proj.weight.data[0, 0] = torch.nan
    assert all(np.isnan(each.nll).all() for each in Engine(model, window=LIMIT).score(WINDOWS))


def test_huge_losses_stay_finite_and_right():
    model = tiny_model("llama")
    model.lm_head.weight.data *= 1000
    engine = Engine(model, window=LIMIT)
    ours, expected = engine.score(WINDOWS)[1].nll, obvious_losses(model, WINDOWS)[1].nll
    assert expected.max() > 710
    np.testing.assert_allclose(ours, expected, rtol=1e-4, atol=1e-2)


def test_windows_without_targets_and_a_window_of_one(llama):
    engine = Engine(llama, window=1)
    assert engine.score([]) == []
    empty, single = engine.score([window_of([5]), window_of([5, 6])], greedy=True)
    assert empty.nll.shape == empty.greedy.shape == (0,)
    assert largest_difference([single], obvious_losses(llama, [window_of([5, 6])])) < 1e-4


def short_of_memory(most_rows):
    def allocate(_, ids):
        if ids[0].numel() > most_rows:
            torch.empty(2**60, dtype=torch.uint8)

    model = tiny_model("llama")
    model.model.embed_tokens.register_forward_pre_hook(allocate)
    return model


def test_out_of_memory_halves_the_batch_and_counts_each_token_once():
    model, counts = short_of_memory(210), []
    engine = Engine(model, window=LIMIT)
    losses = engine.score(WINDOWS, on_progress=counts.append)
    assert largest_difference(losses, obvious_losses(model, WINDOWS)) < 1e-4
    assert sum(counts) == sum(len(window.targets) for window in WINDOWS)
    assert engine.batch_tokens < 300


def test_out_of_memory_on_one_window_says_what_to_do():
    with pytest.raises(PplflowError, match="200 tokens: use a smaller --window"):
        Engine(short_of_memory(199), window=LIMIT).score(WINDOWS)


PEAK_GROWTH = """
import resource
from tiny_architectures import tiny_model, window_of
from pplflow.scoring.engine import Engine
model = tiny_model("llama", vocab_size=256_000, hidden_size=8, num_hidden_layers=1)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
for plain in False, True:
    Engine(model, window=2048, plain=plain).score([window_of(range(2049))])
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak in Linux's unit")
def test_two_gigabytes_of_logits_are_never_held():
    tests = Path(__file__).parents[1]
    kilobytes = subprocess.check_output([sys.executable, "-c", PEAK_GROWTH], cwd=tests)
    assert int(kilobytes) < 500_000


def test_a_nan_stays_in_the_window_that_caused_it():
    model, counts = tiny_model("llama"), []
    engine = Engine(model, window=LIMIT)
    model.get_input_embeddings().weight.data[9] = np.nan
    windows = [window_of(tokens) for tokens in ([3, 4, 5], [6, 9, 7, 8], [10, 11, 12], [6, 5, 4])]
    losses = engine.score(windows, on_progress=counts.append)
    assert np.isnan(losses.pop(1).nll).any()
    assert largest_difference(losses, obvious_losses(model, windows[:1] + windows[2:])) < 1e-4
    assert (engine.path, sum(counts)) == ("tuned", 9)
