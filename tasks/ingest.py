"""A corpus into document shards, and those into token shards."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import cache, cached_property
from importlib.metadata import version
from typing import Any

from pplflow.config.choices import Kind
from pplflow.config.corpus import CorpusConfig
from pplflow.config.suite import ScoringConfig
from pplflow.corpora.reader import Corpus, read_corpus, source_signature
from pplflow.corpora.shards import cut_shards
from pplflow.scoring.protocols import joins_corpus
from pplflow.storage.commits import TokenShard
from pplflow.storage.keys import key_of
from pplflow.storage.layout import table_file
from pplflow.storage.shards import DocumentShard, write_documents
from pplflow.storage.store import Store
from pplflow.tasks.host import TokenizerSpec, tokenize_shards
from pplflow.tasks.workers import Workers

_SHARDS_PER_CALL = 128
_SHARDS_PER_PART = 32
_SHARDS_IN_WRITING = 4


@dataclass(frozen=True)
class ShardedCorpus:
    name: str
    kind: Kind
    fields: dict[str, str]
    empty: int
    shards: list[DocumentShard]

    @cached_property
    def figures(self) -> str:
        return key_of(self.name, [shard.figures for shard in self.shards])

    @cached_property
    def labels(self) -> str:
        return key_of(self.name, self.empty, [shard.labels for shard in self.shards])

    def describe(self) -> str:
        documents = sum(shard.documents for shard in self.shards)
        fields = ", ".join(f"{role} from '{field}'" for role, field in self.fields.items())
        skipped = f", {self.empty:,} empty ones skipped" if self.empty else ""
        noun = "document" if documents == 1 else "documents"
        return f"{self.name}: {documents:,} {noun}{skipped}; {fields}"


OnPart = Callable[[ShardedCorpus], None]


@cache
def library_versions() -> dict[str, str]:
    return {name: version(name) for name in ("pplflow", "torch", "transformers", "tokenizers")}


def shard_corpus(
    store: Store, config: CorpusConfig, scoring: ScoringConfig, on_part: OnPart | None = None
) -> ShardedCorpus:
    """Read the corpus, unless its files are as they were and the store still has its shards.

    `on_part` is given each few megabytes of it as soon as they are stored.
    """
    joined = joins_corpus(scoring.protocol)
    signature = source_signature(config)
    memo = key_of(
        "corpus", config.model_dump(), signature, scoring.sample, joined, library_versions()
    )
    if signature and (known := _recall_corpus(store, memo)):
        return known
    corpus = read_corpus(config, sample=scoring.sample, joined=joined)
    shards = []
    for shard in _written(store, corpus):
        shards.append(shard)
        if on_part and len(shards) % _SHARDS_PER_PART == 0:
            on_part(ShardedCorpus(config.label, corpus.kind, {}, 0, shards[-_SHARDS_PER_PART:]))
    sharded = ShardedCorpus(config.label, corpus.kind, corpus.fields, corpus.empty, shards)
    if signature and signature == source_signature(config):
        store.note(memo, asdict(sharded))
    return sharded


def tokenize_corpus(
    store: Store, workers: Workers, corpus: ShardedCorpus, spec: TokenizerSpec, encoding: str
) -> list[TokenShard]:
    keys = _text_and_token_keys(corpus, encoding)
    batches = [keys[at : at + _SHARDS_PER_CALL] for at in range(0, len(keys), _SHARDS_PER_CALL)]
    results = workers.map(tokenize_shards, [(store, spec, corpus.kind, batch) for batch in batches])
    parts = [counts for batch in results for counts in batch]
    store.note(key_of("parts", corpus.figures, encoding), parts)
    return _token_shards(corpus, encoding, parts)


def tokenize_missing(
    store: Store, workers: Workers, corpus: ShardedCorpus, spec: TokenizerSpec, encoding: str
) -> None:
    """Starts no worker if the store has them all."""
    keys = _text_and_token_keys(corpus, encoding)
    if missing := [pair for pair in keys if not store.exists(table_file("tokens", pair[1]))]:
        workers.call(tokenize_shards, store, spec, corpus.kind, missing)


def recall_token_shards(
    store: Store, corpus: ShardedCorpus, encoding: str
) -> list[TokenShard] | None:
    """The corpus's token shards, if the store has them all."""
    parts = store.recall(key_of("parts", corpus.figures, encoding))
    keys = [_token_key(shard, encoding) for shard in corpus.shards]
    if parts is None or not _has_all(store, "tokens", keys):
        return None
    return _token_shards(corpus, encoding, parts)


def _written(store: Store, corpus: Corpus) -> Iterator[DocumentShard]:
    """Compress and sync a few shards in the background while the next are read."""
    with ThreadPoolExecutor(_SHARDS_IN_WRITING) as threads:
        writing: deque[Future[DocumentShard]] = deque()
        for documents in cut_shards(corpus.documents):
            writing.append(threads.submit(write_documents, store, corpus.kind, documents))
            if len(writing) > _SHARDS_IN_WRITING:
                yield writing.popleft().result()
        yield from (future.result() for future in writing)


def _recall_corpus(store: Store, memo: str) -> ShardedCorpus | None:
    known: dict[str, Any] | None = store.recall(memo)
    if known is None:
        return None
    shards = [DocumentShard(**shard) for shard in known.pop("shards")]
    for table in ("texts", "labels"):
        if not _has_all(store, table, [getattr(shard, table) for shard in shards]):
            return None
    return ShardedCorpus(**known, shards=shards)


def _token_key(shard: DocumentShard, encoding: str) -> str:
    return key_of(shard.texts, encoding)


def _text_and_token_keys(corpus: ShardedCorpus, encoding: str) -> list[tuple[str, str]]:
    return [(shard.texts, _token_key(shard, encoding)) for shard in corpus.shards]


def _token_shards(corpus: ShardedCorpus, encoding: str, parts: list[list[int]]) -> list[TokenShard]:
    return [
        TokenShard(
            corpus.name,
            corpus.kind,
            encoding,
            shard.labels,
            _token_key(shard, encoding),
            (*counts,),
        )
        for shard, counts in zip(corpus.shards, parts, strict=True)
    ]


def _has_all(store: Store, table: str, keys: list[str]) -> bool:
    return store.files_in(table).issuperset(table_file(table, key) for key in keys)
