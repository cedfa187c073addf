import json
import random
import tracemalloc
from collections import Counter

import pytest
from corpus_files import open_corpus, read, refusal, texts, write_jsonl
from hypothesis import given, settings
from hypothesis import strategies as st

from pplflow.corpora.documents import Document
from pplflow.corpora.repeats import Tally, UniqueIds


@pytest.fixture
def jsonl(tmp_path):
    return lambda *records: write_jsonl(tmp_path / "News.jsonl", records)


def test_usual_names_are_found_in_any_case_and_the_rest_is_meta(jsonl):
    corpus = open_corpus(jsonl({"Body": "a", "ID": 0, "Lang": " EN ", "DOMAIN": "Law", "n": [1]}))
    [document] = corpus.documents
    assert corpus.fields == {"text": "Body", "id": "ID", "language": "Lang", "domain": "DOMAIN"}
    assert (document.doc_id, document.language, document.domain) == ("0", "en", "law")
    assert json.loads(document.meta) == {"n": [1]}


def test_a_label_that_the_first_record_lacks_is_still_found(jsonl):
    extras = [{}, {"language": None}, {"language": "de"}, {"meta": {"lang": "fr"}}, {"meta": 1}]
    documents = read(jsonl(*({"text": "a", **extra} for extra in extras)))
    assert [d.language for d in documents] == ["unknown", "unknown", "de", "fr", "unknown"]
    assert {document.domain for document in documents} == {"news"}


def test_dotted_paths_reach_nested_fields(jsonl):
    path = jsonl({"doc": {"Words": "a", "set": "Law"}, "my.tongue": "de"})
    [d] = read(path, text_field="doc.words", domain_field="doc.set", language_field="my.tongue")
    assert (d.text, d.domain, d.language) == ("a", "law", "de")


def test_source_is_a_domain_only_in_dolma_files(jsonl):
    path = jsonl({"text": "a", "source": "wiki", "added": "2023"}, {"text": "b", "source": "url"})
    assert [document.domain for document in read(path)] == ["wiki", "news"]


def test_a_constant_label_wins_and_the_field_stays_in_meta(jsonl):
    [document] = read(jsonl({"text": "a", "lang": "eng"}), language="EN")
    assert (document.language, document.meta) == ("en", '{"lang":"eng"}')


def test_a_misspelt_field_is_not_taken_for_missing_labels(jsonl):
    message = refusal(jsonl({"text": "a", "meta": {"lang": "de"}}), language_field="meta.lnag")
    assert "'meta.lnag'" in message
    assert "'meta.lang'" in message


@pytest.mark.parametrize(
    "record", [{"title": "a", "url": "b"}, {"content": "a", "body": "b"}, {"article": "12"}]
)
def test_without_a_clear_text_field_the_fields_are_listed(jsonl, record):
    assert ", ".join(map(repr, record)) in refusal(jsonl(record))


def test_files_of_one_corpus_may_differ_in_their_fields(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"text": "one"}])
    write_jsonl(tmp_path / "b.jsonl", [{"article": "two or more words", "extra": 1}])
    assert texts(tmp_path) == ["one", "two or more words"]
    corpus = open_corpus(tmp_path)
    list(corpus.documents)
    assert corpus.fields == {"text": "text, article"}


def test_labels_are_found_in_meta_that_is_json_text(jsonl):
    path = jsonl({"text": "a", "meta": '{"lang": "de", "set": "law"}'}, {"text": "b", "meta": "{"})
    labels = [(d.language, d.domain) for d in read(path, domain_field="meta.set")]
    assert labels == [("de", "law"), ("unknown", "news")]


def test_the_assistant_is_known_by_its_other_names(jsonl):
    chats = ({"conversations": [{"from": name, "value": "a"}]} for name in ("ChatGPT", "bot"))
    assert len(read(jsonl(*chats))) == 2


def test_repeats_lose_no_document(jsonl):
    documents = read(jsonl(*({"id": "x", "text": text} for text in "abaa")))
    assert [document.doc_id for document in documents] == ["x", "x#2", "x#3", "x#4"]
    assert [document.occurrence for document in documents] == [0, 0, 1, 2]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.sampled_from([None, "a", "a#2", "a#2#2", "f:1", "f:1#2", "f:3"]), max_size=12))
def test_ids_are_unique_whatever_the_source_calls_its_records(wanted):
    ids = UniqueIds()
    got = [ids.of(own) if own else ids.of_place("f", n) for n, own in enumerate(wanted, 1)]
    assert len(set(got)) == len(wanted)


def test_the_tally_counts_as_a_dict_does():
    rng, tally, seen = random.Random(0), Tally(), Counter()
    for _ in range(100_000):
        text = str(rng.randrange(rng.choice([10, 100_000])))
        assert tally.add(text) == seen[text]
        seen[text] += 1


def test_the_tally_takes_a_few_bytes_per_string(monkeypatch):
    monkeypatch.setattr("pplflow.corpora.repeats.BUCKETS", 256)  # as full as on a large corpus
    tally, strings = Tally(), 20_000
    tracemalloc.start()
    for number in range(strings):
        tally.add(str(number))
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 7 * strings


def test_a_fingerprint_follows_the_content_and_no_label():
    def fingerprint(text, *endings, label="a"):
        return Document(text, label, label, label, endings=endings).fingerprint

    cuts = [("abc",), ("abc", ""), ("ab", "c"), ("a", "bc"), ("a", "b", "c"), ("a", "c", "b")]
    assert len({fingerprint(*cut) for cut in cuts}) == len(cuts)
    assert fingerprint("abc") == fingerprint("abc", label="b")
