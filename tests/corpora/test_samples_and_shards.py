import random
from collections import Counter

import pytest
from corpus_files import read, texts, write, write_jsonl

from pplflow.corpora.documents import Document
from pplflow.corpora.shards import MAX_SHARD_BYTES, MEAN_SHARD_BYTES, MIN_SHARD_BYTES, cut_shards

RECORDS = [{"text": f"text {n}", "language": "en" if n % 20 else "de"} for n in range(100)]


def test_a_sample_is_per_slice_in_source_order_and_inside_larger_ones(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", RECORDS)
    assert Counter(document.language for document in read(path, sample=8)) == {"en": 8, "de": 5}
    small, large = texts(path, sample=3), texts(path, sample=8)
    assert set(small) < set(large)
    assert large == [text for text in texts(path) if text in large]


def test_a_sample_depends_on_the_texts_alone(tmp_path):
    shuffled = [record | {"id": n} for n, record in enumerate(reversed(RECORDS))]
    first = texts(write_jsonl(tmp_path / "a.jsonl", RECORDS), sample=4)
    assert texts(write_jsonl(tmp_path / "b.jsonl", shuffled), sample=4) == first[::-1]


def test_copies_of_one_text_do_not_fill_a_sample(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", RECORDS * 10)
    assert len(set(texts(path, sample=10, language="en"))) > 5


def test_joining_keeps_empty_rows_and_marks_mixed_labels(tmp_path):
    records = [{"text": "a\n", "lang": "en"}, {"text": ""}, {"text": "b", "lang": "de"}]
    [whole] = read(write_jsonl(tmp_path / "wiki.jsonl", records), joined=True)
    assert (whole.text, whole.language, whole.domain) == ("a\n\n\n\n\nb", "mixed", "wiki")


def test_joining_leaves_one_text_file_as_it_is(tmp_path):
    assert texts(write(tmp_path / "a.raw", " \n = A = \n \n"), joined=True) == [" \n = A = \n \n"]


def random_texts(count, longest, seed=0):
    rng = random.Random(seed)
    return [rng.randbytes(rng.randrange(8, longest // 2)).hex() for _ in range(count)]


def shards_of(written):
    shards = cut_shards(Document(text, "", "", "") for text in written)
    return [tuple(document.text for document in shard) for shard in shards]


def size(shard):
    return sum(map(len, shard))


@pytest.mark.parametrize(("count", "longest"), [(100_000, 300), (2_000, 20_000)])
def test_shards_keep_order_and_size_and_survive_an_edit(count, longest):
    written = random_texts(count, longest)
    shards = shards_of(written)
    assert [text for shard in shards for text in shard] == written
    assert all(MIN_SHARD_BYTES <= size(shard) <= MAX_SHARD_BYTES for shard in shards[:-1])
    assert size(written) / len(shards) == pytest.approx(MEAN_SHARD_BYTES, rel=0.2)

    appended = written + random_texts(count // 100, longest, seed=1)
    edited = [*written[: count // 2], "edited", *written[count // 2 + 1 :]]
    for changed in (appended, edited, ["new", *written]):
        new_shards = set(shards_of(changed)) - set(shards)
        assert sum(map(size, new_shards)) < 0.05 * size(written)


def test_only_a_lone_document_makes_a_shard_too_large():
    huge = "x" * (MAX_SHARD_BYTES + 1)
    assert shards_of(["a", huge, "b"]) == [("a",), (huge,), ("b",)]
