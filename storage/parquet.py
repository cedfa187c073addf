"""Tables to Parquet bytes and back, sealed with a digest of the whole file.

Parquet's own checksums leave out the footer, whose statistics decide which rows a reader skips.
"""

import re
from collections.abc import Iterable, Sequence

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

_SEAL_PREFIX = b"pplflow-xxh128:"
_BLANK = b"0" * 32
_SEAL = re.compile(_SEAL_PREFIX + rb"([0-9a-f]{32})")

# Encodings apply only to a named leaf that has no dictionary.
_ENCODINGS = {
    "nll.list.element": "BYTE_STREAM_SPLIT",
    "nll_sum": "BYTE_STREAM_SPLIT",
    "row": "DELTA_BINARY_PACKED",
    "ids.list.element": "BYTE_STREAM_SPLIT",
}
_REPEATED = ["label_shard", "token_shard", "text_shard", "language", "domain", "device"]
_UNFILTERED = {"text", "meta", "versions"}


def encode(schema: pa.Schema, tables: Iterable[pa.Table]) -> bytes:
    """One sealed file, with a row group for each table."""
    names = set(schema.names)
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(
        sink,
        schema,
        compression="zstd",
        use_dictionary=schema.names if "evaluation" in names else _REPEATED,
        column_encoding={
            leaf: encoding
            for leaf, encoding in _ENCODINGS.items()
            if leaf.partition(".")[0] in names and "evaluation" not in names
        }
        or None,
        # Statistics leave NaN out, so a reader that trusts them would skip a broken checkpoint.
        write_statistics=[
            field.name
            for field in schema
            if field.name not in _UNFILTERED and not pa.types.is_floating(field.type)
        ],
        write_page_checksum=True,
        store_schema=False,
    ) as writer:
        for table in tables:
            writer.write_table(table)
        writer.add_key_value_metadata({"seal": _SEAL_PREFIX + _BLANK})
    blank: bytes = sink.getvalue().to_pybytes()
    head, _, tail = blank.rpartition(_SEAL_PREFIX + _BLANK)
    return b"".join([head, _SEAL_PREFIX, xxhash.xxh3_128_hexdigest(blank).encode(), tail])


def is_intact(data: bytes) -> bool:
    seal = _SEAL.match(data, max(data.rfind(_SEAL_PREFIX), 0))
    if seal is None:
        return False
    blank = b"".join([data[: seal.start(1)], _BLANK, data[seal.end(1) :]])
    return xxhash.xxh3_128_hexdigest(blank).encode() == seal[1]


def decode(data: bytes, columns: Sequence[str] | None = None) -> pa.Table:
    return pq.ParquetFile(pa.BufferReader(data)).read(columns, use_threads=False)
