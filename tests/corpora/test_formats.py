import bz2
import csv
import gzip
import io
import json
import lzma
from datetime import date
from decimal import Decimal
from unittest.mock import patch

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from corpus_files import open_corpus, read, refusal, texts, write, write_jsonl
from hypothesis import given, settings
from hypothesis import strategies as st

from pplflow.corpora.documents import MAX_DOCUMENT_BYTES

TRICKY = ["NA", "null", "007", "2020-01-02", " padded ", 'a, "b";\tc\nd', "e\u0301\u2028ไทย 🙂\x00"]


def as_jsonl(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode()


def as_table(records, **dialect):
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, records[0], **dialect)
    writer.writeheader()
    writer.writerows(records)
    return buffer.getvalue().encode()


def as_parquet(records):
    buffer = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(records), buffer, row_group_size=3)
    return buffer.getvalue()


WRITERS = {
    "a.jsonl": as_jsonl,
    "lines.json": as_jsonl,
    "array.json": lambda records: json.dumps(records).encode(),
    "indented.json": lambda records: json.dumps(records, indent=2, ensure_ascii=False).encode(),
    "objects.json": lambda records: "\n".join(json.dumps(r, indent=2) for r in records).encode(),
    "a.json.gz": lambda records: gzip.compress(as_jsonl(records)),
    "a.jsonl.zst": lambda records: pa.compress(as_jsonl(records), "zstd", asbytes=True),
    "a.jsonl.bz2": lambda records: bz2.compress(as_jsonl(records)),
    "a.jsonl.xz": lambda records: lzma.compress(as_jsonl(records)),
    "A.CSV": as_table,
    "semicolons.csv": lambda records: as_table(records, delimiter=";"),
    "excel.csv": lambda records: b"\xef\xbb\xbf" + as_table(records).replace(b"c\nd", b"c\r\nd"),
    "a.tsv": lambda records: as_table(records, delimiter="\t"),
    "a.parquet": as_parquet,
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_keeps_text_ids_and_labels(tmp_path, name):
    records = [{"id": f"00{n}", "lang": "NA", "text": text} for n, text in enumerate(TRICKY)]
    documents = read(write(tmp_path / name, WRITERS[name](records)))
    assert [{"id": d.doc_id, "lang": "NA", "text": d.text} for d in documents] == records
    assert {document.language for document in documents} == {"na"}


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.lists(st.text('a\\"\n,; é🙂\u2028]}').map("x{}".format), min_size=1, max_size=5),
    st.sampled_from(["a.jsonl", "array.json", "indented.json", "objects.json", "A.CSV"]),
    st.integers(12, 40),
)
def test_where_a_block_ends_changes_nothing(tmp_path_factory, written, name, block_bytes):
    content = WRITERS[name]([{"ok": True, "text": text} for text in written])
    path = write(tmp_path_factory.getbasetemp() / name, content)
    with patch("pplflow.corpora.text.BLOCK_BYTES", block_bytes):
        assert texts(path) == written


@pytest.mark.parametrize(
    ("unit", "expected"),
    [
        (None, {"a.md": " one\ntwo\rtoo \n \n\nthree\n"}),
        ("line", {"a.md:1": " one", "a.md:2": "two\rtoo ", "a.md:5": "three"}),
        ("paragraph", {"a.md:1": " one\ntwo\rtoo ", "a.md:5": "three"}),
    ],
)
@pytest.mark.parametrize(("mark", "end"), [("", "\n"), ("\ufeff", "\r\n")])
def test_text_files_are_cut_by_unit(tmp_path, unit, expected, mark, end):
    path = write(tmp_path / "a.md", mark + " one\ntwo\rtoo \n \n\nthree\n".replace("\n", end))
    assert {document.doc_id: document.text for document in read(path, unit=unit)} == expected


@pytest.mark.parametrize(
    "content",
    [
        "\nid,text\n\n1,one\n,\n2,two\n\n",
        "id, text\n1, one\n2, two",
        "id,text\r1,one\r2,two\r",
        "id,text\n1,one\nid,text\n2,two\n",
        "\ufeffid,text\n1,one\n\ufeffid,text\n2,two\n",
        ",id,text,,\n0,1,one,,\n1,2,two,,\n",
    ],
)
def test_untidy_tables_read_as_the_clean_one(tmp_path, content):
    documents = read(write(tmp_path / "a.csv", content))
    assert [(d.doc_id, d.text) for d in documents] == [("1", "one"), ("2", "two")]


def test_quotes_in_a_table_can_be_text(tmp_path):
    path = write(tmp_path / "a.tsv", 'id\ttext\n1\t"Hello," she said\n')
    assert "quoted: false" in refusal(path)
    assert texts(path, quoted=False) == ['"Hello," she said']


def test_a_speech_over_two_rows_of_a_tsv_is_never_merged_unasked(tmp_path):
    path = write(tmp_path / "a.tsv", 'id\ttext\n1\t"We will.\n2\tWe must."\n')
    assert "line 2: the quotes here" in refusal(path)
    assert texts(path, quoted=False) == ['"We will.', 'We must."']
    assert texts(path, quoted=True) == ["We will.\n2\tWe must."]


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_a_tsv_that_a_library_quoted_needs_no_option(tmp_path, quoting):
    written = ["plain", '"Yes."', "two\n\nlines", "a\ttab"]
    table = as_table([{"id": 1, "text": t} for t in written], delimiter="\t", quoting=quoting)
    assert texts(write(tmp_path / "a.tsv", table)) == written


def test_a_title_is_named_as_the_cause_when_the_text_field_is_given(tmp_path):
    path = write(tmp_path / "a.csv", "My corpus,\nid,words\n1,a\n")
    assert "title above" in refusal(path, text_field="words")


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_named_never_guessed(tmp_path, encoding):
    path = write(tmp_path / "a.txt", "café".encode(encoding))
    assert "`encoding`" in refusal(path)
    assert texts(path, encoding=encoding) == ["café"]


GOOD = b'{"text": "fine"}\n'
BAD_FILES = [
    ("a.jsonl", GOOD + b'\n{"text": "cut\n' + GOOD, "a.jsonl, line 3: not valid JSON"),
    ("a.jsonl", GOOD * 20_000 + b'{"text": "\xe9"}\n', "a.jsonl, line 20001: byte 0xe9"),
    ("a.jsonl", GOOD + b'{"text": "\\ud83d"}\n', "a.jsonl, line 2"),
    ("a.jsonl", GOOD + b'{"text": 12}\n', "line 2: field 'text' holds 12"),
    ("a.jsonl", GOOD + b'{"txet": "a"}\n', "line 2: no field 'text'; the fields are 'txet'"),
    ("a.jsonl", GOOD + b"[1]\n", "line 2: expected an object"),
    ("a.jsonl", b'{"text": ""}\n{"text": null}\n', "nothing to score"),
    ("a.jsonl", b"", "nothing to score"),
    ("a.json", b'[{"text": "a"},\n{"text": "b"}\n{"text": "c"}]', "line 3: not valid JSON"),
    ("a.json", b'[{"text": "a"},\n{"text": "b"}', "line 2: not valid JSON"),
    ("a.json", b'[{"text": "a"}]\n[{"text": "b"}]', "line 2: not valid JSON"),
    ("a.json", b"[" * 100_000, "nested too deeply"),
    *(
        ("a.json", b'["a", {"text": "b", "%s": "\\ud83d"}]' % key, "item 2: holds a lone surrogate")
        for key in (b"text", b"id", b"language", b"other")
    ),
    ("a.json.gz", gzip.compress(GOOD * 100)[:-12], "a.json.gz: cannot be read"),
    ("a.jsonl.zst", pa.compress(GOOD * 100, "zstd", asbytes=True)[:-4], "zst: cannot be read"),
    ("a.csv", b'id,text\n1,"two\nlines"\n2,a,b\n', "a.csv, line 4: 3 cells"),
    ("a.csv", b'id,text\n1,"open\n2,b\n', "a.csv, line 2: a quoted cell is not closed"),
    ("a.csv", b"My corpus\nid,text\n1,a\n", "title above"),
    ("a.csv", b"My corpus,\nid,text\n1,a\n", "title above"),
    ("a.csv", b"text,text\na,b\n", "two columns"),
    ("a.txt", b"one\ntwo \xe2\x82", "a.txt, line 2: byte 0xe2"),
    ("a.parquet", b"not Parquet", "a.parquet: cannot be read"),
    ("a.xlsx", b"PK", "unknown format"),
    ("part-00000", GOOD, "looks like JSON"),
    ("a.jsonl.train", GOOD, "looks like JSON"),
]


@pytest.mark.parametrize(("name", "content", "cause"), BAD_FILES, ids=[bad[2] for bad in BAD_FILES])
def test_bad_input_is_refused_with_its_place(tmp_path, name, content, cause):
    assert cause in refusal(write(tmp_path / name, content))


def test_a_format_can_be_named(tmp_path):
    assert texts(write(tmp_path / "part-00000", GOOD), format="json") == ["fine"]


@pytest.mark.parametrize(
    ("name", "form"),
    [("a.txt", "%s"), ("a.jsonl", '{"text": "%s"}'), ("a.json", '["%s"]'), ("a.csv", "text\n%s")],
)
def test_a_long_document_is_read_and_one_past_the_limit_refused(tmp_path, name, form):
    long = "word " * 4_000_000
    assert texts(write(tmp_path / name, form % long)) == [long]
    too_long = "x" * (MAX_DOCUMENT_BYTES + 1)
    assert "over the limit of 32 MB" in refusal(write(tmp_path / name, form % too_long))
    (tmp_path / name).unlink()


def test_empty_and_null_texts_are_counted(tmp_path):
    records = [{"text": text} for text in (None, "", "a", " \n", float("nan"))]
    corpus = open_corpus(write_jsonl(tmp_path / "a.jsonl", records))
    assert [document.doc_id for document in corpus.documents] == ["a.jsonl:3"]
    assert corpus.empty == 4


def test_meta_is_json_that_duckdb_parses(tmp_path):
    odd = {"day": date(2020, 1, 2), "nan": float("nan"), "raw": b"\xff", "price": Decimal("1.50")}
    [document] = read(write(tmp_path / "a.parquet", as_parquet([{"text": "a", **odd}])))
    query = "SELECT json_extract_string(?, ['day', 'nan', 'price'])"
    assert duckdb.execute(query, [document.meta]).fetchall() == [(["2020-01-02", None, "1.50"],)]
