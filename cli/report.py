"""`pplflow report`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from pplflow.cli.options import StoreOption
from pplflow.cli.terminal import visible
from pplflow.config.locations import default_store


def report(
    *,
    output: Annotated[Path, Option(metavar="FILE", help="Where to write it.")] = Path(
        "pplflow-report.html"
    ),
    store: StoreOption = None,
    config: Annotated[
        Path | None,
        Option(
            help="Take the store, suite and limits from this YAML file, and list what is pending."
        ),
    ] = None,
) -> None:
    """Write the verdict, the curves and the worst passages as one HTML file."""
    from pplflow.analysis.report import write_report

    if config:
        _report_on(config, store, output)
    else:
        write_report(store or default_store(), output)
    print(visible(str(output)))


def _report_on(file: Path, store: str | None, output: Path) -> None:
    from pplflow.analysis.report import attempted, write_report
    from pplflow.config.loading import Flags, load_config
    from pplflow.tasks.discovery import discover, reason_to_wait
    from pplflow.tasks.judging import check_suite

    config = load_config(file, Flags(store=store))
    candidates = discover(config) if config.series else []
    done = attempted(config.store, config.suite)
    pending = [
        (each.name, reason_to_wait(each) or "it waits for the next run")
        for each in candidates
        if (each.series, each.step, Path(each.location).name) not in done
    ]
    write_report(config.store, output, checks=check_suite(config), pending=pending)
