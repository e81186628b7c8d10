"""chunkpoint.Store: managing all the runs of a store."""

import contextlib
import os
import pty
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import chunkpoint
import numpy as np
import pytest
from safetensors.numpy import load_file

LOSSES = {"sweep/a": [3, 2, 5], "sweep/b": [4, 1, 6], "other": [0]}


def weights(name, step):
    return np.random.default_rng([*name.encode(), step]).standard_normal(1000, np.float32)


def labels(checkpoints):
    return [f"{each.run}@{each.step}" for each in checkpoints]


def fill(store):
    for name, losses in LOSSES.items():
        with chunkpoint.open(store, name) as run:
            for step, loss in enumerate(losses, 1):
                state = {"w": weights(name, step), "same": np.ones(3)}
                run.save(step, state, {"loss": loss}, metadata={"name": name})


@pytest.fixture
def sweep(store):
    fill(store)
    with chunkpoint.Store(store) as opened:
        yield opened


def test_a_sweep_is_listed_ranked_and_loaded(any_store, tmp_path):
    fill(any_store)
    with chunkpoint.Store(any_store) as store:
        assert (store.runs(), store.runs("sweep/*")) == (sorted(LOSSES), ["sweep/a", "sweep/b"])
        assert len(store.checkpoints()) == 7
        assert labels(store.checkpoints("sweep/*@latest")) == ["sweep/a@3", "sweep/b@3"]
        best = store.best("loss", "min", runs="sweep/*")
        assert (labels([best]), best.metadata) == (["sweep/b@2"], {"name": "sweep/b"})
        assert store.best("loss", "min").run == "other"
        assert (store.load(best, as_numpy=True)["w"] == weights("sweep/b", 2)).all()
        store.load("sweep/a", into := {"w": np.zeros(1000, np.float32)}, only="w")
        assert (into["w"] == weights("sweep/a", 3)).all()
        store.export("sweep/*@best:loss:min", tmp_path / "best.safetensors", only="w")
        assert (load_file(tmp_path / "best.safetensors")["w"] == weights("sweep/b", 2)).all()


def test_a_missing_store_is_not_created_and_a_closed_one_is_refused(store, sweep):
    with pytest.raises(chunkpoint.NotFoundError):
        chunkpoint.Store(store.with_name("absent"))
    assert not store.with_name("absent").exists()
    with chunkpoint.Store(store, read_only=True) as reader, pytest.raises(chunkpoint.Error):
        reader.tag("other@1", "paper")
    with pytest.raises(chunkpoint.InvalidError, match="has been closed"):
        reader.runs()


def test_parameters_of_sql_stay_values(sweep):
    query = "SELECT step FROM checkpoints WHERE run = ? AND step > ? ORDER BY step"
    assert sweep.sql(query, ["sweep/a", np.int64(1)]) == [{"step": 2}, {"step": 3}]
    assert sweep.sql(query, ["' OR 1 --", 0]) == []
    assert sweep.sql("SELECT 1 v, 2 v, 3 v") == [{"v": 1, "v:1": 2, "v:2": 3}]
    values = [None, 1 << 62, 0.5, "é'", True]
    assert list(sweep.sql("SELECT ? a, ? b, ? c, ? d, ? e", values)[0].values()) == values
    for words, given in [
        ("2 parameters, and was given 1 value", ["a"]),
        ("must be a list", "ab"),
        ("64-bit number", ["a", 1 << 63]),
        ("NUL", ["a\0", 1]),
    ]:
        with pytest.raises(chunkpoint.InvalidError, match=words):
            sweep.sql(query, given)


def test_tags_metrics_and_attachments_are_set_and_taken_off(sweep, tmp_path):
    (tmp_path / "score.txt").write_text("0.9")
    sweep.tag("sweep/a@1", "paper")
    sweep.log_metrics("sweep/a@paper", {"accuracy": 0.9})
    sweep.attach(found := sweep.checkpoint("sweep/a@paper"), tmp_path / "score.txt", name="scores")
    assert (found.step, found.metrics) == (1, {"loss": 3, "accuracy": 0.9})
    with pytest.raises(chunkpoint.Error, match="tag"):
        sweep.remove(found)
    sweep.untag(found, "paper")
    sweep.remove(found)
    sweep.export_attachment(found, "scores", tmp_path / "out")
    assert (tmp_path / "out/score.txt").read_text() == "0.9"
    sweep.detach(found, "scores")
    gone = sweep.checkpoint(found, removed=True)
    assert (gone.state, gone.tags, gone.attachments) == ("removed", [], [])


@pytest.mark.parametrize("address", ["other", "other@", "*@1", "*@best:loss:min"])
def test_a_removal_must_name_its_checkpoint(sweep, address):
    with pytest.raises(chunkpoint.Error):
        sweep.remove(address)
    assert len(sweep.checkpoints()) == 7


def test_a_policy_is_set_tried_applied_and_cleared(sweep):
    sweep.set_policy("sweep/a", keep_best=("loss", "min"), keep_last=1)
    assert {row["kind"] for row in sweep.policy("sweep/a")} == {"last", "lowest"}
    tried = sweep.prune("sweep/a", dry_run=True)
    assert [row["action"] for row in tried] == ["remove", "keep", "keep"]
    assert len(sweep.checkpoints("sweep/a")) == 3
    assert sweep.prune("sweep/a") == tried
    assert labels(sweep.checkpoints("sweep/a")) == ["sweep/a@2", "sweep/a@3"]
    with pytest.raises(chunkpoint.NotFoundError, match="sweep/a"):
        sweep.set_policy("sweep/A")
    sweep.set_policy("sweep/a")
    assert sweep.policy() == []
    sweep.gc()
    whole = sweep.usage()[-1]
    assert (whole["run"], whole["checkpoints"], whole["dead_bytes"] < 4000) == (None, 6, True)


def test_a_diff_has_each_entry(sweep):
    changes = {row["name"]: row["change"] for row in sweep.diff("sweep/a@1", "sweep/b@1")}
    assert (changes["w"], changes["same"]) == ("changed", "same")


def test_damage_is_reported_and_repaired_from_a_copy(sweep, store, tmp_path):
    assert sweep.sync(tmp_path / "copy", []) == []
    sweep.sync(tmp_path / "one", "other", as_run="new")
    assert chunkpoint.Store(tmp_path / "one").runs() == ["new"]
    assert len(sweep.sync(tmp_path / "copy")) == 7
    sweep.verify()
    for pack in store.rglob("pack-*"):
        pack.unlink()
    with pytest.raises(chunkpoint.CorruptError) as raised:
        sweep.verify("other@1")
    assert {(row["run"], row["step"]) for row in raised.value.report} == {("other", 1)}
    with pytest.raises(chunkpoint.CorruptError):
        sweep.verify()
    assert sweep.repair(tmp_path / "copy")
    sweep.verify()
    assert (sweep.load("other", as_numpy=True)["w"] == weights("other", 1)).all()


def test_a_drain_sends_a_disks_runs(sweep, tmp_path):
    assert [row["action"] for row in sweep.drain(tmp_path / "far")] == ["copied"] * 7


def test_threads_share_a_store(sweep):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: sweep.log_metrics("other", {f"m{number}": 1}), range(20)))
    assert len(sweep.checkpoint("other").metrics) == 21


def test_a_long_call_shows_the_time_left_on_a_terminal_and_stops_at_ctrl_c(sweep, tmp_path):
    with (tmp_path / "huge").open("wb") as sparse:
        sparse.truncate(512 << 30)
    script = f"""if True:
        import chunkpoint, signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        chunkpoint.Store({sweep.address!r}).attach("other", {str(tmp_path / "huge")!r})"""
    env = {**os.environ, "PYTHONPATH": str(Path(chunkpoint.__file__).parents[1])}
    ours, theirs = pty.openpty()
    with subprocess.Popen([sys.executable, "-c", script], stderr=theirs, env=env) as process:
        os.close(theirs)
        seen = b""
        with os.fdopen(ours, "rb", 0) as terminal:
            while b" left" not in seen:
                seen += terminal.read(4096)
            process.send_signal(signal.SIGINT)
            with contextlib.suppress(OSError):  # how Linux reports the end of a terminal
                while more := terminal.read(4096):
                    seen += more
    (tmp_path / "huge").unlink()
    assert re.search(rb"Attaching \[.{20}\] +\d+% of 550 GB .* [\d.]+ (s|min|h) left", seen)
    assert re.search(rb"\r +\r+Traceback.*KeyboardInterrupt", seen, re.DOTALL)
    assert sweep.checkpoint("other").attachments == []
