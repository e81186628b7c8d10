"""The parts that adapters are made of: Shard, Weights, register, communicators and DataPosition."""

import dataclasses
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import chunkpoint
import numpy as np
import pytest
import torch
from chunkpoint import Shard

WHOLE = np.arange(24, dtype=np.float32).reshape(4, 6)


def test_shards_of_any_boxes_and_ranges_are_one_tensor(run):
    left = Shard(WHOLE[:2, :2], (4, 6), offset=(0, 0))
    right = Shard(WHOLE[:2, 2:], (4, 6), offset=(0, 2))
    rest = Shard(WHOLE.reshape(-1)[12:], (4, 6), flat_offset=12)
    run.save(1, {"w": [left, right, rest, Shard(WHOLE[:0], (4, 6), offset=(4, 0))]})
    assert np.array_equal(run.load()["w"], WHOLE)

    box, flat = torch.zeros(2, 3), torch.zeros(5)
    run.resume({"w": [Shard(box, (4, 6), offset=(1, 2)), Shard(flat, (4, 6), flat_offset=4)]})
    assert np.array_equal(box, WHOLE[1:3, 2:5]) and flat.tolist() == [4, 5, 6, 7, 8]


@pytest.mark.parametrize(
    ("message", "make"),
    [
        ("either", lambda: Shard(WHOLE, (4, 6))),
        ("either", lambda: Shard(WHOLE, (4, 6), offset=(0, 0), flat_offset=0)),
        ("lies outside", lambda: Shard(WHOLE, (4, 6), offset=(0, 1))),
        ("lies outside", lambda: Shard(WHOLE, (4, 6), offset=(0,))),
        ("lie outside", lambda: Shard(WHOLE, (4, 6), flat_offset=1)),
        ("an offset", lambda: Shard(WHOLE, (4, 6), offset=(0, -1))),
        ("not a list", lambda: Shard([1], (1,), flat_offset=0)),
        ("not a slice", lambda: Shard(torch.ones(2), (2,), flat_offset=0, within=torch.ones(2))),
        ("a dict or a tuple", lambda: [Shard(WHOLE, (n, 6), offset=(0, 0)) for n in (4, 5)]),
        ("holds nothing else", lambda: [Shard(WHOLE, (4, 6), offset=(0, 0)), 1]),
        ('"w"', lambda: Shard(WHOLE[:2], (4, 6), offset=(0, 0))),  # nobody has the rest
    ],
)
def test_a_wrong_shard_is_refused(run, message, make):
    with pytest.raises(chunkpoint.InvalidError, match=message):
        run.save(1, {"w": make()}).wait()
    assert run.checkpoints() == []


def test_a_flat_master_and_its_optimizer_resume_as_a_plain_model(run):
    def linear():
        return torch.nn.Linear(3, 2)

    module, flat = linear(), torch.arange(10.0, requires_grad=True)
    optimizer = torch.optim.Adam([flat])
    flat.square().sum().backward()
    optimizer.step()
    held = {
        module.weight: Shard(flat[3:9], (2, 3), flat_offset=0, within=flat),
        module.bias: Shard(flat[:2], (2,), flat_offset=0, within=flat),
    }
    run.save(1, {"model": chunkpoint.Weights(module, held), "optim": optimizer})

    plain = linear()
    run.resume({"model": plain, "optim": (own := torch.optim.Adam(plain.parameters()))})
    assert torch.equal(plain.weight.flatten(), flat[3:9]) and torch.equal(plain.bias, flat[:2])
    moments = optimizer.state[flat]["exp_avg"]
    assert torch.equal(own.state[plain.weight]["exp_avg"].flatten(), moments[3:9])


def test_a_rebuild_that_returns_nothing_is_refused(run):
    class Forgetful:
        pass

    chunkpoint.register(Forgetful, lambda _: 1, rebuild=lambda *_: None)
    run.save(1, {"a": Forgetful()})
    with pytest.raises(chunkpoint.InvalidError, match="must return the new object"):
        run.resume({"a": Forgetful()})


def test_a_dict_in_two_places_gets_the_values_of_each(run):
    weight = np.ones(2)
    run.save(1, {"best": {"w": weight, "loss": 0.5}, "last": {"w": weight, "loss": 2.5}})
    run.resume(state := {"best": (both := {"w": np.zeros(2), "loss": None}), "last": both})
    assert [each["loss"] for each in state.values()] == [0.5, 2.5]


def test_a_registered_type_is_updated_or_rebuilt(run):
    class Growing:
        def __init__(self, rows):
            self.rows = np.arange(rows)

    @dataclasses.dataclass(frozen=True)
    class Fixed:
        value: int
        function: object

    with pytest.raises(chunkpoint.InvalidError, match="cannot be saved"):
        run.save(1, {"a": Growing(3)})
    chunkpoint.register(
        Growing,
        lambda own: {"rows": own.rows},
        to_fill=lambda _, saved: {"rows": np.empty(saved["rows"], int)},
        update=lambda own, state: vars(own).update(state),
    )
    chunkpoint.register(
        lambda kind: kind is Fixed,
        lambda own: own.value,
        rebuild=lambda own, value: Fixed(value, own.function),
    )
    run.save(1, {"a": Growing(3), "b": (Fixed(1, len),)})
    run.resume(state := {"a": (grown := Growing(0)), "b": (Fixed(0, min),)})
    assert state["a"] is grown and grown.rows.tolist() == [0, 1, 2]
    assert state["b"] == (Fixed(1, min),)

    with pytest.raises(chunkpoint.MismatchError, match="it lacks c"):
        run.resume({"c": Growing(0)})
    with pytest.raises(chunkpoint.InvalidError, match="put it in a dict"):
        run.resume(Fixed(0, min))
    with pytest.raises(chunkpoint.InvalidError, match="either `update` or `rebuild`"):
        chunkpoint.register(Fixed, vars)


class Threads:
    """A communicator with no more than it must have."""

    def __init__(self, rank, size, shared):
        self.rank, self.size = rank, size
        self.posts, self.barrier, self.queues = shared

    def all_gather(self, data, timeout):
        self.posts[self.rank] = data
        self.barrier.wait(timeout)
        posts = list(self.posts)
        self.barrier.wait(timeout)
        return posts


class Exchanging(Threads):
    def exchange(self, sends, receives, timeout):
        for peer, memory in sends:
            self.queues[self.rank][peer].put(bytes(memory))
        for peer, memory in receives:
            memory[:] = self.queues[peer][self.rank].get(timeout=timeout)


def on_threads(size, work, kind=Threads):
    queues = [[queue.SimpleQueue() for _ in range(size)] for _ in range(size)]
    shared = [None] * size, threading.Barrier(size), queues
    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(work, [kind(rank, size, shared) for rank in range(size)]))


def rows_of(group, whole):
    count = len(whole) // group.size
    first = count * group.rank
    return {"w": Shard(whole[first : first + count], whole.shape, offset=(first, 0))}


@pytest.mark.parametrize(
    ("kind", "options"), [(Threads, {}), (Exchanging, {"gather": True})], ids=["plain", "gather"]
)
def test_ranks_with_a_communicator_save_and_reshard(any_store, kind, options):
    def save(group):
        with chunkpoint.open(any_store, group=group, every_steps=2, timeout=120, **options) as run:
            assert not run.due(1) and run.due(2)
            run.save(2, rows_of(group, WHOLE))

    def resume(group):
        with chunkpoint.open(any_store, group=group, timeout=120, **options) as run:
            return run.resume(rows_of(group, loaded)).step

    loaded = np.zeros_like(WHOLE)
    on_threads(2, save, kind)
    assert on_threads(4, resume, kind) == [2] * 4
    assert np.array_equal(loaded, WHOLE)


def test_with_a_communicator_one_ranks_failure_is_every_ranks(store):
    def work(group):
        with pytest.raises(chunkpoint.InvalidError, match="has `exchange`"):
            chunkpoint.open(store, group=group, gather=True)
        with chunkpoint.open(store, group=group, timeout=120) as run:
            with pytest.raises(chunkpoint.InvalidError, match="cannot be saved"):
                run.save(1, {"a": print if group.rank else 1})
            with pytest.raises(chunkpoint.InvalidError, match="every rank must make the same"):
                run.due(1) if group.rank else run.resume({})

    on_threads(2, work)


def test_a_rank_that_never_comes_is_a_timeout(store):
    alone = Threads(0, 2, ([None] * 2, threading.Barrier(2), None))
    with pytest.raises(chunkpoint.TimedOutError, match=r"lost each other in open\(\)"):
        chunkpoint.open(store, group=alone, timeout=0.1)


@pytest.mark.parametrize("done", [0, 1, 4, 6])
def test_a_data_position_goes_on_with_the_next_batch(run, done):
    def passes(position):
        for _ in range(2):
            yield from (batch.tolist() for batch in position.iterate())

    def position():
        noisy = {"collate_fn": lambda items: torch.tensor(items) + torch.rand(())}
        return chunkpoint.DataPosition(torch.utils.data.DataLoader(range(12), 2, True, **noisy))

    batches = passes(first := position())
    for _ in range(done):
        next(batches)
    run.save(1, chunkpoint.PerRank(first))
    unbroken = list(batches)
    run.resume(chunkpoint.PerRank(second := position()))
    assert second.batches == done and list(passes(second)) == unbroken


def test_importing_the_package_imports_no_framework_and_no_adapter(python):
    script = """
        import sys, chunkpoint
        names = "accelerate deepspeed jax megatron torch torchtitan".split()
        print([each for each in sys.modules if each.removeprefix("chunkpoint.") in names])
    """
    assert python(script).stdout == "[]\n"
