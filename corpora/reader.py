"""Read a corpus: its parts' records in, labelled documents out."""

from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import chain, islice
from typing import Any

from pydantic_core import PydanticSerializationError, to_json

from pplflow.config.choices import Kind
from pplflow.config.corpus import CorpusConfig
from pplflow.config.errors import InputError
from pplflow.corpora.content import Content, find_content
from pplflow.corpora.documents import Document, fingerprint_of
from pplflow.corpora.fields import MISSING, list_fields, look_up, required_text
from pplflow.corpora.labels import as_id, as_label, default_labels, find_layout
from pplflow.corpora.repeats import Tally, UniqueIds
from pplflow.corpora.selection import join_documents, sample_slices
from pplflow.corpora.sources import Part, read_parts, source_signature
from pplflow.corpora.text import Record, Rows

__all__ = ["Corpus", "check_corpus", "read_corpus", "source_signature"]

_OPTIONAL_FIELDS = ("id_field", "language_field", "domain_field", "answer_field", "category_field")


def check_corpus(config: CorpusConfig) -> None:
    """Fail at once on what the files' names and the first document can show."""
    next(Corpus(config).documents)


def read_corpus(
    config: CorpusConfig, *, sample: int | None = None, joined: bool = False
) -> "Corpus":
    """Stream a corpus: all of it or `sample` documents per slice, apart or joined into one."""
    # Published figures join empty rows too, so leaving them out would change the text.
    corpus = Corpus(config, keep_blanks=joined and sample is None)
    if sample is not None:
        corpus.documents = sample_slices(corpus.documents, sample)
    if joined and corpus.kind == "text":
        corpus.documents = join_documents(corpus.documents, config.label)
    return corpus


class Corpus:
    """One pass over a corpus. `empty` and `fields` are final once `documents` is exhausted."""

    def __init__(self, config: CorpusConfig, *, keep_blanks: bool = False) -> None:
        self._config = config
        self._ids = UniqueIds()
        self._texts = Tally()
        self._has_content = False
        self._example: Record = {}
        # A misspelt option must not pass for a field that some records lack.
        self._unseen = {
            option: path for option in _OPTIONAL_FIELDS if (path := getattr(config, option))
        }
        self._content_fields: dict[str, dict[str, None]] = {}  # files may differ in them
        self.empty = 0
        self.fields: dict[str, str] = {}  # role -> the field that filled it

        parts = self._recognised_parts()
        first = next(parts, None)
        if first is None:
            raise InputError(f"{config.origin}: nothing to score, as it has no records")
        self.kind: Kind = first[1].kind
        self._keep_blanks = keep_blanks and self.kind == "text"
        documents = self._read(chain([first], parts))
        self.documents: Iterator[Document] = chain(list(islice(documents, 1)), documents)

    def _recognised_parts(self) -> Iterator[tuple[Part, Content, Rows]]:
        for part in read_parts(self._config):
            if first := next(part.rows, None):
                number, self._example = first
                try:
                    content = find_content(self._example, part, self._config)
                except InputError as error:
                    raise InputError(f"{part.locate(number)}: {error}") from None
                yield part, content, chain([first], part.rows)

    def _read(self, parts: Iterator[tuple[Part, Content, Rows]]) -> Iterator[Document]:
        config = self._config
        for part, content, rows in parts:
            if content.kind != self.kind:
                raise InputError(
                    f"{part.where}: holds {content.kind} records, but the files before it hold "
                    f"{self.kind}; give each kind a corpus of its own"
                )
            for role, field in content.fields.items():
                used = self._content_fields.setdefault(role, {})
                unit = f"each {config.unit or part.counted_in}"
                used[unit if part.format == "text" else field] = None
                self.fields[role] = ", ".join(used)
            yield from self._read_part(part, content, rows)
        if not self._has_content:
            raise InputError(f"{config.origin}: nothing to score, as all its texts are empty")
        for option, path in self._unseen.items():
            raise InputError(
                f"{config.origin}: no record has {path!r}, which `{option}` names; "
                f"the fields are {list_fields(self._example)}"
            )

    def _read_part(self, part: Part, content: Content, rows: Rows) -> Iterator[Document]:
        """The loop that every record passes through: all that can be is looked up before it."""
        default_language, default_domain = default_labels(self._config, part)
        own_name = part.name if part.counted_in == "file" else ""
        extract, ids, count_text = content.extract, self._ids, self._texts.add
        taken = tuple(content.fields.values())
        layout_of = lru_cache(maxsize=256)(
            partial(find_layout, content=taken, config=self._config, used=self.fields)
        )
        for number, record in rows:
            try:
                if self._unseen:
                    self._cross_off(record)
                layout = layout_of(tuple(record))
                if item := extract(record):
                    self._has_content = True
                elif self._keep_blanks:
                    item = required_text(record, content.fields["text"]), (), None, None
                else:
                    self.empty += 1
                    continue
                text, endings, answer, category = item
                fingerprint = fingerprint_of(text, endings)
                own_id = as_id(layout.id(record)) if layout.id else own_name
                document = Document(
                    text,
                    ids.of(own_id) if own_id else ids.of_place(part.name, number),
                    (layout.language and as_label(layout.language(record))) or default_language,
                    (layout.domain and as_label(layout.domain(record))) or default_domain,
                    _as_json({key: record[key] for key in layout.others})
                    if layout.others
                    else "{}",
                    endings,
                    answer,
                    category,
                    count_text(fingerprint),
                    fingerprint,
                )
            except InputError as error:
                raise InputError(f"{part.locate(number)}: {error}") from None
            except (UnicodeEncodeError, PydanticSerializationError):
                raise InputError(
                    f"{part.locate(number)}: holds a lone surrogate such as \\ud83d, which is half "
                    "a character, or nests too deeply; repair or remove the record"
                ) from None
            yield document

    def _cross_off(self, record: Record) -> None:
        self._unseen = {
            option: path
            for option, path in self._unseen.items()
            if look_up(record, path) is MISSING
        }


def _as_json(fields: dict[str, Any]) -> str:
    """Strict JSON: NaN, and objects such as images, become null."""
    return to_json(fields, inf_nan_mode="null", bytes_mode="base64", fallback=_null).decode()


def _null(_: object) -> None:
    return None
