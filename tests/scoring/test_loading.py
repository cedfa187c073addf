"""A checkpoint loads whole, or is refused in one line."""

import copy
import json
import os

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_architectures import LIMIT, largest_difference, mixed_windows, obvious_losses, tiny_model

from pplflow.config.errors import InputError
from pplflow.scoring.engine import Engine
from pplflow.scoring.loading import load_model, resolve_device

WINDOWS = mixed_windows()


def load(folder, **options):
    return load_model(folder, **{"device": "cpu", "dtype": "float32"} | options)


def error(loaded, original, windows=WINDOWS):
    losses = Engine(loaded, window=LIMIT).score(windows)
    return largest_difference(losses, obvious_losses(original, windows))


def rewrite(file, change):
    save_file(change({k: v.clone() for k, v in load_file(file).items()}), file, {"format": "pt"})


def edit_config(folder, **settings):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


def refusal(folder, **options):
    with pytest.raises(InputError) as caught:
        load(folder, **options)
    assert "\n" not in str(caught.value)
    assert str(folder) in str(caught.value)
    return str(caught.value)


@pytest.fixture
def saved(tmp_path):
    model = tiny_model("llama")
    model.save_pretrained(tmp_path)
    return model


def test_sharded_weights_load_silently_in_the_chosen_dtype(tmp_path, capfd):
    model = tiny_model("qwen3_moe")
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16().float()
    copy.deepcopy(model).bfloat16().save_pretrained(tmp_path, max_shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    capfd.readouterr()
    loaded = load(tmp_path)
    assert capfd.readouterr() == ("", "")
    assert loaded.dtype == torch.float32
    assert error(loaded, model) < 1e-4
    next(tmp_path.glob("*.safetensors")).unlink()
    assert "Cannot load" in refusal(tmp_path)


@pytest.mark.parametrize("model_type", ["gpt2", "gpt_neox", "mixtral"])
@pytest.mark.parametrize("prefix", ["_orig_mod.", "module.", "module._orig_mod."])
def test_names_left_by_compile_and_data_parallel_load(tmp_path, model_type, prefix):
    model = tiny_model(model_type)
    model.save_pretrained(tmp_path)
    rewrite(tmp_path / "model.safetensors", lambda ts: {prefix + k: v for k, v in ts.items()})
    assert error(load(tmp_path), model) < 1e-4


def test_names_left_by_compiling_each_layer_load(tmp_path, saved):
    def compiled(tensors):
        return {k.replace(".mlp.", "._orig_mod.mlp."): v for k, v in tensors.items()}

    rewrite(tmp_path / "model.safetensors", compiled)
    assert error(load(tmp_path), saved) < 1e-4


@pytest.mark.parametrize("name", ["model.norm.weight", "lm_head.weight"])
def test_a_missing_tensor_is_named(tmp_path, saved, name):
    rewrite(tmp_path / "model.safetensors", lambda ts: {k: ts[k] for k in ts.keys() - {name}})
    assert f"lacks the tensor {name}" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("settings", "fault"),
    [
        ({"vocab_size": 200}, "wrong shape"),
        ({"num_hidden_layers": 3}, "no place in its config for the tensor model.layers.3"),
        ({"model_type": "unheard-of"}, "unheard-of"),
        ({"model_type": "t5"}, "as a causal language model"),
        ({"hidden_size": "wide"}, "hidden_size"),
    ],
)
def test_a_config_that_does_not_fit_the_weights_is_refused(tmp_path, saved, settings, fault):
    edit_config(tmp_path, **settings)
    assert fault in refusal(tmp_path)


def test_a_value_head_is_left_aside(tmp_path, saved):
    rewrite(tmp_path / "model.safetensors", lambda ts: ts | {"v_head.weight": torch.ones(1, 64)})
    assert error(load(tmp_path), saved) < 1e-4


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_a_truncated_file_is_refused(tmp_path, saved, name):
    os.truncate(tmp_path / name, (tmp_path / name).stat().st_size // 2)
    assert "Cannot load" in refusal(tmp_path)


@pytest.mark.parametrize("pickled", [False, True])
def test_overwriting_the_file_leaves_the_loaded_model_alone(tmp_path, saved, pickled):
    file = tmp_path / "model.safetensors"
    if pickled:
        file.unlink()
        torch.save(saved.state_dict(), file := tmp_path / "pytorch_model.bin")
    loaded = load(tmp_path)
    with file.open("r+b") as handle:
        handle.write(bytes(file.stat().st_size))
    assert error(loaded, saved) < 1e-4


def test_a_pickle_with_code_is_not_run(tmp_path, saved):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "model.safetensors").unlink()
    torch.save(saved.state_dict() | {"extra": MakesFolder()}, tmp_path / "pytorch_model.bin")
    assert "not run" in refusal(tmp_path)
    assert not (tmp_path / "ran").exists()


OWN_CODE = """
import pathlib
from transformers import LlamaConfig, LlamaForCausalLM
pathlib.Path({marker!r}).touch()
class OwnConfig(LlamaConfig):
    model_type = "own"
class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_repository_runs_its_own_code_only_on_request(tmp_path, saved, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "py"))
    monkeypatch.syspath_prepend(tmp_path / "py")
    (tmp_path / "own.py").write_text(OWN_CODE.format(marker=str(tmp_path / "ran")))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    edit_config(tmp_path, model_type="own", auto_map=classes)
    assert "--trust-remote-code" in refusal(tmp_path)
    assert not (tmp_path / "ran").exists()
    assert error(load(tmp_path, trust_remote_code=True), saved) < 1e-4
    assert (tmp_path / "ran").exists()


def save_adapter(folder, *, vocabulary=None, tied=False, **settings):
    peft = pytest.importorskip("peft")
    model = tiny_model("llama", tie_word_embeddings=tied)
    model.save_pretrained(folder / "base")
    torch.manual_seed(0)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    config = peft.LoraConfig(task_type="CAUSAL_LM", **{"target_modules": ["v_proj"]} | settings)
    adapted = peft.get_peft_model(model, config).eval()
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    adapted.save_pretrained(folder / "adapter", save_embedding_layers=bool(vocabulary))
    return adapted


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"use_dora": True},
        {"target_modules": ["embed_tokens", "v_proj"]},
        {"target_modules": ["lm_head"]},
        {"vocabulary": 170},
        {"vocabulary": 170, "modules_to_save": ["embed_tokens", "lm_head"]},
        {"vocabulary": 170, "target_modules": ["embed_tokens", "lm_head"]},
        {"vocabulary": 170, "trainable_token_indices": list(range(160, 170))},
    ],
    ids=str,
)
def test_an_adapter_gives_the_losses_it_had_in_training(tmp_path, settings, tied):
    adapted = save_adapter(tmp_path, tied=tied, **settings)
    loaded = load(tmp_path / "adapter", base=tmp_path / "base")
    assert error(loaded, adapted, mixed_windows(vocabulary=settings.get("vocabulary", 160))) < 1e-4
    assert error(loaded, load(tmp_path / "base")) > 1e-2


def test_added_tokens_without_their_output_rows_are_refused(tmp_path):
    save_adapter(tmp_path, vocabulary=170, target_modules=["embed_tokens"])
    assert "would be random" in refusal(tmp_path / "adapter", base=tmp_path / "base")


def test_an_adapter_is_not_rounded_into_16_bit_weights(tmp_path):
    save_adapter(tmp_path)
    loaded = load(tmp_path / "adapter", base=tmp_path / "base", dtype="bfloat16")
    assert any("lora_A" in name for name, _ in loaded.named_parameters())
    assert Engine(loaded, window=LIMIT).path == "tuned"


def test_an_incomplete_or_baseless_adapter_is_refused(tmp_path):
    save_adapter(tmp_path)
    assert "base model" in refusal(tmp_path / "adapter")
    rewrite(tmp_path / "adapter/adapter_model.safetensors", lambda ts: dict(list(ts.items())[1:]))
    assert "lacks the tensor" in refusal(tmp_path / "adapter", base=tmp_path / "base")


def test_prompt_tuning_is_refused_rather_than_left_out(tmp_path, saved):
    peft = pytest.importorskip("peft")
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    peft.get_peft_model(saved, config).save_pretrained(tmp_path / "adapter")
    assert "prompt tokens" in refusal(tmp_path / "adapter", base=tmp_path)


@pytest.mark.parametrize("device", ["gpu", "cuda:99", "cuda:-1", "cuda:", "CPU", ""])
def test_an_unknown_or_absent_device_is_refused(device):
    with pytest.raises(InputError, match=repr(device)):
        resolve_device(device)


def test_auto_takes_cuda_when_present():
    assert resolve_device("auto") == ("cuda" if torch.cuda.is_available() else "cpu")
