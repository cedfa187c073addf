"""The document: what every source is turned into."""

from dataclasses import dataclass

from xxhash import xxh3_128_hexdigest

from pplflow.config.errors import InputError

MAX_DOCUMENT_BYTES = 32_000_000  # ten times War and Peace
TOO_LARGE = (
    f"the document is over the limit of {MAX_DOCUMENT_BYTES // 10**6} MB; "
    "split it (for a text file, set `unit: paragraph` or `unit: line`)"
)


# Never changed, but not frozen: that would add a quarter to the time of reading a sentence.
@dataclass(slots=True)
class Document:
    """One scored unit. Only `text` and `endings` decide its losses; the rest are labels."""

    # Plain text, the context of the endings, or a chat as JSON: {"messages": [...], "tools": [...]}
    text: str
    doc_id: str
    language: str
    domain: str
    meta: str = "{}"  # the source's other fields, as a JSON object
    endings: tuple[str, ...] = ()  # each follows `text` as it is, so it carries its own space
    answer: int | None = None  # index of the right ending, where it is known
    category: str | None = None
    occurrence: int = 0  # how many earlier documents of the corpus have the same fingerprint
    fingerprint: str = ""  # of `text` and `endings`; computed unless given

    def __post_init__(self) -> None:
        if not self.fingerprint:
            self.fingerprint = fingerprint_of(self.text, self.endings)


def content_bytes(text: str, endings: tuple[str, ...]) -> bytes:
    """Text and endings in UTF-8, parted by a byte that UTF-8 never uses."""
    if not endings:
        return text.encode()
    return b"\xff".join(piece.encode() for piece in (text, *endings))


def fingerprint_of(text: str, endings: tuple[str, ...] = ()) -> str:
    content = content_bytes(text, endings)
    if len(content) > MAX_DOCUMENT_BYTES:
        raise InputError(TOO_LARGE)
    return xxh3_128_hexdigest(content)
