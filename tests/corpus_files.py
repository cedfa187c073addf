"""Write small corpora and read them back."""

import json

import pytest

from pplflow.config.corpus import CorpusConfig
from pplflow.config.errors import InputError
from pplflow.corpora.reader import read_corpus


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def write_jsonl(path, records):
    return write(path, "".join(json.dumps(record) + "\n" for record in records))


def open_corpus(path=None, *, sample=None, joined=False, **options):
    return read_corpus(CorpusConfig(path=path, **options), sample=sample, joined=joined)


def read(path=None, **options):
    return list(open_corpus(path, **options).documents)


def texts(path=None, **options):
    return [document.text for document in read(path, **options)]


def refusal(path=None, **options):
    with pytest.raises(InputError) as caught:
        read(path, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)
