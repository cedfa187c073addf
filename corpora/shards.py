"""Cut documents into shards at places that their content decides."""

from collections.abc import Iterable, Iterator

from pplflow.corpora.documents import Document, content_bytes

MIN_SHARD_BYTES = 16 * 1024
MEAN_SHARD_BYTES = 64 * 1024
MAX_SHARD_BYTES = 256 * 1024

# Past the minimum, each byte has this chance in 2**32 of making its document a shard's last.
_CUT_CHANCE = 2**32 // (MEAN_SHARD_BYTES - MIN_SHARD_BYTES)


def cut_shards(documents: Iterable[Document]) -> Iterator[list[Document]]:
    """Group documents in order, so that an edit or an append changes only the shards near it."""
    shard: list[Document] = []
    filled = 0
    for document in documents:
        size = len(content_bytes(document.text, document.endings))
        if shard and filled + size > MAX_SHARD_BYTES:
            yield shard
            shard, filled = [], 0
        shard.append(document)
        filled += size
        if filled >= MIN_SHARD_BYTES and int(document.fingerprint[-8:], 16) < size * _CUT_CHANCE:
            yield shard
            shard, filled = [], 0
    if shard:
        yield shard
