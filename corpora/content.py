"""Decide what in a record is scored: text, choices, a completion or a chat."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from pplflow.config.choices import Kind
from pplflow.config.corpus import CorpusConfig
from pplflow.config.errors import InputError
from pplflow.corpora.chat import chat_text
from pplflow.corpora.fields import MISSING, find_key, list_fields, look_up, required, required_text
from pplflow.corpora.multiple_choice import Item, hellaswag_item, named_item
from pplflow.corpora.sources import Part
from pplflow.corpora.text import Record

# Without a field called `text`, exactly one of these must hold text.
_TEXT_NAMES = ("content", "contents", "raw_content", "page_content", "raw_text", "body")
# These are as often a number or a file's name, so they count only if they hold several words.
_DOUBTFUL_NAMES = ("document", "article", "passage", "paragraph", "sentence", "story", "code")
_SEVERAL_WORDS = 3


@dataclass(frozen=True, slots=True)
class Content:
    kind: Kind
    fields: dict[str, str]  # role -> the field that fills it
    extract: Callable[[Record], Item | None]  # None where there is nothing to score


def find_content(first: Record, part: Part, config: CorpusConfig) -> Content:
    """Follow the config, else recognise the part's first record."""
    if config.context_field and config.endings_field:
        return _named_choices(config.context_field, config.endings_field, config)
    if config.prompt_field and config.completion_field:
        return _completions(config.prompt_field, config.completion_field)
    if config.messages_field:
        return _chats(config.messages_field, first)
    key = partial(find_key, tuple(first))
    field = "text" if part.format == "text" else config.text_field or key("text")
    if field is None and not config.completion and (content := _recognise(first, config)):
        return content
    field = field or _only_text_field(first, part)
    if look_up(first, field) is MISSING:
        raise _no_text_field(f"no field {field!r}", first, part)
    if config.completion:
        return Content("completion", {"text": field}, partial(_last_word, field))
    return Content("text", {"text": field}, partial(_plain, field))


def _recognise(first: Record, config: CorpusConfig) -> Content | None:
    key = partial(find_key, tuple(first))
    if key("activity_label") and key("endings") and key("ctx", "ctx_a"):
        halves = {"context": "ctx_a", "context end": "ctx_b"}
        fields = halves if key("ctx_a") and key("ctx_b") else {"context": "ctx"}
        category = config.category_field or "activity_label"
        extract = partial(hellaswag_item, tuple(fields.values()), category)
        fields |= {"endings": "endings", "category": category}
        return Content("choice", fields | ({"answer": "label"} if key("label") else {}), extract)
    if messages := key("messages", "conversations", "conversation"):
        return _chats(messages, first)
    if (prompt := key("prompt")) and (completion := key("completion")):
        return _completions(prompt, completion)
    return None


def _only_text_field(first: Record, part: Part) -> str:
    fields = []
    for name in (*_TEXT_NAMES, *_DOUBTFUL_NAMES):
        if (key := find_key(tuple(first), name)) and isinstance(first[key], str | None):
            words = (first[key] or "").split(maxsplit=_SEVERAL_WORDS)
            if name in _TEXT_NAMES or len(words) >= _SEVERAL_WORDS:
                fields.append(key)
    if len(fields) == 1:
        return fields[0]
    raise _no_text_field("no clear text field", first, part)


def _no_text_field(problem: str, first: Record, part: Part) -> InputError:
    advice = "name it with --text-field or `text_field`"
    if part.format in ("csv", "tsv"):
        advice += ", and make sure that the first row is the header, with no title above it"
    return InputError(f"{problem} among {list_fields(first)}; {advice}")


def _named_choices(context: str, endings: str | tuple[str, ...], config: CorpusConfig) -> Content:
    each = [endings] if isinstance(endings, str) else endings
    roles = (
        ["endings"] if isinstance(endings, str) else [f"ending {n + 1}" for n in range(len(each))]
    )
    fields = {"context": context, **dict(zip(roles, each, strict=True))}
    optional = {"answer": config.answer_field, "category": config.category_field}
    fields |= {role: field for role, field in optional.items() if field}
    return Content("choice", fields, partial(named_item, context, endings, config))


def _completions(prompt: str, completion: str) -> Content:
    def extract(record: Record) -> Item | None:
        context, ending = required_text(record, prompt), required_text(record, completion)
        return (context, (ending,), 0, None) if ending.strip() else None

    return Content("completion", {"prompt": prompt, "completion": completion}, extract)


def _chats(messages: str, first: Record) -> Content:
    def extract(record: Record) -> Item | None:
        tools = find_key(tuple(record), "tools", "functions")
        text = chat_text(required(record, messages), record[tools] if tools else None)
        return (text, (), None, None) if text else None

    tools = find_key(tuple(first), "tools", "functions")
    return Content("chat", {"messages": messages} | ({"tools": tools} if tools else {}), extract)


def _plain(field: str, record: Record) -> Item | None:
    text = record.get(field)
    if type(text) is not str:
        text = required_text(record, field)
    return (text, (), None, None) if text and not text.isspace() else None


def _last_word(field: str, record: Record) -> Item | None:
    context, space, word = required_text(record, field).rstrip().rpartition(" ")
    return (context, (space + word,), 0, None) if word else None
