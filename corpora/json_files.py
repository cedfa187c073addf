"""JSON Lines, JSON arrays and indented objects, one record at a time."""

import json
import re
from collections.abc import Iterator
from itertools import chain, count
from typing import Any

from pydantic_core import from_json

from pplflow.config.errors import InputError
from pplflow.corpora.documents import TOO_LARGE
from pplflow.corpora.text import MAX_ROW_CHARACTERS, Record, Rows, split_lines

_SPANS_LINES = re.compile(r"\s*(\[|\{[ \t]*\n)")
_NOT_SPACE = re.compile(r"[^ \t\r\n]")
_DECODER = json.JSONDecoder()


def json_rows(blocks: Iterator[str], where: str) -> tuple[str, Rows]:
    """What a file's records are counted in, `line` or `item`, and the records."""
    first = next(blocks, "")
    blocks = chain([first], blocks)
    if _SPANS_LINES.match(first):
        return "item", _items(_Cursor(blocks, where))
    return "line", _lines(blocks, where)


def _lines(blocks: Iterator[str], where: str) -> Rows:
    for number, line in enumerate(split_lines(blocks, where), 1):
        try:
            value = from_json(line, cache_strings="keys")
        except ValueError as error:
            if not line.strip():
                continue
            reason = str(error).replace("line 1 column", "column")
            raise _malformed(where, number, reason) from None
        yield number, value if type(value) is dict else _record(value, f"{where}, line {number}")


class _Cursor:
    """A position in JSON text, of which only the value in hand is held in memory."""

    def __init__(self, blocks: Iterator[str], where: str) -> None:
        self.where = where
        self._blocks = blocks
        self._text = ""
        self._at = 0
        self._first_line = 1

    def peek(self) -> str:
        """Move to the next character that is not a space, and return it; nothing at the end."""
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._at = len(self._text)
            if not self._read_more():
                return ""
        self._at = found.start()
        return found[0]

    def skip(self, mark: str) -> bool:
        found = self.peek() == mark
        self._at += found
        return found

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, self._at = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # A cut inside a word or an escape is reported at its start, a little way back.
                may_be_cut = "Unterminated" in error.msg or error.pos > len(self._text) - 16
                if not (may_be_cut and self._read_more()):
                    self._at = error.pos
                    raise self.malformed(error.msg.removesuffix(" at")) from None
            except (RecursionError, ValueError):
                raise self.malformed("nested too deeply, or a number is too long") from None
            else:
                return value

    def malformed(self, reason: str) -> InputError:
        return _malformed(self.where, self._line(), reason)

    def _line(self) -> int:
        return self._first_line + self._text.count("\n", 0, self._at)

    def _read_more(self) -> bool:
        """At least double the unread text, so that parsing a long value again stays linear."""
        unread = self._text[self._at :]
        if len(unread) > MAX_ROW_CHARACTERS:
            raise InputError(f"{self.where}, line {self._line()}: {TOO_LARGE}")
        pieces, added = [unread], 0
        while added <= len(unread) and (block := next(self._blocks, "")):
            pieces.append(block)
            added += len(block)
        if added:
            self._first_line, self._text, self._at = self._line(), "".join(pieces), 0
        return added > 0


def _items(cursor: _Cursor) -> Rows:
    for number, value in zip(count(1), _values(cursor)):
        yield number, _record(value, f"{cursor.where}, item {number}")


def _values(cursor: _Cursor) -> Iterator[Any]:
    if not cursor.skip("["):
        while cursor.peek():
            yield cursor.value()
        return
    if not cursor.skip("]"):
        yield cursor.value()
        while cursor.skip(","):
            yield cursor.value()
        if not cursor.skip("]"):
            raise cursor.malformed("expected `,` or `]`")
    if cursor.peek():
        raise cursor.malformed("more follows the array")


def _record(value: Any, where: str) -> Record:
    if isinstance(value, dict):
        return value
    if value is None or isinstance(value, str):
        return {"text": value}
    raise InputError(f'{where}: expected an object such as {{"text": "..."}}, not {value!r:.40}')


def _malformed(where: str, line: int, reason: str) -> InputError:
    return InputError(f"{where}, line {line}: not valid JSON ({reason}); repair or remove it")
