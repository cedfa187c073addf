"""Watch a real Prefect server, and the store that its runs fill."""

import os
import sys
import time
from pathlib import Path

import httpx

from pplflow.storage import connect


def newcomers_environment(**more):
    """With `prefect` on the path, and with nothing that would switch telemetry off for us."""
    ours = ("DO_NOT_TRACK", "PREFECT_SERVER_ANALYTICS_ENABLED", "HF_UPDATE_DOWNLOAD_COUNTS")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return {k: v for k, v in os.environ.items() if k not in ours} | {"PATH": path, **more}


def eventually(probe, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := probe()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.3)
    return found


def rows(store, query):
    with connect(store) as connection:
        return connection.execute(query).fetchall()


class Api:
    def __init__(self, address):
        self.client = httpx.Client(base_url=f"{address}/api", timeout=120, trust_env=False)

    def get(self, path):
        return self._ask("GET", path)

    def post(self, path, **body):
        return self._ask("POST", path, body)

    def _ask(self, method, path, body=None):
        def answer():
            response = self.client.request(method, path, json=body)
            return response.status_code != 503 and response  # 503: SQLite is busy, ask again

        return eventually(answer).raise_for_status().json()

    def start(self, deployment):
        found = self.get(f"deployments/name/{deployment}")
        return self.post(f"deployments/{found['id']}/create_flow_run")["id"]

    def state(self, run):
        return self.get(f"flow_runs/{run}")["state"]

    def final_state(self, run):
        eventually(lambda: self.get(f"flow_runs/{run}")["end_time"])
        return self.state(run)

    def of_run(self, kind, run):
        return self.post(f"{kind}/filter", flow_runs={"id": {"any_": [run]}})
