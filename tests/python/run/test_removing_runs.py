"""Removing whole runs, and dry runs of whatever deletes or sends."""

import os
from pathlib import Path

import chunkpoint
import numpy as np
import pytest
from stores import objects, weights


def train(store, name, steps=3, **options):
    with chunkpoint.open(store, name, **options) as run:
        for step in range(1, steps + 1):
            metadata = {"note": f"SECRET-{name}!" * (step * 37 % 400 + 1)}
            run.save(step, {"w": weights(step)}, {"loss": 1 / step}, metadata=metadata)


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def holding(folder, text):
    return [path for path, data in files(folder).items() if text.encode() in data]


def test_nothing_of_a_removed_runs_metadata_stays_in_any_file(store, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    runs = [chunkpoint.open(store, name, keep_last=2) for name in ("bad", "good")]
    for step in range(1, 70):  # their rows share the catalog's pages, and snapshots are taken
        for run in runs:
            metadata = [f"SECRET-{run.name}!"] * (step * 37 % 400 + 1)
            run.save(step, {"w": np.ones(2)}, {"loss": step}, metadata=metadata, blocking=True)
    for run in runs:
        run.close()
    (notes := tmp_path / "notes.txt").write_text("SECRET-bad!")
    with chunkpoint.Store(store, read_only=True) as reader:
        assert len(reader.sql("SELECT metadata FROM checkpoints")) == 138
    with chunkpoint.Store(store) as opened:
        opened.attach("bad@1", notes)
        notes.unlink()
        assert {path.name[-3:] for path in holding(tmp_path, "SECRET-bad")} >= {".db"}
        (row,) = opened.remove_run("bad")
        assert (row["run"], row["checkpoints"], row["attachments"]) == ("bad", 2, 1)
        assert holding(tmp_path, "SECRET-bad") == []
        assert opened.runs() == ["good"] == [each["run"] for each in opened.usage()[:-1]]
        for view in ("checkpoints", "metrics", "policies", "attachments", "tags", "best"):
            assert opened.sql(f"SELECT * FROM {view} WHERE run = 'bad'") == []
        assert opened.checkpoint("good@1", removed=True).metadata[0] == "SECRET-good!"
        states = opened.sql("SELECT live, count(*) AS n FROM metrics GROUP BY 1 ORDER BY 1")
        assert states == [{"live": 0, "n": 67}, {"live": 1, "n": 2}]
        opened.verify()


def test_a_fork_stays_whole_and_the_name_can_be_used_again(any_store):
    train(any_store, "parent", keep_last=5)
    with chunkpoint.open(any_store, "fork") as run:
        state = {"w": np.zeros_like(weights(0))}
        run.resume(state, start_from="parent@2")
        run.save(3, state)
    with chunkpoint.Store(any_store) as opened:
        assert opened.checkpoint("fork").new_bytes < 1000
        opened.remove_run("parent")
        assert objects(any_store, "metadata/") == []
        assert np.array_equal(opened.load("fork", as_numpy=True)["w"], weights(2))
        assert [each["run"] for each in opened.lineage("fork")] == [None, None]
        with chunkpoint.open(any_store, "parent") as run:
            assert run.resume(state) is None
            run.save(1, {"other": np.ones(2)})
        assert [each.step for each in opened.checkpoints("parent", removed=True)] == [1]
        assert opened.policy("parent") == []
        opened.gc()
        opened.verify()


def test_a_pattern_removes_all_of_its_runs_or_none(store):
    for name in ("s/a", "s/b", "s/c"):
        train(store, name, 1)
    for name, base in [("s/d", "s/a@1"), ("user", "s/b@1")]:
        with chunkpoint.open(store, name) as run:
            run.save(1, {"w": np.ones(2)}, base=base)
    with chunkpoint.Store(store) as opened:
        opened.tag("s/c", "winner")
        with pytest.raises(chunkpoint.ConflictError, match='"s/b" has the base of run "user"'):
            opened.remove_run("s/*", tagged=True)
        opened.remove_run("user")
        with pytest.raises(chunkpoint.ConflictError, match='tagged "winner"'):
            opened.remove_run("s/*")
        with pytest.raises(chunkpoint.NotFoundError, match=r"runs: s/a, s/b, s/c, s/d\)"):
            opened.remove_run("t/*")
        with pytest.raises(chunkpoint.InvalidError, match="checkpoint's address"):
            opened.remove_run("s/a@1")
        removed = [row["run"] for row in opened.remove_run("s/*", tagged=True)]
        assert removed == ["s/b", "s/c", "s/d", "s/a"]
        assert opened.runs() == objects(store, "saves/") == []


def test_a_mirrored_run_says_where_it_is_to_go(store, tmp_path):
    train(store, "run", mirror=tmp_path / "mirror")
    with chunkpoint.Store(store) as opened:
        with pytest.raises(chunkpoint.InvalidError, match="everywhere, or local only"):
            opened.remove_run("run")
        assert opened.remove_run("run", everywhere=True)[0]["mirror"].endswith("mirror")
    assert holding(tmp_path, "SECRET") == []
    train(store, "run", 1, mirror=tmp_path / "mirror")
    with chunkpoint.Store(tmp_path / "mirror") as mirror:
        assert [each.step for each in mirror.checkpoints(removed=True)] == [1]


@pytest.mark.parametrize("is_mount_point", [False, True])
def test_nothing_is_removed_everywhere_while_the_mirror_is_away(store, tmp_path, is_mount_point):
    train(store, "run", mirror=(mirror := tmp_path / "mirror"))
    mirror.rename(tmp_path / "unmounted")
    if is_mount_point:
        mirror.mkdir()
    with chunkpoint.Store(store) as opened:
        for remove, what in [(opened.remove_run, "run"), (opened.remove, "run@1")]:
            with pytest.raises(chunkpoint.StorageError, match="is not there: mount it"):
                remove(what, everywhere=True)
        assert len(opened.checkpoints()) == 3
    assert files(mirror) == {}


@pytest.mark.parametrize("has_saved", [False, True])
def test_a_job_of_a_removed_run_changes_neither_it_nor_its_namesake(store, has_saved):
    train(store, "run", 1)
    state = {"w": weights(0)}
    with chunkpoint.open(store, "run") as old, chunkpoint.Store(store) as opened:
        old.resume(state)
        if has_saved:
            old.save(2, state, blocking=True)
        opened.remove_run("run")
        with pytest.raises(chunkpoint.ConflictError, match="removed meanwhile"):
            old.save(3, state, blocking=True)
        assert opened.runs() == []
        train(store, "run", 1)
        with pytest.raises(chunkpoint.ConflictError, match="removed meanwhile"):
            old.log_metrics(1, {"stale": 9})
        with pytest.raises(chunkpoint.ConflictError, match="removed meanwhile"):
            old.attach(1, __file__)
        assert opened.checkpoint("run@1").metrics == {"loss": 1}


def test_a_run_that_was_removed_only_locally_goes_on_from_its_mirror(store, tmp_path):
    train(store, "run", mirror=tmp_path / "mirror")
    state = {"w": weights(0)}
    with chunkpoint.open(store, "run", mirror=tmp_path / "mirror") as run:
        with chunkpoint.Store(store) as opened:
            opened.remove_run("run", local_only=True)
        with pytest.raises(chunkpoint.ExistsError, match="at step 3 already in its mirror"):
            run.save(1, state, blocking=True)
        assert run.resume(state).step == 3
        run.save(4, state, blocking=True)
        run.log_metrics(4, {"loss": 0})


def test_removing_a_run_twice_does_not_take_its_name_for_a_pattern(store):
    train(store, "lr[1]", 1)
    train(store, "lr1", 1)
    with chunkpoint.Store(store) as opened:
        opened.remove_run("lr[1]")
        with pytest.raises(chunkpoint.NotFoundError, match="removed already"):
            opened.remove_run("lr[1]")
        assert opened.runs() == ["lr1"]


def test_a_drain_lists_what_the_mirrors_policy_removes(store, tmp_path):
    train(store, "run", 1, keep_last=1, mirror=tmp_path / "mirror")
    with chunkpoint.open(store, "run") as run:
        run.resume(state := {"w": weights(0)})
        run.save(2, state)
    with chunkpoint.Store(store) as opened:
        for dry_run in (True, False):
            rows = [(row["action"], row["step"]) for row in opened.drain(dry_run=dry_run)]
            assert rows == [("copied", 2), ("removed", 1)]


def test_a_sync_brings_back_a_removed_run_only_by_its_name(store, tmp_path):
    train(store, "s/a", keep_last=1)
    train(store, "s/b")
    (notes := tmp_path / "notes.txt").write_text("scores")
    with chunkpoint.Store(store) as opened:
        opened.attach("s/a@1", notes)
        opened.sync(tmp_path / "archive", "s/*")
        with chunkpoint.Store(tmp_path / "archive") as archive:
            assert "SECRET-s/a" in archive.checkpoint("s/a@1", removed=True).metadata["note"]
            archive.remove_run("s/a")
            assert holding(tmp_path / "archive", "SECRET-s/a") == []
            with pytest.warns(chunkpoint.CheckpointWarning, match="name it to bring it back"):
                assert opened.sync(archive) == []
            opened.sync(archive, "s/a")
            assert archive.checkpoint("s/a").metadata == opened.checkpoint("s/a").metadata
            archive.verify()


def test_lost_metadata_comes_from_the_manifest_or_is_warned_of(store):
    train(store, "run", 2, keep_last=1)
    for key in objects(store, "metadata/"):
        (store / key).write_bytes(b"rot")
    with chunkpoint.Store(store) as opened:
        assert "SECRET" in opened.checkpoint("run").metadata["note"]
        with pytest.warns(chunkpoint.CheckpointWarning, match="metadata of run@1 is lost"):
            assert opened.checkpoint("run@1", removed=True).metadata is None


def test_a_dry_run_changes_no_file_and_reports_what_the_real_one_does(store, tmp_path):
    for name in ("a", "b", "c"):
        train(store, name)
    archive = tmp_path / "archive"

    def both(call, *arguments, **options):
        before = files(tmp_path)
        dry = call(*arguments, dry_run=True, **options)
        assert files(tmp_path) == before
        return dry, call(*arguments, **options)

    def check_sync(*only, **options):
        dry, real = both(opened.sync, archive, *only, **options)
        for estimate, row in zip(dry, real, strict=True):
            assert estimate.pop("sent_bytes") == pytest.approx(row.pop("sent_bytes"), abs=2000)
        assert dry == real != []
        return [row["action"] for row in real]

    with chunkpoint.Store(store) as opened:
        opened.set_policy("a", keep_last=1)
        opened.sql("SELECT 1")
    with chunkpoint.Store(store) as opened:
        assert check_sync("[ab]@2") == ["copied"] * 2
        with chunkpoint.Store(archive) as other:
            other.set_policy("a", keep_last=1)
        assert check_sync("a", prune=True) == ["copied"] * 2 + ["removed"] * 2
        with pytest.raises(chunkpoint.NotFoundError):
            opened.remove("a@9", dry_run=True)
        dry, real = both(opened.remove_run, "[bc]")
        assert dry == real != []
        assert both(opened.remove, "a@1") == (None, None)
    (store / "saves" / ("0" * 32)).mkdir()
    (store / "saves" / ("0" * 32) / "pack-0-0").write_bytes(os.urandom(10))
    with chunkpoint.Store(store) as opened:
        dry, real = both(opened.gc)
        assert dry == real != []
