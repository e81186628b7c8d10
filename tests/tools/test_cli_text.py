"""Queries, and users' text in tables, JSON and CSV."""

import csv
import io
import json
import sqlite3
import unicodedata
from contextlib import closing

import numpy as np
import pytest

RUN = "=cmd|' /C calc'!A0\"; DROP TABLE runs; -- <b>%s%n"


def sql_csv(cli, store, query):
    return cli("sql", store, query, "--csv", encoding=None).stdout.decode()


def columns_of(text):
    return sum(
        0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) == "W" else 1
        for c in text
    )


def test_sql_gives_json_csv_and_a_table(cli, store, add):
    add("r@1", loss=0.1)
    add("r@20", loss=2)
    query = "SELECT run, step, value, NULL AS none FROM metrics ORDER BY step"
    assert cli.json("sql", store, query) == [
        {"run": "r", "step": 1, "value": 0.1, "none": None},
        {"run": "r", "step": 20, "value": 2.0, "none": None},
    ]
    assert sql_csv(cli, store, query) == "run,step,value,none\r\nr,1,0.1,\r\nr,20,2.0,\r\n"
    assert cli("sql", store, query).stdout.splitlines() == [
        "run  step  value  none",
        "r       1    0.1",
        "r      20    2.0",
    ]


def test_a_query_without_rows_still_has_its_shape(cli, store, add):
    add("r@1")
    query = "-- nothing\nSELECT name FROM runs WHERE 0"
    assert cli.json("sql", store, query) == []
    assert sql_csv(cli, store, query) == "name\r\n"


def test_repeated_column_names_lose_no_value(cli, store, add):
    add("r@1")
    assert cli.json("sql", store, "SELECT 1 a, 2 a, 3 a") == [{"a": 1, "a:1": 2, "a:2": 3}]
    assert cli.json("sql", store, 'SELECT 1 a, 2 "a:1", 3 a') == [{"a": 1, "a:1": 2, "a:2": 3}]


def test_json_stays_valid_for_any_value(cli, store, add, tmp_path):
    add("r@1")
    query = "SELECT 9e999 a, 9223372036854775807 b"
    assert cli.json("sql", store, query) == [{"a": "Infinity", "b": 2**63 - 1}]
    not_utf8 = b'a\xff"\xf4\x90\x80\x80\xc3'
    written = cli.json("report", store, "-o", not_utf8, cwd=tmp_path)
    assert written["path"] == 'a\ufffd"' + "\ufffd" * 5


@pytest.mark.parametrize(
    "query", ["DELETE FROM runs", "DROP VIEW runs", "SELECT 1; DROP VIEW runs", "SELEC 1"]
)
def test_sql_only_reads(cli, store, add, query):
    add("r@1")
    cli.fails("sql", store, query)
    assert cli.json("sql", store, "SELECT name FROM runs") == [{"name": "r"}]


def test_the_catalog_path_is_for_other_clients(cli, store, add):
    add("r@1", loss=0.5)
    path = cli("sql", store, "--catalog").stdout.removesuffix("\n")
    assert cli.json("sql", store, "--catalog") == {"path": path}
    with closing(sqlite3.connect(path)) as catalog:
        assert catalog.execute("SELECT name, value FROM metrics").fetchall() == [("loss", 0.5)]


def test_names_stay_text_in_every_output(cli, store, add):
    add(f"{RUN}@1", f"--tag={RUN}", f"--metric={RUN}=-1")
    (row,) = cli.json("ls", store, RUN)
    assert (row["run"], row["tags"], row["metrics"]) == (RUN, [RUN], {RUN: -1})
    assert cli("ls", store).stdout.count(RUN) == 3
    assert cli("show", store, RUN).stdout.count(RUN) == 3
    query = "SELECT run, name, value FROM metrics"
    assert cli.json("sql", store, query) == [{"run": RUN, "name": RUN, "value": -1}]
    cells = list(csv.reader(io.StringIO(sql_csv(cli, store, query), newline="")))
    assert cells[1] == [f"'{RUN}", f"'{RUN}", "-1.0"]


def test_csv_quotes_text_and_defuses_formulas(cli, store, add):
    add("r@1")
    plain = ['say "hi"', "a,b", "two\r\nlines", "", "a=b", "a;=1", "naïve"]
    formulas = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "\r=1", "  =1"]
    literals = [f"CAST(x'{text.encode().hex()}' AS TEXT)" for text in plain + formulas]
    query = f'SELECT column1 AS "=head" FROM (VALUES ({"), (".join(literals)}), (-1), (NULL))'
    rows = list(csv.reader(io.StringIO(sql_csv(cli, store, query), newline=""), strict=True))
    expected = ["'=head", *plain, *(f"'{text}" for text in formulas), "-1", ""]
    assert rows == [[cell] for cell in expected]


def test_no_control_character_reaches_the_terminal(cli, store, add, make_safetensors):
    note = "\x1b]0;title\x07\x9b2J\x7f\u202eevil\nline"
    metadata = json.dumps({"note": note}, ensure_ascii=False)
    add("r\u202e@1", "--meta", metadata)
    outputs = [
        cli("ls", store),
        cli("ls", store, "--json"),
        cli("show", store, "r\u202e"),
        cli("du", store),
        cli("sql", store, "SELECT metadata, json_extract(metadata, '$.note') FROM checkpoints"),
    ]
    for done in outputs:
        assert all(line.isprintable() for line in done.stdout.split("\n"))
    assert r"\x1b]0;title\x07\u009b2J\x7f\u202eevil\nline" in outputs[-1].stdout
    assert json.loads(outputs[1].stdout)[0]["metadata"] == {"note": note}


def test_a_tensor_name_cannot_drive_the_terminal(cli, store, make_safetensors):
    cli("import", make_safetensors({"a\x1b[2J\nb": np.ones(1)}), store, "r@1")
    assert r"a\x1b[2J\nb " in cli("show", store, "r").stdout
    assert r"a\x1b[2J\nb " in cli("diff", store, "r", "r", "--all").stdout
    assert cli.json("show", store, "r")["entries"][0]["name"] == "a\x1b[2J\nb"


def test_wide_and_combining_characters_line_up_in_any_locale(cli, store, add):
    made = [add(f"{run}@1") for run in ("cafe\u0301", "plain-name", "実験")]
    heading, *lines = cli("ls", store, env={"LC_ALL": "C"}).stdout.splitlines()
    for line, row in zip(lines, made, strict=True):
        assert line.startswith(row["run"])
        assert columns_of(line[: line.index(row["id"][:12])]) == heading.index("ID")
