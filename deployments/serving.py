"""Register a config's two deployments, and run whatever Prefect schedules for them."""

import asyncio
import logging
import os
import shlex
import shutil
import signal
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import urlsplit
from uuid import UUID

import httpx
from prefect import get_client
from prefect.client.schemas import State, StateType, filters
from prefect.client.schemas.sorting import FlowRunSort
from prefect.runner import Runner
from prefect.schedules import Cron
from prefect.settings import get_current_settings, temporary_settings
from prefect.states import Crashed
from prefect.types.entrypoint import EntrypointType

from pplflow.config.errors import InputError, PplflowError
from pplflow.config.loading import load_config
from pplflow.config.suite import Config, ScheduleConfig
from pplflow.deployments.local_server import local_server
from pplflow.flows.display import slug
from pplflow.flows.evaluation import evaluate
from pplflow.flows.nightly import nightly, report_path
from pplflow.flows.temporary_server import bypass_proxy
from pplflow.storage.keys import key_of

_POLL_SECONDS = 3

log = logging.getLogger(__name__)


def serve(file: Path, config: Config, port: int | None, show: Callable[[str], None]) -> None:
    """Return when interrupted. Each run reads `file` again; `config` is what it holds now."""
    # Runs are started with `python -m`, where a module in the working folder would shadow ours.
    os.environ["PYTHONSAFEPATH"] = "1"
    with suppress(KeyboardInterrupt), _server(file, port) as variables:

        def greet() -> None:
            for line in _greeting(file, config, variables):
                show(line)

        asyncio.run(_run(file, config, greet))


@contextmanager
def _server(file: Path, port: int | None) -> Iterator[list[str]]:
    """Use the configured server, else our own. Yield the variables that a shell needs for it."""
    settings = get_current_settings()
    if settings.api.url:
        if port is not None:
            raise InputError("--port is for a server of pplflow's own, but PREFECT_API_URL is set")
        yield []
        return
    folder = settings.home / "pplflow" / f"{file.stem}-{key_of(str(file.resolve()))[:8]}"
    log.info("starting a Prefect server, with its database in %s", folder)
    bypass_proxy()
    with (
        local_server(folder.absolute(), port) as address,
        temporary_settings({"api.url": f"{address}/api", "ui_url": address}),
    ):
        _mark_lost_runs()
        yield [f"PREFECT_API_URL={address}/api"]


def _mark_lost_runs() -> None:
    """After a power cut they would show as running for ever. Nobody else serves this server."""
    unfinished = [StateType.PENDING, StateType.RUNNING, StateType.CANCELLING]
    state = filters.FlowRunFilterState(type=filters.FlowRunFilterStateType(any_=unfinished))
    with get_client(sync_client=True) as client:
        for run in client.read_flow_runs(flow_run_filter=filters.FlowRunFilter(state=state)):
            lost: State[None] = Crashed(message="`pplflow serve` ended during this run.")
            client.set_flow_run_state(run.id, lost, force=True)


async def _run(file: Path, config: Config, greet: Callable[[], None]) -> None:
    # Paused on exit, a schedule would hide that nobody serves it. This way its runs show as late.
    runner = Runner(name="pplflow", pause_on_shutdown=False, query_seconds=_POLL_SECONDS)
    name = slug(config.suite)
    try:
        on_demand = await evaluate.ato_deployment(
            name, parameters={"config": str(file)}, entrypoint_type=EntrypointType.MODULE_PATH
        )
        deployments = [
            await runner.aadd_deployment(on_demand),
            await _schedule(runner, file, name, config.schedule),
        ]
        greet()
        async with asyncio.TaskGroup() as group:
            helpers = [
                group.create_task(_follow_schedule(runner, file, name, config.schedule)),
                group.create_task(_log_finished_runs(deployments)),
            ]
            # Ctrl-C then stops as SIGTERM does, which leaves no run shown as running.
            signal.signal(signal.SIGINT, runner.handle_sigterm)
            await runner.start()
            for helper in helpers:
                helper.cancel()
    except* (httpx.HTTPError, RuntimeError) as errors:
        raise PplflowError(
            f"cannot work with Prefect's server at {_address()}: check that it is up, "
            "or unset PREFECT_API_URL to have one started"
        ) from errors


async def _schedule(runner: Runner, file: Path, name: str, schedule: ScheduleConfig) -> UUID:
    deployment = await nightly.ato_deployment(
        name,
        schedule=Cron(schedule.cron, timezone=schedule.timezone),
        parameters={"config": str(file)},
        entrypoint_type=EntrypointType.MODULE_PATH,
    )
    return await runner.aadd_deployment(deployment)


async def _follow_schedule(runner: Runner, file: Path, name: str, known: ScheduleConfig) -> None:
    """Runs read the config for themselves, and report its errors. The schedule is the server's."""
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        with suppress(InputError, httpx.HTTPError):
            if (schedule := load_config(file).schedule) != known:
                await _schedule(runner, file, name, schedule)
                known = schedule
                log.info("the schedule is now %s (%s)", schedule.cron, schedule.timezone)


async def _log_finished_runs(deployments: list[UUID]) -> None:
    ours = filters.DeploymentFilter(id=filters.DeploymentFilterId(any_=deployments))
    since = datetime.now(UTC)
    async with get_client() as client:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            ended = filters.FlowRunFilter.model_validate({"end_time": {"after_": since}})
            with suppress(httpx.HTTPError):
                runs = await client.read_flow_runs(
                    deployment_filter=ours, flow_run_filter=ended, sort=FlowRunSort.END_TIME_DESC
                )
                for run in reversed(runs):
                    if run.state and run.end_time and run.end_time > since:
                        since = run.end_time
                        log.info("%s: %s. %s", run.name, run.state.name, run.state.message or "")


def _greeting(file: Path, config: Config, variables: list[str]) -> list[str]:
    name, schedule = slug(config.suite), config.schedule
    ours = str(Path(sysconfig.get_path("scripts"), "prefect"))
    prefect = "prefect" if shutil.which("prefect") else shlex.quote(ours)
    command = " ".join([*variables, "DO_NOT_TRACK=1", prefect, "deployment run"])
    return [
        f"Prefect:  {_address()}",
        f"Store:    {config.store}",
        f"Report:   {report_path(file, config)}",
        f"Schedule: {schedule.cron} ({schedule.timezone})",
        "Run tonight's work now:",
        f"  {command} {shlex.quote(f'nightly/{name}')} --watch",
        "Score one model:",
        f"  {command} {shlex.quote(f'evaluate/{name}')} -p model=PATH --watch",
    ]


def _address() -> str:
    """Of the UI, without any password."""
    settings = get_current_settings()
    url = urlsplit(settings.ui_url or settings.api.url or "")
    return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"
