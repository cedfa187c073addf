import threading
from contextlib import closing
from pathlib import Path

import pytest
import worker_calls
from jobs import small_shards

from pplflow.config.errors import InputError, PplflowError
from pplflow.tasks.workers import Workers, WorkersError, sharing

pytestmark = pytest.mark.slow  # each new worker imports torch


@pytest.fixture(scope="module")
def workers():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(worker_calls.__file__).parent))
        with closing(Workers(["cpu"])) as workers:
            yield workers


def test_a_worker_that_dies_in_mid_message_is_replaced(workers, tmp_path):
    assert workers.call(worker_calls.die_in_mid_message, tmp_path / "flag") == "second try"


def test_a_stopped_call_leaves_no_reply_for_the_next_one(workers):
    stop = threading.Event()
    with pytest.raises(WorkersError, match="stopped"):
        workers.call(worker_calls.nap, 600, on_progress=lambda _: stop.set(), stop=stop)

    assert isinstance(workers.call(worker_calls.process_id), int)


def test_a_worker_lasts_until_an_unforeseen_error(workers):
    first = workers.call(worker_calls.process_id)
    assert workers.call(worker_calls.process_id) == first

    with pytest.raises(PplflowError, match="RuntimeError: device-side assert"):
        workers.call(worker_calls.crash)

    assert workers.call(worker_calls.process_id) != first


def test_a_missing_device_is_no_checkpoints_failure(run, sql, checkpoint, tmp_path):
    with closing(Workers(["cuda:99"])) as workers, sharing(workers):  # noqa: SIM117
        with pytest.raises(InputError, match="cuda:99"):
            run(checkpoint("run/checkpoint-1"), small_shards(tmp_path, 1))

    assert sql("FROM failures") == []
