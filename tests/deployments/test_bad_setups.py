import json
import socket
from importlib.resources import files

import pytest
from commands import pplflow

from pplflow.config.errors import InputError
from pplflow.config.loading import load_config
from pplflow.deployments.local_server import local_server


@pytest.fixture
def config(tmp_path):
    def config(**schedule):
        file = tmp_path / "nightly.yaml"
        file.write_text(json.dumps({"corpora": [{"path": "a.jsonl"}], "schedule": schedule}))
        return file

    return config


@pytest.mark.parametrize("cron", ["0 2 * * mon-fri", "*/15 * * * *", "@daily", "0 2 * * * 30"])
def test_a_schedule_that_is_accepted_is_one_that_prefect_takes(config, cron):
    from prefect.schedules import Cron

    schedule = load_config(config(cron=cron, timezone="Asia/Tokyo")).schedule

    assert Cron(schedule.cron, timezone=schedule.timezone).cron == cron


@pytest.mark.parametrize("cron", ["nightly", "0 25 * * *", "0 2 * *", "0 2 30 2 *", "H 2 * * *"])
def test_a_bad_cron_is_refused(config, cron):
    with pytest.raises(InputError, match=r"schedule\.cron: .* is no cron schedule"):
        load_config(config(cron=cron))


def test_a_bad_time_zone_is_one_line_and_exit_2(config):
    done = pplflow("serve", config(timezone="Europe/Berln"))

    [line] = done.stderr.splitlines()
    assert done.returncode == 2
    assert "schedule.timezone: unknown time zone 'Europe/Berln'" in line


def test_a_taken_port_is_refused(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(InputError, match=f"port {port}"), local_server(tmp_path, port):
            pass


def test_a_configured_server_that_is_down_is_one_line_without_its_password(config):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        place = f"127.0.0.1:{closed.getsockname()[1]}"
        done = pplflow("serve", config(), PREFECT_API_URL=f"http://me:hunter2@{place}/api")

    [line] = done.stderr.splitlines()
    assert done.returncode == 1
    assert f"http://{place}" in line
    assert "hunter2" not in line + done.stdout


def test_the_example_config_is_valid():
    assert load_config(files("pplflow.deployments") / "nightly.yaml").suite == "pretrain"
