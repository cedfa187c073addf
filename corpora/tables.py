"""CSV, TSV and Parquet, one record at a time."""

import csv
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain

from pplflow.config.errors import InputError
from pplflow.corpora.documents import MAX_DOCUMENT_BYTES, TOO_LARGE
from pplflow.corpora.files import File, open_file, reading
from pplflow.corpora.text import BLOCK_BYTES, Rows, split_lines

_BATCH_BYTES = 1 << 20
_MAX_BATCH_ROWS = 1024


def csv_rows(blocks: Iterator[str], where: str, delimiter: str, *, quoted: bool | None) -> Rows:
    """Records named by the first row. Every cell is text: `NA` and `007` stay as they are."""
    rows = _cells(blocks, where, delimiter, quoted)
    header_line, header = next(rows, (0, []))
    names = [name.strip() for name in header]
    if repeated := [name for name, times in Counter(names).items() if name and times > 1]:
        raise InputError(
            f"{where}, line {header_line}: two columns are called {repeated[0]!r:.60}; rename one"
        )
    unnamed = [index for index, name in enumerate(names) if not name]
    for index in unnamed:
        names[index] = f"column {index + 1}"
    for line, cells in rows:
        if len(cells) != len(names):
            raise InputError(
                f"{where}, line {line}: {len(cells)} cells, but the header on line {header_line} "
                f"has {len(names)}; remove any title above the header or note below the table, "
                "and put quotes around cells that hold the delimiter"
            )
        if cells[1:] == header[1:] != [] and cells[0].lstrip("\ufeff").strip('"') == header[0]:
            continue  # the header again, in files that were joined end to end
        record = dict(zip(names, cells, strict=True))
        for index in unnamed:
            if not cells[index]:
                del record[names[index]]
        yield line, record


def _cells(
    blocks: Iterator[str], where: str, delimiter: str, quoted: bool | None
) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not empty, each with the line on which it starts."""
    first = next(blocks, "")
    header = next(iter(first.lstrip()[:1000].splitlines()), "")
    if delimiter not in header:
        with suppress(csv.Error):  # one column has no delimiter
            delimiter = csv.Sniffer().sniff(header, delimiters=",;\t|").delimiter
    csv.field_size_limit(max(csv.field_size_limit(), MAX_DOCUMENT_BYTES))
    in_doubt = quoted is None and delimiter == "\t" and '"' not in header
    row_lines: list[str] = []

    def lines() -> Iterator[str]:
        for text in split_lines(chain([first], blocks), where):
            row_lines.append(text)
            yield text + "\n"

    reader = csv.reader(
        lines(),
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if quoted is False else csv.QUOTE_MINIMAL,
        skipinitialspace=0 < header.count(delimiter) == header.count(delimiter + " "),
        strict=True,
    )
    line = 1
    try:
        for cells in reader:
            if in_doubt and _quotes_may_be_text(row_lines, cells):
                raise InputError(
                    f"{where}, line {line}: the quotes here may enclose a cell or be part of the "
                    "text; set `quoted: true` or `quoted: false`"
                )
            row_lines.clear()
            if cells == [""] or any(map(str.strip, cells)):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{where}, line {line}: {_explain(error)}") from None


def _quotes_may_be_text(lines: list[str], cells: list[str]) -> bool:
    """Most TSV files quote nothing, and there a speech of several lines would become one row."""
    return (
        any(line.startswith('"') or '\t"' in line for line in lines)
        and not any('""' in line for line in lines)
        and all(line.count("\t") + 1 == len(cells) for line in lines if line)
    )


def _explain(error: csv.Error) -> str:
    if "field limit" in str(error):
        return f"a quote is never closed, or {TOO_LARGE}"
    if "new-line" in str(error):
        return "a carriage return stands outside quotes; save the file with LF or CRLF line ends"
    return (
        "a quoted cell is not closed where it ends; double the quotes inside it, "
        "or set `quoted: false` if quotes in this file are plain text"
    )


def parquet_rows(file: File) -> Rows:
    import pyarrow.parquet as pq

    with open_file(file, seekable=True) as stream:
        table = pq.ParquetFile(
            stream, buffer_size=BLOCK_BYTES, pre_buffer=False, page_checksum_verification=True
        )
        groups = [table.metadata.row_group(index) for index in range(table.num_row_groups)]
        row_bytes = max((g.total_byte_size // max(g.num_rows, 1) for g in groups), default=0)
        batch_rows = min(_BATCH_BYTES // (row_bytes + 1) + 1, _MAX_BATCH_ROWS)
        done = 0
        for batch in table.iter_batches(batch_rows, use_threads=False):
            with reading(f"{file.where}, rows {done + 1} to {done + len(batch)}"):
                records = batch.to_pylist(maps_as_pydicts="strict")
            yield from enumerate(records, done + 1)
            done += len(records)
