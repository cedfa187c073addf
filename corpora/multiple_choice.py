"""Multiple-choice records as a context, its endings and the right one's index."""

import re
from collections.abc import Sequence
from typing import Any

from pplflow.config.corpus import AnswerFormat, CorpusConfig
from pplflow.config.errors import InputError
from pplflow.corpora.fields import is_null, look_up, required, required_text
from pplflow.corpora.labels import as_label
from pplflow.corpora.text import Record

Item = tuple[str, tuple[str, ...], int | None, str | None]  # text, endings, answer, category

# The second branch passes over a `[` that is never closed in one step, which keeps this linear.
_TAG = re.compile(r"\[[^]\n]*]|(\[[^]\n]*)")


def hellaswag_item(context_fields: tuple[str, ...], category_field: str, record: Record) -> Item:
    """Prepared as lm-evaluation-harness does it, so that the figures can be compared."""
    start, *end = (required_text(record, field) for field in context_fields)
    context = " ".join([start, *map(str.capitalize, end)])
    context = _clean(f"{required_text(record, 'activity_label')}: {context}")
    endings = _checked([_clean(ending) for ending in _listed(record, "endings")])
    answer = _answer(look_up(record, "label"), endings, "from-0")
    category = as_label(required(record, category_field)) or None
    return context, tuple(" " + ending for ending in endings), answer, category


def named_item(
    context_field: str, endings_field: str | tuple[str, ...], config: CorpusConfig, record: Record
) -> Item:
    context = required_text(record, context_field)
    if isinstance(endings_field, str):
        endings = _listed(record, endings_field)
    else:
        endings = [required_text(record, field) for field in endings_field]
        while endings and not endings[-1]:  # this item has fewer endings than there are columns
            endings.pop()
    _checked(endings)
    answer = category = None
    if config.answer_field:
        answer = _answer(look_up(record, config.answer_field), endings, config.answer_format)
    if config.category_field:
        category = as_label(look_up(record, config.category_field)) or None
    space = " " if context[-1:].strip() else ""
    spaced = tuple(ending if ending[0].isspace() else space + ending for ending in endings)
    return context, spaced, answer, category


def _clean(text: str) -> str:
    text = text.strip().replace(" [title]", ". ")
    return _TAG.sub(r"\1", text).replace("  ", " ")


def _listed(record: Record, field: str) -> list[str]:
    endings = required(record, field)
    if not isinstance(endings, list) or not all(isinstance(each, str) for each in endings):
        raise InputError(f"field {field!r} holds {endings!r:.40}, not a list of texts")
    return endings


def _checked(endings: list[str]) -> list[str]:
    if len(endings) < 2:
        raise InputError(f"an item needs two or more endings, not {len(endings)}; remove it")
    if not all(map(str.strip, endings)):
        raise InputError("an ending is empty and would win for being short; remove it or the item")
    return endings


def _answer(value: Any, endings: Sequence[str], form: AnswerFormat | None) -> int | None:
    """The index that a number, a letter or the ending's own text stands for."""
    if isinstance(value, bool | float) and not is_null(value) and float(value).is_integer():
        value = int(value)  # pandas makes floats of a column with gaps
    spelled = "" if is_null(value) else str(value).strip()
    readings: set[int] = set()
    if form == "text" or (form is None and isinstance(value, str)):
        readings.update([i for i, ending in enumerate(endings) if ending.strip() == spelled][:1])
    if not readings and spelled in ("", "-1"):
        return None
    if form != "text" and re.fullmatch("[0-9]{1,6}", spelled):
        readings.add(int(spelled) - (form == "from-1"))
    elif form != "text" and re.fullmatch("[A-Za-z]", spelled):
        readings.add(ord(spelled.upper()) - ord("A"))
    readings &= set(range(len(endings)))
    if len(readings) == 1:
        return readings.pop()
    raise InputError(
        f"the answer {value!r:.40} fits {len(readings) or 'none'} of the {len(endings)} endings; "
        "correct it, or set `answer_format` to from-0, from-1 or text"
    )
