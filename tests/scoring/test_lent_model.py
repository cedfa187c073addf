"""A model lent by a training loop comes back as it came."""

import copy
import sys

import pytest
import torch
from tiny_architectures import LIMIT, largest_difference, mixed_windows, obvious_losses, tiny_model

from pplflow.scoring.engine import Engine

WINDOWS = mixed_windows()


def state(model):
    def shallow(owner):
        return {k: list(v) if isinstance(v, dict) else id(v) for k, v in vars(owner).items()}

    return (
        [shallow(module) for module in model.modules()],
        [(p.dtype, p.requires_grad, p.data_ptr(), p.sum().item()) for p in model.parameters()],
        model.config._attn_implementation,
        getattr(sys.modules[type(model).__module__], "apply_rotary_pos_emb", None),
        torch.get_rng_state().tolist(),
    )


@pytest.mark.parametrize("model_type", ["gpt2", "llama", "gemma2", "bloom"])
def test_it_is_unchanged_after_a_call_and_after_an_interrupted_one(model_type):
    model = tiny_model(model_type)
    expected = obvious_losses(model, WINDOWS) if model_type != "gemma2" else None
    model(torch.tensor([[1, 2]]))  # transformers adds hooks of its own on a first call
    model.train().get_input_embeddings().eval()
    interrupt = []

    def maybe_interrupt(_, ids):
        if interrupt and ids[0].numel() > 100:
            raise KeyboardInterrupt

    model.get_input_embeddings().register_forward_pre_hook(maybe_interrupt)
    before = state(model)
    engine = Engine(model, window=LIMIT, lent=True)
    with torch.autocast("cpu"):
        losses = engine.score(WINDOWS)
    assert state(model) == before
    assert expected is None or largest_difference(losses, expected) < 1e-4
    interrupt.append(True)
    with pytest.raises(KeyboardInterrupt):
        engine.score(WINDOWS)
    assert state(model) == before


def test_training_goes_on_exactly_as_without_scoring():
    def train(scoring):
        model = tiny_model("gpt2").train()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        torch.manual_seed(0)
        engine = Engine(model, window=LIMIT, lent=True) if scoring else None
        for _ in range(3):
            ids = torch.randint(100, (2, 16))
            model(ids, labels=ids).loss.backward()
            optimizer.step()
            if engine:
                expected = obvious_losses(copy.deepcopy(model).eval(), WINDOWS)
                assert largest_difference(engine.score(WINDOWS), expected) < 1e-4
        return model.lm_head.weight

    assert torch.equal(train(scoring=True), train(scoring=False))


def test_modules_replaced_between_calls_are_followed():
    model = tiny_model("llama")
    engine = Engine(model, window=LIMIT, lent=True)
    model.resize_token_embeddings(200, mean_resizing=False)
    model.lm_head = torch.nn.Linear(64, 200)
    windows = mixed_windows(vocabulary=200)
    assert largest_difference(engine.score(windows), obvious_losses(model, windows)) < 1e-4


def test_wrappers_are_seen_through():
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(
        target_modules=["q_proj"], init_lora_weights=False, task_type="CAUSAL_LM"
    )
    model = peft.get_peft_model(tiny_model("llama"), lora).eval()
    engine = Engine(torch.compile(model, backend="eager"), window=LIMIT, lent=True)
    assert largest_difference(engine.score(WINDOWS), obvious_losses(model, WINDOWS)) < 1e-4
    assert engine.path == "tuned"


@pytest.mark.parametrize(
    ("model_type", "setting", "value"),
    [("qwen3_moe", "output_router_logits", True), ("gpt_neox", "return_dict", False)],
)
def test_settings_made_for_training_keep_the_tuned_path(model_type, setting, value):
    model = tiny_model(model_type)
    expected = obvious_losses(model, WINDOWS)
    setattr(model.config, setting, value)

    engine = Engine(model, window=LIMIT, lent=True)

    assert largest_difference(engine.score(WINDOWS), expected) < 1e-4
    assert engine.path == "tuned"
    assert getattr(model.config, setting) is value


@pytest.mark.parametrize(
    "lower",
    [
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
        lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    ],
)
def test_float32_is_exact_whatever_training_has_set(lower):
    def precisions():
        return (
            torch.backends.cuda.matmul.fp32_precision,
            torch.backends.mkldnn.matmul.fp32_precision,
        )

    model, seen = tiny_model("llama"), set()
    model.register_forward_pre_hook(lambda *_: seen.add(precisions()))
    try:
        lower()
        before = precisions()
        Engine(model, window=LIMIT, lent=True).score(WINDOWS)
        assert (seen, precisions()) == ({("ieee", "ieee")}, before)
    finally:
        torch.set_float32_matmul_precision("highest")
