import gzip
import os
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from corpus_files import read, refusal, texts, write, write_jsonl
from pydantic import ValidationError

from pplflow.config.corpus import CorpusConfig, without_credentials
from pplflow.config.errors import InputError
from pplflow.corpora.reader import check_corpus, source_signature


@pytest.fixture
def tree(tmp_path):
    root = tmp_path / "data[1]"
    for name in ("en/news/a.txt", "en/law/b.txt", "DE/news/a.txt", ".git/x.txt", "en/.hidden.txt"):
        write(root / name, name)
    return root


@pytest.fixture
def bucket(tmp_path):
    memory = fsspec.filesystem("memory")
    yield f"memory://{tmp_path.name}", memory
    memory.rm(tmp_path.name, recursive=True)


@pytest.mark.parametrize("path", [".", "**", "**/*.txt", "*", "*/*/?.txt", "../data[[]1]"])
def test_folders_and_globs_give_each_file_once_in_order(tree, path):
    config = CorpusConfig(path=path).anchored(tree)
    assert config.anchored(tree / "elsewhere") == config
    ids = [document.doc_id for document in read(config.path)]
    assert ids == ["DE/news/a.txt", "en/law/b.txt", "en/news/a.txt"]


def test_labels_come_from_folder_and_file_names(tree):
    documents = read(tree, language_from="top-folder", domain_from="folder")
    labels = [(document.language, document.domain) for document in documents]
    assert labels == [("de", "news"), ("en", "law"), ("en", "news")]
    assert [document.domain for document in read(tree, domain_from="file")] == ["a", "b", "a"]


def test_a_link_back_up_repeats_nothing(tree):
    (tree / "en" / "loop").symlink_to(tree)
    assert len(read(tree)) == 3
    assert len(read(CorpusConfig(path="**/*.txt").anchored(tree).path)) == 3


def test_a_partitioned_table_keeps_the_column_that_became_folders(tmp_path):
    table = pa.table({"text": ["a", "b", "c"], "lang": ["de", "pt br", None]})
    pq.write_to_dataset(table, tmp_path, partition_cols=["lang"])
    pq.write_metadata(table.schema, tmp_path / "_common_metadata")
    labels = {document.text: document.language for document in read(tmp_path)}
    assert labels == {"a": "de", "b": "pt br", "c": "unknown"}


def test_a_script_beside_data_files_is_not_scored_unasked(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"text": "data"}])
    write(tmp_path / "b.txt", "prose")
    assert texts(tmp_path) == ["data", "prose"]
    write(tmp_path / "download.py", "pass")
    assert "download.py: lies beside" in refusal(tmp_path)
    assert len(texts(tmp_path, format="text")) == 3


def test_notes_beside_data_files_are_not_scored(tmp_path):
    write(tmp_path / "README.md", "about")
    write(tmp_path / "main.py", "pass")
    assert texts(tmp_path) == ["about", "pass"]
    (tmp_path / "main.py").unlink()
    write(tmp_path / "_SUCCESS", "")
    write_jsonl(tmp_path / "a.jsonl", [{"text": "data"}])
    assert texts(tmp_path) == ["data"]


def test_the_check_sees_every_file_name_but_only_the_first_record(tmp_path):
    write(tmp_path / "a.jsonl", '{"text": "a"}\nbroken')
    check_corpus(CorpusConfig(path=tmp_path))
    write(tmp_path / "z.pdf", "")
    for path, cause in [("", "z.pdf: unknown format"), ("b.txt", "no such"), ("*.csv", "no such")]:
        with pytest.raises(InputError, match=cause):
            check_corpus(CorpusConfig(path=tmp_path / path))


def test_a_pipe_is_refused_before_any_of_it_is_lost(tmp_path):
    os.mkfifo(tmp_path / "a.txt")
    assert "save this stream to a file" in refusal(tmp_path / "a.txt")


def test_the_signature_follows_the_files(tmp_path):
    path = write(tmp_path / "a.txt", "one")
    signature = partial(source_signature, CorpusConfig(path=tmp_path))
    first, before = signature(), path.stat()
    assert signature() == first
    write(tmp_path / "new", "two").replace(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    second = signature()
    write(tmp_path / "b.txt", "three")
    assert len({first, second, signature()}) == 3
    assert source_signature(CorpusConfig(dataset="org/name")) is None


def test_object_stores_are_read_like_folders(bucket):
    url, memory = bucket
    memory.pipe(f"{url}/en/a.jsonl.gz", gzip.compress(b'{"text": "one"}'))
    memory.pipe(f"{url}/en/.partial.jsonl", b"{")
    with memory.open(f"{url}/fr/b.parquet", "wb") as stream:
        pq.write_table(pa.table({"text": ["deux"]}), stream)
    for path in (url, f"{url}/", f"{url}/*", f"{url}/**", f"{url}/*/*"):
        found = [(d.doc_id, d.language, d.text) for d in read(path, language_from="folder")]
        assert found == [("en/a.jsonl.gz:1", "en", "one"), ("fr/b.parquet:1", "fr", "deux")]
    assert texts(f"{url}/fr/b.parquet") == ["deux"]
    assert "no such file" in refusal(f"{url}/absent.txt")
    before = source_signature(CorpusConfig(path=url))
    memory.pipe(f"{url}/en/a.jsonl.gz", gzip.compress(b'{"text": "other"}'))
    assert source_signature(CorpusConfig(path=url)) != before


def test_a_signed_url_is_read_and_its_secrets_never_shown(tmp_path):
    write(tmp_path / "a.jsonl.gz", gzip.compress(b'{"text": "one"}'))
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://me:secret@127.0.0.1:{server.server_port}/{{}}.jsonl.gz?signature=secret"
        try:
            [document] = read(url.format("a"))
            message = refusal(url.format("absent"))
        finally:
            server.shutdown()
    assert (document.text, document.doc_id, document.domain) == ("one", "a.jsonl.gz:1", "a")
    assert "absent.jsonl.gz" in message
    assert "secret" not in message + CorpusConfig(path=url).origin


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("s3://key:se/cret@bucket/a.txt", "s3://bucket/a.txt"),
        ("ftp://me@work:se@cret@host/a.txt", "ftp://host/a.txt"),
        ("ftp://me:se?cret@host/a.txt", "ftp://host/a.txt"),
        ("az://box/a.txt?sv=1&sig=secret", "az://box/a.txt"),
        ("HTTPS://host/a.txt?secret", "HTTPS://host/a.txt"),
        ("http://host:80/a@1/b.txt", "http://host:80/a@1/b.txt"),
        ("s3://bucket/part-?.txt", "s3://bucket/part-?.txt"),
        ("hf://datasets/org/name@v1/a.txt", "hf://datasets/org/name@v1/a.txt"),
    ],
)
def test_a_url_loses_its_credentials_and_nothing_else(url, shown):
    assert without_credentials(url) == shown


CARD = """---
configs:
- config_name: en
  data_files: [{split: train, path: train.parquet}, {split: test, path: test.parquet}]
- config_name: fr
  data_files: [{split: test, path: fr.parquet}]
---
"""


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return datasets


def test_a_dataset_repository_is_read_by_subset_and_split(tmp_path, datasets):
    repository = write(tmp_path / "repo" / "README.md", CARD).parent
    for name in ("train", "test", "fr"):
        pq.write_table(pa.table({"text": [name, "007"]}), repository / f"{name}.parquet")
    documents = read(dataset=repository, subset="en", split="test")
    assert [(d.doc_id, d.text) for d in documents] == [("test:1", "test"), ("test:2", "007")]
    assert texts(dataset=repository, subset="fr") == ["fr", "007"]
    assert "one of train, test" in refusal(dataset=repository, subset="en")
    assert "'de'" in refusal(dataset=repository, subset="de")


def test_the_tables_and_json_of_a_dataset_keep_their_text(tmp_path, datasets):
    write(tmp_path / "tables/de/test.tsv", "text\tn\nNA\t1\n")
    write(tmp_path / "tables/en/test.tsv", "text\tn\n007\t2\n")
    found = [(document.doc_id, document.text) for document in read(dataset=tmp_path / "tables")]
    assert found == [("de/test.tsv:2", "NA"), ("en/test.tsv:2", "007")]
    write_jsonl(tmp_path / "json/test.jsonl", [{"text": "2020-01-02"}])
    assert texts(dataset=tmp_path / "json") == ["2020-01-02"]
    write(tmp_path / "lines/test.txt", "\ufeffone\r\ntwo\r\n")
    assert texts(dataset=tmp_path / "lines") == ["one", "two"]
    assert "remove `revision`" in refusal(dataset=tmp_path / "json", revision="v1")


def test_a_card_may_say_how_to_parse_its_tables(tmp_path, datasets):
    card = "---\nconfigs: [{config_name: a, data_files: a.csv, column_names: [n, text]}]\n---\n"
    write(tmp_path / "repo/README.md", card)
    write(tmp_path / "repo/a.csv", "1,NA\n2,words\n")
    assert texts(dataset=tmp_path / "repo") == ["NA", "words"]


def test_a_saved_dataset_gives_class_names_whatever_its_format(tmp_path, datasets):
    columns = {"text": ["a", "b"], "lang": ["en", "de"], "ends": [["x", "y"]] * 2, "key": [2, 1]}
    dataset = datasets.Dataset.from_dict(columns).class_encode_column("lang")
    dataset = dataset.class_encode_column("key").with_format("numpy", columns=["text"])
    dataset.save_to_disk(tmp_path / "saved")
    fields = {"context_field": "text", "endings_field": "ends", "answer_field": "key"}
    found = [(d.language, d.answer) for d in read(tmp_path / "saved", **fields)]
    assert found == [("en", 1), ("de", 0)]


def test_a_saved_dataset_is_read_by_its_path(tmp_path, datasets):
    splits = {name: datasets.Dataset.from_dict({"text": [name]}) for name in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    assert texts(tmp_path / "saved", split="test") == ["test"]
    assert texts(tmp_path / "saved" / "train") == ["train"]
    assert "set `split`" in refusal(dataset=tmp_path / "saved")


@pytest.mark.parametrize(
    ("source", "label"),
    [
        ({"path": "data/udhr.jsonl"}, "udhr"),
        ({"path": "c4.01.json.gz"}, "c4.01"),
        ({"path": "data/wiki.de/"}, "wiki.de"),
        ({"path": "news/*.jsonl.gz"}, "news"),
        ({"path": "news/**/*.txt"}, "news"),
        ({"path": "news/en-*.txt"}, "news-en"),
        ({"path": "s3://bucket/news/*.parquet"}, "news"),
        ({"dataset": "Salesforce/wikitext"}, "wikitext"),
        ({"path": "a.txt", "name": "Mine"}, "Mine"),
    ],
)
def test_a_corpus_is_named_after_its_source(tree, source, label):
    config = CorpusConfig(**source)
    assert config.label == config.anchored(tree).label == label


def test_only_local_paths_are_anchored(tree, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    assert CorpusConfig(path="~/a.txt").anchored(tree).path == "/home/me/a.txt"
    assert CorpusConfig(dataset="en/news").anchored(tree).dataset == str(tree / "en/news")
    assert CorpusConfig(dataset="org/name").anchored(tree).dataset == "org/name"


@pytest.mark.parametrize(
    "options",
    [
        {"path": None},
        {"dataset": "b"},
        {"language": "en", "language_field": "lang"},
        {"endings_field": "options"},
        {"encoding": "utf-9"},
        {"txt_field": "body"},
    ],
)
def test_options_that_cannot_work_are_refused(options):
    with pytest.raises(ValidationError):
        CorpusConfig(**{"path": "a.txt"} | options)


def test_local_files_need_no_heavy_library(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "a"}])
    script = (
        "import sys; from pplflow.config.corpus import CorpusConfig;"
        "from pplflow.corpora.reader import check_corpus;"
        "check_corpus(CorpusConfig(path=sys.argv[1]));"
        "print({'pyarrow', 'fsspec', 'datasets', 'numpy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, path], text=True) == "set()\n"
