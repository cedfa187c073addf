"""Keep names unambiguous: one checkpoint per name, and no strangers merged under a derived one."""

from collections.abc import Sequence
from pathlib import Path

from pplflow.config.errors import InputError
from pplflow.config.suite import Config
from pplflow.scoring.sources import is_complete, locate, model_files
from pplflow.storage.history import History
from pplflow.storage.layout import table_file
from pplflow.storage.store import Store
from pplflow.tasks.discovery import Candidate
from pplflow.tasks.fingerprints import fingerprint
from pplflow.tasks.ingest import ShardedCorpus


def checkpoint_name(history: History, candidate: Candidate, weights: str) -> str:
    """The plain name goes to the first weights that bear it. Later ones get a suffix."""
    owners = {e.checkpoint: (e.series, e.step, e.weights) for e in history.evaluations}
    identity = (candidate.series, candidate.step, weights)
    name = candidate.name
    if owners.get(name, identity)[0] != candidate.series:
        name = f"{candidate.series}/{name}"
    for choice in (name, f"{name}@{weights[:8]}"):
        if owners.get(choice, identity) == identity:
            return choice
    return f"{name}@{weights[:8]}-{candidate.step}"


def suite_origin(config: Config) -> str:
    return "\n".join(sorted(corpus.origin for corpus in config.corpora))


def check_series_names(history: History, candidates: Sequence[Candidate]) -> None:
    """A series found at a new path must share a checkpoint with the one in the store."""
    for series, origin in {
        c.series: c.series_origin for c in candidates if not c.series_is_named
    }.items():
        known = [e for e in history.evaluations if e.series == series]
        if not known or any(e.series_origin == origin for e in known):
            continue
        names, weights = {e.checkpoint for e in known}, {e.weights for e in known}
        if not any(
            fingerprint(history.store, model_files(locate(candidate.location))) in weights
            for candidate in candidates
            if candidate.name in names and is_complete(Path(candidate.location))
        ):
            raise InputError(
                f"the store has a series '{series}' from {known[-1].series_origin}, and {origin} "
                f"seems unrelated: name it with --series (or `name` in a config)"
            )


def check_suite_name(history: History, config: Config, corpora: Sequence[ShardedCorpus]) -> None:
    """A suite found at new paths must share a document with the one in the store."""
    known = [e for e in history.evaluations if e.suite == config.suite]
    if config.name or not known or any(e.suite_origin == suite_origin(config) for e in known):
        return
    sums = history.store.read(table_file("sums", known[-1].content), ["label_shard"])
    theirs = set(sums["label_shard"].unique().to_pylist())
    ours = {shard.labels for corpus in corpora for shard in corpus.shards}
    if ours.isdisjoint(theirs) and _texts(history.store, ours).isdisjoint(
        _texts(history.store, theirs)
    ):
        raise InputError(
            f"the store has a suite '{config.suite}' from {known[-1].suite_origin.splitlines()[0]}"
            ", with other documents: name this one with --suite (or `name` in a config)"
        )


def _texts(store: Store, label_shards: set[str]) -> set[str]:
    tables = (store.read(table_file("labels", key), ["text_hash"]) for key in label_shards)
    return {text_hash for table in tables for text_hash in table["text_hash"].to_pylist()}
