"""`pplflow store verify` and `pplflow store prune`."""

import logging
import sys
from collections import defaultdict
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from pplflow.cli.options import StoreOption
from pplflow.cli.tables import print_table
from pplflow.config.errors import PplflowError
from pplflow.config.locations import default_store

if TYPE_CHECKING:
    from pplflow.storage.prune import Pruning

store_app = typer.Typer(help="Look after the store.", no_args_is_help=True, rich_markup_mode=None)
log = logging.getLogger(__name__)
_NAMES_SHOWN = 3
_CENTURY_DAYS = 36_500


@store_app.command()
def verify(store: StoreOption = None) -> None:
    """Check every file, and set damaged ones aside for the next run to recompute."""
    from pplflow.storage.verify import verify

    checked, faults = verify(store or default_store())
    if not faults:
        print(f"all {checked:,} files are intact, and none is missing")
        return
    rows = [(f.path, f.problem, f.outcome, _some_of(f.checkpoints)) for f in faults]
    print_table(["file", "problem", "outcome", "needed by"], rows)
    lacking = sum(bool(fault.checkpoints) for fault in faults)
    advice = "run those checkpoints again, or restore the files from a backup"
    raise PplflowError(
        f"faulty files: {len(faults):,}; "
        + (f"still lacking: {lacking:,}: {advice}" if lacking else "no evaluation lacks one now")
    )


@store_app.command()
def prune(
    store: StoreOption = None,
    losses_older_than: Annotated[
        int | None,
        Option(
            metavar="DAYS",
            min=0,
            max=_CENTURY_DAYS,
            help="Also give up the token losses of evaluations this old. Document sums stay.",
        ),
    ] = None,
    grace: Annotated[
        int,
        Option(
            metavar="HOURS",
            min=0,
            max=24 * _CENTURY_DAYS,
            help="Delete only what an earlier prune marked this long ago.",
        ),
    ] = 12,
    dry_run: Annotated[bool, Option("--dry-run", help="List, and change nothing.")] = False,
) -> None:
    """List and mark what is no longer needed, and delete what was marked earlier."""
    from pplflow.storage.prune import prune

    deleted = prune(
        store or default_store(),
        grace=timedelta(hours=grace),
        losses_older_than=None if losses_older_than is None else timedelta(losses_older_than),
        dry_run=dry_run,
        announce=lambda pruning: _announce(pruning, grace),
    )
    log.info("%s", "a dry run: nothing was changed" if dry_run else f"files deleted: {deleted:,}")


def _announce(pruning: "Pruning", grace: int) -> None:
    if pruning.losses_of:
        evaluations = [commit.evaluation for commit in pruning.losses_of]
        rows = [(e.checkpoint, e.suite, e.protocol) for e in evaluations]
        print_table(["checkpoint", "suite", "protocol"], rows, "Token losses to give up")
    sizes = defaultdict(list)
    for file in pruning.files:
        when = (
            "now, unless a job uses them" if file.is_due else f"by a prune {grace} h after the mark"
        )
        sizes[file.path.rpartition("/")[0], file.reason, when].append(file.size)
    if sizes:
        print_table(
            ["folder", "reason", "deleted", "files", "bytes"],
            [(*group, f"{len(each):,}", f"{sum(each):,}") for group, each in sizes.items()],
            "Files to delete",
        )
    elif not pruning.losses_of:
        print("nothing to prune")
    sys.stdout.flush()


def _some_of(names: tuple[str, ...]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")
