"""Start `pplflow run` as a process of its own, watch its store, and disturb it."""

import os
import subprocess
import threading
import time
from contextlib import suppress

import psutil
import pytest
from commands import PPLFLOW
from sample_corpora import documents, write_jsonl

from pplflow.storage import connect


class Job:
    def __init__(self, *arguments, prefix=(), **environment):
        self.process = subprocess.Popen(
            [*prefix, PPLFLOW, "run", *map(str, arguments)],
            env=os.environ | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def when(self, probe):
        def happened():
            assert self.process.poll() is None, self.process.communicate()
            return probe()

        wait_for(happened)

    def children(self, module=""):
        return descendants(self.process.pid, module)

    def signal(self, number, seconds=30):
        """Send it to the whole group, as a terminal does. Nothing may be left running after."""
        children = self.children()
        os.killpg(self.process.pid, number)
        errors = self.finish(seconds)
        wait_for(lambda: not any(map(is_alive, children)), 10)
        return errors

    def finish(self, seconds=600):
        """Its standard error, which ends only when every child has gone too."""
        return self.process.communicate(timeout=seconds)[1]

    def succeed(self):
        errors = self.finish()
        assert self.process.returncode == 0, errors
        return errors


def descendants(pid, module=""):
    found = []
    for child in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            found += [child] if module in " ".join(child.cmdline()) else []
    return found


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def wait_for(probe, seconds=300):
    deadline = time.monotonic() + seconds
    while not probe():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def small_shards(folder, count):
    """Every corpus has shards of its own, so small corpora make many quick tasks."""
    return [
        write_jsonl(folder / f"part-{seed}.jsonl", documents(6, seed=seed)) for seed in range(count)
    ]


def flags(name, values):
    return [word for value in values for word in (name, value)]


def stored_files(store, pattern="scores/*/*"):
    """Each file with what would show that it was written again."""
    return {
        path: (path.stat().st_ino, path.stat().st_mtime_ns)
        for path in store.glob(f"{pattern}.parquet")
        if path.stem != "_schema"
    }


def figures(store):
    """What the views say at each level, to be compared with `same_figures`."""
    queries = [
        "SELECT checkpoint, corpus, language, tokens, nll_sum FROM slices",
        "SELECT checkpoint, corpus, doc_id, text, tokens, nll_sum FROM documents",
        "SELECT checkpoint, corpus, count(token), sum(nll) FROM tokens GROUP BY ALL",
    ]
    with connect(store) as connection:
        return [row for q in queries for row in connection.execute(f"{q} ORDER BY ALL").fetchall()]


def same_figures(expected):
    assert expected
    return [(*row[:-1], pytest.approx(row[-1], rel=1e-6)) for row in expected]


def flip_a_byte(path, position=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if position is None else position] ^= 0x10
    path.write_bytes(data)


def before_calls(monkeypatch, workers, name, action):
    """Call `action` with the arguments of each call of that function, before a worker gets it."""
    call = workers.call

    def act_then_call(function, *arguments, **options):
        if function.__name__ == name:
            action(*arguments)
        return call(function, *arguments, **options)

    monkeypatch.setattr(workers, "call", act_then_call)


def between_shards(monkeypatch, workers, action):
    """Call `action` once, after the first shard is written and before the next one starts."""
    turn, pending, call = threading.Lock(), [action], workers.call

    def call_then_act(function, *arguments, **options):
        with turn:
            result = call(function, *arguments, **options)
            if function.__name__ == "score_shard" and pending:
                pending.pop()()
            return result

    monkeypatch.setattr(workers, "call", call_then_act)
