"""Shared fixtures. Imports stand inside them, so that tests/scoring runs without Prefect."""

import os
import shutil
from contextlib import closing

import pytest


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    """No test may reach the developer's own Prefect server or store, or report usage."""
    with pytest.MonkeyPatch.context() as patch:
        for name in os.environ:
            if name.startswith(("PREFECT_", "PPLFLOW_")):
                patch.delenv(name)
        patch.setenv("PREFECT_HOME", str(tmp_path_factory.mktemp("prefect")))
        patch.setenv("DO_NOT_TRACK", "1")
        patch.setenv("PREFECT_SERVER_ANALYTICS_ENABLED", "false")
        patch.setenv("HF_UPDATE_DOWNLOAD_COUNTS", "0")
        yield


@pytest.fixture(scope="session")
def prefect_url():
    """A real Prefect server. As PREFECT_API_URL, it saves a command the start of its own."""
    from pplflow.flows.temporary_server import start_server, stop_server

    server, url = start_server()
    yield url
    stop_server(server)


@pytest.fixture(scope="session")
def warm_workers():
    from pplflow.tasks.workers import Workers

    with closing(Workers(["cpu"])) as workers:
        yield workers


@pytest.fixture
def run(tmp_path, monkeypatch, prefect_url, warm_workers):
    """Run the real flow in `tmp_path`, into `tmp_path/store`, on a worker that is already up."""
    from pplflow.config.loading import Flags, load_config
    from pplflow.flows import evaluate
    from pplflow.flows.temporary_server import talking_to
    from pplflow.tasks.workers import sharing

    def run(model, corpus, *, store="store", corpus_settings=None, names=None, **scoring):
        flags = Flags(
            models=[str(each) for each in (model if isinstance(model, list) else [model])],
            corpora=[str(each) for each in (corpus if isinstance(corpus, list) else [corpus])],
            store=str(store),
            corpus_settings=corpus_settings or {},
            scoring_settings=scoring,
            **(names or {}),
        )
        return evaluate(load_config(None, flags))

    monkeypatch.chdir(tmp_path)
    with talking_to(prefect_url), sharing(warm_workers):
        yield run


@pytest.fixture
def sql(tmp_path):
    from pplflow.storage import connect

    def sql(query, store=tmp_path / "store"):
        with connect(store) as connection:
            return connection.execute(query).fetchall()

    return sql


@pytest.fixture(scope="session")
def saved_checkpoints(tmp_path_factory):
    return tmp_path_factory.mktemp("checkpoints")


@pytest.fixture
def checkpoint(tmp_path, saved_checkpoints):
    """Put a tiny model at a path under `tmp_path`. Equal seeds give equal weights."""
    from tiny_models import save_tiny_checkpoint

    def checkpoint(path="model", seed=0):
        original = saved_checkpoints / str(seed)
        if not original.exists():
            save_tiny_checkpoint(original, seed=seed)
        return shutil.copytree(
            original, tmp_path / path, copy_function=shutil.copy, dirs_exist_ok=True
        )

    return checkpoint
