"""Datasets on the Hub, in a local dataset repository, or saved to disk by `datasets`."""

import os
import re
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from pplflow.config.corpus import CorpusConfig
from pplflow.config.errors import InputError
from pplflow.corpora.fields import find_key
from pplflow.corpora.files import reading
from pplflow.corpora.text import Rows

_BATCH_ROWS = 256
_PLAIN_FILE = re.compile(r".*\.(jsonl?|ndjson|[ct]sv|txt)(\.(gz|zstd?|bz2|xz))?")
_NOT_ABOUT_PARSING = {"name", "version", "data_dir", "data_files", "description", "features"}


@dataclass(frozen=True, slots=True)
class Split:
    name: str
    rows: Rows
    # To be read in place of `rows`, in which `NA` has become null, `007` a number and dates times.
    plain_files: list[str]


def is_saved_dataset(location: str) -> bool:
    def holds(name: str) -> bool:
        return os.path.lexists(Path(location, name))

    return holds("dataset_dict.json") or (holds("state.json") and holds("dataset_info.json"))


def open_split(config: CorpusConfig) -> Split:
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    import datasets

    location, where = config.dataset or config.path or "", f"dataset {config.origin}"
    is_saved = is_saved_dataset(location)
    if config.revision and Path(location).is_dir():
        raise InputError(f"{where}: a folder is read as it is; remove `revision`")
    if config.subset and is_saved:
        raise InputError(f"{where}: a saved dataset has no subsets; remove `subset`")
    with reading(where):
        if is_saved:
            name, loaded = _chosen(datasets.load_from_disk(location), config)
            return Split(name, _rows(loaded, config), [])
        builder = datasets.load_dataset_builder(location, config.subset, revision=config.revision)
        name, files = _chosen(builder.config.data_files, config)
        if all(map(_PLAIN_FILE.fullmatch, files)) and not _has_parsing_options(builder.config):
            return Split(name, iter(()), list(files))
        if builder.name == "csv":
            builder.config.keep_default_na, builder.config.na_values = False, [""]
        return Split(name, _rows(builder.as_streaming_dataset(name), config), [])


def _chosen(by_split: Any, config: CorpusConfig) -> tuple[str, Any]:
    if not isinstance(by_split, dict):
        return config.split or "row", by_split
    splits = {str(name): each for name, each in by_split.items()}
    name = config.split or next(iter(splits))
    if name not in splits or (config.split is None and len(splits) > 1):
        raise InputError(f"dataset {config.origin}: set `split` to one of {', '.join(splits)}")
    return name, splits[name]


def _has_parsing_options(options: Any) -> bool:
    """Whether the dataset's card says how to parse its files. Our tables find their separator."""
    return any(
        getattr(options, option.name) != option.default
        for option in fields(options)
        if option.name not in {*_NOT_ABOUT_PARSING, "sep"}
    )


def _rows(dataset: Any, config: CorpusConfig) -> Rows:
    with reading(f"dataset {config.origin}"):
        # A class is stored as a number, which suits only an answer.
        classes = {
            key: dict(enumerate(feature.names))
            for key, feature in (dataset.features or {}).items()
            if hasattr(feature, "int2str") and not find_key((key,), config.answer_field or "")
        }
        done = 0
        # A saved dataset remembers its format, which may hide columns or turn them into tensors.
        for columns in dataset.with_format(None).iter(batch_size=_BATCH_ROWS):
            for key, names in classes.items():
                columns[key] = [names.get(number) for number in columns[key]]
            for values in zip(*columns.values(), strict=True):
                done += 1
                yield done, dict(zip(columns, values, strict=True))
