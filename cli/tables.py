"""Print rows as a table, as CSV or as JSON."""

import csv
import json
import math
import re
import shutil
import sys
from collections.abc import Iterable, Sequence
from datetime import date
from decimal import Decimal
from itertools import count
from typing import Any

from pplflow.cli.terminal import visible

Row = Sequence[Any]

_GAP = "   "
_NUMBER = re.compile(r"[-+]?([\d,]*\.?\d+(e[-+]?\d+)?%?|nan|inf)")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def print_table(columns: Sequence[str], rows: Iterable[Row], title: str | None = None) -> None:
    from rich.cells import cell_len

    lines = [[visible(_cell(value)) for value in row] for row in (columns, *rows)]
    by_column = list(zip(*lines, strict=True))
    widths = [max(map(cell_len, column)) for column in by_column]
    numeric = [all(_NUMBER.fullmatch(cell or "0") for cell in column[1:]) for column in by_column]
    width = sum(widths) + len(_GAP) * (len(widths) - 1)
    if title:
        print(f"\n{visible(title)}")
    if sys.stdout.isatty() and width > shutil.get_terminal_size().columns:
        _print_folded(lines, numeric)
        return
    # Rich would take a tenth of a millisecond a cell for the same lines.
    for number, line in enumerate(lines):
        gaps = (" " * (size - cell_len(cell)) for cell, size in zip(line, widths, strict=True))
        cells = zip(line, gaps, numeric, strict=True)
        print(_GAP.join(gap + cell if right else cell + gap for cell, gap, right in cells).rstrip())
        if number == 0:
            print("─" * width)


def _print_folded(lines: list[list[str]], numeric: list[bool]) -> None:
    """Fold rather than cut: a number cut short would be a wrong number."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name, right in zip(lines[0], numeric, strict=True):
        table.add_column(Text(name), justify="right" if right else "left", overflow="fold")
    for line in lines[1:]:
        table.add_row(*map(Text, line))
    Console().print(table)


def print_csv(columns: Sequence[str], rows: Iterable[Row]) -> None:
    writer = csv.writer(sys.stdout)
    writer.writerow(map(_csv_cell, columns))
    writer.writerows(map(_csv_cell, row) for row in rows)


def print_json(columns: Sequence[str], rows: Iterable[Row]) -> None:
    # A join repeats names, and an object would keep only the last of each.
    names: list[str] = []
    for name in columns:
        others = (key for n in count(1) if (key := f"{name}_{n}") not in {*names, *columns})
        names.append(next(others) if name in names else name)
    sys.stdout.write("[")
    for number, row in enumerate(rows):
        sys.stdout.write(f"{',' if number else ''}\n{to_json(dict(zip(names, row, strict=True)))}")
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
