"""When saves happen, what they report and keep, and how their failures reach the job."""

import functools
import gc
import os
import signal
import threading
import time
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import chunkpoint
import numpy as np
import pytest
import torch
from chunkpoint import CheckpointWarning

STATE = {"weights": np.arange(100.0)}


def steps(run):
    return [each.step for each in run.checkpoints()]


def test_every_n_steps_and_a_second_request_for_a_step_adds_to_it(store):
    with chunkpoint.open(store, every_steps=3) as run:
        for step in range(1, 7):
            if run.due(step):
                first = run.save(step, {"step": step}, {"loss": torch.tensor(0.5), "none": None})
        again = run.save(6, {"step": 6}, {"accuracy": np.float32(1)}, tags="final")
        assert again.wait().id == first.wait().id
        assert steps(run) == [3, 6]
        last = run.checkpoint("final")
        assert (last.metrics, last.tags) == ({"accuracy": 1, "loss": 0.5}, ["final"])
        assert run.load() == {"step": 6}


def test_due_after_an_interval(store):
    with chunkpoint.open(store, every_seconds=3600) as run:
        assert not run.due(1)
    with chunkpoint.open(store, every_seconds=0.01) as run:
        time.sleep(0.02)
        assert run.due(1)


def test_a_signal_handler_can_request_a_save(run):
    previous = signal.signal(signal.SIGUSR1, lambda *_: run.request_save())
    try:
        assert not run.due(1)
        signal.raise_signal(signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert run.due(2)
    run.save(2, STATE)
    assert not run.due(3)


LOSSES = {1: 1.0, 2: 5.0, 3: 3.0, 4: float("nan"), 5: 9.0, 6: 4.0}


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, [1, 2, 3, 4, 5, 6]),
        ({"keep_last": 2}, [5, 6]),
        ({"keep_last": 0, "keep_best": ("loss", "min", 1)}, [1, 2, 3, 4, 5, 6]),
        ({"keep_best": ("loss", "min")}, [1, 6]),
        ({"keep_best": ["loss", "min", 1, 2]}, [3, 6]),
        ({"keep_best": [("loss", "min", 2), ("gain", "max", 1)]}, [1, 3, 5, 6]),
        ({"keep_every": 4}, [4, 6]),
        ({"keep_younger": 3600}, [1, 2, 3, 4, 5, 6]),
        ({"keep_last": 1, "hold": ("score", 5)}, [5, 6]),
        ({"keep_last": 1, "hold": ["loss", "gain"]}, [6]),
    ],
)
def test_keep_rules(store, options, kept):
    with chunkpoint.open(store, **options) as run:
        for step, loss in LOSSES.items():
            run.save(step, STATE, {"loss": loss, "gain": loss})
        assert steps(run) == kept


def test_a_checkpoint_whose_metric_is_missing_or_infinite_never_ranks(store):
    with chunkpoint.open(store, keep_last=1, keep_best=("gain", "max", 2)) as run:
        for step, metrics in enumerate([{"gain": -1}, {}, {"gain": None}, {"gain": np.inf}, {}]):
            run.save(step, STATE, metrics)
        assert (steps(run), run.checkpoint("best").step) == ([0, 4], 0)
        assert not run.would_be_best(None) and not run.would_be_best(np.inf)


def test_a_stored_policy_stays_until_keep_last_zero_lifts_it(store):
    for step, options, kept in (
        (1, {"keep_last": 1}, [1]),
        (2, {}, [2]),
        (3, {"keep_last": 0}, [2, 3]),
    ):
        with chunkpoint.open(store, **options) as run:
            run.save(step, STATE)
            assert steps(run) == kept


def test_saving_only_the_best_and_telling_a_tracker(store):
    told = []

    def tell(commit):
        told.append((commit.saved.step, commit.best.step, commit.best_value, commit.best_count))
        assert commit.saved.step in steps(run)

    with chunkpoint.open(store, keep_last=1, keep_best=("loss", "min", 2), on_commit=tell) as run:
        run.save(0, STATE, {"loss": 8})
        for step, loss in LOSSES.items():
            if run.would_be_best(loss):
                run.save(step, STATE, {"loss": loss}, best_only=True)
        assert steps(run) == [0, 1, 3]
    assert told == [(0, 0, 8, 1), (1, 1, 1, 2), (2, 1, 1, 2), (3, 1, 1, 2)]


def test_a_failing_callback_is_a_warning(store):
    with (
        pytest.warns(CheckpointWarning, match="on_commit cannot call wait"),
        chunkpoint.open(store, on_commit=lambda _: run.wait()) as run,
    ):
        run.save(1, STATE).wait()
        assert steps(run) == [1]


def test_metrics_and_results_can_follow_a_save(store, tmp_path):
    (tmp_path / "eval").mkdir()
    (tmp_path / "eval" / "scores.json").write_text("[1]")
    with chunkpoint.open(store, keep_last=1) as run:
        run.save(1, STATE)
        run.log_metrics(1, {"fid": 12.5})
        run.attach(1, tmp_path / "eval")
        run.save(2, STATE)
        gone = run.checkpoints(removed=True)[0]
        assert (gone.state, gone.metrics, gone.attachments) == ("removed", {"fid": 12.5}, ["eval"])


def test_a_save_reports_its_times_and_bytes(run):
    state = {"weights": np.random.default_rng(0).integers(256, size=4 << 20, dtype=np.uint8)}
    first = run.save(1, state).wait()
    second = run.save(2, state, blocking=True)
    assert second.done()
    assert [first.id, second.wait().id] == [each.id for each in run.checkpoints()]
    assert 0 < first.stall_seconds <= first.seconds
    assert first.total_bytes == pytest.approx(4 << 20, abs=1000)
    assert first.written_bytes >= 4 << 20
    assert second.wait().reused_bytes == state["weights"].nbytes
    assert second.wait().written_bytes < 10000


@pytest.mark.parametrize("staging_bytes", [None, "16MiB"])
def test_the_values_at_the_call_are_stored(store, staging_bytes):
    model = torch.nn.Linear(2048, 3072, bias=False)
    with chunkpoint.open(store, staging_bytes=staging_bytes) as run:
        for step in range(1, 4):
            model.weight.data = torch.full_like(model.weight, step).cumsum_(1)
            run.save(step, {"model": model})
            model.weight.data.zero_()
        for step in range(1, 4):
            expected = torch.arange(1.0, 2049).expand(3072, -1) * step
            assert torch.equal(run.load(step)["model"]["weight"], expected)


def test_a_thousand_saves_leave_memory_threads_and_descriptors_level():
    def usage():
        run.wait()
        gc.collect()
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
        counts = [len(os.listdir(f"/proc/self/{name}")) for name in ("task", "fd")]
        return np.array([resident, *counts, len(gc.get_objects())])

    # On a disk, the syncs alone would take a minute.
    with TemporaryDirectory(dir="/dev/shm") as store, chunkpoint.open(store, keep_last=2) as run:
        for step in range(1000):
            run.save(step, {"weights": np.full(20000, step), "step": step}, {"loss": step})
            if step == 200:
                early = usage()
        assert (usage() - early < [16 << 20, 6, 10, 200]).all()


@pytest.mark.parametrize("call", ["wait", "close"])
def test_a_background_failure_is_raised_once_by_the_next_call(store, call):
    run = chunkpoint.open(store, min_free="1000000TB")
    run.save(1, STATE)
    assert steps(run) == []
    with pytest.raises(chunkpoint.NoSpaceError, match="default@1"):
        getattr(run, call)()
    run.close()
    with pytest.raises(chunkpoint.InvalidError, match="closed"):
        run.save(3, STATE)


def test_a_save_raises_the_failure_before_it_and_is_stored_all_the_same(store, python):
    script = """
        import resource, sys, chunkpoint, pytest, numpy as np
        state = {"w": np.random.default_rng(0).random(50_000)}
        with chunkpoint.open(sys.argv[1]) as run:
            for step, blocking in ((1, False), (3, True)):
                resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, resource.RLIM_INFINITY))
                run.save(step, {"w": state["w"] + step})
                run.checkpoints()  # waits, and raises nothing
                resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
                with pytest.raises(chunkpoint.StorageError, match=f"default@{step}.*too large"):
                    run.save(step + 1, state, blocking=blocking)
                run.wait()
    """
    python(script, store)
    with chunkpoint.open(store) as run:
        assert steps(run) == [2, 4]


def test_two_failures_in_a_row_are_each_raised_once(store):
    with chunkpoint.open(store, min_free="1000000TB") as run:
        run.save(1, STATE)
        with pytest.raises(chunkpoint.NoSpaceError, match="default@1"):
            run.save(2, STATE)
        with pytest.raises(chunkpoint.NoSpaceError, match="default@2") as raised:
            run.save(3, {"lock": threading.Lock()})
        assert isinstance(raised.value.__cause__, chunkpoint.InvalidError)


def test_a_failure_at_close_does_not_hide_the_jobs_own(store):
    with (
        pytest.warns(CheckpointWarning, match="default@1"),
        pytest.raises(KeyError),
        chunkpoint.open(store, min_free=1 << 60) as run,
    ):
        run.save(1, STATE)
        raise KeyError


def test_a_wait_can_time_out_or_be_interrupted_and_the_save_goes_on(store):
    release = threading.Event()
    with chunkpoint.open(store, on_commit=lambda _: release.wait(60)) as run:
        save = run.save(1, STATE)
        for timeout in (0.01, timedelta(milliseconds=10), np.float64(0.01)):
            with pytest.raises(chunkpoint.TimedOutError, match=r"after 0\.01 s"):
                save.wait(timeout)
        for wait in (save.wait, run.wait, lambda: run.save(2, STATE), run.close):
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
                wait()
        assert not save.done()
        release.set()
        assert save.wait().step == 1


def test_a_save_whose_copy_was_interrupted_is_still_waited_for(store, monkeypatch):
    lib = chunkpoint._engine._library.lib
    submit = lib.ckpt_save_submit

    def interrupted(*arguments):
        status = submit(*arguments)
        signal.raise_signal(signal.SIGINT)
        return status

    monkeypatch.setattr(lib, "ckpt_save_submit", interrupted)
    committed = []
    with chunkpoint.open(store, on_commit=lambda _: committed.append(time.sleep(0.2))) as job:
        with pytest.raises(KeyboardInterrupt):
            job.save(1, STATE)
        job.wait()
        assert committed


def test_a_tilde_means_the_home_folder_in_every_path(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    with chunkpoint.open("~/store", mirror=Path("~/mirror")) as run:
        run.save(1, STATE)
        run.export(1, "~/base")
        run.save(2, {"files": chunkpoint.Files("~/base")}, base="~/base")
        run.attach(2, "~/base")
        run.resume({"files": chunkpoint.Files("~/back")})
    assert list(chunkpoint.load("~/back")) == ["weights"]
    assert chunkpoint.import_checkpoint("~/back", "~/other", "run", 1).step == 1
    assert os.listdir() == ["home"]
    assert sorted(os.listdir("home")) == ["back", "base", "mirror", "other", "store"]


def test_a_path_that_is_none_is_refused(run):
    for call in (lambda: chunkpoint.open(None), lambda: run.attach(1, None)):
        with pytest.raises(chunkpoint.InvalidError, match="must be a path, not None"):
            call()


@pytest.mark.parametrize(
    "options",
    [
        {"keep_last": -1},
        {"keep_last": 1.5},
        {"keep_best": "loss"},
        {"keep_best": ("loss", "lowest", 1)},
        {"every_steps": 1 << 64},
        {"every_seconds": float("nan")},
        {"staging_bytes": "lots"},
        {"staging_bytes": 1},
        {"run": "a@b"},
        {"run": "a\0b"},
        {"group": "world"},
        {"on_commit": "notify"},
        {"mirror": 5},
    ],
)
def test_bad_options_are_refused_before_the_store_is_made(store, options):
    with pytest.raises(chunkpoint.InvalidError):
        chunkpoint.open(store, **options)
    assert not store.exists()


@pytest.mark.parametrize(
    "arguments",
    [
        {"step": -1},
        {"step": 1 << 63},
        {"step": "7"},
        {"metrics": {"loss": "low"}},
        {"metrics": {"loss": torch.ones(2)}},
        {"metrics": [1.0]},
        {"metrics": dict.fromkeys(map(str, range(10_001)), 0.0)},
        {"metadata": functools.reduce(lambda inner, _: [inner], range(2000), [])},
        {"tags": ["latest"]},
    ],
)
def test_bad_arguments_fail_the_save_at_once(run, arguments):
    with pytest.raises(chunkpoint.InvalidError):
        run.save(**{"step": 1, "state": STATE, **arguments})
    assert steps(run) == []
