"""Every rank gets the same answer: on when to save, on what to load, and on what went wrong."""

import os
import resource
import signal
import socket
import threading
import time
import warnings
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import chunkpoint
import numpy as np
import pytest
import torch
import torch.distributed as dist
from chunkpoint import FlatShard
from gloo_ranks import Died, launch, run
from states import damage
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Shard

TIMEOUT_S = 4  # where a test waits for it; elsewhere the default would outlast the test


def shards(rank, seed, length=100_000):
    values = np.random.default_rng([rank, seed]).standard_normal(length, np.float32)
    return {"weights": FlatShard(values, (length * dist.get_world_size(),))}


def steps(store):
    with chunkpoint.open(store, group=False) as checkpoints:
        return [each.step for each in checkpoints.checkpoints()]


def cadence(rank, store):
    saved = []
    with chunkpoint.open(store, every_steps=5) as checkpoints:
        signal.signal(signal.SIGUSR1, lambda *_: checkpoints.request_save())
        for step in range(1, 12):
            if (rank, step) in [(2, 3), (0, 7)]:
                os.kill(os.getpid(), signal.SIGUSR1)
            if checkpoints.due(step):
                checkpoints.save(step, shards(rank, step))
                saved.append(step)
    with chunkpoint.open(store, run="timed", every_seconds=0.05 if rank == 1 else 3600) as timed:
        time.sleep(0.1)
        return saved, timed.due(1)


def test_a_signal_or_a_clock_on_one_rank_makes_a_save_due_on_all(tmp_path):
    assert run(3, cadence, tmp_path) == [([3, 5, 7, 10], True)] * 3
    assert steps(tmp_path) == [3, 5, 7, 10]


def preempted(rank, disk, mirror):
    with chunkpoint.open(disk, mirror=mirror) as checkpoints:
        signal.signal(signal.SIGTERM, lambda *_: checkpoints.request_save())
        if rank == 1:
            threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGTERM)).start()
        step = 1
        while not checkpoints.due(step):
            step += 1
        checkpoints.save(step, {"shard": FlatShard(np.full(3, rank), (6,))}, tags="preempted")
        checkpoints.wait(mirrored=True)
        with suppress(RuntimeError):  # or rank 0 could take the key-value store from the other
            dist.barrier()
        os.kill(os.getpid(), signal.SIGKILL)


def test_a_signal_to_one_rank_ends_in_a_tagged_and_mirrored_save_of_all(tmp_path, s3_store):
    assert launch(2, preempted, tmp_path, s3_store) == [Died(signal.SIGKILL)] * 2
    for store in (tmp_path, s3_store):
        with chunkpoint.open(store, read_only=True) as checkpoints:
            assert checkpoints.load("preempted")["shard"].tolist() == [0, 0, 0, 1, 1, 1]


def only_the_best(rank, store):
    answers, commits = [], []
    with chunkpoint.open(store, keep_best=("loss", "min", 1), on_commit=commits.append) as best:
        for step, loss in enumerate([3.0, 4.0, float("nan"), 1.0, 2.0]):
            own = loss if rank == 0 else -step
            answers.append(best.would_be_best(own))
            if answers[-1]:
                best.save(step, shards(rank, step), metrics={"loss": own})
    return answers, [each.best_value for each in commits]


def test_rank_0_decides_what_would_be_best(tmp_path):
    answers = [True, False, False, True, False]
    assert run(2, only_the_best, tmp_path) == [(answers, [3, 1]), (answers, [])]


def fall_back(rank, store):
    with chunkpoint.open(store, compress=False) as checkpoints:
        checkpoints.save(1, shards(rank, 1)).wait()
        checkpoints.save(2, shards(rank, 2)).wait()
    if rank == 1:
        damage(store, shards(rank, 2)["weights"].tensor)
    state = shards(rank, 0)
    said = pytest.warns(chunkpoint.CheckpointWarning, match=r"resumed from default@1.*weights")
    with chunkpoint.open(store) as checkpoints, said:
        assert checkpoints.resume(state).step == 1
    assert np.array_equal(state["weights"].tensor, shards(rank, 1)["weights"].tensor)
    if rank == 0:
        damage(store, shards(rank, 1)["weights"].tensor)
    refused = pytest.raises(chunkpoint.CorruptError, match="none of them loads")
    with chunkpoint.open(store) as checkpoints, refused:
        checkpoints.resume(state)


def test_damage_to_one_ranks_shard_makes_all_fall_back(tmp_path):
    run(3, fall_back, tmp_path)


def as_rows(rows, total):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    shard = [Shard(0)]
    return DTensor.from_local(torch.ones(rows, 2), mesh, shard, shape=(total, 2), stride=(2, 1))


def bad_saves(rank, store):
    odd = rank == 1
    mesh = init_device_mesh("cpu", (3,))
    cases = [
        (2 + odd, {"w": torch.ones(2)}, r"disagree on the step: rank 0 has 2, and rank 1 has 3"),
        (2, {"w": torch.ones(2 + odd)}, r'"w".*(\[2\].*\[3\]|\[3\].*\[2\])'),
        (2, {"w": torch.ones(2, dtype=torch.int32 if odd else None)}, r'"w".*I32'),
        (2, {"w": torch.ones(2) * odd}, r'"w".*differ'),
        (2, {"count": int(odd)}, r'"count".*differ'),
        (2, {} if odd else {"w": FlatShard(torch.ones(4), (12,))}, r'"w".*(gap|cover)'),
        (2, {"w": FlatShard(torch.ones(4 + odd), (12,))}, r'"w".*(gap|overlap|cover)'),
        (2, {"w": as_rows(2 + odd, 6)}, r'"w".*\[3, 2\]'),
        (2, {"w": DTensor.from_local(torch.ones(2), mesh, [Partial()])}, r'"w".*redistribute'),
        (2, {"a": {"b": [threading.Lock() if odd else 1]}}, r'"a.b.0".*lock'),
        (-1 if odd else 2, {"w": torch.ones(2)}, "the step"),
    ]
    with chunkpoint.open(store) as checkpoints:
        checkpoints.save(1, shards(rank, 1))
        for step, state, cause in cases:
            with pytest.raises(chunkpoint.InvalidError, match=cause):
                checkpoints.save(step, state).wait()
        checkpoints.save(4, shards(rank, 4))


def test_a_bad_save_fails_on_every_rank_and_the_next_one_works(tmp_path):
    run(3, bad_saves, tmp_path)
    assert steps(tmp_path) == [1, 4]


def bad_loads(rank, store):
    odd = rank == 1
    cases = [
        ({"b": torch.zeros(3 + odd)}, r'"b" was saved with the shape \[3\], not \[4\]'),
        ({"b": torch.zeros(3), **({"c": torch.zeros(1)} if odd else {})}, "lacks c"),
    ]
    with chunkpoint.open(store) as checkpoints:
        checkpoints.save(1, {"a": torch.ones(2), "b": torch.ones(3)})
        for rest, cause in cases:
            state = {"a": torch.zeros(2), **rest}
            with pytest.raises(chunkpoint.InvalidError, match=cause):
                checkpoints.resume(state)
            assert not any(each.any() for each in state.values())
        with pytest.raises(chunkpoint.NotFoundError, match="9"):
            checkpoints.resume(state, ref=9)
        with pytest.raises(chunkpoint.InvalidError, match=r"rank 0 called due.*rank 1 called save"):
            checkpoints.save(2, state) if odd else checkpoints.due(2)


def test_a_load_that_does_not_fit_one_rank_changes_nothing_on_any(tmp_path):
    run(2, bad_loads, tmp_path)


def bad_opens(rank, folder):
    odd = rank == 2
    with pytest.raises(chunkpoint.Error, match=r"rank 2: .*local is not the store.*shared file"):
        chunkpoint.open(folder / ("local" if odd else "shared"))
    with pytest.raises(chunkpoint.Error, match=r'rank 2: it opened the run "b", and rank 0 "a"'):
        chunkpoint.open(folder / "shared", run="b" if odd else "a")
    with pytest.raises(chunkpoint.Error, match="keep_last must be"):
        chunkpoint.open(folder / "shared", keep_last=-1 if odd else 1)


def test_a_store_or_a_run_that_only_some_ranks_have_is_refused_on_all(tmp_path):
    run(3, bad_opens, tmp_path)


def limit_files():
    """Too small for a pack, and large enough for a note."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, resource.RLIM_INFINITY))


def cannot_write(rank, store):
    with chunkpoint.open(store) as checkpoints:
        if rank == 1:
            limit_files()
        checkpoints.save(1, shards(rank, 1))
        with pytest.raises(chunkpoint.StorageError, match=r"default@1: rank 1: .*too large"):
            checkpoints.save(2, shards(rank, 2))
        with pytest.raises(chunkpoint.StorageError, match=r"default@2: rank 1: .*too large"):
            checkpoints.wait()
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        checkpoints.save(3, shards(rank, 3))


def test_a_rank_that_cannot_write_is_named_at_once_and_a_retry_works(tmp_path):
    run(3, cannot_write, tmp_path)
    assert steps(tmp_path) == [3]


def lose_a_rank(rank, store, victim, fate):
    with chunkpoint.open(store) as patient:
        patient.save(1, shards(rank, 1))
    dist.barrier()
    with chunkpoint.open(store, timeout=TIMEOUT_S) as checkpoints:
        dist.barrier()
        state = {**shards(rank, 2), "log": chunkpoint.PerRank(chunkpoint.Files(__file__))}
        if rank == victim and fate == "is late":
            dist.barrier()  # until the others have given up
        elif rank == victim and fate == "dies before":
            os.kill(os.getpid(), signal.SIGKILL)
        elif rank == victim:
            # By the time that the engine reads the file, the ranks have agreed to save.
            Path.open = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(chunkpoint.TimedOutError, match=f"rank {victim} "):
            checkpoints.save(2, state).wait()
        if rank != victim and fate == "is late":
            dist.barrier()


@pytest.mark.parametrize(
    ("victim", "fate"),
    [
        (1, "is late"),
        (2, "dies before"),
        (0, "dies before"),
        (1, "dies during"),
        (0, "dies during"),
    ],
)
def test_a_rank_that_is_lost_is_named_by_the_others_and_nothing_commits(tmp_path, victim, fate):
    outcomes = [None] * 3
    outcomes[victim] = None if fate == "is late" else Died(signal.SIGKILL)
    assert launch(3, lose_a_rank, tmp_path, victim, fate) == outcomes
    assert steps(tmp_path) == [1]


@contextmanager
def relay(endpoint):
    """Passes traffic on to the server, and gives an event that makes it swallow all instead."""
    target, hangs = urlsplit(endpoint), threading.Event()

    def pump(source, sink):
        with suppress(OSError), source, sink:
            while data := source.recv(1 << 16):
                if not hangs.is_set():
                    sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)

    def serve(listener):
        with suppress(OSError):
            while client := listener.accept()[0]:
                server = socket.create_connection((target.hostname, target.port))
                for ends in ((client, server), (server, client)):
                    threading.Thread(target=pump, args=ends, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, args=(listener,), daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}", hangs


def storage_hangs(rank, store):
    with relay(os.environ["AWS_ENDPOINT_URL"]) as (endpoint, hangs):
        os.environ["AWS_ENDPOINT_URL"] = endpoint
        warnings.simplefilter("ignore", chunkpoint.CheckpointWarning)
        with chunkpoint.open(store, timeout=TIMEOUT_S) as checkpoints:
            checkpoints.save(1, shards(rank, 1)).wait()
            dist.barrier()
            hangs.set()
            save = checkpoints.save(2, shards(rank, 2))
            assert not checkpoints.due(3) and not save.done()
            with pytest.raises(chunkpoint.Error, match=r"default@2.*(time|silent|answer)"):
                save.wait()
            hangs.clear()
            dist.barrier()  # rank 0 gives up later than the others, as it also tries to abort
            checkpoints.save(3, shards(rank, 3))


def test_training_goes_on_while_storage_hangs_and_the_save_times_out(s3_store):
    run(2, storage_hangs, s3_store)
    assert steps(s3_store) == [1, 3]
