"""`pplflow sql`."""

import logging
from itertools import chain
from pathlib import Path
from typing import Annotated, Literal

import typer

from pplflow.cli import tables
from pplflow.cli.options import StoreOption
from pplflow.config.errors import InputError, PplflowError
from pplflow.config.locations import default_store, is_url

_MAX_TABLE_ROWS = 10_000
log = logging.getLogger(__name__)


def sql(
    query: Annotated[str, typer.Argument(help="DuckDB SQL; `SHOW TABLES` lists the views.")],
    store: StoreOption = None,
    format_: Annotated[
        Literal["table", "csv", "json"], typer.Option("--format", help="How to print the rows.")
    ] = "table",
) -> None:
    """Query the store."""
    import duckdb

    from pplflow.storage.connection import connect
    from pplflow.storage.layout import MARKER, absolute_location

    location = absolute_location(store or default_store())
    try:
        result = connect(location).execute(query)
        if not result:
            raise InputError("the query is empty: try `SHOW TABLES`")
        if not is_url(location) and not Path(location, MARKER).exists():
            log.warning("there is no store at %s yet", location)
        columns = [column[0] for column in result.description or ()]
        if format_ == "table":
            tables.print_table(columns, result.fetchmany(_MAX_TABLE_ROWS))
            if result.fetchone():
                log.warning("only %s rows are shown: --format csv prints all", _MAX_TABLE_ROWS)
        else:
            rows = chain.from_iterable(iter(lambda: result.fetchmany(2048), []))
            {"csv": tables.print_csv, "json": tables.print_json}[format_](columns, rows)
    except duckdb.IOException as error:
        raise PplflowError(str(error)) from None
    except duckdb.Error as error:
        raise InputError(str(error).partition("\n\nLINE")[0]) from None
