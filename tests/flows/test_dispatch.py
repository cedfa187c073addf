import threading
from itertools import groupby

from jobs import before_calls, small_shards


def test_a_worker_meets_each_checkpoint_once(run, checkpoint, tmp_path, warm_workers, monkeypatch):
    models = [checkpoint(f"run/checkpoint-{step}", seed=step) for step in range(3)]
    shards = []
    before_calls(monkeypatch, warm_workers, "score_shard", shards.append)

    standings = run(models, small_shards(tmp_path, 3))

    assert len(shards) == 9
    loads = [weights for weights, _ in groupby(job.model.weights for job in shards)]
    assert loads == [standing.evaluation.weights for standing in standings]


def test_checkpoints_of_one_shard_still_keep_two_workers_busy(
    run, checkpoint, tmp_path, warm_workers, monkeypatch
):
    models = [checkpoint(f"run/checkpoint-{step}", seed=step) for step in range(2)]
    both_in_flight = threading.Barrier(2, timeout=120)
    monkeypatch.setattr(warm_workers, "scoring_width", lambda: 2)
    before_calls(monkeypatch, warm_workers, "score_shard", lambda _: both_in_flight.wait())

    standings = run(models, small_shards(tmp_path, 1))

    assert [standing.is_new for standing in standings] == [True, True]
