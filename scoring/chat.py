"""Conversations through the model's chat template: only the assistant's turns are scored."""

import json
import re
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import partial
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from pplflow.config.errors import InputError
from pplflow.scoring.endings import common_prefix_length
from pplflow.scoring.loading import first_line
from pplflow.scoring.sequences import Encoded, TokenSequence
from pplflow.scoring.tokenizing import TextTokenizer

Message = dict[str, Any]
Render = Callable[[list[Message]], bytes]
Turn = tuple[int, int]  # where an assistant's turn starts and ends in the rendered bytes

# Some templates print today's date, which would change the losses from one night to the next.
_TODAY = datetime(2024, 7, 26)
_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")

_MARK = "\x1a\ue000\x1a"
_PLACEHOLDER = {"role": "assistant", "content": _MARK}


def encode_chats(tokenizer: TextTokenizer, chats: Sequence[str]) -> list[Encoded]:
    if not tokenizer.original.chat_template:
        raise InputError(
            "The tokenizer has no chat template, so it cannot score conversations. "
            "Use a chat model, or name its tokenizer with --tokenizer."
        )
    rendered = [_render_chat(tokenizer.original, json.loads(chat)) for chat in chats]
    ids = tokenizer.ids([source.decode() for source, _ in rendered], parse_specials=True)
    added = tokenizer.original.added_tokens_decoder
    specials = {index for index, token in added.items() if token.special}
    return [
        _encode_chat(tokenizer, source, turns, each, specials)
        for (source, turns), each in zip(rendered, ids, strict=True)
    ]


def _encode_chat(
    tokenizer: TextTokenizer, source: bytes, turns: list[Turn], ids: list[int], specials: set[int]
) -> Encoded:
    boundaries = tokenizer.boundaries(source, ids, parse_specials=True)
    scored = np.zeros(len(ids), dtype=np.bool_)
    size, words, altered = 0, 0, False
    for start, end in turns:
        said = source[start:end]
        if not said.strip():  # no content, or a tool call that this template leaves out
            continue
        first = int(boundaries.searchsorted(start, side="right")) - 1
        stop = int(boundaries.searchsorted(end))
        size += len(said)
        words += len(said.decode(errors="ignore").split())
        altered |= said.strip() not in tokenizer.spell(ids[first:stop])
        # A turn that ends inside a special token is closed by that token.
        last = stop - 1 if boundaries[stop] > end and ids[stop - 1] in specials else stop
        scored[first : _end_of_turn(tokenizer, ids, last, specials)] = True
    # The template may write BOS, the tokenizer may add it, or both.
    written = next((at for at, index in enumerate(ids) if index != tokenizer.bos), len(ids))
    prefix = tokenizer.start if written else tokenizer.own_bos
    if not prefix and scored[:1].any():
        raise InputError("Nothing comes before a chat's first answer. Start it with a question.")
    sequence = TokenSequence(
        prefix, np.array(ids[written:], dtype=np.int32), scored[written:], bool(tokenizer.own_bos)
    )
    return Encoded(sequence, size, words, altered)


def _end_of_turn(tokenizer: TextTokenizer, ids: list[int], stop: int, specials: set[int]) -> int:
    """Move `stop` past the special token that closes the turn: the model must produce it too."""
    for at in range(stop, len(ids)):
        if ids[at] in specials:
            return at + 1
        if tokenizer.pieces[ids[at]].strip():
            break
    return stop


def _render_chat(
    tokenizer: PreTrainedTokenizerBase, chat: dict[str, Any]
) -> tuple[bytes, list[Turn]]:
    messages = [_standard(message) for message in chat["messages"]]
    render = partial(_render, tokenizer, chat.get("tools") or None)
    source = render(messages)
    turns = _verbatim_turns(render, messages, source)
    if turns is None:
        answers = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
        turns = [_rewritten_turn(render, messages, at, source) for at in answers]
    return source, turns


def _verbatim_turns(render: Render, messages: list[Message], source: bytes) -> list[Turn] | None:
    """Find all turns with one more rendering, if the template only copies or trims them."""
    if any(each.get("tool_calls") for each in messages):
        return None
    marked = [_PLACEHOLDER if each["role"] == "assistant" else each for each in messages]
    answers = [each["content"] for each in messages if each["role"] == "assistant"]
    *leads, tail = render(marked).split(_MARK.encode())
    if len(leads) != len(answers):
        return None
    for trim in (str, str.strip):
        rebuilt, turns = bytearray(), []
        for lead, answer in zip(leads, answers, strict=True):
            start = len(rebuilt) + len(lead)
            rebuilt += lead + trim(answer).encode()
            turns.append((start, len(rebuilt)))
        if rebuilt + tail == source:
            return turns
    return None


def _rewritten_turn(render: Render, messages: list[Message], at: int, source: bytes) -> Turn:
    """A turn is what changes when it is swapped for another, be it a tool call or reasoning."""
    # Where later messages leave this turn as it is, drop them: some templates put a tool's reply
    # inside the turn that called it, and others refuse a reply whose call was swapped away.
    if source.startswith(so_far := render(messages[: at + 1])):
        source, messages = so_far, messages[: at + 1]
    swapped = render([*messages[:at], _PLACEHOLDER, *messages[at + 1 :]])
    lead, mark, tail = swapped.partition(_MARK.encode())
    if not mark:
        raise InputError(
            "The chat template leaves out the assistant's text, so there is nothing to score. "
            "Name a tokenizer with another template with --tokenizer."
        )
    start = common_prefix_length(source, lead)
    return start, len(source) - common_prefix_length(source[start:][::-1], tail[::-1])


def _render(
    tokenizer: PreTrainedTokenizerBase, tools: list[Any] | None, messages: list[Message]
) -> bytes:
    try:
        template = _DATE_CALL.sub(
            lambda call: repr(_TODAY.strftime(call[2])), tokenizer.get_chat_template(tools=tools)
        )
        text = tokenizer.apply_chat_template(
            messages, tools=tools, chat_template=template, tokenize=False
        )
        return str(text).encode()
    except Exception as error:  # a template is a program, and may raise anything
        opening = messages[0]["content"][:40] if messages else ""
        raise InputError(
            f"The chat template refuses the chat that starts {opening!r}: {first_line(error)}"
        ) from None


def _standard(message: Message) -> Message:
    """Templates add the content to a string, so a turn that has none gets an empty one."""
    content = (message.get("content") or "") if isinstance(message, dict) else None
    if not isinstance(content, str) or not isinstance(message.get("role"), str):
        raise InputError(
            f"Cannot read the message {message!r:.60}. Give it a role and a content, as strings."
        )
    return message | {"content": content}
