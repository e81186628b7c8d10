"""The command on stores that are damaged, read-only or too new, and on a broken catalog."""

import ctypes
import os
import shutil
import sqlite3
import time
from contextlib import closing

import numpy as np
import pytest
import xxhash
from safetensors.numpy import load_file

PR_CAPBSET_DROP, CAP_DAC_OVERRIDE = 24, 1


def contents(store):
    """Every object's bytes; the catalog is only a cache."""
    objects = (path for path in store.rglob("*") if not path.name.startswith("catalog.db"))
    return {path: path.read_bytes() for path in objects if path.is_file()}


def overwrite(path, data):
    path.chmod(0o644)
    path.write_bytes(data)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    overwrite(path, data)


def largest_object(store):
    return max(contents(store), key=lambda path: path.stat().st_size)


def steps_in_catalog(cli, store, **options):
    rows = cli.json("sql", store, "SELECT step FROM checkpoints ORDER BY step", **options)
    return [row["step"] for row in rows]


def obey_permissions():
    """Runs before exec: root gives up its right to ignore file modes."""
    if os.geteuid() == 0:
        assert ctypes.CDLL(None).prctl(PR_CAPBSET_DROP, CAP_DAC_OVERRIDE, 0, 0, 0) == 0


def test_an_unwritable_store_refuses_changes_and_still_reads(
    cli, store, add, make_safetensors, tmp_path
):
    add("r@1", loss=1)
    source = make_safetensors(seed=2)
    for path in [store, *store.rglob("*")]:
        path.chmod(path.stat().st_mode & ~0o222)
    before = contents(store)
    user = {"preexec_fn": obey_permissions}
    for args in [
        ("import", source, store, "r@2"),
        ("import", source, store / "inside", "r@2"),
        ("attach", store, "r", source),
        ("metric", store, "r", "loss=2"),
        ("tag", store, "r", "t"),
        ("policy", store, "r", "--keep-last=1"),
        ("rm", store, "r@1"),
    ]:
        assert "Permission denied" in cli.fails(*args, **user)

    assert cli.json("ls", store, **user)[0]["metrics"] == {"loss": 1}
    assert steps_in_catalog(cli, store, **user) == [1]
    assert cli.json("verify", store, **user) == []
    cli("prune", store, "--dry-run", **user)
    cli("export", store, "r", tmp_path / "out.safetensors", **user)
    cli("report", store, "-o", tmp_path / "report.html", **user)
    assert contents(store) == before


def test_a_store_of_a_newer_format_is_left_alone(cli, store, add, make_safetensors):
    add("r@1")
    marker = store / "chunkpoint.store"
    body = bytearray(marker.read_bytes()[:-16])
    body[6] += 1
    overwrite(marker, body + xxhash.xxh3_128_digest(body))
    before = contents(store)
    for name in ("ls", "du", "gc", "verify", "repair"):
        assert "newer" in cli.fails(name, store)
    assert "newer" in cli.fails("import", make_safetensors(), store, "r@2")
    assert contents(store) == before


def test_a_folder_that_is_not_a_store_is_named(cli, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert str(tmp_path) in cli.fails("ls", tmp_path)
    assert str(tmp_path) in cli.fails("gc", tmp_path / "notes.txt")
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("fault", ["deleted", "stale", "garbage", "truncated"])
def test_a_broken_catalog_loses_nothing(cli, store, add, fault):
    catalog = store / "catalog.db"
    add("r@1", '--meta={"seed": 1}', loss=0.5)
    assert steps_in_catalog(cli, store) == [1]
    old = catalog.read_bytes()
    add("r@2")
    cli("rm", store, "r@1")
    for path in store.glob("catalog.db*"):
        path.unlink()
    if fault != "deleted":
        replacements = {"stale": old, "garbage": b"junk" * 5000, "truncated": old[:5000]}
        catalog.write_bytes(replacements[fault])

    add("r@3")
    assert steps_in_catalog(cli, store) == [1, 2, 3]
    query = "SELECT state, value FROM checkpoints JOIN metrics USING (run, step)"
    assert cli.json("sql", store, query) == [{"state": "removed", "value": 0.5}]
    assert cli.json("verify", store) == []


def test_a_locked_catalog_blocks_nothing(cli, store, add):
    add("r@1")
    assert steps_in_catalog(cli, store) == [1]
    with closing(sqlite3.connect(store / "catalog.db", isolation_level=None)) as other:
        other.execute("BEGIN EXCLUSIVE")
        add("r@2")
        assert [row["step"] for row in cli.json("ls", store)] == [1, 2]
        assert steps_in_catalog(cli, store) == [1, 2]
    assert steps_in_catalog(cli, store) == [1, 2]


def test_verify_finds_a_flipped_bit_and_repair_mends_it(
    cli, store, add, make_safetensors, tmp_path
):
    first = add("r@1")
    shared_pack = largest_object(store)
    add("r@2")
    assert cli("verify", store).stdout.endswith(" of the whole store: no damage\n")
    assert cli("verify", store, "r").stdout.endswith(" of r@latest: no damage\n")
    assert cli("repair", store).stdout == "Nothing to repair\n"
    backup = shutil.copytree(store, tmp_path / "backup")
    flip_a_bit(shared_pack)

    findings = cli.json("verify", store, status=1)
    assert {(row["step"], row["entry"]) for row in findings} == {
        (1, "embed.weight"),
        (2, "embed.weight"),
    }
    text = cli("verify", store, "r@1", status=1).stdout
    assert "embed.weight" in text and first["id"][:12] in text
    assert [row["state"] for row in cli.json("ls", store)] == ["damaged", "damaged"]
    out = tmp_path / "out.safetensors"
    assert "embed.weight" in cli.fails("export", store, "r@1", out)
    assert not out.exists()
    cli("report", store, "-o", tmp_path / "report.html")
    assert "<dt>Damaged</dt><dd>2</dd>" in (tmp_path / "report.html").read_text()

    cli.fails("repair", store)
    before = contents(backup)
    assert {row["step"] for row in cli.json("repair", store, "--from", backup)} == {1, 2}
    assert contents(backup) == before
    assert cli.json("verify", store) == []
    cli("export", store, "r@1", out)
    np.testing.assert_equal(load_file(out), load_file(make_safetensors(seed=1)))


@pytest.mark.parametrize("harm", [flip_a_bit, os.unlink])
def test_a_damaged_log_stops_latest_until_it_is_repaired(cli, store, add, harm):
    add("r@1")
    earlier = set(store.glob("log/*/*/*"))
    add("r@2")
    commit = max(set(store.glob("log/*/*/*")) - earlier)
    add("r@3")
    harm(commit)

    assert "repair" in cli.fails("show", store, "r")
    assert "repair" in cli.fails("gc", store)
    assert cli.json("show", store, "r@1")["step"] == 1
    assert cli.json("show", store, "r", "--force")["run"] == "r"
    assert str(commit.relative_to(store)) in [
        row["object"] for row in cli.json("verify", store, status=1)
    ]

    assert cli("repair", store).stdout.endswith("Repaired\n")
    assert [row["step"] for row in cli.json("ls", store)] == [1, 2, 3]
    assert cli.json("show", store, "r")["step"] == 3
    assert cli.json("verify", store) == []


def test_a_verify_that_cannot_start_prints_no_clean_result(cli, store, add):
    add("r@1")
    assert cli("verify", store, "r@9", "--json", status=1).stdout == ""


def test_gc_clears_up_after_a_killed_import(cli, store, add, tmp_path):
    add("r@1")
    packs = set(store.glob("saves/*/pack-*"))
    huge = tmp_path / "huge.bin"
    with huge.open("wb") as sparse:
        sparse.write(os.urandom(80 << 20))
        sparse.truncate(32 << 30)
    with cli.start("import", huge, store, "r@2") as process:
        while process.poll() is None and set(store.glob("saves/*/pack-*")) == packs:
            time.sleep(0.01)
        process.kill()
    huge.unlink()

    assert [row["action"] for row in cli.json("gc", store)] == ["open"]
    text = cli("gc", store, "--silent-for", "1ms").stdout
    assert "aborted" in text and text.endswith(" MB\n")
    assert set(store.glob("saves/*/pack-*")) == packs
    assert cli("gc", store).stdout == "Freed 0 B\n"
    assert cli.json("verify", store) == []
