"""DuckDB connections with the store's views."""

import glob
import os
from pathlib import Path

import duckdb

from pplflow.config.locations import default_store, is_url
from pplflow.storage import layout


def connect(store: str | os.PathLike[str] | None = None) -> duckdb.DuckDBPyConnection:
    """An in-memory connection whose views follow the store's files. It writes nothing there."""
    location = layout.absolute_location(store or default_store())
    connection = bare_connection(location)
    connection.execute("CREATE SCHEMA stored")
    if is_url(location):
        # Creating a view lists the files under it: hundreds of requests, for all the views.
        for table in layout.TABLE_DEPTHS:
            _create_empty(connection, table)
        connection.execute(layout.derived_views_sql())
        _follow_files(connection)
    else:
        _follow_files(connection)
        connection.execute(layout.derived_views_sql())
    return connection


def bare_connection(location: str) -> duckdb.DuckDBPyConnection:
    """A connection that can read the store's files, without the views."""
    connection = duckdb.connect(config={"autoinstall_known_extensions": False})
    if is_url(location):
        from pplflow.storage.store import Store

        connection.register_filesystem(Store.open(location).filesystem)
    elif (marker := Path(location, layout.MARKER)).exists():
        layout.check_format(marker.read_bytes(), location)
    # A literal, because binding any parameter makes DuckDB import pandas.
    literal = glob.escape(location).replace("'", "''")
    connection.execute(f"SET VARIABLE pplflow_store = '{literal}'")
    connection.execute("SET parquet_metadata_cache = true; SET enable_progress_bar = false")
    return connection


def _follow_files(connection: duckdb.DuckDBPyConnection) -> None:
    for table in layout.TABLE_DEPTHS:
        connection.execute(f"DROP TABLE IF EXISTS stored.{table}")
        try:
            connection.execute(layout.table_view_sql(table))
        except duckdb.IOException as error:
            if "No files found" not in str(error):
                raise
            _create_empty(connection, table)


def _create_empty(connection: duckdb.DuckDBPyConnection, table: str) -> None:
    from pplflow.storage.schemas import SCHEMAS

    columns = connection.from_arrow(SCHEMAS[table].empty_table())
    columns.project("*, '' AS filename").create(f"stored.{table}")
