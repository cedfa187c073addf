"""Each processor's kernels, on whichever runs the tests, and the steps that must keep their own."""

import numpy as np
import pytest
import torch
from tiny_architectures import LIMIT, largest_difference, mixed_windows, obvious_losses, tiny_model

from pplflow.scoring import attention, kernels
from pplflow.scoring.engine import Engine
from pplflow.scoring.fusing import find_stand_ins

WINDOWS = mixed_windows()
LIBRARIES = ["default", *["onednn"] * torch.backends.mkldnn.is_available()]


@pytest.fixture(params=LIBRARIES)
def library(request, monkeypatch):
    monkeypatch.setattr(kernels, "_onednn_is_faster", lambda: request.param == "onednn")
    monkeypatch.setattr(kernels, "_LEAST_ONEDNN_CELLS", 0)
    monkeypatch.setattr(attention, "_ONEDNN_WINDOWS", range(30, LIMIT))
    monkeypatch.setattr(attention, "_ONEDNN_BLOCK_ROWS", 100)
    return request.param


def replaced(model):
    return {owner for owner, _, _ in find_stand_ins(model)}


@pytest.mark.parametrize(
    "model_type", ["llama", "mistral", "gpt2", "gpt_neox", "gemma2", "gemma3_text", "phi", "phi3"]
)
def test_each_library_gives_the_models_own_losses(library, model_type):
    model = tiny_model(model_type)
    expected = obvious_losses(model, WINDOWS)
    engine = Engine(model, window=LIMIT)
    with torch.profiler.profile() as profile:
        actual = engine.score(WINDOWS, greedy=True)
    assert largest_difference(actual, expected) < 1e-4
    assert all((a.greedy == e.greedy).all() for a, e in zip(actual, expected, strict=True))
    assert engine.path == "tuned"
    assert any("mkldnn" in event.name for event in profile.events()) == (library == "onednn")


@pytest.mark.parametrize("activation", kernels.ACTIVATIONS)
def test_fused_activations_keep_huge_values_and_nan(library, activation):
    hidden = torch.tensor([[-1e30], [-90.0], [-0.7], [0.0], [2.5], [90.0], [1e30], [np.nan]])
    weight = torch.ones(32, 1)
    expected = kernels.ACTIVATIONS[activation](hidden.double() @ weight.double().T).float()
    actual = kernels.linear(hidden, (weight, None), activation)
    torch.testing.assert_close(actual, expected, equal_nan=True)


def test_a_weight_with_gaps_is_kept_from_onednn(library):
    weight = torch.ones(8, 16)
    assert kernels.suits_onednn(weight) == kernels.suits_onednn(weight.T) == (library == "onednn")
    assert not kernels.suits_onednn(weight[:, :8])


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "gpt2", "gpt_neox"])
def test_common_mlps_are_fused(model_type):
    model = tiny_model(model_type)
    mlps = {module for name, module in model.named_modules() if name.endswith(".mlp")}
    assert len(mlps) == 4
    assert mlps <= replaced(model)


@pytest.mark.parametrize(
    "inner",
    [
        lambda m, x: m.act_fn(m.gate_proj(x).clamp(max=500)) * m.up_proj(x),
        lambda m, x: m.act_fn(m.gate_proj(x)) * m.up_proj(x).clamp(-500, 500),
        lambda m, x: (m.act_fn(m.gate_proj(x)) * m.up_proj(x)).clamp(-5000, 5000),
        lambda m, x: m.act_fn(m.up_proj(x)) * m.gate_proj(x),
        lambda m, x: m.act_fn(m.gate_proj(x)) * m.up_proj(x) * 1.0001,
    ],
)
def test_an_mlp_that_differs_only_rarely_or_faintly_is_left_alone(inner):
    model = tiny_model("llama")
    mlp = model.model.layers[1].mlp
    mlp.__class__ = type("OddMLP", (type(mlp),), {"forward": lambda m, x: m.down_proj(inner(m, x))})
    assert mlp not in replaced(model)


def test_a_bias_with_gaps_is_read_right(library):
    hidden, weight, bias = torch.randn(3, 8), torch.randn(16, 8), torch.randn(32)[::2]
    torch.testing.assert_close(kernels.linear(hidden, (weight, bias)), hidden @ weight.T + bias)


def test_projected_embeddings_keep_the_tuned_path(library):
    model = tiny_model("opt", hidden_size=1024, word_embed_proj_dim=512, num_hidden_layers=1)
    assert Engine(model, window=LIMIT).path == "tuned"


def test_an_observer_inside_an_mlp_sees_no_trial():
    model = tiny_model("llama")
    mlp, observer = model.model.layers[0].mlp, torch.nn.BatchNorm1d(2, affine=False).double()
    mlp.act_fn = torch.nn.Sequential(mlp.act_fn, observer.train())
    assert mlp not in replaced(model)
    assert observer.num_batches_tracked == 0


@pytest.mark.parametrize("part", ["up_proj", "act_fn"])
def test_a_hook_inside_an_mlp_still_applies(library, part):
    def double_where_real(_module, _inputs, output):
        return output * (2 if output.shape[-1] == model.config.intermediate_size else 1)

    model = tiny_model("llama")
    getattr(model.model.layers[0].mlp, part).register_forward_hook(double_where_real)
    engine = Engine(model, window=LIMIT, lent=True)
    assert largest_difference(engine.score(WINDOWS), obvious_losses(model, WINDOWS)) < 1e-4
    assert engine.path == "tuned"


def test_a_lent_models_weights_stay_where_they_lie(library):
    model = tiny_model("gpt2")
    before = [(weight.data_ptr(), weight.stride()) for weight in model.parameters()]
    Engine(model, window=LIMIT, lent=True).score(WINDOWS)
    assert [(weight.data_ptr(), weight.stride()) for weight in model.parameters()] == before
