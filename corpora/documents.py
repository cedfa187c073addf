"""The document: what every source is turned into."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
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
