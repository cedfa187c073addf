"""Print rows as a table, as CSV or as JSON."""

import csv
import json
import math
import re
import sys
from collections.abc import Iterable, Sequence
from datetime import date
from decimal import Decimal
from typing import Any

from pplflow.cli.terminal import visible

Row = Sequence[Any]

_NUMBER = re.compile(r"[-+]?([\d,]*\.?\d+(e[-+]?\d+)?%?|nan|inf)")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def print_table(columns: Sequence[str], rows: Iterable[Row], title: str | None = None) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    cells = [[visible(_cell(value)) for value in row] for row in rows]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, name in enumerate(columns):
        numeric = all(_NUMBER.fullmatch(row[index] or "0") for row in cells)
        # Too narrow a column folds its text: a number cut short would be a wrong number.
        table.add_column(
            Text(visible(name)), justify="right" if numeric else "left", overflow="fold"
        )
    for row in cells:
        table.add_row(*map(Text, row))
    console = Console(width=None if sys.stdout.isatty() else 100_000)
    if title:
        console.print(Text(f"\n{visible(title)}", "bold"))
    console.print(table)


def print_csv(columns: Sequence[str], rows: Iterable[Row]) -> None:
    writer = csv.writer(sys.stdout)
    writer.writerow(map(_csv_cell, columns))
    writer.writerows(map(_csv_cell, row) for row in rows)


def print_json(columns: Sequence[str], rows: Iterable[Row]) -> None:
    # A join repeats names, and an object would keep only the last of each.
    columns = [
        f"{name}_{earlier}" if (earlier := columns[:index].count(name)) else name
        for index, name in enumerate(columns)
    ]
    sys.stdout.write("[")
    for number, row in enumerate(rows):
        sys.stdout.write(
            f"{',' if number else ''}\n{to_json(dict(zip(columns, row, strict=True)))}"
        )
    sys.stdout.write("\n]\n")


def to_json(value: Any) -> str:
    return json.dumps(_plain(value), ensure_ascii=sys.stdout.isatty())


def _plain(value: Any) -> Any:
    """JSON has no NaN or infinity, and null would hide a broken checkpoint: they become text."""
    match value:
        case float() if not math.isfinite(value):
            return json.dumps(value)
        case None | bool() | int() | float() | str():
            return value
        case Decimal():
            return float(value)
        case dict():
            return {str(key): _plain(item) for key, item in value.items()}
        case list() | tuple():
            return [_plain(item) for item in value]
        case bytes():
            return value.decode(errors="backslashreplace")
        case date():
            return value.isoformat()
        case _:
            return str(value)


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.7g}"
    return "" if value is None else str(_plain(value))


def _csv_cell(value: Any) -> Any:
    if isinstance(value, float | int | Decimal | None):
        return value
    text = to_json(value) if isinstance(value, dict | list | tuple) else str(_plain(value))
    # A spreadsheet would run such text as a formula.
    text = f"'{text}" if text.startswith(_FORMULA_STARTS) else text
    return visible(text) if sys.stdout.isatty() else text
