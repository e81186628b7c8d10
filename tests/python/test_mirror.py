"""Runs that are mirrored to real object storage."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import chunkpoint
import numpy as np
import pytest


def weights(step):
    return {"w": np.random.default_rng(step).standard_normal(50_000, dtype=np.float32)}


def steps_in(store):
    with chunkpoint.open(store, "r", read_only=True) as run:
        return [each.step for each in run.checkpoints()]


def test_a_job_survives_the_loss_of_its_disk(tmp_path, s3_store):
    options = {"mirror": s3_store, "keep_last": 1, "keep_best": ("loss", "min", 1)}
    with chunkpoint.open(tmp_path / "disk", "r", **options) as run:
        for step, loss in enumerate([0.9, 0.1, 0.5, 0.4], 1):
            run.save(step, weights(step), {"loss": loss}, metadata={"epoch": step})
        run.wait(mirrored=True)
        assert run.mirror_lag() == chunkpoint.MirrorLag(0, 0, 0, 4, None)
    shutil.rmtree(tmp_path / "disk")

    with chunkpoint.open(tmp_path / "disk", "r", **options) as run:
        assert run.checkpoint().metadata == {"epoch": 4}
        state = weights(0)
        assert run.resume(state).step == 4
        assert np.array_equal(state["w"], weights(4)["w"])
        run.save(5, weights(5), {"loss": 0.3})
        assert np.array_equal(run.load("best", as_numpy=True)["w"], weights(2)["w"])
    assert steps_in(s3_store) == [2, 5]


def test_the_mirror_may_keep_more_than_the_disk(tmp_path, s3_store):
    policy = {"keep_every": 2}
    with chunkpoint.open(tmp_path, "r", keep_last=1, mirror=s3_store, mirror_policy=policy) as run:
        for step in range(1, 6):
            run.save(step, weights(step))
    assert (steps_in(tmp_path), steps_in(s3_store)) == ([5], [2, 4, 5])


def test_log_files_reach_the_mirror_as_they_were_at_each_save(tmp_path, s3_store):
    logs = tmp_path / "logs"
    logs.mkdir()
    with chunkpoint.open(tmp_path / "disk", "r", mirror=s3_store) as run:
        for step in (1, 2):
            with (logs / "train.log").open("a") as log:
                log.write(f"step {step}\n")
            run.save(step, {**weights(step), "logs": chunkpoint.Files(logs)})
    with chunkpoint.open(tmp_path / "empty", "r", mirror=s3_store) as run:
        run.resume({**weights(0), "logs": chunkpoint.Files(tmp_path / "restored")})
    assert (tmp_path / "restored" / "train.log").read_text() == "step 1\nstep 2\n"


def test_a_mirror_that_cannot_be_reached_is_no_fresh_start(tmp_path, s3_store, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not the key")
    with pytest.raises(chunkpoint.Error, match=r"(?i)key"):
        chunkpoint.open(tmp_path, "r", mirror=s3_store)


def test_mirror_options_that_make_no_sense_are_refused(tmp_path):
    with pytest.raises(chunkpoint.InvalidError, match="itself"):
        chunkpoint.open(tmp_path, mirror=tmp_path)
    with pytest.raises(chunkpoint.InvalidError, match="keep_last"):
        chunkpoint.open(tmp_path, mirror=tmp_path / "m", mirror_policy={"last": 1})
    with (
        chunkpoint.open(tmp_path) as run,
        pytest.raises(chunkpoint.InvalidError, match="no mirror"),
    ):
        run.wait(mirrored=True)


PREEMPTED_JOB = """
import os, signal, sys
import numpy as np, torch.distributed as dist
import chunkpoint

disk, mirror, meeting, rank = sys.argv[1:]
dist.init_process_group("gloo", init_method=f"file://{meeting}", rank=int(rank), world_size=2)
with chunkpoint.open(disk, "r", mirror=mirror, timeout=60) as run:
    signal.signal(signal.SIGTERM, lambda *_: run.request_save())
    print("training", flush=True)
    step = 1
    while not run.due(step):
        step += 1
    run.save(step, {"shard": chunkpoint.FlatShard(np.full(3, int(rank)), (6,))})
    run.wait(mirrored=True)
    print(step, flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_signal_to_one_rank_ends_in_a_mirrored_save_of_all(tmp_path, s3_store):
    package = str(Path(chunkpoint.__file__).parents[1])
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": package}
    command = [sys.executable, "-c", PREEMPTED_JOB, tmp_path / "disk", s3_store, tmp_path / "meet"]
    ranks = [subprocess.Popen([*command, rank], stdout=subprocess.PIPE, env=env) for rank in "01"]
    try:
        assert [rank.stdout.readline() for rank in ranks] == [b"training\n"] * 2
        ranks[1].send_signal(signal.SIGTERM)
        (step,) = {int(rank.communicate(timeout=60)[0]) for rank in ranks}
    finally:
        for rank in ranks:
            rank.kill()
    with chunkpoint.open(s3_store, "r", read_only=True) as run:
        assert run.load(step, as_numpy=True)["shard"].tolist() == [0, 0, 0, 1, 1, 1]
