"""Where things lie in a store. Readers need nothing heavier than this module."""

import json
import os
from importlib.resources import files
from pathlib import Path

from pplflow.config.errors import InputError
from pplflow.config.locations import is_url

FORMAT_VERSION = 1
MARKER = "store.json"
VIEWS = "views.sql"

# Each table is a folder of immutable Parquet files, this many levels deep.
TABLE_DEPTHS = {
    "texts": 1,
    "labels": 1,
    "tokens": 1,
    "vocabularies": 1,
    "scores": 2,
    "sums": 1,
    "evaluations": 1,
    "failures": 1,
    "logs": 1,
    "verdicts": 1,
    "pruned": 1,
}

# Small tables that nothing could recompute. Each file is written twice, so that `verify` can tell
# when one is gone, and put it back.
COPIED_TABLES = ("evaluations", "logs", "pruned")

# A token row holds at most this many tokens of a document, and a scoring task at most one row of
# each document. The SQL view `tokens` relies on the same figure.
PIECE_TOKENS = 32768


class MarkerError(InputError):
    """The file that says "this is a store" is missing or unreadable."""


def table_file(table: str, key: str) -> str:
    return f"{table}/{key}.parquet"


def score_file(scorer: str, token_shard: str, part: int) -> str:
    return table_file("scores", f"{scorer}/{token_shard}-{part}")


def copy_of(path: str) -> str:
    return f"copies/{path}.copy"


def seed_file(table: str) -> str:
    """An empty file with the table's columns: DuckDB refuses a glob that matches nothing."""
    return table_file(table, "/".join(["_schema"] * TABLE_DEPTHS[table]))


def table_glob(table: str) -> str:
    return table_file(table, "/".join("*" * TABLE_DEPTHS[table]))


def absolute_location(location: str | os.PathLike[str]) -> str:
    name = os.fspath(location)
    return name.rstrip("/") if is_url(name) else str(Path(name).expanduser().absolute())


def marker() -> bytes:
    return json.dumps({"format": FORMAT_VERSION}).encode()


def check_format(marker: bytes, location: str) -> None:
    try:
        version = int(json.loads(marker)["format"])
    except (ValueError, KeyError, TypeError):
        raise MarkerError(
            f"{location}/{MARKER} is damaged or is not pplflow's: run `pplflow store verify`"
        ) from None
    if version > FORMAT_VERSION:
        raise InputError(
            f"the store at {location} has format {version}, and this pplflow reads up to "
            f"{FORMAT_VERSION}: upgrade pplflow"
        )


def table_view_sql(table: str) -> str:
    return (
        f"CREATE OR REPLACE VIEW stored.{table} AS SELECT *, filename FROM read_parquet("
        f"coalesce(getvariable('pplflow_store'), '.') || '/{table_glob(table)}', "
        "hive_partitioning = false);"
    )


def derived_views_sql() -> str:
    scripts = sorted(files("pplflow.storage").joinpath("sql").iterdir(), key=lambda file: file.name)
    return "\n".join(script.read_text(encoding="utf-8") for script in scripts)


def views_sql() -> str:
    """The script that a store carries for the user's own DuckDB."""
    return "\n".join(
        [
            "-- From this folder: duckdb -init views.sql",
            "-- From elsewhere, first: SET VARIABLE pplflow_store = 'path/to/this/folder';",
            "CREATE SCHEMA IF NOT EXISTS stored;",
            *map(table_view_sql, TABLE_DEPTHS),
            "",
            derived_views_sql(),
        ]
    )
