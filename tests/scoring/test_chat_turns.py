import json

import pytest
from tiny_models import CHAT_TEMPLATE, tiny_tokenizer

from pplflow.config.errors import InputError
from pplflow.scoring.encoder import Encoder
from pplflow.scoring.protocols import resolve_protocol

BOS = 0
CHAT = [
    {"role": "system", "content": "Answer it."},
    {"role": "user", "content": "Where is the sun? Say: In the east."},
    {"role": "assistant", "content": "In the east."},
    {"role": "user", "content": "Und später?"},
    {"role": "assistant", "content": "Später im Westen."},
]
CALL = {
    "role": "assistant",
    "content": None,
    "tool_calls": [{"type": "function", "function": {"name": "find", "arguments": {"q": "sun"}}}],
}


def template(body):
    return CHAT_TEMPLATE.replace("{{ message.content }}", body)


def encode(messages, tools=None, **options):
    tokenizer = tiny_tokenizer(**options)
    encoder = Encoder(tokenizer, resolve_protocol("sliding", limit=64))
    (encoded,) = encoder.encode("chat", [json.dumps({"messages": messages, "tools": tools})])[0]
    ids = encoded.sequence.ids
    return encoded, tokenizer.decode(ids[encoded.sequence.scored]), tokenizer.decode(ids)


def test_only_the_assistant_s_turns_and_their_end_tokens_are_scored():
    encoded, scored, whole = encode(CHAT)
    assert scored == "In the east.<|end|>Später im Westen.<|end|>"
    assert whole == tiny_tokenizer().apply_chat_template(CHAT, tokenize=False)
    assert (encoded.bytes, encoded.words) == (len("In the east.Später im Westen.".encode()), 6)
    assert not encoded.altered


@pytest.mark.parametrize(
    ("opening", "adds_bos", "prefix"),
    [
        ("{{ bos_token }}", True, (BOS,)),
        ("{{ bos_token }}", False, (BOS,)),
        ("{{ bos_token }}{{ bos_token }}", True, (BOS,)),
        ("", True, (BOS,)),
        ("", False, ()),
    ],
)
def test_bos_comes_once_whoever_adds_it(opening, adds_bos, prefix):
    encoded, scored, _ = encode(CHAT[:3], chat_template=opening + CHAT_TEMPLATE, adds_bos=adds_bos)
    assert encoded.sequence.prefix == prefix
    assert BOS not in encoded.sequence.ids
    assert scored == "In the east.<|end|>"


def test_a_turn_that_the_template_renders_empty_is_not_scored():
    encoded, scored, _ = encode([CHAT[1], CALL])
    assert (scored, encoded.bytes) == ("", 0)
    assert encode([CHAT[1], CALL, CHAT[3], CHAT[2]])[1] == "In the east.<|end|>"


def test_a_tool_call_is_scored_as_the_template_writes_it():
    calls = "{% for call in message.tool_calls %}{{ call.function | tojson }}{% endfor %}"
    body = "{{ message.content }}" + calls
    messages = [CHAT[1], CALL, {"role": "tool", "content": "east"}, CHAT[2]]
    tools = [{"type": "function", "function": {"name": "find"}}]
    opening = "{{ tools[0].function.name }}!"
    _, scored, whole = encode(messages, tools, chat_template=opening + template(body))
    assert scored == '{"name": "find", "arguments": {"q": "sun"}}<|end|>In the east.<|end|>'
    assert whole.startswith("find!")


def test_a_tool_s_reply_is_not_scored_where_the_template_puts_it_inside_the_turn():
    inside = (
        "{% for m in messages if m.role != 'tool' %}<|turn|>{{ m.content }}"
        "{% if m.tool_calls %}call:{{ m.tool_calls[0].function.name }}<|turn|>"
        "{% for reply in messages if reply.role == 'tool' %}reply:{{ reply.content }}{% endfor %}"
        "{% else %}<|end|>{% endif %}{% endfor %}"
    )
    messages = [CHAT[1], CALL, {"role": "tool", "content": "west"}, CHAT[2]]
    _, scored, whole = encode(messages, chat_template=inside)
    assert "reply:west" in whole
    assert scored == "call:find<|turn|>In the east.<|end|>"


def test_turns_are_found_where_the_template_trims_them():
    messages = [CHAT[1], {"role": "assistant", "content": "  East.\n"}]
    assert (
        encode(messages, chat_template=template("{{ message.content | trim }}"))[1]
        == "East.<|end|>"
    )


def test_turns_are_found_where_the_template_drops_earlier_reasoning():
    body = "{{ message.content if loop.last else message.content.split('</think>')[-1] }}"
    thought = {"role": "assistant", "content": "<think>Hm.</think>East."}
    _, scored, _ = encode([CHAT[1], thought, CHAT[3], thought], chat_template=template(body))
    assert scored == "East.<|end|><think>Hm.</think>East.<|end|>"


def test_a_template_without_end_tokens_scores_the_words_alone():
    plain = "{% for m in messages %}{{ m.role }}:\n{{ m.content }}\n\n{% endfor %}"
    assert encode(CHAT, chat_template=plain)[1] == "In the east.Später im Westen."


def test_today_s_date_does_not_reach_the_tokens():
    dated = "{{ strftime_now('%Y-%m-%d') }}" + CHAT_TEMPLATE
    assert encode(CHAT, chat_template=dated)[2].startswith("2024-07-26")


@pytest.mark.parametrize(
    ("messages", "chat_template", "cause"),
    [
        (CHAT, None, "no chat template"),
        (CHAT, "{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        (CHAT, "{{ messages[0].content }}", "leaves out the assistant's text"),
        ([{"content": "Hello"}], CHAT_TEMPLATE, "Give it a role"),
        ([{"role": "user", "content": [{"type": "image"}]}], CHAT_TEMPLATE, "as strings"),
    ],
)
def test_a_chat_that_cannot_be_rendered_is_refused(messages, chat_template, cause):
    with pytest.raises(InputError, match=cause):
        encode(messages, chat_template=chat_template)
