"""Runs that are mirrored to real object storage."""

import math
import shutil

import chunkpoint
import numpy as np
import pytest
from states import damage
from support.s3_proxy import error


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


def test_only_what_the_mirror_lacks_is_sent(tmp_path, s3_store, s3_proxy):
    frozen = np.random.default_rng(0).bytes(1 << 20)
    with chunkpoint.open(tmp_path, "r", mirror=s3_store) as run:
        sent = []
        for step in (1, 2):
            s3_proxy.requests.clear()
            run.save(step, {**weights(step), "frozen": np.frombuffer(frozen, np.uint8)})
            run.wait(mirrored=True)
            sent.append(sum(len(request.body) for request in s3_proxy.seen("PUT ")))
    assert sent[0] > len(frozen) and weights(2)["w"].nbytes / 2 < sent[1] < len(frozen) / 4


def test_a_newer_checkpoint_that_is_damaged_in_the_mirror_gives_way_to_a_whole_one(tmp_path):
    options = {"mirror": tmp_path / "mirror", "compress": False}
    for step in (1, 2):
        with chunkpoint.open(tmp_path / f"disk{step}", **options) as run:
            run.resume(weights(0))
            run.save(step, weights(step))
    damage(tmp_path / "mirror", weights(2)["w"])
    state = weights(0)
    with (
        pytest.warns(chunkpoint.CheckpointWarning, match="resumed from default@1"),
        chunkpoint.open(tmp_path / "disk1", **options) as run,
    ):
        assert run.resume(state).step == 1
    assert np.array_equal(state["w"], weights(1)["w"])


@pytest.mark.filterwarnings("ignore:the mirror is behind")
def test_the_lag_shows_while_the_mirror_is_down_and_then_it_catches_up(
    tmp_path, s3_store, s3_proxy
):
    options = {"mirror": s3_store, "keep_last": 1, "keep_best": ("loss", "min", 1)}
    with chunkpoint.open(tmp_path, "r", **options) as run:
        run.save(1, weights(1), {"loss": 3})
        run.wait(mirrored=True)
        outage = s3_proxy.on("PUT ", error(507, "XMinioStorageFull"), times=math.inf)
        for step, loss in ((2, 1), (3, 2), (4, 2)):
            run.save(step, weights(step), {"loss": loss})
        with pytest.raises(chunkpoint.StorageError, match="the mirror is behind"):
            run.wait(mirrored=True)
        lag = run.mirror_lag()
        assert (lag.checkpoints, lag.mirrored_step) == (2, 1) and "XMinioStorageFull" in lag.error
        assert lag.logical_bytes >= 2 * weights(1)["w"].nbytes and lag.seconds > 0
        outage.times = 0
        run.wait(mirrored=True)
    assert steps_in(s3_store) == [2, 4]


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
