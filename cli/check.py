"""`pplflow check`."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from pplflow.cli.options import StoreOption
from pplflow.cli.tables import print_table, to_json
from pplflow.cli.terminal import visible
from pplflow.config.errors import InputError
from pplflow.config.locations import default_store

if TYPE_CHECKING:
    from pplflow.analysis.check import SeriesCheck

_MAX_ROWS = 30


def check(
    series: Annotated[str | None, typer.Argument(help="Default: every series.")] = None,
    *,
    store: StoreOption = None,
    config: Annotated[
        Path | None, Option(help="Take the store, suite and limits from this YAML file.")
    ] = None,
    suite: Annotated[str | None, Option(help="Default: every suite.")] = None,
    baseline: Annotated[
        str | None, Option(metavar="CHECKPOINT", help="Hold later checkpoints to this one.")
    ] = None,
    tolerance: Annotated[
        float | None,
        Option(metavar="PERCENT", help="The rise in perplexity to allow, in place of the noise."),
    ] = None,
    max_age_hours: Annotated[
        float | None, Option(help="Fail if the newest checkpoint is older.")
    ] = None,
    replay: Annotated[bool, Option("--replay", help="Show every checkpoint's verdict.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON, with every slice.")] = False,
) -> None:
    """Judge the newest checkpoint. Exits 3 on a regression, 1 if it cannot tell."""
    from pplflow.analysis.check import check_store, exit_status
    from pplflow.config.check import CheckConfig

    for flag, value in (("--tolerance", tolerance), ("--max-age-hours", max_age_hours)):
        if value is not None and not 0 <= value < math.inf:
            raise InputError(f"{flag} takes a number of 0 or more, not {value}")
    flags = {"baseline": baseline, "tolerance": tolerance}
    given = {name: value for name, value in flags.items() if value is not None}
    if config:
        from pplflow.config.loading import Flags, load_config
        from pplflow.tasks.judging import check_suite

        loaded = load_config(config, Flags(store=store, suite=suite))
        store, suite, settings = loaded.store, loaded.suite, loaded.check.model_copy(update=given)
        checks = check_suite(loaded.model_copy(update={"check": settings}), series, max_age_hours)
    else:
        store, settings = store or default_store(), CheckConfig().model_copy(update=given)
        checks = check_store(
            store, series=series, suite=suite, settings=settings, max_age_hours=max_age_hours
        )
    if not checks:
        asked = "".join(f" of {k} '{v}'" for k, v in (("series", series), ("suite", suite)) if v)
        raise InputError(
            f"the store at {store} has no checkpoint{asked}: see what it has with "
            "`pplflow sql 'SELECT DISTINCT series, suite FROM evaluations'`"
        )
    if as_json:
        print(to_json([_as_plain(each, replay) for each in checks]))
    else:
        for number, each in enumerate(checks):
            print(end="\n" if number else "")
            _print_check(each, replay)
    raise typer.Exit(exit_status(checks))


def _as_plain(check: "SeriesCheck", replay: bool) -> dict[str, Any]:
    plain = {name: value for name, value in vars(check).items() if name != "history"}
    plain |= {
        "exit_status": check.exit_status,
        "checkpoint": check.checkpoint and asdict(check.checkpoint),
        "slices": [asdict(row) for row in check.slices],
        "incidents": [asdict(each) for each in check.incidents if replay or each.is_current],
    }
    return plain | ({"replay": check.history.tally()} if replay else {})


def _print_check(check: "SeriesCheck", replay: bool) -> None:
    from pplflow.analysis.wording import change_text, level_text, size_text

    lines = [f"{check.status.upper()}: {check.series} on {check.suite}. {check.summary}"]
    lines += [f"  {i.state}: {i.summary}" for i in check.incidents if replay or i.is_current]
    lines += [f"  {note}" for note in check.notes]
    if check.detectable is not None:
        lines.append(
            f"  Smallest rise in perplexity that it could have seen: {check.detectable:.1%} "
            "in the median slice."
        )
    print(*map(visible, lines), sep="\n")
    if replay and (tally := check.history.tally()):
        print_table(list(tally[0]), [list(row.values()) for row in tally], "Every checkpoint")
    if check.checkpoint is None:
        return
    shown = [row for at, row in enumerate(check.slices) if at < _MAX_ROWS or row.verdict != "ok"]
    rows = [
        {
            "verdict": row.verdict,
            "corpus": row.corpus,
            "language": row.language,
            "domain": row.domain,
            "metric": row.metric,
            "baseline": level_text(row.metric, row.baseline),
            "now": level_text(row.metric, row.value),
            "change": change_text(row.metric, row.change),
            "could see": size_text(row.metric, row.detectable),
        }
        for row in shown
    ]
    if rows:
        print_table(list(rows[0]), [list(row.values()) for row in rows], check.checkpoint.name)
    if hidden := len(check.slices) - len(shown):
        print(f"{hidden} more are ok: --json lists them.")
