"""One `pplflow serve`, with the server that it starts, used as a team would."""

import json
import queue
import re
import shlex
import subprocess
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import psutil
import pytest
from commands import PPLFLOW, pplflow
from prefect_api import Api, eventually, newcomers_environment, rows
from sample_corpora import documents
from tiny_models import save_tiny_checkpoint

from pplflow.storage.keys import key_of
from pplflow.storage.store import Store

pytestmark = pytest.mark.slow

SUITE, DEPLOYMENT = 'it\'s $(a) "suite"/\x1b', 'it\'s $(a) "suite"-_'
SECRET = "s3cr3t-t0ken"
RARELY = {"cron": "0 2 29 2 *", "timezone": "Europe/Berlin"}


class Web(BaseHTTPRequestHandler):
    """Gives a corpus, and takes webhook calls."""

    calls = queue.Queue()
    corpus = "".join(json.dumps(row) + "\n" for row in documents(4)).encode()

    def do_HEAD(self):
        self.send_response(200)
        self.send_header("Content-Length", str(len(self.corpus)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.corpus)

    def do_POST(self):
        self.calls.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.do_GET()

    def log_message(self, *_):
        pass


class Team:
    def __init__(self, folder, web):
        self.folder, self.web = folder, web
        self.config, self.store = folder / "nightly.yaml", folder / "store"
        self.elsewhere = folder / "elsewhere"
        self.elsewhere.mkdir()
        (self.elsewhere / "tokenize.py").write_text("raise SystemExit('shadowed')")
        self.environment = newcomers_environment(AWS_SECRET_ACCESS_KEY=SECRET, HF_TOKEN=SECRET)

    def configure(self, run="none", **settings):
        corpus = {"name": "news", "path": f"{self.web}/news.jsonl?signature={SECRET}"}
        series = {"checkpoints": f"{run}/checkpoint-*"}
        defaults = {"name": SUITE, "store": "store", "corpora": [corpus], "series": [series]}
        self.config.write_text(json.dumps(defaults | {"schedule": RARELY} | settings))

    def train(self, run, steps):
        for step in steps:
            save_tiny_checkpoint(self.folder / run / f"checkpoint-{step}", seed=step)

    def start(self):
        with (self.folder / "serve.log").open("a") as log:
            self.process = subprocess.Popen(
                [PPLFLOW, "serve", "../nightly.yaml", "--port", "0"],
                cwd=self.elsewhere,
                env=self.environment,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        self.greeting = ""
        while "model=PATH" not in self.greeting:
            line = self.process.stdout.readline()
            assert line, self.log()
            self.greeting += line
        self.address = re.search(r"http://127\.0\.0\.1:\d+", self.greeting)[0]
        self.api = Api(self.address)

    def stop(self):
        self.process.terminate()
        self.process.communicate(timeout=120)

    def log(self):
        return (self.folder / "serve.log").read_text()

    def children(self, module=""):
        found = []
        for child in psutil.Process(self.process.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                found += [child] if module in " ".join(child.cmdline()) else []
        return found

    def paste(self, flow, model=""):
        """Give a shell the command that `serve` printed."""
        [command] = [line for line in self.greeting.splitlines() if f"run '{flow}/" in line]
        return subprocess.run(
            command.replace("model=PATH", shlex.quote(f"model={model}")),
            shell=True,
            cwd=self.elsewhere,
            env=self.environment,
            capture_output=True,
            text=True,
            timeout=300,
        )

    def scored(self, series):
        query = f"SELECT step, new_tokens > 0 FROM evaluations WHERE series = '{series}'"
        return sorted(rows(self.store, query))


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    with ThreadingHTTPServer(("127.0.0.1", 0), Web) as web:
        threading.Thread(target=web.serve_forever, daemon=True).start()
        team = Team(tmp_path_factory.mktemp("team"), f"http://127.0.0.1:{web.server_port}")
        team.configure()
        Store.create(team.store)
        team.start()
        yield team
        team.stop()
        web.shutdown()


def test_the_printed_command_scores_a_model_and_leaks_no_credential(team):
    team.configure()
    save_tiny_checkpoint(team.folder / "candidate", seed=100)

    done = team.paste("evaluate", "candidate")

    assert done.returncode == 0, done.stdout + done.stderr
    assert team.scored("candidate") == [(None, True)]
    run = re.search(r"UUID: (\S+)", done.stdout)[1]
    recorded = team.api.get(f"flow_runs/{run}")
    assert recorded["name"] == f"candidate on {DEPLOYMENT}"
    assert recorded["parameters"] == {"config": str(team.config), "model": "candidate"}
    artifacts = {each["description"]: each["data"] for each in team.api.of_run("artifacts", run)}
    assert artifacts["Checkpoints"] == 100
    assert json.loads(artifacts["Per checkpoint"])[0]["checkpoint"] == "candidate"
    tasks = {"read news", "tokenize news", "score candidate 1/1", "commit candidate"}
    eventually(lambda: tasks <= {task["name"] for task in team.api.of_run("task_runs", run)})
    eventually(lambda: f"candidate on {DEPLOYMENT}: Completed" in team.log())

    database = Path(re.search(r"database in (.*)", team.log())[1])
    files = [*database.glob("prefect.db*"), *team.store.rglob("*.json")]
    assert not [file for file in files if SECRET.encode() in file.read_bytes()]
    everything = rows(team.store, "SELECT row::VARCHAR FROM stored.evaluations AS row")
    assert SECRET not in f"{everything} {team.log()} {done.stdout}"


def test_the_printed_command_exits_1_for_a_bad_model(team):
    team.configure()

    done = team.paste("evaluate", "./no-such-model")

    assert done.returncode == 1
    assert "There is no model folder" in " ".join(done.stdout.split())


def test_cron_scores_a_checkpoint_that_appeared_after_the_start(team):
    team.train("cron", [1])

    team.configure("cron", schedule={"cron": "* * * * * */20", "timezone": "Asia/Tokyo"})
    try:
        eventually(lambda: "1 scored" in team.log())
    finally:
        team.configure("cron")
        eventually(lambda: f"the schedule is now {RARELY['cron']}" in team.log())
        eventually(lambda: not team.children("prefect.engine"))

    assert team.scored("cron") == [(1, True)]
    runs = team.api.post("flow_runs/filter")
    assert [r["auto_scheduled"] for r in runs if "1 scored" in (r["state"]["message"] or "")] == [
        True
    ]


def test_overlapping_nights_score_nothing_twice_though_the_server_is_killed(team):
    team.train("overlap", [11, 12, 13])
    team.configure("overlap")

    with Store.open(team.store).lock(f"nightly-{key_of(SUITE)}"):
        runs = [team.api.start(f"nightly/{DEPLOYMENT}") for _ in range(2)]
        eventually(lambda: all(team.api.state(run)["type"] == "RUNNING" for run in runs))
        assert [run.environ()["DO_NOT_TRACK"] for run in team.children("prefect.engine")] == [
            "1"
        ] * 2
    eventually(lambda: team.children("worker_process"))
    [server] = team.children("local_server")
    server.kill()
    eventually(lambda: team.children("local_server"))

    states = [team.api.final_state(run) for run in runs]
    assert [state["type"] for state in states] == ["COMPLETED"] * 2, states
    assert sorted(re.search(r"(\d) scored", state["message"])[1] for state in states) == ["0", "3"]
    assert team.scored("overlap") == [(11, True), (12, True), (13, True)]
    # Nor is a young series an error to someone who is watching.
    assert team.paste("nightly").returncode == 0


def test_the_alert_turns_a_bad_night_into_a_webhook_call(team):
    team.configure("[/bold]\x1b/typo")
    variables = {"PREFECT_API_URL": f"{team.address}/api", "PPLFLOW_WEBHOOK": f"{team.web}/hook"}
    for _ in range(2):
        command = [sys.executable, "-m", "pplflow.deployments.alert"]
        subprocess.run(command, env=team.environment | variables, check=True)
    assert len(team.api.post("automations/filter")) == 1

    done = team.paste("nightly")

    assert done.returncode == 1
    assert "[/bold]" in "".join(done.stdout.split())
    assert "\x1b" not in done.stdout + team.log()
    call = Web.calls.get(timeout=120)
    assert (call["suite"], call["outcome"]) == (SUITE, "failed")
    assert "typo/checkpoint-*" in call["text"]
    assert "typo/checkpoint-*" in Path(call["report"]).read_text()


def test_the_server_has_a_ui_and_keeps_to_this_machine(team):
    processes = [psutil.Process(team.process.pid), *team.children("local_server")]
    sockets = [each for process in processes for each in process.net_connections()]
    assert {end.ip for each in sockets for end in (each.laddr, each.raddr) if end} == {"127.0.0.1"}
    assert team.api.get("admin/settings")["server"]["analytics_enabled"] is False

    with httpx.Client(base_url=team.address, trust_env=False, follow_redirects=True) as browser:
        assert "<title>Prefect" in browser.get("/").text
        from_a_page = browser.get("/api/health", headers={"Origin": "http://page.example"})
        assert "access-control-allow-origin" not in from_a_page.headers
        assert browser.get("/api/health", headers={"Host": "page.example"}).status_code == 400


def test_a_config_is_served_once(team):
    second = pplflow("serve", team.config, "--port", 0)

    assert second.returncode == 2
    assert "being served already" in second.stderr


def test_stopping_ends_the_server_and_a_restart_does_the_missed_night(team):
    team.configure("typo")
    children, deployment = team.children(), team.api.get(f"deployments/name/nightly/{DEPLOYMENT}")
    lost = team.api.post("flow_runs/", flow_id=deployment["flow_id"], state={"type": "RUNNING"})
    psutil.Process(team.process.pid).suspend()
    missed = team.api.start(f"nightly/{DEPLOYMENT}")
    team.process.terminate()
    psutil.Process(team.process.pid).resume()
    team.process.communicate(timeout=120)

    assert team.process.returncode == 0
    assert not any(child.is_running() for child in children)
    team.start()

    again = team.api.get(f"deployments/name/nightly/{DEPLOYMENT}")
    assert (again["id"], again["paused"]) == (deployment["id"], False)
    assert [each["schedule"]["timezone"] for each in again["schedules"]] == ["Europe/Berlin"]
    assert "typo/checkpoint-*" in team.api.final_state(missed)["message"]
    assert team.api.state(lost["id"])["type"] == "CRASHED"
    assert "Traceback" not in team.log()
