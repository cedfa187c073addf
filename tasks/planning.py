"""Work out what an evaluation consists of, and which of it the store lacks.

All that needs transformers is asked of a worker once and then remembered, so a run with nothing
new starts no worker and reads no weights.
"""

import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from pplflow.config.choices import DTypeName
from pplflow.config.errors import InputError, PplflowError
from pplflow.config.suite import Config, ScoringConfig
from pplflow.corpora.reader import check_corpus
from pplflow.scoring import sources
from pplflow.scoring.protocols import Protocol, resolve_protocol
from pplflow.storage.commits import TokenShard
from pplflow.storage.history import Evaluation, History
from pplflow.storage.keys import key_of
from pplflow.storage.layout import table_file
from pplflow.tasks import host
from pplflow.tasks.discovery import Candidate, discover, step_of
from pplflow.tasks.fingerprints import (
    CheckpointChangedError,
    Signatures,
    fingerprint,
    reading,
    signatures,
    were_half_replaced,
)
from pplflow.tasks.host import ModelSpec, ScoreJob, TokenizerSpec
from pplflow.tasks.ingest import ShardedCorpus, library_versions, recall_token_shards
from pplflow.tasks.naming import checkpoint_name, suite_origin
from pplflow.tasks.workers import Workers

_IDENTITY = ("series", "checkpoint", "step", "suite", "protocol", "setup", "weights")


@dataclass(frozen=True)
class Plan:
    candidate: Candidate
    evaluation: Evaluation
    model: ModelSpec
    tokenizer: TokenizerSpec
    encodings: dict[str, str]  # by kind of corpus
    files: Signatures  # of the model, when it was planned

    def met_a_save(self) -> bool:
        """Whether a save has since finished that was under way when the files were read."""
        has_new_step = step_of(self.candidate.location) != self.candidate.step
        return were_half_replaced(self.files) or (
            has_new_step and signatures(self.files) == self.files
        )


def preflight(config: Config) -> None:
    """Refuse a missing file or an unknown model before anything slow starts."""
    for corpus in config.corpora:
        check_corpus(corpus)
    for candidate in discover(config):
        if candidate.is_lone:
            sources.check_exists(candidate.location)


class Planner:
    def __init__(
        self, config: Config, history: History, workers: Workers, corpora: Sequence[ShardedCorpus]
    ) -> None:
        self.config = config
        self.history = history
        self.store = history.store
        self.workers = workers
        self.corpora = corpora
        self._locate = cache(sources.locate)  # a Hub name means one commit for the whole run
        self._token_shards: dict[tuple[str, str], list[TokenShard] | None] = {}

    def plan(self, candidate: Candidate) -> Plan:
        scoring = self.config.scoring
        source = self._locate(candidate.location)
        files = sources.model_files(source)
        first_seen = signatures(files)
        weights = fingerprint(self.store, files)
        candidate = replace(candidate, step=step_of(candidate.location))
        if signatures(files) != first_seen:
            raise CheckpointChangedError

        def describe() -> dict[str, Any]:
            with reading(self.store, files, weights):
                return self.workers.call(host.describe_model, source, scoring.trust_remote_code)

        facts = self.store.remembered(key_of("model", weights, library_versions()), describe)
        protocol = resolve_protocol(
            scoring.protocol, limit=facts["limit"], window=scoring.window, stride=scoring.stride
        )
        dtype = scoring.dtype or self._dtype(candidate, facts["dtype"])
        tokenizer = self._tokenizer(candidate, source, protocol)
        kinds = sorted({corpus.kind for corpus in self.corpora})
        encodings = self.store.remembered(
            key_of("tokenizer", tokenizer.files, asdict(protocol), kinds, library_versions()),
            lambda: self.workers.call(host.describe_tokenizer, tokenizer, kinds),
        )

        method = (protocol.name, protocol.window, protocol.stride, dtype, scoring.temperature)
        setup = key_of(method, sorted((c.figures, encodings[c.kind]) for c in self.corpora))
        unnamed = Evaluation(
            content="",
            checkpoint="",
            series=candidate.series,
            step=candidate.step,
            suite=self.config.suite,
            protocol=_spell_out(protocol, dtype, scoring),
            setup=setup,
            weights=weights,
            tokenizer=encodings["tokenizer"],
            scorer=key_of(weights, method),
            window_length=protocol.window,
            stride=protocol.stride,
            dtype=dtype,
            temperature=scoring.temperature,
            sample_size=scoring.sample,
            source=candidate.location,
            hub_revision=source.revision,
            series_origin=candidate.series_origin,
            suite_origin=suite_origin(self.config),
            empty_documents=sum(corpus.empty for corpus in self.corpora),
            written_at=last_written(files),
        )
        pinned = source.revision and f"{candidate.location.partition('@')[0]}@{source.revision}"
        model = ModelSpec(
            pinned or candidate.location,
            weights,
            protocol,
            dtype,
            scoring.temperature,
            scoring.batch_tokens,
            scoring.trust_remote_code,
        )
        return self.named(Plan(candidate, unnamed, model, tokenizer, encodings, first_seen))

    def named(self, plan: Plan) -> Plan:
        """The plan under the name that the commits so far leave for its weights."""
        name = checkpoint_name(self.history, plan.candidate, plan.evaluation.weights)
        evaluation = replace(plan.evaluation, checkpoint=name)
        identity = {field: getattr(evaluation, field) for field in _IDENTITY}
        content = key_of(identity, sorted(corpus.labels for corpus in self.corpora))
        return replace(plan, evaluation=replace(evaluation, content=content))

    def hash_ahead(self, candidate: Candidate) -> None:
        """Read the next checkpoint's weights meanwhile, so that no worker waits for their hash."""

        def read() -> None:
            with suppress(PplflowError, OSError):  # met again when its turn comes
                fingerprint(self.store, sources.model_files(sources.Source(folder)))

        if (folder := Path(candidate.location)).is_absolute():
            threading.Thread(target=read, daemon=True).start()

    def stored_tokens(self, plan: Plan, corpus: ShardedCorpus) -> list[TokenShard] | None:
        key = (corpus.name, plan.encodings[corpus.kind])
        if self._token_shards.get(key) is None:
            self._token_shards[key] = recall_token_shards(self.store, corpus, key[1])
        return self._token_shards[key]

    def missing_scores(self, plan: Plan, shards: Iterable[TokenShard]) -> list[ScoreJob]:
        scorer = plan.evaluation.scorer
        stored = self.store.files_in(f"scores/{scorer}")
        jobs = {
            path: ScoreJob(self.store, plan.model, scorer, shard.kind, shard.tokens, part, tokens)
            for shard in shards
            for part, (path, tokens) in enumerate(
                zip(shard.score_files(scorer), shard.parts, strict=True)
            )
            if path not in stored
        }
        return list(jobs.values())

    def needs_losses(self, plan: Plan) -> bool:
        """Pruned losses stay pruned, unless the document sums have to be made again."""
        sums = table_file("sums", plan.evaluation.content)
        return not (self.history.is_pruned(plan.evaluation) and self.store.exists(sums))

    def is_done(self, plan: Plan) -> bool:
        """Whether the views show this evaluation, and none of its files has gone missing."""
        evaluation = plan.evaluation
        own_files = (
            table_file("sums", evaluation.content),
            table_file("vocabularies", evaluation.tokenizer),
        )
        if not self.history.is_current(evaluation) or not all(map(self.store.exists, own_files)):
            return False
        tokens = [self.stored_tokens(plan, corpus) for corpus in self.corpora]
        if not (all(tokens) and self._has_documents):
            return False
        shards = (shard for own in tokens for shard in own or ())
        return self.history.is_pruned(evaluation) or not self.missing_scores(plan, shards)

    @cached_property
    def _has_documents(self) -> bool:
        """A dry run has read the corpora without putting back a shard that is gone."""
        return not self.store.dry_run or all(
            self.store.files_in(table).issuperset(
                table_file(table, getattr(shard, table))
                for corpus in self.corpora
                for shard in corpus.shards
            )
            for table in ("texts", "labels")
        )

    def _dtype(self, candidate: Candidate, saved: DTypeName) -> DTypeName:
        """A series keeps its first precision: a change would look like a change in the model."""
        for evaluation in self.history.evaluations:
            if evaluation.series == candidate.series:
                return evaluation.dtype
        return "float32" if self.workers.call(host.device_of) == "cpu" else saved

    def _tokenizer(
        self, candidate: Candidate, source: sources.Source, protocol: Protocol
    ) -> TokenizerSpec:
        if candidate.tokenizer:
            folder = sources.locate_tokenizer(candidate.tokenizer)
        else:
            folder = sources.tokenizer_folder(source)
        return TokenizerSpec(
            folder,
            fingerprint(self.store, sources.tokenizer_files(folder)),
            protocol,
            self.config.scoring.trust_remote_code,
        )


def require_tokens(corpus: ShardedCorpus, shards: Sequence[TokenShard], plan: Plan) -> None:
    if not any(any(shard.parts) for shard in shards):
        raise InputError(f"{corpus.name} has no token to score under {plan.evaluation.protocol}")


def last_written(files: Iterable[Path]) -> datetime:
    return datetime.fromtimestamp(max(file.stat().st_mtime for file in files), UTC)


def _spell_out(protocol: Protocol, dtype: DTypeName, scoring: ScoringConfig) -> str:
    words = [protocol.name, f"window={protocol.window}", f"stride={protocol.stride}", dtype]
    if scoring.temperature != 1:
        words.append(f"temperature={scoring.temperature}")
    if scoring.sample:
        words.append(f"sample={scoring.sample}")
    return " ".join(words)
