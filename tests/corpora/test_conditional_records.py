import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from corpus_files import open_corpus, read, refusal, write, write_jsonl
from hypothesis import given, settings
from hypothesis import strategies as st

from pplflow.corpora.multiple_choice import hellaswag_item

HELLASWAG = {
    "activity_label": "Making tea",
    "ctx_a": "[header] How to brew [title] Boil water. [step] Wait.",
    "ctx_b": "then TOM",
    "ctx": "Water boils. then TOM",
    "endings": [" pours it. [substeps] Slowly ", "[title] sings."],
    "label": 1,
}
NAMED = {"context_field": "q", "endings_field": "options", "answer_field": "right"}


@pytest.fixture
def jsonl(tmp_path):
    return lambda *records: write_jsonl(tmp_path / "a.jsonl", records)


def test_hellaswag_is_recognised_and_cleaned(jsonl):
    corpus = open_corpus(jsonl(HELLASWAG))
    [item] = corpus.documents
    assert corpus.kind == "choice"
    assert item.text == "Making tea: How to brew. Boil water. Wait. Then tom"
    assert item.endings == (" pours it. Slowly", "  sings.")
    assert (item.answer, item.category) == (1, "making tea")


def test_hellaswag_with_only_ctx_is_not_capitalised(jsonl):
    record = {key: value for key, value in HELLASWAG.items() if not key.startswith("ctx_")}
    assert read(jsonl(record))[0].text == "Making tea: Water boils. then TOM"


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["[", "]", " ", "\n", "a", " [title]"])).map("".join))
def test_tags_go_as_by_the_obvious_pattern(text):
    stripped = f"Making tea: {text}".strip().replace(" [title]", ". ")
    expected = re.sub(r"\[.*?\]", "", stripped).replace("  ", " ")
    assert hellaswag_item(("ctx",), "activity_label", HELLASWAG | {"ctx": text})[0] == expected


def test_unlabelled_items_have_no_answer(jsonl):
    bare = {key: value for key, value in HELLASWAG.items() if key != "label"}
    path = jsonl(bare, *(bare | {"label": label} for label in ("", None, -1, "0")))
    assert [item.answer for item in read(path)] == [None, None, None, None, 0]


@pytest.mark.parametrize(
    ("right", "form"),
    [(1, None), (1.0, None), ("1", None), ("B", None), ("blue", None), ("2", "from-1")],
)
def test_an_answer_is_a_number_a_letter_or_the_ending(jsonl, right, form):
    path = jsonl({"q": "Sky:", "options": ["red", "blue"], "right": right})
    [item] = read(path, **NAMED, answer_format=form)
    assert (item.text, item.endings, item.answer) == ("Sky:", (" red", " blue"), 1)


@pytest.mark.parametrize(
    ("options", "right", "cause"),
    [
        (["1", "2"], "1", "fits 2 of the 2"),
        (["a", "b"], 2, "fits none"),
        (["a", ""], 0, "ending is empty"),
        (["a"], 0, "two or more"),
        ("ab", 0, "not a list"),
    ],
)
def test_doubtful_items_are_refused(jsonl, options, right, cause):
    message = refusal(jsonl({"q": "?", "options": options, "right": right}), **NAMED)
    assert "a.jsonl, line 1" in message
    assert cause in message


def test_endings_may_be_columns(tmp_path):
    path = write(tmp_path / "a.csv", "q,A,B,C,right,subject\n1+0 = ,1,2,,1,Sums\n")
    options = {"endings_field": ["A", "B", "C"], "answer_format": "text"}
    [item] = read(path, **NAMED | options, category_field="subject")
    assert (item.endings, item.answer, item.category, item.meta) == (("1", "2"), 0, "sums", "{}")


def test_the_last_word_keeps_its_space(jsonl):
    corpus = open_corpus(jsonl({"text": "a b\nc  d\n"}, {"text": "solo"}), completion="last-word")
    assert corpus.kind == "completion"
    assert [(d.text, d.endings) for d in corpus.documents] == [
        ("a b\nc ", (" d",)),
        ("", ("solo",)),
    ]


def test_a_completion_follows_its_prompt_as_it_is(jsonl):
    path = jsonl({"prompt": "Ans", "completion": "wer"}, {"prompt": "a", "completion": None})
    corpus = open_corpus(path, joined=True)
    assert [(d.text, d.endings) for d in corpus.documents] == [("Ans", ("wer",))]
    assert (corpus.kind, corpus.empty) == ("completion", 1)


def test_a_turn_without_content_keeps_its_call(jsonl):
    question = {"role": "user", "content": "Weather?"}
    call = {"role": "assistant", "function_call": {"name": "f", "arguments": '{"city": "Oslo"}'}}
    corpus = open_corpus(
        jsonl(
            {"messages": [question, call], "functions": [{"name": "f"}]},
            {"messages": [question, {"role": "assistant", "content": None}]},
        )
    )
    [chat] = corpus.documents
    called = {"type": "function", "function": {"name": "f", "arguments": {"city": "Oslo"}}}
    assert json.loads(chat.text) == {
        "messages": [question, {"role": "assistant", "content": "", "tool_calls": [called]}],
        "tools": [{"type": "function", "function": {"name": "f"}}],
    }
    assert (corpus.kind, corpus.empty) == ("chat", 1)


def test_a_chat_is_the_same_in_every_form(tmp_path, jsonl):
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    parts = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]
    sharegpt = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]
    jsonl(*({"messages": form} for form in (turns, parts, sharegpt, json.dumps(turns))))
    padded = [turn | {"name": None} for turn in turns]
    pq.write_table(pa.table({"messages": [padded]}), tmp_path / "b.parquet")
    assert [json.loads(chat.text) for chat in read(tmp_path)] == [{"messages": turns}] * 5


def test_kinds_are_not_mixed_in_one_corpus(tmp_path, jsonl):
    jsonl(HELLASWAG)
    write(tmp_path / "b.txt", "plain")
    assert "a corpus of its own" in refusal(tmp_path)
