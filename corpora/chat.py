"""Chats in the one form that transformers' chat templates take."""

import json
from contextlib import suppress
from typing import Any

from pplflow.config.errors import InputError
from pplflow.corpora.text import Record

_ROLES = {"human": "user", "prompter": "user", "function": "tool", "observation": "tool"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "bot", "ai"), "assistant")


def chat_text(messages: Any, tools: Any) -> str | None:
    """The chat as JSON, or None if the assistant neither says nor calls anything."""
    turns = [_turn(message) for message in _objects(messages, "messages")]
    answers = (turn for turn in turns if turn["role"] == "assistant")
    if not any(turn["content"].strip() or turn.get("tool_calls") for turn in answers):
        return None
    chat = {"messages": turns}
    if functions := _objects(tools, "tools"):
        chat["tools"] = [_as_tool(function) for function in functions]
    return json.dumps(chat, ensure_ascii=False, default=str)


def _turn(message: Record) -> Record:
    role = message.pop("role", None) or message.pop("from", None)  # `from`, `value`: ShareGPT
    if not isinstance(role, str):
        raise InputError('a message has no role; write it as {"role": "user", "content": "..."}')
    role = role.strip().lower()
    calls = _objects(message.pop("tool_calls", None), "tool calls")
    if (call := message.pop("function_call", None)) is not None:  # OpenAI's older form
        calls += _objects([call], "function calls")
    if not calls and role == "assistant" and message.keys().isdisjoint({"content", "value"}):
        for key in ("text", "message", "parts"):
            if key in message:
                raise InputError(f"a message has its words under {key!r}; rename that to 'content'")
    content = _words(message.pop("content", None) or message.pop("value", None))
    turn = {"role": _ROLES.get(role, role), "content": content, **message}
    if calls:
        turn["tool_calls"] = [_as_call(call) for call in calls]
    return turn


def _words(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    parts = content if isinstance(content, list) else [content]
    texts = [part.get("text") if isinstance(part, dict) else None for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise InputError(f"a message holds {content!r:.40}, not text; only text can be scored")
    return "".join(map(str, texts))


def _as_tool(function: Record) -> Record:
    return function if "function" in function else {"type": "function", "function": function}


def _as_call(call: Record) -> Record:
    call = _as_tool(call)
    function = call["function"]
    if isinstance(function, dict) and isinstance(function.get("arguments"), str):
        # Templates serialise the arguments themselves, and would quote a string a second time.
        with suppress(ValueError, RecursionError):
            function["arguments"] = json.loads(function["arguments"])
    return call


def _objects(value: Any, what: str) -> list[Record]:
    """A list of objects, which tables hold as JSON text, without the nulls that Parquet adds."""
    if isinstance(value, str) and value.strip():
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if not value:
        return []
    if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
        raise InputError(f"the {what} must be a list of objects, not {value!r:.40}")
    return [{key: item for key, item in each.items() if item is not None} for each in value]
