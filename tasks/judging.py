"""The verdict on a config's own series, as `check`, `report` and the nightly flow all give it."""

from pplflow.analysis.check import SeriesCheck, check_store
from pplflow.config.suite import Config
from pplflow.tasks.discovery import discover


def check_suite(
    config: Config, series: str | None = None, max_age_hours: float | None = None
) -> list[SeriesCheck]:
    """Unless it is asked for, a model that someone once tried on this suite is left out."""
    ages = {each.name: each.max_age_hours for each in config.series if each.name}
    # A series without a name is known only by its folders.
    if unnamed := [each for each in config.series if not each.name]:
        found = discover(config.model_copy(update={"series": unnamed}))
        ages |= {candidate.series: candidate.max_age_hours for candidate in found}
    checks = check_store(
        config.store,
        series=series,
        suite=config.suite,
        settings=config.check,
        max_age_hours=ages if max_age_hours is None else max_age_hours,
    )
    return [check for check in checks if series or not ages or check.series in ages]
