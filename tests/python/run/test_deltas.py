"""Deltas, and loads and watches that read only what is missing."""

import math
import pickle
import shutil

import chunkpoint
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.s3_proxy import error

SHAPE = (1100, 1024)
SIZE = 2 * SHAPE[0] * SHAPE[1]
STEP_BYTES = SIZE // 50


def bits(tensor):
    return tensor.view(torch.int16)


def weights_at(step):
    """Every bit pattern is among them, so NaNs, infinities and both zeros too."""
    random = torch.Generator().manual_seed(0)
    weights = torch.randn(SHAPE, generator=random).bfloat16()
    flat = bits(weights).view(-1)
    flat[: 1 << 16] = torch.arange(-(1 << 15), 1 << 15)
    for _ in range(step):
        places = torch.randint(len(flat), (len(flat) // 100,), generator=random)
        flat[places] += 1
        flat[places[:50]] ^= -(1 << 15)
    return weights


def publish(store, steps, **options):
    with chunkpoint.open(store, deltas=True, **options) as run:
        return [run.save(step, {"w": weights_at(step)}).wait().written_bytes for step in steps]


def same(tensor, step):
    return torch.equal(bits(tensor), bits(weights_at(step)))


@pytest.fixture(params=["disk", "s3"])
def anywhere(request, tmp_path):
    return request.getfixturevalue("s3_store") if request.param == "s3" else tmp_path / "store"


def test_steps_take_a_hundredth_and_come_back_bit_for_bit(anywhere, tmp_path):
    assert max(publish(anywhere, range(4), keep_last=1)[1:]) < STEP_BYTES
    with chunkpoint.open(anywhere, deltas=True) as run:
        state = {"w": torch.zeros(SHAPE, dtype=torch.bfloat16)}
        assert run.resume(state).step == 3
        assert same(state["w"], 3)
        assert run.save(4, {"w": weights_at(4)}).wait().written_bytes < STEP_BYTES
        run.export(4, tmp_path / "out.safetensors")
    assert same(load_file(tmp_path / "out.safetensors")["w"], 4)


def test_a_load_says_what_it_read_and_still_unpacks_to_two(anywhere):
    publish(anywhere, range(4))
    state = {"w": weights_at(1)}
    with chunkpoint.open(anywhere) as run:
        missing, unexpected = loaded = run.load(3, state)
        assert (missing, unexpected, loaded.checkpoint.step) == ([], [], 3)
        assert same(state["w"], 3)
        assert 0 < loaded.read_bytes < 2 * STEP_BYTES
        assert run.load(3, state).read_bytes < 1000
    assert pickle.loads(pickle.dumps(loaded)).read_bytes == loaded.read_bytes


def test_frozen_weights_are_not_read_again_without_deltas(tmp_path):
    state = {"frozen": np.arange(3 << 20, dtype=np.float32) ** 0.5, "head": np.zeros(1000)}
    with chunkpoint.open(tmp_path) as run:
        run.save(1, state).wait()
        state["head"] += 1
        assert run.load(1, state).read_bytes < 10_000
        assert not state["head"].any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_follower_keeps_its_old_weights_whole_if_storage_fails(s3_store, s3_proxy, dtype):
    with chunkpoint.open(s3_store, deltas=True) as trainer, chunkpoint.open(s3_store) as run:
        state = {name: torch.zeros(SHAPE, dtype=dtype) for name in "ab"} | {"step": -1}
        updates = run.watch(into=state, newest=True, timeout=0)

        def save(step):
            new = torch.randn(SHAPE).bfloat16()  # which is read before any chain
            return trainer.save(step, {"a": new, "b": weights_at(step), "step": step}).wait().id

        save(0)
        save(1)
        assert next(updates).step == state["step"] == 1
        old = {name: state[name].clone() for name in "ab"}
        skipped = save(2)
        save(3)
        s3_proxy.on(f"GET .*{skipped}/pack-", error(403, "AccessDenied"), times=math.inf)
        with pytest.raises(chunkpoint.Error, match="AccessDenied"):
            next(updates)
        assert state["step"] == 1
        assert all(torch.equal(bits(state[name]), bits(old[name])) for name in old)


def test_a_follower_gets_only_the_newest_and_only_its_deltas(tmp_path):
    publish(tmp_path, range(4))
    state = {"w": weights_at(0)}
    with chunkpoint.open(tmp_path) as run:
        (update,) = run.watch(into=state, newest=True, timeout=0)
    assert update.step == 3
    assert 0 < update.read_bytes < 3 * STEP_BYTES
    assert same(state["w"], 3)


def test_a_runs_folders_import_as_deltas(tmp_path):
    for step in (10, 20, 30):
        (folder := tmp_path / f"out/checkpoint-{step}").mkdir(parents=True)
        save_file({"w": weights_at(step // 10)}, folder / "model.safetensors")
    chunkpoint.import_run(tmp_path / "out", tmp_path / "store", "run", deltas=True)
    shutil.rmtree(tmp_path / "out")
    with chunkpoint.open(tmp_path / "store", "run") as run:
        assert [each.new_bytes < STEP_BYTES for each in run.checkpoints()] == [False, True, True]
        assert same(run.load(30)["w"], 3)
