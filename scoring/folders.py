"""What the files in a model's folder are, and whether they are all there."""

import json
import zipfile
from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from pplflow.config.errors import InputError

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"

# Each in the order in which transformers and peft prefer them.
MODEL_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")

VOCABULARIES = ("tokenizer.json", "tekken.json", "vocab.*", "*.model", "*.tiktoken")
TOKENIZER_FILES = (
    *VOCABULARIES,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise InputError(
            f"{path.parent} has no {path.name}. Give a folder that save_pretrained wrote."
        ) from None
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON ({error}). Save it again.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} does not hold a JSON object. Save it again.")
    return content


def matching(names: Collection[str], patterns: Collection[str]) -> list[str]:
    """The names that fit a pattern, where `*` does not reach into a subfolder."""
    return [
        name
        for name in names
        if any(fnmatchcase(name, each) and name.count("/") == each.count("/") for each in patterns)
    ]


def weight_files(folder: Path, formats: tuple[str, ...] = MODEL_WEIGHTS) -> list[Path]:
    """The weights that would be loaded: one file, or an index and its shards. May be empty."""
    for name in formats:
        if (folder / name).is_file():
            return [folder / name, *(folder / shard for shard in shards_of(folder / name))]
    return []


def shards_of(path: Path) -> list[str]:
    if not path.name.endswith(".index.json"):
        return []
    return sorted(set(read_json(path).get("weight_map", {}).values()))


def code_files(config: Path) -> list[Path]:
    """The Python files beside a config that names classes of its own."""
    if config.is_file() and "auto_map" in read_json(config):
        return sorted(config.parent.glob("*.py"))
    return []


def tokenizer_files(folder: Path) -> list[Path]:
    """All files that decide which tokenizer is loaded from a folder. Empty if it has none."""
    settings = folder / "tokenizer_config.json"
    if not settings.is_file() and not any(any(folder.glob(each)) for each in VOCABULARIES):
        return []
    # The model's config can choose the tokenizer's class.
    found = {path for pattern in (*TOKENIZER_FILES, CONFIG) for path in folder.glob(pattern)}
    return sorted(found.union(code_files(settings)))


def is_complete(folder: Path) -> bool:
    """Whether the config and all weights are there and not cut short. Reads only headers."""
    is_adapter = (folder / ADAPTER_CONFIG).is_file()
    try:
        read_json(folder / (ADAPTER_CONFIG if is_adapter else CONFIG))
        weights = weight_files(folder, ADAPTER_WEIGHTS if is_adapter else MODEL_WEIGHTS)
        return bool(weights) and all(_is_whole(path) for path in weights)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return False


def _is_whole(path: Path) -> bool:
    if path.suffix == ".json":
        return bool(shards_of(path))
    size = path.stat().st_size
    with path.open("rb") as file:
        head = file.read(8)
        if path.suffix != ".safetensors":
            # torch.save writes a zip, whose directory comes last. Before 1.6 it wrote a pickle.
            return head.startswith(b"\x80") or zipfile.is_zipfile(file)
        header_size = int.from_bytes(head, "little")
        if not 0 < header_size <= size - 8:
            return False
        tensors = json.loads(file.read(header_size))
    tensors.pop("__metadata__", None)
    data_size: int = max((tensor["data_offsets"][1] for tensor in tensors.values()), default=0)
    return size == 8 + header_size + data_size
