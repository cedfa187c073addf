"""The CUDA path against the same model on the CPU."""

import copy

import numpy as np
import pytest
import torch
from accelerate import dispatch_model
from tiny_architectures import (
    LIMIT,
    largest_difference,
    mixed_windows,
    obvious_losses,
    tiny_model,
    window_of,
)

from pplflow.scoring.engine import Engine
from pplflow.scoring.loading import load_model

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

WINDOWS = mixed_windows()
MODEL_TYPES = ["llama", "mistral", "gpt2", "gpt_neox", "gemma2", "gemma3_text", "phi3", "qwen3_moe"]


def reference(model_type):
    model = tiny_model(model_type)
    model.set_attn_implementation("eager")
    return model, obvious_losses(model, WINDOWS)


def mean_difference(actual, expected):
    pairs = zip(actual, expected, strict=True)
    return np.abs(np.concatenate([ours.nll - theirs.nll for ours, theirs in pairs])).mean()


@pytest.mark.parametrize("model_type", [*MODEL_TYPES, "gpt_oss", "phi", "bloom"])
def test_float32_gives_the_losses_of_the_cpu(model_type):
    model, expected = reference(model_type)
    engine = Engine(model.cuda(), window=LIMIT)
    actual = engine.score(WINDOWS, greedy=True)
    assert largest_difference(actual, expected) < 1e-4
    assert all((a.greedy == e.greedy).all() for a, e in zip(actual, expected, strict=True))
    assert engine.path == ("plain" if model_type == "bloom" else "tuned")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_16_bits_are_tuned_and_as_near_float32_as_the_model_itself(model_type, dtype):
    model, exact = reference(model_type)
    model.to("cuda", dtype)
    engine = Engine(model, window=LIMIT)
    own = mean_difference(obvious_losses(model, WINDOWS), exact)
    assert mean_difference(engine.score(WINDOWS), exact) < 1.5 * own
    assert engine.path == "tuned"


@pytest.mark.parametrize("device", ["cuda", "cuda:0", "split"])
def test_a_checkpoint_loads_onto_the_gpu(tmp_path, device):
    model, expected = reference("llama")
    model.save_pretrained(tmp_path)
    loaded = load_model(tmp_path, device=device, dtype="float32")
    assert loaded.device.type == "cuda"
    assert largest_difference(Engine(loaded, window=LIMIT).score(WINDOWS), expected) < 1e-4


@pytest.mark.parametrize("head", ["cpu", 0])
def test_a_model_spread_over_two_devices(head):
    model, expected = reference("mistral")
    places = {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.norm": head, "lm_head": head}
    places |= {f"model.layers.{i}": 0 if i < 2 else "cpu" for i in range(4)}
    spread = dispatch_model(copy.deepcopy(model), places, main_device="cpu")
    engine = Engine(spread, window=LIMIT)
    assert largest_difference(engine.score(WINDOWS), expected) < 1e-4
    assert engine.path == "tuned"


def test_running_out_of_gpu_memory_halves_the_batch():
    model = tiny_model("llama", intermediate_size=16_384).cuda()
    windows = [window_of(row) for row in np.random.default_rng(0).integers(160, size=(80, 200))]
    expected = obvious_losses(model, windows)
    engine = Engine(model, window=LIMIT, batch_tokens=16_384)
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 2**30
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        assert largest_difference(engine.score(windows), expected) < 1e-3
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert engine.batch_tokens < 8192
