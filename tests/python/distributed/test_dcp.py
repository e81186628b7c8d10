"""torch.distributed.checkpoint with Chunkpoint's Writer and Reader."""

import enum
import io
import json
import multiprocessing
import os
import threading
from collections import Counter
from pathlib import Path

import chunkpoint
import chunkpoint.dcp
import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from chunkpoint.dcp import Reader, Writer
from gloo_ranks import run
from llama_job import Job, assert_same
from safetensors.torch import load_file, save_file
from states import damage
from stores import delete, lose_last_record, objects
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.format_utils import _EmptyStateDictLoadPlanner
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_loader import _load_state_dict
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture(autouse=True)
def end_jobs(tmp_path):
    """Before their folder is deleted."""
    yield
    chunkpoint.dcp.close()


def listed(store):
    with chunkpoint.open(store, group=False) as checkpoints:
        return checkpoints.checkpoints()


def steps(store):
    return [each.step for each in listed(store)]


def loaded(store, state, ref="latest", **options):
    dcp.load(state, storage_reader=Reader(store, ref=ref, **options))
    return state


class Application:
    """As PyTorch's tutorial has it."""

    def __init__(self, job):
        self.job = job

    def state_dict(self):
        model, optimizer = get_state_dict(self.job.model, self.job.optimizer)
        return {"model": model, "optim": optimizer}

    def load_state_dict(self, state):
        parts = {"model_state_dict": state["model"], "optim_state_dict": state["optim"]}
        set_state_dict(self.job.model, self.job.optimizer, **parts)


def train_and_save(rank, store):
    job, background = Job("fsdp2-tensor-parallel"), dist.new_group(backend="gloo")
    for step, loss in enumerate([1.0, 3.0, 2.0], 1):
        state = {"app": Application(job.train())}
        rules = {"keep_last": 1, "keep_best": ("loss", "min")}
        writer = Writer(store, step=step, metrics={"loss": loss}, metadata={"at": step}, **rules)
        if step == 1:
            dcp.save(state, storage_writer=writer)
        else:
            saved = job.whole()
            done = dcp.async_save(state, storage_writer=writer, process_group=background)
            job.train()
            done.result()
    return saved


def load_into_job(rank, store, strategy):
    job, reader = Job(strategy, seed=1), Reader(store)
    dcp.load({"app": Application(job)}, storage_reader=reader)
    assert (reader.loaded.step, reader.loaded.metadata) == (3, {"at": 3})
    return job.whole()


@pytest.fixture(scope="module")
def saved_on_four(tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    return store, run(4, train_and_save, store)[0]


@pytest.mark.parametrize(("strategy", "size"), [("plain", 0), ("fsdp2", 3), ("fsdp1", 2)])
def test_what_async_save_staged_loads_under_another_sharding(saved_on_four, strategy, size):
    store, saved = saved_on_four
    for restored in run(size, load_into_job, store, strategy):
        assert_same(restored, saved)


def test_checkpoints_get_retention_the_catalog_and_export(saved_on_four, tmp_path, command):
    store, saved = saved_on_four
    query = "SELECT step, value FROM best JOIN checkpoints USING (run, step)"
    best = command("sql", store, query, "--json")
    assert json.loads(best) == [{"step": 1, "value": 1}]
    assert steps(store) == [1, 3]
    file, only = tmp_path / "model.safetensors", ["--only=app.model.", "--strip=app.model."]
    command("export", store, "default", file, *only)
    weights = {name: each for name, each in saved.items() if ":" not in name and name != "lr"}
    assert_same(load_file(file), weights)
    with chunkpoint.open(store) as checkpoints:
        tree = checkpoints.load()["app"]
    assert_same(tree["model"], weights)
    assert tree["optim"]["param_groups"][0]["betas"] == (0.9, 0.999)


def test_the_reader_reads_what_a_run_saved_and_what_was_imported(tmp_path, command):
    model = torch.nn.Linear(3, 2)
    with chunkpoint.open(tmp_path / "store") as checkpoints:
        state = {"model": model, "progress": {"epoch": 2, "seen": [1, 2]}, "rng": chunkpoint.RNG}
        checkpoints.save(1, state)
    state = {"model": torch.nn.Linear(3, 2).double(), "progress": {"epoch": 0, "seen": []}}
    loaded(tmp_path / "store", state)
    assert_same(state["model"].state_dict(), model.double().state_dict())
    assert state["progress"] == {"epoch": 2, "seen": [1, 2]}

    save_file({"a.b": torch.arange(4)}, file := tmp_path / "in.safetensors")
    command("import", file, tmp_path / "store", "in@0")
    state = loaded(tmp_path / "store", {"a": {"b": torch.zeros(4, dtype=torch.int64)}}, "in@0")
    assert state["a"]["b"].tolist() == [0, 1, 2, 3]


def test_values_return_with_their_types_and_their_places(tmp_path):
    values = {
        "numbers": (float("inf"), 1 << 100, np.float32(2), None),
        "numpy": np.random.RandomState(1).get_state(),
        "tensors": (torch.arange(3), Counter({1: torch.ones(1)})),
        "list": [torch.ones(1), {"path": Path("a")}, b"bytes"],
    }
    dcp.save({**values, "file": io.BytesIO(b"cursor")}, storage_writer=Writer(tmp_path, step=1))
    state = {}
    planner = _EmptyStateDictLoadPlanner()
    _load_state_dict(state, Reader(tmp_path), planner=planner, no_dist=True)
    with chunkpoint.open(tmp_path) as checkpoints:
        for tree in (state, checkpoints.load()):
            assert tree.pop("file").read() == b"cursor"
            assert repr(sorted(tree.items())) == repr(sorted(values.items()))


class Phase(enum.Enum):
    WARM_UP = 1


class Intruder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_nothing_is_pickled_or_unpickled_without_leave(tmp_path):
    store, mark = tmp_path / "store", tmp_path / "mark"
    with pytest.raises(CheckpointException, match=r'"a.b".*Intruder.*allow_pickle=True'):
        dcp.save({"a": {"b": Intruder(str(mark) + "2")}}, storage_writer=Writer(store, step=1))
    state = {"phase": Phase.WARM_UP, "intruder": Intruder(str(mark)), "w": torch.ones(1)}
    dcp.save(state, storage_writer=Writer(store, step=1, allow_pickle=True))
    with chunkpoint.open(store, allow_pickle=True) as checkpoints:
        checkpoints.save(2, state)
    for step in (1, 2):
        state = {"intruder": None, "w": torch.zeros(1)}
        with pytest.raises(CheckpointException, match=r'"intruder".*allow_pickle=True'):
            loaded(store, state, step)
        assert not mark.exists() and state["w"] == 0
        assert loaded(store, {"phase": None}, step) == {"phase": Phase.WARM_UP}


class Halving(dcp.DefaultSavePlanner):
    def set_up_planner(self, state_dict, storage_meta=None, is_coordinator=False):
        renamed = {f"half_{name}": value for name, value in state_dict.items()}
        super().set_up_planner(renamed, storage_meta, is_coordinator)

    def transform_object(self, write_item, value):
        return super().transform_object(write_item, value / 2)


class Doubling(dcp.DefaultLoadPlanner):
    buffer = torch.zeros(2)

    def resolve_tensor(self, read_item):
        return self.buffer

    def commit_tensor(self, read_item, tensor):
        self.lookup_tensor(read_item.dest_index).copy_(tensor * 2)


def test_planners_are_obeyed_in_async_save_too(tmp_path):
    state = {"a": torch.ones(2), "b": torch.full((2,), 4.0), "n": 3}
    dcp.async_save(state, storage_writer=Writer(tmp_path, step=1), planner=Halving()).result()
    into = {"half_a": torch.zeros(2), "half_b": torch.zeros(2), "half_n": 0}
    dcp.load(into, storage_reader=Reader(tmp_path), planner=Doubling())
    assert_same(into, {"half_a": state["a"], "half_b": state["b"], "half_n": 1.5})


def test_async_saves_keep_their_order_and_share_one_staged_copy(tmp_path):
    addresses = set()

    class Watching(dcp.DefaultSavePlanner):
        def resolve_data(self, write_item):
            addresses.add(self.state_dict["w"].data_ptr())
            return super().resolve_data(write_item)

    state, futures = {"w": torch.zeros(1 << 20), "frozen": torch.randn(1 << 20)}, []
    for step in range(1, 5):
        state["w"].fill_(step)
        writer = Writer(tmp_path, step=step, on_commit=lambda commit: None)
        futures.append(dcp.async_save(state, storage_writer=writer, planner=Watching()))
    state["w"].zero_()
    for step, future in enumerate(futures, 1):
        future.result()
        assert loaded(tmp_path, {"w": torch.zeros(1 << 20)}, step)["w"].unique() == step
    assert len(addresses) == 1 and state["w"].data_ptr() not in addresses
    assert writer.saved.reused_bytes >= state["frozen"].nbytes
    checkpoints = listed(tmp_path)
    assert [each.parent for each in checkpoints[1:]] == [each.id for each in checkpoints[:-1]]


def test_a_failed_plan_does_not_hold_up_the_next_async_save(tmp_path):
    twice = {"a.b": 1, "a": {"b": 2}}
    with pytest.raises(CheckpointException, match="duplicated"):
        dcp.async_save(twice, storage_writer=Writer(tmp_path, step=1)).result()
    dcp.async_save({"a": 1}, storage_writer=Writer(tmp_path, step=1)).result()
    assert steps(tmp_path) == [1]


def test_a_job_goes_back_only_after_a_load_and_a_successor_fences_it(tmp_path):
    def save(step):
        dcp.save({"step": step}, storage_writer=Writer(tmp_path, step=step))

    assert Reader(tmp_path).find() is None and not list(tmp_path.iterdir())
    for step in (5, 10, 10):
        save(step)
    chunkpoint.dcp.close()
    with pytest.raises(CheckpointException, match="at step 10 already"):
        save(6)
    assert loaded(tmp_path, {"step": 0}, 5) == {"step": 5}
    save(6)
    latest = Reader(tmp_path).find()
    assert (latest.step, latest.parent) == (6, Reader(tmp_path, ref=5).find().id)
    with chunkpoint.open(tmp_path) as successor:
        successor.save(20, {"step": 20})
    for step in (21, 22):
        with pytest.raises(CheckpointException, match="newer job"):
            save(step)


def test_a_second_save_of_a_step_is_stored_if_it_differs(tmp_path):
    for value, tag in ((1, "last"), (1, "same"), (2, "averaged")):
        writer = Writer(tmp_path, step=5, tags=tag, keep_last=1)
        dcp.async_save({"w": torch.full((2,), value)}, storage_writer=writer).result()
    assert [each.tags for each in listed(tmp_path)] == [["last", "same"], ["averaged"]]
    assert loaded(tmp_path, {"w": torch.zeros(2)}, 5)["w"].tolist() == [2, 2]


def test_a_counter_that_starts_again_after_a_load_is_refused(tmp_path):
    state = {"model": torch.ones(2), "optim": torch.ones(2)}
    dcp.save(state, storage_writer=Writer(tmp_path, step=100, keep_last=1))
    chunkpoint.dcp.close()
    loaded(tmp_path, state)
    for step in (1, 2):
        with pytest.raises(CheckpointException, match="resumed from step 100"):
            dcp.save(state, storage_writer=Writer(tmp_path, step=step))
    for step in (101, 102):
        dcp.save({"model": state["model"]}, storage_writer=Writer(tmp_path, step=step))
    assert steps(tmp_path) == [100, 102]  # the last with an optimizer stays


def test_a_new_disk_resumes_from_the_mirror(tmp_path):
    mirror = tmp_path / "mirror"
    assert Reader(tmp_path / "old", mirror=mirror).find() is None
    dcp.save({"step": 1}, storage_writer=Writer(tmp_path / "old", step=1, mirror=mirror))
    chunkpoint.dcp.close()
    assert Reader(tmp_path / "new", mirror=mirror).find().step == 1
    assert loaded(tmp_path / "new", {"step": 0}, mirror=mirror) == {"step": 1}
    dcp.save({"step": 2}, storage_writer=Writer(tmp_path / "new", step=2, mirror=mirror))
    chunkpoint.dcp.close()
    first, second = listed(mirror)
    assert second.parent == first.id


def test_a_load_that_finds_damage_makes_the_one_before_the_latest(tmp_path):
    for step in (1, 2):
        state = {"w": torch.full((1000,), step)}
        dcp.save(state, storage_writer=Writer(tmp_path, step=step, compress=False))
    damage(tmp_path, state["w"].numpy())
    state["w"].zero_()
    with pytest.raises(CheckpointException, match=r'default@2 is damaged.*"w"'):
        loaded(tmp_path, state)
    with pytest.warns(chunkpoint.CheckpointWarning, match="default@2 is damaged"):
        assert loaded(tmp_path, state)["w"].unique() == 1


def test_bad_arguments_are_refused_as_the_writer_is_made(tmp_path):
    with pytest.raises(chunkpoint.InvalidError, match="no option keep_lats"):
        Writer(tmp_path, step=1, keep_lats=2)
    with pytest.raises(chunkpoint.InvalidError, match="loss"):
        Writer(tmp_path, step=1, metrics={"loss": "low"})
    with pytest.raises(chunkpoint.NotFoundError):
        Reader(tmp_path, ref=3).find()


def rows(value, count=5):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return distribute_tensor(torch.full((count, 2), float(value)), mesh, [Shard(0)])


def cached_plans(rank, store):
    for step in range(1, 4):
        state = {"w": rows(step), "one row": rows(step, 1), "step": step, f"own{rank}": rank}
        planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
        dcp.save(state, storage_writer=Writer(store, step=step), planner=planner)
    state = loaded(store, {"w": rows(0), "one row": rows(0, 1), "step": 0, "own1": None})
    assert state["w"].full_tensor().unique() == state["one row"].full_tensor().unique() == 3
    assert (state["step"], state["own1"]) == (3, 1)
    if rank == 1:
        dcp.save({"alone": 1}, storage_writer=Writer(store, "alone", step=1), no_dist=True)
        assert Reader(store, "alone").find().world_size == 1


def test_cached_plans_and_a_save_by_one_rank_alone(tmp_path):
    run(2, cached_plans, tmp_path)
    assert steps(tmp_path) == [1, 2, 3]


def bad_saves(rank, folder):
    store, odd = folder / "shared", rank == 1
    cases = [
        (Writer(store, step=2 + odd), {}, {}, "step"),
        (Writer(store, step=2), {"lock": threading.Lock()} if odd else {}, {}, r'"lock".*saved'),
        (Writer(store, step=2), {} if odd else {"lock": threading.Lock()}, {}, r'"lock".*saved'),
        (Writer(store, step=2, tags="latest"), {}, {}, "latest"),
        (Writer(store, step=2), {}, {"use_collectives": False}, "use_collectives"),
        (Writer(folder / str(rank), step=2, timeout=4), {}, {}, "does every rank see the store"),
    ]
    dcp.save({"w": rows(1)}, storage_writer=Writer(store, step=1))
    for writer, extra, options, cause in cases:
        with pytest.raises((CheckpointException, chunkpoint.Error), match=cause):
            dcp.save({"w": rows(2), **extra}, storage_writer=writer, **options)
    dcp.save({"w": rows(4)}, storage_writer=Writer(store, step=4))
    with pytest.raises(CheckpointException, match=r"Size mismatch.* w"):
        loaded(store, {"w": rows(0, 6)})


def test_a_bad_save_fails_on_every_rank_and_the_next_one_works(tmp_path):
    run(2, bad_saves, tmp_path)
    assert steps(tmp_path / "shared") == [1, 4]


def save_in_another_process(rank, store):
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    state = {"w": torch.zeros(3)}
    for step in (1, 2):
        writer, how = Writer(store, step=step), AsyncCheckpointerType.PROCESS
        done = dcp.async_save(state, storage_writer=writer, async_checkpointer_type=how)
        state["w"] += 1
        done.result()
    for child in multiprocessing.active_children():
        child.kill()


def test_async_save_works_in_another_process(tmp_path):
    run(1, save_in_another_process, tmp_path)
    assert [loaded(tmp_path, {"w": torch.ones(3)}, step)["w"][0] for step in (1, 2)] == [0, 1]


@pytest.mark.filterwarnings("ignore:.*its commit was missing")
@pytest.mark.parametrize("read_only", [False, True])
def test_the_latest_includes_a_save_whose_commit_is_lost(tmp_path, read_only):
    for step in (1, 2):
        dcp.save({"w": torch.full([4], step)}, storage_writer=Writer(tmp_path, step=step))
    chunkpoint.dcp.close()
    lose_last_record(tmp_path)
    state, reader = {"w": torch.zeros(4, dtype=torch.int64)}, Reader(tmp_path, read_only=read_only)
    dcp.load(state, storage_reader=reader)
    assert (reader.loaded.step, state["w"].tolist()) == (2, [2] * 4)


def test_a_half_copied_store_is_not_taken_for_a_new_run(tmp_path):
    dcp.save({"w": torch.ones(4)}, storage_writer=Writer(tmp_path, step=1))
    chunkpoint.dcp.close()
    delete(tmp_path, *objects(tmp_path, "log/"), *objects(tmp_path, "saves/"))
    with pytest.raises(chunkpoint.CorruptError, match="lacks its log"):
        Reader(tmp_path).find()
