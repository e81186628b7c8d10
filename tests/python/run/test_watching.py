"""An evaluator in a process of its own, and a tracker."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import chunkpoint
import numpy as np
import pytest
import torch

ROOT = Path(__file__).resolve().parents[3]
SCORES = {1: 5.0, 2: 1.0, 3: 4.0, 4: 2.0, 5: 3.0, 6: 6.0}
POLICY = {"keep_last": 1, "keep_best": ("val", "min", 2), "hold": "val"}

EVALUATOR = """
import sys, numpy as np, chunkpoint
weights = np.zeros(4)
with chunkpoint.open(sys.argv[1], "run") as run:
    print("ready", flush=True)
    for checkpoint in run.watch("val", {"weights": weights}, until="final", poll=0.05):
        run.log_metrics(checkpoint, {"val": weights.mean()})
        print(checkpoint.step, flush=True)
"""


@contextmanager
def evaluator(store):
    with subprocess.Popen(
        [sys.executable, "-c", EVALUATOR, store],
        env={**os.environ, "PYTHONPATH": str(ROOT / "tools/python")},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            yield process
        finally:
            process.kill()


def save(run, step):
    state = {"weights": np.full(4, SCORES[step]), "optim": {"moments": np.full(4, step)}}
    run.save(step, state, tags="final" if step == 6 else None)


def steps(checkpoints):
    return [each.step for each in checkpoints]


@pytest.mark.filterwarnings("error::chunkpoint.CheckpointWarning")
@pytest.mark.parametrize("kind", ["store", "s3_store"])
def test_scores_from_a_restarted_evaluator_drive_the_best(kind, request):
    store = request.getfixturevalue(kind)
    with evaluator(store) as first, chunkpoint.open(store, "run", **POLICY) as run:
        for step in (1, 2):
            save(run, step)
            assert first.stdout.readline() == f"{step}\n"
        first.send_signal(signal.SIGINT)
        assert first.wait(timeout=120) == -signal.SIGINT
        for step in (3, 4, 5):
            save(run, step)
        assert steps(run.checkpoints()) == [1, 2, 3, 4, 5]
        with evaluator(store) as second:
            save(run, 6)
            assert second.communicate(timeout=120) == ("3\n4\n5\n6\n", "")
            assert second.returncode == 0
        assert steps(run.checkpoints()) == [2, 4, 6]
        assert run.checkpoint("best").step == 2
        assert {each.step: each.metrics["val"] for each in run.checkpoints(removed=True)} == SCORES


def test_a_mirror_can_be_scored_under_its_own_policy(store, tmp_path):
    mirror = tmp_path / "mirror"
    with chunkpoint.open(store, "run", keep_last=1, mirror=mirror, mirror_policy=POLICY) as run:
        for step in SCORES:
            save(run, step)
    with evaluator(mirror) as process:
        assert process.communicate(timeout=120)[0].split() == list("123456")
    with chunkpoint.open(mirror, "run") as run:
        assert steps(run.checkpoints()) == [2, 4, 6]


def test_only_the_weights_are_read(run, store):
    model, moments = torch.nn.Linear(2, 2), np.random.default_rng(0).random(1 << 18)
    run.save(1, {"model": model, "optim": {"moments": moments}}).wait()
    max(store.rglob("pack-*"), key=lambda path: path.stat().st_size).unlink()
    copy = torch.nn.Linear(2, 2)
    assert steps(run.watch(into=copy, only="model.", rename={"model.": ""}, until=1)) == [1]
    assert torch.equal(copy.weight, model.weight)
    with pytest.warns(chunkpoint.CheckpointWarning, match="passes over .*optim.moments"):
        assert not steps(run.watch(into={"optim": {"moments": moments * 0}}, until=1))


def test_a_timeout_ends_the_loop_unless_an_end_was_named(run):
    save(run, 1)
    run.wait()
    assert steps(run.watch(timeout=0)) == [1]
    with pytest.raises(chunkpoint.TimedOutError, match=r"0\.01 s, and has yet to reach step 2"):
        steps(run.watch(until=2, timeout=0.01))


def test_mistakes_are_errors_and_not_passed_over(run):
    save(run, 1)
    with pytest.raises(chunkpoint.MismatchError, match="weights"):
        next(run.watch(into={"weights": np.zeros(5)}))
    for bad in ({"until": "best"}, {"until": -1}, {"timeout": "1h"}, {"metric": 3}):
        with pytest.raises(chunkpoint.InvalidError):
            next(run.watch(**bad))


def test_a_commit_times_the_save_as_its_handle_does(store):
    commits = []
    with chunkpoint.open(store, on_commit=commits.append) as run:
        behind = run.save(1, {"weights": np.ones(4)})
        run.save(2, {"weights": np.ones(4)}, blocking=True)
    assert 0 < commits[0].stall_seconds <= behind.stall_seconds
    assert commits[1].stall_seconds == commits[1].seconds > 0
    assert not any("best" in name for name in commits[1].scalars())
