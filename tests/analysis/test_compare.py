import json
import shutil

import numpy as np
import pytest
from synthetic_store import Corpus, SyntheticStore, documents

from pplflow.analysis import compare_checkpoints
from pplflow.config.errors import InputError
from pplflow.corpora.documents import Document

NEWS = Corpus("news", documents("en", 30) + documents("es", 30))


@pytest.fixture
def store(tmp_path):
    return SyntheticStore(tmp_path)


@pytest.fixture
def before():
    return np.random.default_rng(0).gamma(4, 1, (60, 20))


def compare(store, old, new, **options):
    names = [store.add(step, losses) for step, losses in enumerate((old, new))]
    return compare_checkpoints(store.location, *names, **options)


def test_a_change_comes_with_its_interval_and_its_cause(store, before):
    after = before + np.random.default_rng(1).normal(0, 0.1, before.shape)
    after[30:] += 0.2
    after[40, 5:10] += 8
    spanish, english = (found := compare(store, {NEWS: before}, {NEWS: after})).slices
    assert (spanish.language, spanish.finding, spanish.share_worse) == ("es", "worse", 1)
    assert spanish.change == pytest.approx(np.expm1((after - before)[30:].mean()), rel=1e-5)
    assert 0 < spanish.low < spanish.change < spanish.high
    assert (english.finding, english.low < 0 < english.high) == ("no difference", True)
    cause = found.explanations[0]
    assert cause.documents[0].doc_id == cause.passages[0].doc_id == "es-web-10"
    assert cause.documents[0].share == pytest.approx(44 / 160, abs=0.02)
    assert cause.passages[0].text == NEWS.documents[40].text
    assert [piece.after for piece in cause.passages[0].pieces] == pytest.approx(after[40])


def test_the_token_type_that_carries_a_change_is_named(store, before):
    rivers = np.array(NEWS.pieces) == b" river"
    cause = compare(store, {NEWS: before}, {NEWS: before + rivers}).explanations[0]
    top = cause.token_types[0]
    assert (top.token, top.share) == (" river", pytest.approx(1))
    assert top.count in (rivers[:30].sum(), rivers[30:].sum())


def test_passages_are_whole_characters_though_tokens_are_fragments(store):
    text = "日本語のテキスト🙂" * 8
    texts = Corpus("cjk", [Document(text, "only", "ja", "web")], tokenizer="bytes")
    losses = np.ones((1, len(text.encode())))
    worse = losses + (np.arange(losses.size) > 100) * (np.arange(losses.size) < 133)
    passage = compare(store, {texts: losses}, {texts: worse}).explanations[0].passages[0]
    assert passage.text in text
    assert [piece.before for piece in passage.pieces] == [len(c.encode()) for c in passage.text]
    assert passage.change == 32


def test_pruned_token_losses_leave_the_rest_of_the_explanation(store, before, tmp_path):
    names = [store.add(step, {NEWS: before + step}) for step in (0, 1)]
    for folder in (tmp_path / "scores").glob("[0-9a-f]*"):
        shutil.rmtree(folder)
    cause = compare_checkpoints(store.location, *names).explanations[0]
    assert "pruned" in cause.note
    assert (cause.worse_documents, len(cause.documents), cause.passages) == (30, 5, ())


def test_documents_pair_by_text_not_by_id_or_place(store, before):
    moved = [Document(d.text, str(n), d.language, d.domain) for n, d in enumerate(NEWS.documents)]
    edited = Corpus("news", documents("en", 2, first=99) + moved[::-1])
    found = compare(store, {NEWS: before}, {edited: np.vstack([before[:2] + 9, before[::-1]])})
    assert [(row.change, row.documents) for row in found.slices] == [(0, 30)] * 2
    assert "Only the 60 shared documents" in found.notes[0]


def test_other_tokenizers_compare_in_bits_per_byte_only(store, before):
    by_bytes = Corpus("news", NEWS.documents, tokenizer="bytes")
    found = compare(store, {NEWS: before}, {by_bytes: before.sum(axis=1) * 1.1})
    english = next(row for row in found.slices if row.language == "en")
    assert (english.metric, english.finding) == ("bpb", "worse")
    assert english.change == pytest.approx(0.1)
    assert english.baseline == pytest.approx(before[:30].sum() / NEWS.bytes[:30].sum() / np.log(2))
    assert found.explanations[0].documents
    assert not found.explanations[0].passages


def test_a_change_that_hardware_could_cause_is_marked_and_fails_no_gate(store, before):
    found = compare(store, {NEWS: before}, {NEWS: before + 0.0005}, fail_above=0)
    assert {(row.finding, row.exceeds) for row in found.slices} == {("negligible", False)}


@pytest.mark.parametrize(("percent", "exceeds"), [(None, False), (5, True), (10.4, False)])
def test_a_gate_fails_only_when_significantly_exceeded(store, before, percent, exceeds):
    after = before + 0.1 + np.tile([0.05, -0.05], 30)[:, None]
    found = compare(store, {NEWS: before}, {NEWS: after}, fail_above=percent)
    assert found.slices[0].change == pytest.approx(0.1052, abs=1e-4)
    assert found.slices[0].exceeds == exceeds


def test_a_nan_is_broken_fails_any_gate_and_is_pointed_at(store, before):
    after = before.copy()
    after[3, 7] = np.nan
    found = compare(store, {NEWS: before}, {NEWS: after}, fail_above=1000)
    assert [(row.finding, row.exceeds) for row in found.slices] == [
        ("broken", True),
        ("negligible", False),
    ]
    assert found.explanations[0].passages[0].doc_id == "en-web-3"


def test_clustering_by_a_field_widens_the_interval_of_documents_that_move_together(store):
    texts = documents("en", 120)
    for number, document in enumerate(texts):
        document.meta = json.dumps({"source": {"site": number // 10}})
    sites, losses = Corpus("sites", texts), np.full(120, 60.0)
    moves = np.repeat(np.random.default_rng(0).normal(0, 1, 12), 10)
    plain, by_site = (
        compare(store, {sites: losses}, {sites: losses + moves}, cluster_by=field).slices[0]
        for field in (None, "source.site")
    )
    assert by_site.high - by_site.low > 3 * (plain.high - plain.low)
    with pytest.raises(InputError, match="no document has a field 'host'"):
        compare(store, {sites: losses}, {sites: losses}, cluster_by="host")


@pytest.mark.parametrize(("words", "finding"), [(1000, "worse"), (100, "unjudged")])
def test_few_documents_are_clustered_by_blocks_of_tokens_if_there_are_enough(store, words, finding):
    books, rng = Corpus("books", documents("en", 2, words=words)), np.random.default_rng(0)
    old, new = ({books: rng.normal(mean, 0.3, (2, words))} for mean in (3, 3.2))
    (row,) = compare(store, old, new).slices
    assert (row.finding, row.low is None) == (finding, finding == "unjudged")


def test_accuracy_is_compared_on_labelled_items(store):
    quiz = Corpus("quiz", documents("en", 101), "choice")
    names = [
        store.add(step, {quiz: [50.0] * 100 + [None]}, correct={quiz: np.arange(101) < known})
        for step, known in enumerate((80, 50))
    ]
    found = compare_checkpoints(store.location, *names, fail_above=10)
    row = next(row for row in found.slices if row.metric == "acc")
    assert (row.baseline, row.candidate, row.change) == pytest.approx((0.8, 0.5, -0.3))
    assert (row.finding, row.documents, row.exceeds) == ("worse", 100, True)
    assert row.low < row.change < row.high < 0


def test_the_protocol_that_both_were_scored_under_is_the_one_compared(store, before):
    names = [store.add(step, {NEWS: before}) for step in (0, 1)]
    store.add(1, {NEWS: before + 1}, window=64)
    assert {row.change for row in compare_checkpoints(store.location, *names).slices} == {0}


def test_checkpoints_that_share_nothing_are_refused(store, before):
    with pytest.raises(InputError, match="share no scored document"):
        compare(store, {NEWS: before}, {Corpus("other", NEWS.documents): before})


def test_the_interval_in_bits_per_byte_is_that_of_the_ratio(store, before):
    by_bytes, sums = Corpus("news", NEWS.documents, tokenizer="bytes"), before.sum(axis=1)
    row = compare(store, {NEWS: sums}, {by_bytes: sums * 1.3}).slices[0]
    assert (row.low, row.high) == pytest.approx((0.3, 0.3))


def test_scoring_half_of_each_document_does_not_change_bits_per_byte(store):
    half = Corpus("news", NEWS.documents, tokenizer="bytes", sizes=(NEWS.tokens, NEWS.bytes // 2))
    row = compare(store, {NEWS: NEWS.bytes * 1.0}, {half: half.bytes * 1.0}).slices[0]
    assert (row.baseline, row.change) == pytest.approx((row.candidate, 0))


def test_accuracy_intervals_cover_the_truth_though_few_answers_change(store):
    quiz = Corpus(
        "quiz", [d for n in range(400) for d in documents(f"l{n}", 30, words=2)], "choice"
    )
    draws = np.random.default_rng(0).random(12_000)
    names = [
        store.add(step, {quiz: np.ones(12_000)}, correct={quiz: draws < known})
        for step, known in enumerate((0.6, 0.5))
    ]
    rows = [r for r in compare_checkpoints(store.location, *names).slices if r.metric == "acc"]
    assert np.mean([row.low <= -0.1 <= row.high for row in rows]) >= 0.93
