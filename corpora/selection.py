"""Make a corpus smaller, or one document."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator

from xxhash import xxh3_64_intdigest

from pplflow.config.errors import InputError
from pplflow.corpora.documents import MAX_DOCUMENT_BYTES, Document

_BLANK_LINE = "\n\n"


def sample_slices(documents: Iterable[Document], size: int) -> Iterator[Document]:
    """Keep the `size` documents of each slice that rank highest by hash, in source order."""
    kept: dict[tuple[str, str], list[tuple[int, int, Document]]] = defaultdict(list)
    for position, document in enumerate(documents):
        # Each copy of a text draws its own rank, or one lucky text would fill the sample.
        rank = xxh3_64_intdigest(document.fingerprint.encode(), seed=document.occurrence)
        heap = kept[document.language, document.domain]
        push = heapq.heappush if len(heap) < size else heapq.heappushpop
        push(heap, (rank, position, document))
    by_position = {position: document for heap in kept.values() for _, position, document in heap}
    yield from (by_position[position] for position in sorted(by_position))


def join_documents(documents: Iterable[Document], name: str) -> Iterator[Document]:
    """Yield the whole corpus as one document called `name`."""
    texts: list[str] = []
    languages: set[str] = set()
    domains: set[str] = set()
    size = -len(_BLANK_LINE)
    for document in documents:
        size += len(_BLANK_LINE) + len(document.text.encode())
        if size > MAX_DOCUMENT_BYTES:
            raise InputError(
                f"corpus {name!r}: this protocol scores it as one document, which is over the "
                f"limit of {MAX_DOCUMENT_BYTES // 10**6} MB; use `sliding`, or a sample"
            )
        texts.append(document.text)
        if document.text.strip():
            languages.add(document.language)
            domains.add(document.domain)
    yield Document(_BLANK_LINE.join(texts), name, _shared(languages), _shared(domains))


def _shared(labels: set[str]) -> str:
    return next(iter(labels)) if len(labels) == 1 else "mixed"
