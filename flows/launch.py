"""Run the `evaluate` flow from a command line, with nothing set up beforehand."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from pplflow.config.errors import PplflowError
from pplflow.config.suite import Config
from pplflow.flows.temporary_server import prefect_server
from pplflow.tasks.planning import preflight
from pplflow.tasks.survey import Standing, survey
from pplflow.tasks.workers import open_workers

log = logging.getLogger(__name__)


def launch(config: Config) -> list[Standing]:
    preflight(config)
    with open_workers(config.scoring) as workers:
        done = []
        for standing in survey(config, workers):
            if not standing.evaluation:
                break
            done.append(standing)
        else:
            log.info("nothing to score: %s is up to date", config.store)
            return done
        workers.warm_up()
        with prefect_server(), _naming_prefect():
            from pplflow.flows.evaluation import evaluate

            return evaluate(config)


@contextmanager
def _naming_prefect() -> Iterator[None]:
    """Downloads report their own errors, so one that gets this far is from Prefect's client."""
    import httpx

    try:
        yield
    except (httpx.HTTPError, RuntimeError) as error:
        cause = error if isinstance(error, httpx.HTTPError) else error.__cause__
        if not isinstance(cause, httpx.HTTPError):
            raise
        raise PplflowError(
            f"Prefect's server failed ({type(cause).__name__}): check PREFECT_API_URL, or unset "
            "it, and run again. What was scored is kept"
        ) from error


def rehearse(config: Config) -> list[Standing]:
    preflight(config)
    with open_workers(config.scoring) as workers:
        return list(survey(config, workers))
