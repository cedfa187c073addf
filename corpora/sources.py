"""A corpus as parts: files or a dataset's split, each a stream of records."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from xxhash import xxh3_128_hexdigest

from pplflow.config.corpus import CorpusConfig, Format
from pplflow.config.errors import InputError
from pplflow.corpora.files import DECOMPRESSORS, File, list_files
from pplflow.corpora.hub import is_saved_dataset, open_split
from pplflow.corpora.json_files import json_rows
from pplflow.corpora.tables import csv_rows, parquet_rows
from pplflow.corpora.text import Rows, read_blocks, text_rows

_SUFFIXES: dict[Format, str] = {
    "json": "json jsonl jsonlines ndjson jl",
    "parquet": "parquet parq pq",
    "csv": "csv",
    "tsv": "tsv tab",
    "text": """txt text raw tokens train valid dev test src tgt ref log md markdown mdx rst adoc org
        tex bib srt vtt html htm xml css scss yaml yml toml ini cfg conf lock typed c h cpp cxx hpp
        cuh java scala swift dart pyi pyx jsx tsx mjs cjs vue svelte php lua r m sql bash zsh bat
        ps1 clj lisp erl exs zig nim asm s f90 v lean proto cmake gradle diff patch""",
}
_FORMATS = {suffix: form for form, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
# No suffix, a language as in `news.de` or `dev.deu_Latn`, or code as in `main.py`.
_LIKELY_TEXT = re.compile(r"[^.]+|.*\.([a-z]{2}|[a-z]{2,3}[-_][a-z]{2,4})")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e)(\.(md|txt|rst))?|dataset_infos?\.json", re.I)


@dataclass(frozen=True, slots=True)
class Part:
    name: str  # within the corpus
    where: str  # for messages
    format: Format | None  # None for a dataset
    counted_in: str  # `line`, `row` or `item`; `file` where the part is one document
    rows: Rows

    def locate(self, number: int) -> str:
        if self.counted_in == "file":
            return self.where
        return f"{self.where}, {self.counted_in} {number}"


def read_parts(config: CorpusConfig) -> Iterator[Part]:
    """Check the names of all files at once, then open each when its turn comes."""
    if config.path is None or is_saved_dataset(config.path):
        yield from _dataset_parts(config)
        return
    if config.split:
        raise InputError(
            f"{config.origin}: `split` is for datasets; give the split's files as path"
        )
    files = [(file, config.format or _format_of(file)) for file in list_files(config.path)]
    if any(form != "text" for _, form in files):
        data = [pair for pair in files if not _ABOUT_THE_DATA.fullmatch(Path(pair[0].name).name)]
        files = data or files
        for file, form in files:
            if form == "text" and not _plain_name(file).endswith((".txt", ".md")):
                raise InputError(
                    f"{file.where}: lies beside JSON, Parquet or tables, so it may be no document; "
                    "select the files with a glob, or set `format: text` to score them all as text"
                )
    for file, form in files:
        yield _read_file(file, form, config)


def _dataset_parts(config: CorpusConfig) -> Iterator[Part]:
    split = open_split(config)
    if not split.plain_files:
        yield Part(split.name, f"dataset {config.origin}", None, "row", split.rows)
    folder = os.path.commonprefix(split.plain_files).rpartition("/")[0]  # noqa: RUF071 (URLs too)
    by_line = config.model_copy(update={"unit": "line"})  # as `datasets` reads text files
    for location in split.plain_files:
        for file in list_files(location):
            named = replace(file, name=location.removeprefix(folder + "/"))
            yield _read_file(named, _format_of(named), by_line)


def source_signature(config: CorpusConfig) -> str | None:
    """A string that changes whenever the source does, or None where only reading can tell."""
    location = config.path or config.dataset or ""
    if config.dataset and not Path(location).is_dir():
        pinned = re.fullmatch("[0-9a-f]{40}", config.revision or "")
        return f"{config.origin}@{config.revision}" if pinned else None
    files = list_files(location)
    if any(file.version is None for file in files):
        return None
    return xxh3_128_hexdigest(ascii([(f.path, f.name, f.version) for f in files]).encode())


def _plain_name(file: File) -> str:
    name = PurePosixPath(file.name.lower())
    return name.stem if name.suffix in DECOMPRESSORS else name.name


def _named_format(file: File) -> Format | None:
    """By the last known suffix, so that `a.jsonl.1` is JSON too."""
    suffixes = reversed(_plain_name(file).split(".")[1:])
    last = next(suffixes, "")
    numbered = last.isdecimal()
    return _FORMATS.get(next(suffixes, "") if numbered else last)


def _format_of(file: File) -> Format:
    if form := _named_format(file):
        return form
    if _LIKELY_TEXT.fullmatch(_plain_name(file)):
        return "text"
    raise InputError(
        f"{file.where}: unknown format; pplflow reads JSON Lines, JSON, Parquet, CSV, TSV and "
        "text. Convert the file, leave it out with a glob, or set the corpus's `format`"
    )


def _read_file(file: File, form: Format, config: CorpusConfig) -> Part:
    blocks = read_blocks(file, config.encoding)
    if form == "parquet":
        counted_in, rows = "row", parquet_rows(file)
    elif form == "json":
        counted_in, rows = json_rows(blocks, file.where)
    elif form == "text":
        first = next(blocks, "")
        if first.startswith(('{"', '[{"')) and not config.format:
            raise InputError(f"{file.where}: looks like JSON; set `format: json` or `format: text`")
        counted_in = "file" if config.unit in (None, "file") else "line"
        rows = text_rows(chain([first], blocks), file.where, config.unit)
    else:
        delimiter = "," if form == "csv" else "\t"
        counted_in, rows = "line", csv_rows(blocks, file.where, delimiter, quoted=config.quoted)
    if columns := _partition_columns(file):
        rows = ((number, columns | record) for number, record in rows)
    return Part(file.name, file.where, form, counted_in, rows)


def _partition_columns(file: File) -> dict[str, str | None]:
    """Spark, DuckDB and pyarrow move a column out of the files, into folders such as `lang=de`."""
    pairs = (folder.split("=", 1) for folder in file.name.split("/")[:-1] if "=" in folder)
    return {key: None if value == _NULL_PARTITION else unquote(value) for key, value in pairs}
