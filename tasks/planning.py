"""Work out what an evaluation consists of, and which of it the store lacks.

All that needs transformers is asked of a worker once and then remembered, so a run with nothing
new starts no worker and reads no weights.
"""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

from pplflow.config.choices import DTypeName
from pplflow.config.errors import InputError
from pplflow.config.suite import Config, ScoringConfig
from pplflow.corpora.reader import check_corpus
from pplflow.scoring import sources
from pplflow.scoring.protocols import Protocol, resolve_protocol
from pplflow.storage.commits import TokenShard
from pplflow.storage.history import Evaluation, History
from pplflow.storage.keys import key_of
from pplflow.storage.layout import table_file
from pplflow.tasks import host
from pplflow.tasks.discovery import Candidate, discover
from pplflow.tasks.fingerprints import fingerprint
from pplflow.tasks.host import ModelSpec, ScoreJob, TokenizerSpec
from pplflow.tasks.ingest import ShardedCorpus, library_versions, recall_token_shards
from pplflow.tasks.naming import checkpoint_name, suite_origin
from pplflow.tasks.workers import Workers


@dataclass(frozen=True)
class Plan:
    candidate: Candidate
    evaluation: Evaluation
    model: ModelSpec
    tokenizer: TokenizerSpec
    encodings: dict[str, str]  # by kind of corpus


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
        weights = fingerprint(self.store, files)
        facts = self.store.remembered(
            key_of("model", weights, library_versions()),
            lambda: self.workers.call(host.describe_model, source, scoring.trust_remote_code),
        )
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
        identity = {
            "series": candidate.series,
            "checkpoint": checkpoint_name(self.history, candidate, weights),
            "step": candidate.step,
            "suite": self.config.suite,
            "protocol": _spell_out(protocol, dtype, scoring),
            "setup": setup,
            "weights": weights,
        }
        evaluation = Evaluation(
            **identity,  # type: ignore[arg-type]
            content=key_of(identity, sorted(corpus.labels for corpus in self.corpora)),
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
        return Plan(candidate, evaluation, model, tokenizer, encodings)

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
        return all(tokens) and not self.missing_scores(
            plan, (shard for shards in tokens for shard in shards or ())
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
        # The model's config can decide which tokenizer class reads these files.
        files = {*sources.tokenizer_files(folder), *folder.glob("config.json")}
        return TokenizerSpec(
            folder,
            fingerprint(self.store, sorted(files)),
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
