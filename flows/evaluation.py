"""The `evaluate` flow: score a suite's checkpoints, or one model, and publish the results."""

from pathlib import Path

from prefect import flow
from prefect.runtime import deployment, flow_run
from prefect.task_runners import ThreadPoolTaskRunner

from pplflow.analysis.results import result_tables
from pplflow.config.errors import PplflowError
from pplflow.config.loading import load_config, with_models
from pplflow.config.suite import Config
from pplflow.flows.display import progress_bar, publish_table, run_log
from pplflow.flows.pipeline import score_suite
from pplflow.tasks.planning import preflight
from pplflow.tasks.stages import plain_name
from pplflow.tasks.survey import CheckpointsFailedError, Standing

# The pipeline submits only as many tasks as there are workers, which the config decides.
TASK_THREADS = 1024


def _run_name() -> str:
    config, model = flow_run.parameters["config"], flow_run.parameters.get("model")
    suite = config.suite if isinstance(config, Config) else deployment.name or Path(config).stem
    return plain_name(f"{model} on {suite}" if model else suite)


@flow(
    name="evaluate",
    flow_run_name=_run_name,
    task_runner=ThreadPoolTaskRunner(max_workers=TASK_THREADS),
    persist_result=False,
)
def evaluate(config: str | Path | Config, model: str | None = None) -> list[Standing]:
    """Score what the store lacks of a config's checkpoints, or only `model`.

    Args:
        config: the path of a YAML file.
        model: a Hub name, or a folder that is absolute or relative to the config.
    """
    folder = Path.cwd() if isinstance(config, Config) else Path(config).absolute().parent
    with run_log():
        suite = config if isinstance(config, Config) else load_config(config)
        if model:
            suite = with_models(suite, [model], folder)
        preflight(suite)
        standings = score_and_publish(suite, strict=True)
    if any(standing.error for standing in standings):
        raise CheckpointsFailedError(standings)
    if model and not any(standing.evaluation for standing in standings):
        reason = standings[0].waiting if standings else "its weights are gone"
        raise PplflowError(f"{model} was not scored: {reason}")
    return standings


def score_and_publish(config: Config, *, strict: bool) -> list[Standing]:
    """Score the suite, with its progress and results as artifacts of the current flow run."""
    standings = score_suite(config, strict=strict, on_checkpoint=progress_bar("Checkpoints"))
    evaluations = [standing.evaluation for standing in standings if standing.evaluation]
    for table in result_tables(config.store, evaluations):
        publish_table(table.title, table.as_text())
    return standings
