"""gather=True between real processes, over gloo."""

import json
import os
import signal
import warnings

import chunkpoint
import numpy as np
import pytest
import torch
import torch.distributed as dist
from chunkpoint import FlatShard, PerRank
from chunkpoint._adapters import _common
from chunkpoint._engine import _transfer
from gloo_ranks import Died, launch, run
from states import damage
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

SMALL_WINDOW = {"gather": True, "window_bytes": "4MiB"}
SHAPE = (1001, 777)  # of three chunks, and divided evenly by no group


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def values(seed, *shape):
    return torch.randn(shape or SHAPE, generator=torch.Generator().manual_seed(seed))


def shard(whole, group=None):
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    padded = nn.functional.pad(whole.flatten(), (0, -whole.numel() % size))
    return FlatShard(padded.chunk(size)[rank].clone(), whole.shape, group=group)


def training_state(seed):
    """The EMA is split over all ranks and the masters over pairs, while buffers are whole."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(*SHAPE), nn.BatchNorm1d(SHAPE[1]))
    size = dist.get_world_size()
    fully_shard(model, mesh=init_device_mesh("cpu", (size,)))
    pair, _ = dist.new_subgroups(2 if size % 2 == 0 else 1)
    return {
        "model": model,
        "optim": torch.optim.AdamW(model.parameters()),
        "ema": shard(values(seed + 1)),
        "masters": shard(values(seed + 2), pair),
    }


def pass_on(rank, store):
    """Takes the state from a job of one rank fewer, and saves it as a job that knows nothing."""
    size = dist.get_world_size()
    state = training_state(size)
    if size == 1:
        state["model"](values(0, 4, SHAPE[0])).square().sum().backward()
        state["optim"].step()
    else:
        with chunkpoint.open(store, f"of{size - 1}", **SMALL_WINDOW) as before:
            assert before.resume(state).world_size == size - 1
        assert_same(state["ema"].tensor, shard(values(2)).tensor)
        assert_same(state["masters"].tensor, shard(values(3), state["masters"].group).tensor)
    with chunkpoint.open(store, f"of{size}", writers=size // 2 or 1, **SMALL_WINDOW) as own:
        own.save(1, state).wait()
        return own.checkpoint().new_bytes


def test_any_number_of_ranks_gives_the_same_chunks(store, command):
    new_bytes = [run(size, pass_on, store)[0] for size in (1, 2, 3, 4)]
    # Only what is too small to reuse is new, and that is less than one chunk that is reused.
    assert new_bytes[0] > 10_000_000 and max(new_bytes[1:]) < 64 << 10
    for size in (2, 3, 4):
        rows = json.loads(command("diff", store, "of1@1", f"of{size}@1", "--all", "--json"))
        assert len(rows) > 20 and {row["change"] for row in rows} == {"same"}


def open_blind(rank, folder, name="run", **options):
    """Each rank has a path of its own, as on disks that the nodes do not share."""
    return chunkpoint.open(folder / f"disk{rank}", name, **SMALL_WINDOW, **options)


def blind_state(rank, seed, folder):
    notes = folder / f"notes{rank}-{seed}.txt"
    notes.write_text(f"seed {seed}")
    return {
        "ema": shard(values(seed)),
        "shared": values(seed + 1, 300_000),
        "cursor": PerRank({"at": seed + rank, "seen": values(seed + rank, 5)}),
        "notes": chunkpoint.Files(notes),
        "rng": chunkpoint.RNG,
    }


def saves_and_resumes(rank, folder):
    with open_blind(rank, folder) as checkpoints:
        assert checkpoints.is_blind == (rank > 0)
        assert checkpoints.resume(blind_state(rank, 0, folder), contract={"lr": 1}) is None
        first = checkpoints.save(1, blind_state(rank, 10, folder))
        second = checkpoints.save(2, blind_state(rank, 20, folder), {"loss": 0.5})
        draw = torch.rand(3)
        assert first.done() and second.wait().step == 2
    state = blind_state(rank, 30, folder)
    with open_blind(rank, folder) as checkpoints:
        resumed = checkpoints.resume(state, contract={"lr": 1})
        assert (resumed.id, resumed.metrics) == (second.wait().id, {"loss": 0.5})
        assert_same(torch.rand(3), draw)
        assert_same(state["ema"].tensor, shard(values(20)).tensor)
        assert_same(state["shared"], values(21, 300_000))
        assert_same(state["cursor"].obj, {"at": 20 + rank, "seen": values(20 + rank, 5)})
        assert state["notes"].path.read_text() == "seed 20"
        assert checkpoints.save(3, state, blocking=True).done()
        if rank > 0:
            with pytest.raises(chunkpoint.Error, match="cannot see the store"):
                checkpoints.checkpoints()
        assert _common.look_up(checkpoints, checkpoints.checkpoint, 2).metrics == {"loss": 0.5}
        with pytest.raises(chunkpoint.NotFoundError):
            _common.look_up(checkpoints, checkpoints.checkpoint, 9)
    with open_blind(rank, folder, read_only=True) as checkpoints:
        assert_same(checkpoints.load(1)["ema"], values(10))


def reads_unevenly(rank, folder):
    """The ranks read nothing, one wave and three waves; then one of them cannot."""
    whole = {name: values(index, 1000) for index, name in enumerate("abc")}
    wanted = ["", "a", "abc"][rank]
    into = {name: torch.zeros(1000, dtype=torch.float64) for name in wanted}
    with open_blind(rank, folder, "uneven") as checkpoints, pytest.MonkeyPatch.context() as patch:
        checkpoints.save(1, whole)
        patch.setattr(_transfer, "DETOUR_BYTES", 1)
        checkpoints.load(into=into)
        assert_same(into, {name: whole[name].double() for name in wanted})
        with pytest.raises(chunkpoint.InvalidError, match="expanded view"):
            checkpoints.load(into={"a": torch.zeros(1).expand(1000)} if rank == 1 else into)
        with pytest.raises(chunkpoint.MismatchError, match="shape"):
            checkpoints.load(into={"a": torch.zeros(3)} if rank == 1 else into)
        assert_same(checkpoints.load(), whole)


def holds_all_on_rank_0(rank, folder):
    torch.manual_seed(0)
    model = nn.Linear(*SHAPE)
    optimizer = torch.optim.AdamW(model.parameters())
    model(values(0, 4, SHAPE[0])).sum().backward()
    optimizer.step()
    sharded = fully_shard(nn.Linear(*SHAPE), mesh=init_device_mesh("cpu", (3,)))
    state = {"model": sharded, "optim": torch.optim.AdamW(sharded.parameters())}
    with open_blind(rank, folder, "full") as checkpoints:
        checkpoints.save(1, {"model": model, "optim": optimizer} if rank == 0 else {})
        checkpoints.resume(state)
        assert_same(sharded.weight.full_tensor(), model.weight)
        moment = optimizer.state[model.weight]["exp_avg"]
        assert_same(state["optim"].state[sharded.weight]["exp_avg"].full_tensor(), moment)

        checkpoints.save(2, state)
        tree = checkpoints.load(rank0_only=True)
        copy = {"model": nn.Linear(*SHAPE)} if rank == 0 else None
        loaded = checkpoints.load(into=copy, rank0_only=True)
    if rank == 0:
        assert_same(tree["optim"]["state"]["model.weight"]["exp_avg"], moment)
        assert_same(copy["model"].weight, model.weight)
        assert loaded == ([], [])
    else:
        assert tree is None and loaded is None


def resumes_over_a_base(rank, folder):
    def model(seed):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 4))

    base, tuned, resumed = model(0), model(1), model(2)
    tuned[0].load_state_dict(base[0].state_dict())
    with open_blind(rank, folder, "base") as checkpoints:
        checkpoints.save(1, {"model": base})
    with open_blind(rank, folder, "tuned") as checkpoints:
        checkpoints.save(1, {"model": chunkpoint.Trainable(tuned)}, base="base")
        assert list(checkpoints.load()["model"]) == ["1.weight", "1.bias"]
        checkpoints.resume({"model": chunkpoint.Trainable(resumed)})
    assert_same([resumed[0].weight, resumed[1].weight], [base[0].weight, tuned[1].weight])


def falls_back_past_damage(rank, folder):
    state = {"ema": shard(values(0))}
    with open_blind(rank, folder, "damaged", compress=False) as checkpoints:
        for step in (1, 2):
            checkpoints.save(step, {"ema": shard(values(100 + step))}).wait()
        if rank == 0:
            damage(folder / "disk0", values(102).flatten().numpy())
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            assert checkpoints.resume(state).step == 1
    assert rank > 0 or "resumed from damaged@1" in str(said[0].message)
    assert_same(state["ema"].tensor, shard(values(101)).tensor)


def mirrors_and_watches(rank, folder):
    state, mirror = {"ema": shard(values(1, 10))}, folder / f"mirror{rank}"
    with open_blind(rank, folder / "lost", "mirrored", mirror=mirror) as checkpoints:
        checkpoints.save(1, state)
        checkpoints.wait(mirrored=True)
        checkpoints.save(2, {"ema": shard(values(2, 10))})
        for seen in checkpoints.watch(into=state, until=2):
            assert_same(state["ema"].tensor, shard(values(seen.step, 10)).tensor)
        assert seen.step == 2
    with open_blind(rank, folder / "new", "mirrored", mirror=mirror) as checkpoints:
        assert checkpoints.resume(state).step == 2


def waits_and_fails_together(rank, folder):
    keys = dist.distributed_c10d._get_default_store().clone()
    with open_blind(rank, folder, "slow", on_commit=lambda _: keys.wait(["go"])) as checkpoints:
        save = checkpoints.save(1, {"w": np.ones(3)})
        with pytest.raises(chunkpoint.TimedOutError, match="still being saved"):
            save.wait(0.01 if rank == 0 else None)
        assert not save.done()
        dist.distributed_c10d._get_default_store().set("go", "")
        assert save.wait().step == 1
    with open_blind(rank, folder, "full disk", min_free=1 << 60) as checkpoints:
        checkpoints.save(1, {"w": np.ones(3)})
        with pytest.raises(chunkpoint.NoSpaceError):
            checkpoints.wait()


def is_told_that_a_rank_left(rank, folder):
    def job():
        with open_blind(rank, folder, "left") as checkpoints:
            if rank == 2:
                raise KeyError("no batch")
            checkpoints.due(1)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", chunkpoint.CheckpointWarning)
        with pytest.raises(KeyError if rank == 2 else chunkpoint.Error, match="no batch"):
            job()


def leaves_the_trainings_messages_alone(rank, folder):
    inbox = torch.zeros(1)
    pending = dist.irecv(inbox, 1) if rank == 0 else None
    with open_blind(rank, folder, "messages") as checkpoints:
        checkpoints.save(1, {"ema": shard(values(0))})
    if rank == 1:
        dist.send(torch.tensor([7.0]), 0)
    assert rank > 0 or (pending.wait() and inbox.item() == 7)


def refuses_to_differ(rank, folder):
    with pytest.raises(chunkpoint.InvalidError, match=r"open\(gather=True\) while rank 1"):
        chunkpoint.open(folder / "disk0", gather=rank != 1)


SCENES = {
    "resuming": [
        saves_and_resumes,
        resumes_over_a_base,
        falls_back_past_damage,
        mirrors_and_watches,
    ],
    "loading": [reads_unevenly, holds_all_on_rank_0, leaves_the_trainings_messages_alone],
    "failing": [waits_and_fails_together, is_told_that_a_rank_left, refuses_to_differ],
}


def play(rank, folder, scenes):
    for scene in scenes:
        scene(rank, folder)


@pytest.mark.parametrize("subject", SCENES)
def test_a_job_with_blind_ranks(tmp_path, subject):
    run(3, play, tmp_path, SCENES[subject])
    assert not [*tmp_path.rglob("disk[12]"), *tmp_path.glob("mirror[12]")]


def loses_a_rank(rank, store):
    checkpoints = chunkpoint.open(store, writers=1, **SMALL_WINDOW)
    checkpoints.save(1, {"ema": shard(values(1))}).wait()
    if rank == 2:
        checkpoints._session._transport._exchange = lambda _: os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(chunkpoint.TimedOutError) as raised:
        checkpoints.save(2, {"ema": shard(values(2))}).wait()
    return str(raised.value)


def test_a_dead_peer_is_named_on_every_rank_and_the_store_stays_whole(store, command):
    *messages, dead = launch(3, loses_a_rank, store)
    assert dead == Died(signal.SIGKILL)
    assert all("rank 2 was lost during save()" in each for each in messages), messages
    command("verify", store)
    with chunkpoint.open(store) as checkpoints:
        assert_same(checkpoints.load()["ema"], values(1))


def waits_for_a_silent_rank(rank, store):
    with chunkpoint.open(store, **SMALL_WINDOW) as checkpoints:
        transport = checkpoints._session._transport
        exchange, transport._timeout_s = transport._exchange, 0.05

        def once_rank_0_has_given_up(messages):
            transport._exchange = exchange
            dist.barrier()
            exchange(messages)

        if rank == 1:
            transport._exchange = once_rank_0_has_given_up
        with pytest.raises(chunkpoint.TimedOutError, match="rank 1 did not answer within"):
            checkpoints.save(1, {"ema": shard(values(1))}).wait()
        if rank == 0:
            dist.barrier()
    dist.barrier()


def test_a_silent_peer_is_named_and_the_trainings_group_still_works(store):
    run(2, waits_for_a_silent_rank, store)


def test_the_options_of_a_gather_are_checked(store):
    with pytest.raises(chunkpoint.InvalidError, match="need gather=True"):
        chunkpoint.open(store, writers=2)
    with pytest.raises(chunkpoint.InvalidError, match="window"):
        chunkpoint.open(store, gather=True, window_bytes="1KiB")
