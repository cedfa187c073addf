"""Tiny random models of any architecture, and the obvious way to score them."""

import inspect

import numpy as np
import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedConfig

from pplflow.scoring.sequences import Losses, Window

VOCABULARY = 160
LIMIT = 256
SPAN = 32  # of local attention: past the probe's texts, and well inside the test's
MOST_PARAMETERS = 100_000_000

_NAMES_BY_SIZE = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    LIMIT: "max_position_embeddings n_positions max_seq_len max_target_positions context_length",
    SPAN: "sliding_window attention_chunk_size window_size attention_window_size index_topk "
    "keep_window_size sliding_window_size",
    64: "hidden_size n_embd d_model embed_dim emb_dim word_embed_proj_dim embedding_size "
    "attention_hidden_size lru_width embedding_dim input_embedding_size output_embedding_size "
    "hidden_size_global adapter_in_dim adapter_input_size adapter_out_dim",
    48: "intermediate_size n_inner ffn_dim ffn_hidden_size decoder_ffn_dim encoder_ffn_dim d_ff "
    "dff d_inner dim_ff moe_intermediate_size shared_expert_intermediate_size "
    "shared_intermediate_size intermediate_size_mlp expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size dense_intermediate_size mlp_only_intermediate_size "
    "shared_experts_intermediate_size",
    16: "head_dim d_head dim_head kv_channels v_head_dim kv_lora_rank q_lora_rank o_lora_rank "
    "global_head_dim swa_head_dim linear_key_head_dim linear_value_head_dim index_head_dim "
    "mamba_d_state state_size ssm_state_size mamba_chunk_size chunk_size "
    "hidden_size_per_layer_input",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads "
    "encoder_attention_heads attention_heads num_experts num_local_experts n_routed_experts "
    "moe_num_experts linear_num_key_heads linear_num_value_heads index_n_heads "
    ""
    "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers",
    2: "num_key_value_heads num_experts_per_tok moe_topk moe_k top_k_experts",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace n_shared_experts "
    "index_num_heads",
}
_SIZES = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}

# What an architecture needs beyond the sizes above to be consistent.
_INDEXER = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_SPECIAL = {
    "blt": {"encoder_hash_byte_group_vocab": 100},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [2, 2, 4],
            }
        }
    },
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 48},
    },
    "gemma3n_text": {"num_kv_shared_layers": 2, "intermediate_size": 48},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "qwen4_exp_text": _INDEXER | {"indexer_budget": SPAN, "indexer_compress_ratio": 4},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"]},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 128, "attention_head_dim": 32},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_config(model_type, **settings):
    config_class = CONFIG_MAPPING[model_type]
    return config_class(**_shrunk(config_class()) | _SPECIAL.get(model_type, {}) | settings)


def _shrunk(default):
    accepted = inspect.signature(type(default).__init__).parameters
    layers = getattr(default, "num_hidden_layers", None)
    settings = {}
    for name, value in vars(default).items():
        if name not in accepted:
            continue
        if isinstance(value, PreTrainedConfig):
            settings[name] = type(value)(**_shrunk(value) | _SPECIAL.get(value.model_type, {}))
        elif name in _SIZES and not isinstance(value, list | tuple):
            settings[name] = _SIZES[name]
        elif name in _TOKENS and value is not None:
            settings[name] = _TOKENS[name]
        elif isinstance(value, list) and len(value) == layers:  # keep each kind of layer
            kinds = [kind for i, kind in enumerate(value) if kind not in value[:i]]
            settings[name] = (kinds * 4)[:4]
        elif name == "is_decoder":
            settings[name] = True
    if "kv_lora_rank" in settings:  # latent attention
        settings |= {"num_key_value_heads": 4} | ({"head_dim": 8} if "head_dim" in settings else {})
    return settings


def tiny_model(model_type, *, seed=0, **settings):
    """Its weights are large enough that a wrong mask, position, scale or bias changes the loss."""
    config = tiny_config(model_type, **settings)
    with torch.device("meta"):
        size = AutoModelForCausalLM.from_config(config).num_parameters()
    if size > MOST_PARAMETERS:
        raise ValueError(f"still has {size:,} parameters")
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter += torch.randn_like(parameter) * 0.1
    return model.eval()


def window_of(tokens, first_scored=0):
    """Read all but the last token, and score the predictions from `first_scored` on."""
    tokens = np.asarray(tokens, dtype=np.int32)
    positions = np.arange(first_scored, len(tokens) - 1, dtype=np.int32)
    return Window(tokens[:-1], positions, tokens[positions + 1])


def mixed_windows(seed=0, vocabulary=VOCABULARY):
    """Long and short texts, one twice, one half scored, and endings that share a long context."""
    rng = np.random.default_rng(seed)

    def text(length):
        return rng.integers(3, vocabulary, length)

    twice, context = text(70), text(45)
    endings = [window_of([*context, *text(length)], len(context) - 1) for length in (1, 9, 40)]
    texts = [text(3), text(201), twice, twice, text(2)]
    return [*map(window_of, texts), *endings, window_of(text(151), 75)]


def obvious_losses(model, windows, temperature=1.0):
    """One window at a time, straight from the model's own logits."""
    results = []
    for window in windows:
        ids = torch.tensor(window.inputs, device=model.device).long()
        with torch.no_grad():
            logits = model(input_ids=ids[None], use_cache=False).logits[0].cpu()
        log_probabilities = (logits.double() / temperature).log_softmax(-1).numpy()
        nll = -log_probabilities[window.positions, window.targets]
        results.append(
            Losses(nll, log_probabilities[window.positions].argmax(-1) == window.targets)
        )
    return results


def largest_difference(actual, expected):
    pairs = list(zip(actual, expected, strict=True))
    assert all(ours.nll.shape == theirs.nll.shape for ours, theirs in pairs)
    return np.abs(np.concatenate([ours.nll - theirs.nll for ours, theirs in pairs])).max()
