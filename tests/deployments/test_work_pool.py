import json
import shutil
import subprocess
import time
from contextlib import ExitStack
from importlib.resources import files

import psutil
import pytest
from prefect_api import Api, eventually, newcomers_environment, rows
from sample_corpora import documents, write_jsonl
from tiny_models import save_tiny_checkpoint

from pplflow.deployments.local_server import local_server

pytestmark = pytest.mark.slow


def test_a_process_worker_runs_the_night_through_a_restart_of_the_server(tmp_path):
    team = tmp_path / "team"
    write_jsonl(team / "news.jsonl", documents(4))
    for step in (1, 2):
        save_tiny_checkpoint(team / f"run/checkpoint-{step}", seed=step)
    config = {"corpora": [{"path": "news.jsonl"}], "series": [{"checkpoints": "run/checkpoint-*"}]}
    (team / "nightly.yaml").write_text(json.dumps({"name": "pretrain", **config}))
    shutil.copy(files("pplflow.deployments") / "prefect.yaml", team)

    with ExitStack() as server, ExitStack() as cleanup:
        address = server.enter_context(local_server(tmp_path / "server", 0))
        environment = newcomers_environment(PREFECT_API_URL=f"{address}/api", DO_NOT_TRACK="1")
        subprocess.run(
            "prefect work-pool create pplflow --type process && prefect deploy --all",
            shell=True,
            cwd=team,
            env=environment,
            stdin=subprocess.DEVNULL,
            check=True,
        )
        api = Api(address)
        on_demand = api.get("deployments/name/evaluate/pretrain")
        assert on_demand["parameters"] == {"config": str(team / "nightly.yaml")}
        [schedule] = api.get("deployments/name/nightly/pretrain")["schedules"]
        assert schedule["schedule"]["timezone"] == "Europe/Berlin"

        run = api.start("nightly/pretrain")
        command = ["prefect", "worker", "start", "--pool", "pplflow", "--run-once"]
        worker = subprocess.Popen(command, cwd=tmp_path, env=environment)
        cleanup.callback(worker.wait)
        cleanup.callback(worker.terminate)
        eventually(lambda: (team / "pplflow-store/store.json").exists())
        # Held still, the run cannot end before the server has gone.
        held = psutil.Process(worker.pid).children(recursive=True)
        for process in held:
            process.suspend()
        server.close()
        for process in held:
            process.resume()
        time.sleep(3)
        server.enter_context(local_server(tmp_path / "server", int(address.rpartition(":")[2])))

        state = api.final_state(run)
        assert state["type"] == "COMPLETED", state
        assert "2 scored" in state["message"]
        assert rows(team / "pplflow-store", "SELECT count(*) FROM evaluations") == [(2,)]
