"""A real Dask scheduler and two workers, all on loopback."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from jobs import (
    Job,
    descendants,
    figures,
    flags,
    is_alive,
    same_figures,
    small_shards,
    stored_files,
    wait_for,
)

pytest.importorskip("distributed")
pytestmark = pytest.mark.slow

DASK = str(Path(sys.executable).with_name("dask"))
ON_LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]

# Unless told its address, Dask works it out by way of a public one.
GUARD = """
import sys

def refuse_strangers(event, arguments):
    if event in ("socket.connect", "socket.bind", "socket.sendto"):
        address = arguments[1]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        address = arguments
    else:
        return
    if isinstance(address, tuple) and address[0] not in ("127.0.0.1", "::1", "localhost"):
        with open({record!r}, "a") as record:
            print(event, address, file=record)
        raise PermissionError(address)

sys.addaudithook(refuse_strangers)
"""


class Dask:
    def __init__(self, folder, stack):
        self._stack, self.log = stack, folder / "dask.log"
        self.strangers = folder / "strangers"
        self.strangers.touch()
        (folder / "guard").mkdir()
        (folder / "guard/sitecustomize.py").write_text(GUARD.format(record=str(self.strangers)))
        self.guard = {"PYTHONPATH": str(folder / "guard"), "DASK_TEMPORARY_DIRECTORY": str(folder)}
        file = folder / "scheduler.json"
        self.scheduler = self._start("scheduler", "--port", "0", "--scheduler-file", file)
        wait_for(lambda: file.exists() and file.read_text().endswith("}"), 120)
        self.address = json.loads(file.read_text())["address"]

    def add_worker(self):
        return self._start("worker", self.address, "--nthreads", "1", "--no-nanny")

    def _start(self, *arguments):
        with self.log.open("a") as log:
            command = [DASK, *arguments, *ON_LOOPBACK]
            process = subprocess.Popen(command, env=os.environ | self.guard, stderr=log)
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process


@pytest.fixture
def dask(tmp_path):
    with ExitStack() as stack:
        dask = Dask(tmp_path, stack)
        yield dask
    assert dask.strangers.read_text() == ""


def test_a_cluster_gives_one_workers_figures_though_it_loses_a_worker(
    run, checkpoint, tmp_path, dask, prefect_url
):
    models = [checkpoint(f"run/checkpoint-{step}", seed=step) for step in range(2)]
    corpora, store = small_shards(tmp_path, 10), tmp_path / "store"
    run(models, corpora, store="alone")
    workers = [dask.add_worker(), dask.add_worker()]

    arguments = [*flags("--model", models), *flags("--corpus", corpora), "--store", store]
    with Job(
        *arguments, "--cluster", dask.address, PREFECT_API_URL=prefect_url, **dask.guard
    ) as job:
        job.when(lambda: len(stored_files(store)) >= 5)
        [victim], [survivor] = (descendants(worker.pid) for worker in workers)
        workers[0].kill()
        errors = job.succeed()

    assert "Traceback" not in errors
    assert (is_alive(victim), is_alive(survivor)) == (False, True)
    assert figures(store) == same_figures(figures(tmp_path / "alone"))


def test_a_lost_scheduler_is_one_line_and_no_checkpoints_fault(
    sql, checkpoint, tmp_path, dask, prefect_url
):
    store = tmp_path / "store"
    arguments = ["--model", checkpoint(), "--corpus", *small_shards(tmp_path, 1), "--store", store]
    options = ["--cluster", dask.address, "--dtype", "float32"]
    with Job(*arguments, *options, PREFECT_API_URL=prefect_url, **dask.guard) as job:
        job.when(lambda: stored_files(store, "tokens/*"))
        dask.scheduler.kill()
        errors = job.finish(180)

    assert job.process.returncode == 1
    assert "has no worker yet" in errors
    assert "Traceback" not in errors
    assert errors.splitlines()[-1].startswith(f"error: the cluster at {dask.address} failed")
    assert sql("FROM failures") == []
