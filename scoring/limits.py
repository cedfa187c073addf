"""What a model's config says about its context length and its precision."""

from transformers import AutoConfig, PreTrainedConfig

from pplflow.config.choices import DTypeName
from pplflow.config.errors import InputError
from pplflow.scoring.folders import CONFIG, read_json
from pplflow.scoring.loading import first_line, silenced
from pplflow.scoring.ngram import is_ngram
from pplflow.scoring.sources import Source

# Most configs map their own name, such as n_positions, to the first. The tokenizer's
# model_max_length is not asked: it is often a placeholder, or a setting of the training run.
_LIMIT_NAMES = ("max_position_embeddings", "max_seq_len", "max_target_positions", "n_positions")

# These number their positions from just past the padding id, so their table holds fewer.
_POSITIONS_AFTER_PADDING = (
    "camembert",
    "data2vec-text",
    "roberta",
    "roberta-prelayernorm",
    "xlm-roberta",
    "xlm-roberta-xl",
    "xmod",
)


def context_limit(source: Source, trust_remote_code: bool = False) -> int | None:
    """The most tokens that the model reads at once, or None if it has no limit."""
    folder = source.base or source.folder
    if is_ngram(folder):
        return None
    try:
        with silenced():
            config = AutoConfig.from_pretrained(
                folder, trust_remote_code=trust_remote_code, local_files_only=True
            )
    except Exception as error:  # each config class validates in its own way
        if "trust_remote_code" in str(error):
            raise InputError(
                f"The model in {folder} runs its own code. "
                "If you trust it, pass --trust-remote-code."
            ) from None
        raise InputError(f"Cannot read {folder / CONFIG}: {first_line(error)}") from None
    return config_limit(config)


def config_limit(config: PreTrainedConfig) -> int | None:
    text = config.get_text_config(decoder=True)
    for name in _LIMIT_NAMES:
        limit = getattr(text, name, None)
        if isinstance(limit, int) and limit > 0:
            if text.model_type in _POSITIONS_AFTER_PADDING:
                return limit - int(text.pad_token_id or 0) - 1
            return limit
    return None


def saved_dtype(source: Source) -> DTypeName:
    config = read_json((source.base or source.folder) / CONFIG)
    for section in (config, config.get("text_config") or {}):
        name: DTypeName | None = section.get("dtype") or section.get("torch_dtype")
        if name is not None and name in ("float32", "bfloat16", "float16"):
            return name
    return "float32"
