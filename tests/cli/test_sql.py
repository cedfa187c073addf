import csv
import io
import json

import pytest
from commands import pplflow


@pytest.fixture
def query(tmp_path):
    return lambda text, *options: pplflow("sql", text, *options, cwd=tmp_path)


def test_no_store_yet_gives_no_rows_and_says_so(query):
    result = query("FROM ppl_by_language", "--format", "json")
    assert (result.returncode, json.loads(result.stdout)) == (0, [])
    assert "no store" in result.stderr


def test_json_is_strict_and_loses_no_column(query):
    text = "SELECT 1 AS a, 2 AS a, 'nan'::DOUBLE AS b, 'inf'::DOUBLE AS c, [1.5] AS d, NULL a_1"
    rows = json.loads(query(text, "--format", "json").stdout, parse_constant=pytest.fail)
    assert rows == [{"a": 1, "a_2": 2, "b": "NaN", "c": "Infinity", "d": [1.5], "a_1": None}]


def test_csv_keeps_numbers_whole_and_text_from_becoming_a_formula(query):
    result = query("SELECT -1 / 3 AS n, '=1+1' AS t, 'a,\"b\"' AS u", "--format", "csv")
    assert list(csv.reader(io.StringIO(result.stdout))) == [
        ["n", "t", "u"],
        [repr(-1 / 3), "'=1+1", 'a,"b"'],
    ]


def test_a_table_shows_markup_and_control_characters_as_text(query):
    result = query("SELECT '[red]:smile:' || chr(27) || '[2J' AS t")
    assert "[red]:smile:\\x1b[2J" in result.stdout


@pytest.mark.parametrize(("text", "told"), [("SELECT absent FROM slices", "absent"), ("", "empty")])
def test_bad_sql_is_bad_input(query, text, told):
    result = query(text)
    assert (result.returncode, result.stdout) == (2, "")
    [line] = result.stderr.splitlines()
    assert told in line
