"""The store at an S3 URL, against moto's server on loopback."""

import os
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from commands import pplflow
from jobs import Job, figures, flags, same_figures, small_shards

from pplflow.storage import locks
from pplflow.storage.prune import prune
from pplflow.storage.store import LockedError, Store
from pplflow.storage.verify import verify

s3fs = pytest.importorskip("s3fs")
moto_server = pytest.importorskip("moto.server")
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    server = moto_server.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    nowhere = str(tmp_path_factory.mktemp("aws") / "none")
    settings = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": nowhere,
        "AWS_SHARED_CREDENTIALS_FILE": nowhere,
        "no_proxy": "127.0.0.1",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in settings.items():
            patch.setenv(name, value)
        s3fs.S3FileSystem().mkdir("bucket")
        yield
    s3fs.S3FileSystem.clear_instance_cache()
    server.stop()


@pytest.fixture
def url(s3):
    return f"s3://bucket/{uuid.uuid4().hex}/store"


def test_a_run_verify_and_prune_work_as_in_a_folder(
    run, sql, checkpoint, tmp_path, url, prefect_url
):
    model, corpora = checkpoint(), small_shards(tmp_path, 3)
    run(model, corpora)
    expected = same_figures(figures(tmp_path / "store"))
    arguments = ["--model", model, *flags("--corpus", corpora), "--store", url]

    def job():
        with Job(*arguments, PREFECT_API_URL=prefect_url) as job:
            return job.succeed()

    job()
    assert figures(url) == expected
    assert "nothing to score" in job()
    assert "doc-0-5" in pplflow("sql", "FROM documents", "--store", url).stdout

    store = Store.open(url)
    victims = [
        min(store.files_in(table) - {f"{table}/_schema.parquet"})
        for table in ("evaluations", "labels")
    ]
    for path in victims:
        store.write_bytes(path, store.read_bytes(path)[::-1])
    assert {fault.path for fault in verify(url)[1]} == set(victims)
    job()
    assert figures(url) == expected

    at_once = timedelta(0)
    assert prune(url, grace=at_once, losses_older_than=at_once, dry_run=False, announce=id) == 3
    assert sql("SELECT count(*) FROM tokens", url) == [(0,)]
    assert sql("SELECT count(*) FROM documents", url) == [(18,)]
    assert verify(url)[1] == []


def test_a_lock_has_one_holder_at_a_time(url):
    store = Store.open(url)
    store.write_bytes("count", b"0")

    def add_one(_):
        with store.lock("count"):
            store.write_bytes("count", b"%d" % (int(store.read_bytes("count")) + 1))

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(add_one, range(9)))

    assert store.read_bytes("count") == b"9"


def test_a_live_holder_keeps_its_lock_and_a_dead_ones_lapses(url, monkeypatch):
    monkeypatch.setattr(locks, "TICKET_SECONDS", 4)
    store = Store.open(url)
    store.write_bytes("locks/dead/ticket", b"")

    with store.lock("live"):
        time.sleep(5)
        with pytest.raises(LockedError), store.lock("live", wait=False):
            pass
        with store.lock("dead", wait=False):
            pass

    assert store.files_in("locks") == set()


def test_a_missing_bucket_is_one_line(s3, checkpoint, tmp_path, prefect_url):
    arguments = ["--model", checkpoint(), "--corpus", *small_shards(tmp_path, 1)]

    result = pplflow("run", *arguments, "--store", "s3://absent/store", PREFECT_API_URL=prefect_url)

    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    assert line.startswith("error: cannot write s3://absent/store")
