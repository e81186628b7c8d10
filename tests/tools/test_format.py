"""docs/format.md is enough to read what the library writes."""

import ctypes as c
import json
import struct
import subprocess
import time
from pathlib import Path

import chunkpoint
import numpy as np
import pytest
import xxhash
from format_reader import (
    DAMAGED,
    FILE,
    MAY_BE_SKIPPED,
    TENSOR,
    NewerFormatError,
    held_saves,
    live,
    open_envelope,
    read_checkpoint,
    read_leases,
    read_marker,
    record_key,
    replay,
)

pytestmark = pytest.mark.unsanitized


def noise(seed):
    return np.random.default_rng(seed).integers(0, 256, 100_000, np.uint8)


def records(store):
    return sorted(store.glob("log/*/*/*"))


def replay_with_and_without_a_new_snapshot(store, name, step):
    before = set(store.glob("snapshots/*"))
    with chunkpoint.open(store, name) as run:
        while not (added := set(store.glob("snapshots/*")) - before):
            run.log_metrics(step, {"filler": len(records(store))})
    runs = replay(store)
    assert runs[name] == replay(store, added.pop())[name]
    return runs


def test_imported_tensors_and_files_read_back(cli, store, make_safetensors):
    random = np.random.default_rng(0)
    tensors = {
        "several chunks": random.standard_normal((700, 1001), dtype=np.float32),
        "upcast": random.standard_normal(20_001).astype(np.float16).astype(np.float32),
        "half": random.standard_normal((64, 64)).astype(np.float16),
        "half too": random.standard_normal((64, 64)).astype(np.float16),
        "positions": np.arange(5000, dtype=np.int64),
        "mask": np.tri(100, dtype=np.bool_),
        "noise": random.integers(0, 256, 999, dtype=np.uint8),
        "scalar": np.array(1.5),
        "empty": np.zeros((3, 0), np.int32),
    }
    folder = make_safetensors(tensors, name="model/model.safetensors").parent
    (folder / "config.json").write_text('{"é": 1}' * 100, encoding="utf-8")
    cli("import", folder, store, "first@1")
    cli("import", folder, store, "second@7", "--meta", '{"lr": "high"}')

    (saved,) = live(replay(store)["second"])
    metadata, entries = read_checkpoint(store, saved)
    assert (saved.step, json.loads(metadata)) == (7, {"lr": "high"})
    (small_chunks,) = store.glob(f"saves/{saved.save}/pack-*")
    assert small_chunks.stat().st_size < 100_000
    assert entries[FILE, "config.json"][1] == (folder / "config.json").read_bytes()
    assert {name: value for (kind, name), value in entries.items() if kind == TENSOR} == {
        name: (array.shape, array.tobytes()) for name, array in tensors.items()
    }


def test_boxes_from_several_ranks_read_back(mpi_shards, store):
    mpi_shards(3, "save", store)
    (saved,) = live(replay(store)["matrix"])
    shape, data = read_checkpoint(store, saved)[1][TENSOR, "weight"]
    assert (saved.world_size, shape) == (3, (1000, 700))
    assert data == np.arange(700_000, dtype=np.float32).tobytes()

    (outcome,) = store.glob("signals/*.outcome")
    body = open_envelope(outcome.read_bytes(), b"G")
    assert (body.numbers(3)[1:], body.text(), body.id()) == ((1, 0), "", saved.id)
    body.id(), body.numbers(2), body.each(body.id), body.each(body.location), body.end()


def test_the_log_and_its_snapshot_give_the_same_state(cli, store, add):
    cli("policy", store, "run", "--keep-last", 2)
    add("run@0", "--tag", "first")
    step = 0
    while not list(store.glob("snapshots/*")):
        step += 1
        add(f"run@{step}", loss=step)
    cli("tag", store, f"run@{step}", "good")
    cli("metric", store, f"run@{step}", "accuracy=0.5")
    cli("rm", store, f"run@{step - 1}")

    runs = replay(store)
    assert runs == replay(store, max(store.glob("snapshots/*")))
    first, last = live(runs["run"])
    assert (first.step, last.step, last.metrics) == (0, step, {"loss": step, "accuracy": 0.5})
    assert runs["run"].tags == {"first": first.id, "good": last.id}
    assert runs["run"].policy == [(1, 2, "", 0)]
    assert read_checkpoint(store, last)[1][TENSOR, "head.bias"][0] == (64,)


def test_the_marker_names_the_store_and_says_whether_it_has_commits(cli, store, add, tmp_path):
    cli("policy", store, "run", "--keep-last", 2)
    empty = read_marker(store)
    saved = add("run@1")
    used = read_marker(store)
    assert (empty.format, empty.has_commits, used.format, used.has_commits) == (2, 0, 2, 1)
    cli("sync", store, tmp_path / "copy")
    assert empty.store == used.store != read_marker(tmp_path / "copy").store
    assert saved["id"][:2] == xxhash.xxh3_128_hexdigest(b"run")[:2]


def test_repeated_steps_and_missing_parts_read_back(cli, store):
    with chunkpoint.open(store, "run", keep_last=9) as run:
        run.save(1, {"a": noise(1), "b": noise(2)}, {"loss": 1})
        run.save(1, {"a": noise(1), "b": noise(2)}, {"accuracy": 2}, tags=["again"])
        run.save(2, {"a": noise(3)})
        run.save(2, {"a": noise(4)})
    cli("policy", store, "run", "--keep-last", 5)

    run = replay(store)["run"]
    first, older, newer = live(run)
    assert (first.metrics, run.tags) == ({"loss": 1, "accuracy": 2}, {"again": first.id})
    assert (older.revision, newer.revision) == (0, 1)
    assert newer.lineage == newer.fuller == first.id != first.save
    assert (run.policy, run.job_rules) == ([(1, 5, "", 0)], [(1, 9, "", 0)])
    for saved, seed in [(first, 1), (older, 3), (newer, 4)]:
        assert read_checkpoint(store, saved)[1][TENSOR, "a"][1] == noise(seed).tobytes()
    replay_with_and_without_a_new_snapshot(store, "run", 1)


@pytest.mark.parametrize("lost", [1, 2], ids=["open", "unknown"])
def test_a_held_save_reads_back_until_a_higher_step_commits(cli, store, add, lost):
    add("run@1")
    made = add("run@2")
    for record in records(store)[-lost:]:
        record.unlink()
    (held,) = held_saves(store, replay(store))
    assert (held.id, replay(store)["run"].held) == (made["id"], {})
    assert read_checkpoint(store, held)[1][TENSOR, "head.bias"][0] == (64,)

    cli("gc", store, "--silent-for", "1ms")
    runs = replay_with_and_without_a_new_snapshot(store, "run", 1)
    assert runs["run"].held == {held.save: held}
    assert [each.step for each in live(runs["run"])] == [1]
    add("run@3")
    runs = replay(store)
    assert (runs["run"].held, held_saves(store, runs)) == ({}, [])


def test_a_mark_of_damage_comes_and_goes(cli, store, add):
    saved = add("run@1")
    pack = next(store.glob("saves/*/pack-*"))
    good = pack.read_bytes()
    pack.write_bytes(bytes(len(good)))
    cli("verify", store, status=1)
    assert replay(store)["run"].checkpoints[saved["id"]].status == DAMAGED
    pack.write_bytes(good)
    cli("verify", store)
    assert [each.id for each in live(replay(store)["run"])] == [saved["id"]]


def test_a_lease_names_the_save_that_is_being_read(cli, store, add):
    saved = add("run@1")
    library = c.CDLL(str(cli.path.with_name("libchunkpoint.so")))
    opened, checkpoint, started = c.c_void_p(), c.c_void_p(), time.time() * 1000
    assert library.ckpt_store_open(c.byref(opened), bytes(store), None) == 0
    assert library.ckpt_checkpoint_open(c.byref(checkpoint), opened, b"run@1") == 0
    ((save, until),) = read_leases(store)
    library.ckpt_checkpoint_close(checkpoint)
    library.ckpt_store_close(opened)
    assert save == saved["id"] and until > started
    assert read_leases(store) == []


def append_record_of_a_later_kind(store, flags):
    known = records(store)
    number, kind = len(known) + 1, 99
    data = b"CKPTL" + struct.pack("<BHB", flags, 2, number) + known[-1].read_bytes()[-16:]
    data += bytes(range(16)) + bytes([0, kind, 0, 0]) + b"a body of some new form"
    (store / record_key(number)).write_bytes(data + xxhash.xxh3_128_digest(data))


def test_a_later_kind_of_record_is_skipped_only_if_it_says_so(cli, store, add):
    add("run@1")
    append_record_of_a_later_kind(store, MAY_BE_SKIPPED)
    add("run@2")
    assert [each.step for each in live(replay(store)["run"])] == [1, 2]
    assert [row["step"] for row in cli.json("ls", store)] == [1, 2]

    append_record_of_a_later_kind(store, 0)
    with pytest.raises(NewerFormatError):
        replay(store)
    assert "upgrade Chunkpoint" in cli.fails("ls", store)


def test_objects_of_both_versions_read_back_from_one_store(cli, store):
    archive = Path(__file__).with_name("compatibility") / "stores/format-1.tar.gz"
    subprocess.run(["tar", "-xf", archive, "-C", store.parent], check=True)
    assert read_marker(store).format == 1
    with chunkpoint.open(store, "sweep/é") as run:
        state = run.load("latest", as_numpy=True)
        run.save(5, state, {"loss": 9})
    assert read_marker(store).format == 2

    for runs in (replay(store), replay(store, store / "snapshots/000000000128")):
        first, best, *_, new = live(runs["sweep/é"])
        assert (first.step, best.step, new.step) == (1, 2, 5)
        for saved in (first, best, new):
            assert (
                read_checkpoint(store, saved)[1][TENSOR, "frozen"][1] == state["frozen"].tobytes()
            )
    replay_with_and_without_a_new_snapshot(store, "uncompressed", 1)


def test_chains_of_deltas_read_back(cli, store, make_safetensors):
    random = np.random.default_rng(0)
    dtypes = (np.int8, np.float16, np.float32, np.int64)
    tensors = {t.__name__: random.integers(0, 256, 1_100_000, np.uint8).view(t) for t in dtypes}
    for step in range(3):
        for tensor in tensors.values():
            raw = tensor.view(np.uint8)
            raw[random.integers(0, len(raw), 2000)] += random.integers(1, 256, 2000, np.uint8)
        cli("import", make_safetensors(tensors), store, f"run@{step}", "--deltas")

    saved = live(replay(store)["run"])
    assert [each.reach for each in saved] == [0, 2, 3]
    entries = read_checkpoint(store, saved[-1])[1]
    assert all(entries[TENSOR, name][1] == tensor.tobytes() for name, tensor in tensors.items())
