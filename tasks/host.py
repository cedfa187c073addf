"""What a worker does: describe a checkpoint, tokenize shards, score a shard.

Only workers import torch and transformers, so those imports stand inside the functions.
"""

import gc
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from pplflow.config.choices import DTypeName, Kind
from pplflow.config.errors import InputError
from pplflow.scoring.protocols import Protocol
from pplflow.scoring.sources import Source, locate, model_files, tokenizer_files
from pplflow.storage import shards
from pplflow.storage.layout import score_file, table_file
from pplflow.storage.store import Store
from pplflow.tasks.fingerprints import CheckpointChangedError, HeldFiles, reading

if TYPE_CHECKING:
    from pathlib import Path

    from pplflow.scoring.encoder import Encoder


class SetupError(InputError):
    """The device or cluster that was asked for cannot be used, for any checkpoint."""


@dataclass(frozen=True)
class TokenizerSpec:
    folder: "Path"
    files: str  # their fingerprint
    protocol: Protocol
    trust_remote_code: bool


@dataclass(frozen=True)
class ModelSpec:
    location: str  # a folder, or a Hub name pinned to a commit
    weights: str  # the fingerprint that its files must have
    protocol: Protocol
    dtype: DTypeName
    temperature: float
    batch_tokens: int | None
    trust_remote_code: bool


@dataclass(frozen=True)
class ScoreJob:
    """One task's work, by reference."""

    store: Store
    model: ModelSpec
    scorer: str
    kind: Kind
    token_shard: str
    part: int
    tokens: int


class Host:
    """A worker's device, and the model that it keeps loaded there."""

    def __init__(self, device: str, on_progress: Callable[[int], None] | None = None) -> None:
        self._requested_device = device
        self.on_progress = on_progress
        self._loaded: tuple[ModelSpec, HeldFiles, Any] | None = None

    @cached_property
    def device(self) -> str:
        from pplflow.scoring.loading import resolve_device

        try:
            return resolve_device(self._requested_device)
        except InputError as error:
            raise SetupError(str(error)) from None

    def engine(self, store: Store, model: ModelSpec) -> tuple[Any, HeldFiles]:
        if self._loaded is None or self._loaded[0] != model or self._loaded[1].were_overwritten():
            self._unload()
            self._loaded = (model, *_load(store, model, self.device))
        return self._loaded[2], self._loaded[1]

    def _unload(self) -> None:
        if self._loaded is not None:
            self._loaded[1].close()
            self._loaded = None
            gc.collect()  # two models may not fit


def device_of(host: Host) -> str:
    return host.device


def describe_model(host: Host, source: Source, trust_remote_code: bool) -> dict[str, Any]:
    from pplflow.scoring.limits import context_limit, saved_dtype

    return {"limit": context_limit(source, trust_remote_code), "dtype": saved_dtype(source)}


def describe_tokenizer(host: Host, spec: TokenizerSpec, kinds: Sequence[Kind]) -> dict[str, str]:
    encoder = _encoder(spec)
    encodings: dict[str, str] = {kind: encoder.fingerprint(kind) for kind in kinds}
    return encodings | {"tokenizer": encoder.tokenizer_fingerprint}


def write_vocabulary(host: Host, store: Store, spec: TokenizerSpec, path: str) -> None:
    store.write(path, [shards.vocabulary_table(_encoder(spec).vocabulary())])


def tokenize_shards(
    host: Host, store: Store, spec: TokenizerSpec, kind: Kind, keys: Sequence[tuple[str, str]]
) -> list[list[int]]:
    """Make each (text shard, token shard) pair's second, and count its parts' scored tokens."""
    encoder = _encoder(spec)

    def tokenize(texts_key: str, tokens_key: str) -> list[int]:
        path = table_file("tokens", tokens_key)
        if store.exists(path):
            return shards.scored_per_part(store.read(path, ["start", "scored"]))
        texts = store.read(table_file("texts", texts_key)).to_pydict()
        encoded = encoder.encode(kind, texts["text"], texts["endings"])
        tokens = shards.token_table(encoded, texts["endings"])
        store.write(path, [tokens])
        return shards.scored_per_part(tokens)

    # The tokenizer runs without the GIL, so one shard is written while the next is encoded.
    with ThreadPoolExecutor(6) as threads:
        return list(threads.map(tokenize, *zip(*keys, strict=True)))


def score_shard(host: Host, job: ScoreJob) -> int:
    """Write one score shard, and return how many tokens that took."""
    from pplflow.scoring.losses import score_sequences

    path = score_file(job.scorer, job.token_shard, job.part)
    if job.store.exists(path):
        return 0
    engine, files = host.engine(job.store, job.model)
    pieces = shards.pieces_of(job.store.read(table_file("tokens", job.token_shard)), job.part)
    sequences = [piece.sequence for piece in pieces]
    losses = score_sequences(
        engine, job.model.protocol, sequences, job.kind, on_progress=host.on_progress
    )
    if files.were_overwritten():
        raise CheckpointChangedError
    job.store.write(path, [shards.score_table(pieces, losses, host.device, engine.path)])
    return job.tokens


def _load(store: Store, model: ModelSpec, device: str) -> tuple[HeldFiles, Any]:
    from pplflow.scoring.losses import load_engine

    source = locate(model.location)
    paths = model_files(source)
    files = HeldFiles(paths)
    try:
        with reading(store, paths, model.weights):
            engine = load_engine(
                source,
                model.protocol,
                device=device,
                dtype=model.dtype,
                temperature=model.temperature,
                batch_tokens=model.batch_tokens,
                trust_remote_code=model.trust_remote_code,
            )
    except BaseException:
        files.close()
        raise
    return files, engine


@lru_cache(maxsize=1)
def _encoder(spec: TokenizerSpec) -> "Encoder":
    from pplflow.scoring.encoder import Encoder, load_tokenizer

    with reading(None, tokenizer_files(spec.folder), spec.files):
        return Encoder(load_tokenizer(spec.folder, spec.trust_remote_code), spec.protocol)
