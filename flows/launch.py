"""Run the `evaluate` flow from a command line, with nothing set up beforehand."""

import logging
from itertools import takewhile

from pplflow.config.suite import Config
from pplflow.flows.temporary_server import prefect_server
from pplflow.tasks.discovery import discover
from pplflow.tasks.planning import preflight
from pplflow.tasks.survey import Standing, survey
from pplflow.tasks.workers import open_workers

log = logging.getLogger(__name__)


def launch(config: Config) -> list[Standing]:
    preflight(config)
    with open_workers(config.scoring) as workers:
        done = list(takewhile(lambda standing: standing.evaluation, survey(config, workers)))
        if len(done) == len(discover(config)):
            log.info("nothing to score: %s is up to date", config.store)
            return done
        workers.warm_up()
        with prefect_server():
            from pplflow.flows.evaluation import evaluate

            return evaluate(config)


def rehearse(config: Config) -> list[Standing]:
    preflight(config)
    with open_workers(config.scoring) as workers:
        return list(survey(config, workers))
