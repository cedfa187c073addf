"""Run the queries kept in `sql/`."""

from importlib.resources import files
from typing import Any

import duckdb


def query_text(name: str) -> str:
    return files("pplflow.analysis").joinpath(f"sql/{name}.sql").read_text(encoding="utf-8")


def run_query(
    connection: duckdb.DuckDBPyConnection, query: str, /, **values: Any
) -> list[dict[str, Any]]:
    """The rows of `sql/<query>.sql`, whose parameters are written `$name`."""
    result = connection.execute(query_text(query), values)
    names = [column[0] for column in result.description]
    return [dict(zip(names, row, strict=True)) for row in result.fetchall()]
