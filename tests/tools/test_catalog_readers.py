"""The sqlite3 shell, pandas and DuckDB read the catalog's views, also while saves go on."""

import json
import math
import shutil
import sqlite3
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import duckdb
import pandas as pd
import pytest

ODD_RUN = 'sweep/it\'s "é"'


def read_with_shell(catalog, query):
    command = ["sqlite3", "-readonly", "-json", "-cmd", ".timeout 5000", catalog, query]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", check=False)
    assert done.returncode == 0, done.stderr
    return [tuple(row.values()) for row in json.loads(done.stdout or "[]")]


def data_frame(catalog, query, **options):
    with closing(sqlite3.connect(f"{catalog.as_uri()}?mode=ro", uri=True)) as db:
        return pd.read_sql(query, db, **options)


def read_with_pandas(catalog, query):
    return list(data_frame(catalog, query).itertuples(index=False, name=None))


def read_with_duckdb(catalog, query):
    """Through a data frame, since DuckDB's own SQLite extension is a download at run time."""
    view = query.partition(" FROM ")[2].split()[0]
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as db:
        db.register(view, data_frame(catalog, f"SELECT * FROM {view}"))
        return db.sql(query).fetchall()


@pytest.fixture(params=[read_with_shell, read_with_pandas, read_with_duckdb])
def read(request, store):
    return lambda query: request.param(store / "catalog.db", query)


def test_every_view_has_the_right_values(cli, store, add, read, tmp_path):
    cli("policy", store, "sft", "--keep-last", 1, "--keep-best", "loss:min:2")
    add("sft@1", loss=0.75)
    add("sft@2", "--tag=gold", loss=0.25)
    add("sft@3")
    cli("metric", store, "sft@3", "loss=0.5")
    add("sft@4", '--meta={"lr": 0.125}', loss=1.5)
    add(f"{ODD_RUN}@7")
    (results := tmp_path / "evals.json").write_text("{}")
    cli("attach", store, "sft@1", results)

    # Read before any other command has run, so that only the writers can have filled the catalog.
    states = read("SELECT step, state FROM checkpoints WHERE run = 'sft' ORDER BY step")
    assert states == [(1, "removed"), (2, "live"), (3, "live"), (4, "live")]
    losses = read("SELECT step, value FROM metrics WHERE name = 'loss' ORDER BY step")
    assert losses == [(1, 0.75), (2, 0.25), (3, 0.5), (4, 1.5)]
    best = read("SELECT run, metric, mode, rank, step, value FROM best ORDER BY rank")
    assert best == [("sft", "loss", "min", 1, 2, 0.25), ("sft", "loss", "min", 2, 3, 0.5)]
    assert read("SELECT run, name, step FROM tags") == [("sft", "gold", 2)]
    assert read("SELECT name, latest_step FROM runs ORDER BY name") == [("sft", 4), (ODD_RUN, 7)]
    assert read("SELECT run, step, name FROM attachments") == [("sft", 1, "evals.json")]
    [(metadata,)] = read("SELECT metadata FROM checkpoints WHERE step = 4")
    assert json.loads(metadata) == {"lr": 0.125}

    columns = ["id", "run", "step", "logical_bytes", "new_bytes"]
    live = read(f"SELECT {', '.join(columns)} FROM checkpoints WHERE state = 'live'")
    assert set(live) == {tuple(row[name] for name in columns) for row in cli.json("ls", store)}
    rules = [(row["run"], row["rule"]) for row in cli.json("policy", store, "sft")]
    assert len(rules) == 2
    assert sorted(read("SELECT run, rule FROM policies")) == sorted(rules)


def test_readers_see_whole_checkpoints_while_another_process_saves(store, add, read):
    enough = threading.Event()

    def keep_saving():
        step = 1
        while not enough.is_set():
            step += 1
            add(f"sft@{step}", loss=step / 4, twice=step / 2)
        return step

    def steps_seen():
        rows = read("SELECT step, name, value FROM metrics ORDER BY step, name")
        steps = range(1, len(rows) // 2 + 1)
        assert rows == [row for s in steps for row in [(s, "loss", s / 4), (s, "twice", s / 2)]]
        return len(steps)

    add("sft@1", loss=0.25, twice=0.5)
    seen = [steps_seen()]
    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(keep_saving)
        try:
            while len(set(seen)) < 8 and not writer.done():
                seen.append(steps_seen())
        finally:
            enough.set()
    assert seen == sorted(seen)
    assert steps_seen() == writer.result()


def test_a_reader_keeps_its_snapshot_and_blocks_no_save(store, add):
    add("sft@1")
    steps = "SELECT step FROM checkpoints ORDER BY step"
    with closing(sqlite3.connect(store / "catalog.db")) as db:
        db.execute("BEGIN")
        assert db.execute(steps).fetchall() == [(1,)]
        add("sft@2")
        assert db.execute(steps).fetchall() == [(1,)]
        assert read_with_shell(store / "catalog.db", steps) == [(1,), (2,)]


def test_an_idle_connection_sees_later_saves(store, add):
    add("sft@1")
    steps = "SELECT step FROM checkpoints ORDER BY step"
    with closing(sqlite3.connect(f"{store.as_uri()}/catalog.db?mode=ro", uri=True)) as db:
        assert db.execute(steps).fetchall() == [(1,)]
        add("sft@2")
        assert db.execute(steps).fetchall() == [(1,), (2,)]


def test_a_copy_of_the_one_file_is_complete_once_the_writers_have_left(store, add, tmp_path):
    add("sft@1")
    add("sft@2")
    copy = shutil.copy(store / "catalog.db", tmp_path / "copy.db")
    assert read_with_shell(copy, "SELECT step FROM checkpoints ORDER BY step") == [(1,), (2,)]


def test_times_parse_as_utc(store, add):
    before = pd.Timestamp.now("UTC").floor("ms")
    add("sft@1")
    catalog, query = store / "catalog.db", "SELECT created_at, removed_at FROM checkpoints"
    frame = data_frame(catalog, query, parse_dates=["created_at", "removed_at"])
    assert before <= frame.created_at[0] <= pd.Timestamp.now("UTC")
    assert pd.isna(frame.removed_at[0])
    in_ms = read_with_duckdb(catalog, "SELECT epoch_ms(created_at::TIMESTAMPTZ) FROM checkpoints")
    assert in_ms == [(frame.created_at[0].value // 10**6,)]


def test_nan_and_infinities_reach_pandas(store, add):
    add("sft@1", a="nan", b="inf", c="-inf")
    frame = data_frame(store / "catalog.db", "SELECT value, bits FROM metrics ORDER BY name")
    for nan, *infinities in frame.value.to_numpy(), frame.bits.to_numpy().view("float64"):
        assert math.isnan(nan)
        assert infinities == [math.inf, -math.inf]
