"""Bytes to text, and text files to records."""

import codecs
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from typing import Any

from pplflow.config.errors import InputError
from pplflow.corpora.documents import MAX_DOCUMENT_BYTES, TOO_LARGE
from pplflow.corpora.files import File, open_file

Record = dict[str, Any]
Rows = Iterator[tuple[int, Record]]  # each record with its line, row or item, counted from 1

BLOCK_BYTES = 1 << 18
MAX_ROW_CHARACTERS = 4 * MAX_DOCUMENT_BYTES  # leaves room for escapes and other fields


def read_blocks(file: File, encoding: str) -> Iterator[str]:
    """A file's text in pieces, without a byte-order mark and with Windows line ends as `\\n`."""
    decoder = codecs.getincrementaldecoder(encoding)()
    line, held, at_start = 1, "", True
    with open_file(file) as stream:
        for data in chain(iter(lambda: stream.read(BLOCK_BYTES), b""), [b""]):
            try:
                block = held + decoder.decode(data, final=not data)
            except UnicodeDecodeError as error:
                line += error.object[: error.start].decode(error.encoding, "ignore").count("\n")
                raise InputError(
                    f"{file.where}, line {line}: byte {error.object[error.start]:#04x} is not "
                    f"valid {encoding}; repair the file, or set the corpus's `encoding`"
                ) from None
            if at_start and block:
                block, at_start = block.removeprefix("\ufeff"), False
            held = "\r" if data and block.endswith("\r") else ""  # its `\n` may come next
            block = block.removesuffix(held).replace("\r\n", "\n")
            line += block.count("\n")
            if block:
                yield block


def split_lines(blocks: Iterable[str], where: str) -> Iterator[str]:
    """Lines without their ends. U+2028, a form feed or a stray `\\r` in a line is text."""
    unfinished: list[str] = []
    length, line, ends_with_cr = 0, 1, None
    for block in blocks:
        if ends_with_cr is None:
            ends_with_cr = "\r" in block and "\n" not in block  # as Excel for Mac can save them
        *lines, rest = (block.replace("\r", "\n") if ends_with_cr else block).split("\n")
        if lines:
            lines[0] = "".join([*unfinished, lines[0]])
            unfinished, length = [], 0
            line += len(lines)
            yield from lines
        unfinished.append(rest)
        length += len(rest)
        if length > MAX_ROW_CHARACTERS:
            raise InputError(f"{where}, line {line}: {TOO_LARGE}")
    if length:
        yield "".join(unfinished)


def text_rows(blocks: Iterable[str], where: str, unit: str | None) -> Rows:
    """One record per line, per paragraph (a run of lines that are not blank), or for the file."""
    lines = enumerate(split_lines(blocks, where), 1)
    if unit == "line":
        for number, line in lines:
            yield number, {"text": line}
    elif unit == "paragraph":
        for is_blank, run in groupby(lines, key=lambda numbered: not numbered[1].strip()):
            if not is_blank:
                number, first = next(run)
                pieces = chain([first], ("\n" + line for _, line in run))
                yield number, {"text": _gather(pieces, f"{where}, line {number}")}
    else:
        yield 1, {"text": _gather(blocks, where)}


def _gather(pieces: Iterable[str], where: str) -> str:
    kept, length = [], 0
    for piece in pieces:
        kept.append(piece)
        length += len(piece)
        if length > MAX_DOCUMENT_BYTES:
            raise InputError(f"{where}: {TOO_LARGE}")
    return "".join(kept)
