"""Datasets on the Hub, in a local dataset repository, or saved to disk by `datasets`."""

import os
from pathlib import Path

from pplflow.config.corpus import CorpusConfig
from pplflow.config.errors import InputError
from pplflow.corpora.files import reading
from pplflow.corpora.text import Rows

_BATCH_ROWS = 256


def is_saved_dataset(location: str) -> bool:
    def holds(name: str) -> bool:
        return os.path.lexists(Path(location, name))

    return holds("dataset_dict.json") or (holds("state.json") and holds("dataset_info.json"))


def dataset_rows(config: CorpusConfig) -> tuple[str, Rows]:
    """The name of the split that is read, and its records."""
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    import datasets

    location = config.dataset or config.path or ""
    with reading(f"dataset {config.origin}"):
        if is_saved_dataset(location):
            loaded = datasets.load_from_disk(location)
        else:
            loaded = datasets.load_dataset(
                location,
                config.subset,
                split=config.split,
                revision=config.revision,
                streaming=True,
            )
    split = config.split or "row"
    if isinstance(loaded, dict):
        splits = [str(name) for name in loaded]
        split = config.split or splits[0]
        if split not in splits or (config.split is None and len(splits) > 1):
            raise InputError(f"dataset {config.origin}: set `split` to one of {', '.join(splits)}")
        loaded = loaded[split]

    def rows() -> Rows:
        with reading(f"dataset {config.origin}"):
            records = (
                dict(zip(columns, values, strict=True))
                for columns in loaded.iter(batch_size=_BATCH_ROWS)
                for values in zip(*columns.values(), strict=True)
            )
            yield from enumerate(records, 1)

    return split, rows()
