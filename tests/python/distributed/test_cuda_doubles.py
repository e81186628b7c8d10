"""The package's CUDA paths, through the real module, against the doubles of CUDA and NCCL."""

import ctypes
import os
import time
import warnings
import weakref

import chunkpoint
import chunkpoint.dcp
import pytest
import stand_in
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from chunkpoint._engine import _devices, _library, _pieces
from gloo_ranks import run
from safetensors.torch import save_file
from stand_in import on_card
from torch import nn

pytestmark = pytest.mark.skipif(
    not stand_in.DOUBLES.is_dir(), reason="the doubles need the CUDA toolkit and CHUNKPOINT_TESTS"
)


def values(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def assert_same(found, expected):
    def on_host(tensors):
        return {n: t.read() if isinstance(t, stand_in.OnCard) else t for n, t in tensors.items()}

    torch.testing.assert_close(on_host(found), on_host(expected), rtol=0, atol=0)


def flagged(flag):
    """A set that is kept filled with the names that have this flag in the latest batch."""
    names, make = set(), _pieces.Batch.pieces

    def pieces(batch):
        rows = make(batch)
        names.clear()
        names.update(
            name for name, flags in zip(batch.names, rows["flags"], strict=True) if flags & flag
        )
        return rows

    _pieces.Batch.pieces = pieces
    return names


def mixed(seed):
    """Most is on device 1, while device 0 is the current one."""
    return {
        "large": on_card(values(seed, 700, 1001), 1),
        "long rows": on_card(values(seed + 1, 9, 3000), 1)[:, 100:2000],
        "transposed": on_card(values(seed + 2, 30, 20), 1).t(),
        "further": on_card(values(seed + 3, 50), 0),
        "empty": on_card(values(seed, 5), 1)[:0],
        "host": values(seed + 4, 50),
    }


def saves_and_loads_one_device_itself(folder):
    state, into, cast = mixed(0), mixed(10), {"large": on_card(torch.zeros(700, 1001).half(), 1)}
    on_device = flagged(_library.PIECE_DEVICE)
    with chunkpoint.open(folder / "store") as checkpoints:
        checkpoints.save(1, state)
        assert on_device == {"large", "long rows", "transposed"}
        assert_same(checkpoints.load(), state)
        checkpoints.load(into=into)
        checkpoints.load(into=cast, strict=False)
    assert_same(into, state)
    assert_same(cast, {"large": state["large"].read().half()})
    slow = {each[name].data_ptr() for each in (state, into) for name in ("further", "empty")}
    assert set(stand_in.copied_by_torch) == slow
    assert stand_in.current_device() == 0 and stand_in.controls.counts().pins.live == 0


def holds_the_current_stream_and_no_tensor(folder):
    state, stream = {"w": on_card(values(0, 1000))}, stand_in.switch_stream()
    address, tensor = state["w"].data_ptr(), weakref.ref(state["w"])
    stand_in.controls.hang_after(0)
    with chunkpoint.open(folder / "store") as checkpoints:
        checkpoints.save(1, state)
        state.clear()
        assert stand_in.stream_is_waiting()
        assert tensor() is None and stand_in.recorded == [(address, stream.cuda_stream)]
        stand_in.controls.mend()
        assert_same(checkpoints.load(), {"w": values(0, 1000)})


def compacts_within_a_bound(folder):
    _devices.COMPACT_BYTES = 3000
    state = {name: on_card(values(ord(name), 30, 20)).t() for name in "ab"}
    state["gaps"] = on_card(values(0, 30, 40))[:, ::2]
    allocations = len(stand_in.devices)
    with chunkpoint.open(folder / "store") as checkpoints:
        checkpoints.save(1, state)
        assert_same(checkpoints.load(), state)
    assert len(stand_in.devices) == allocations + 1
    assert set(stand_in.copied_by_torch) == {state["b"].data_ptr()}


def loads_safetensors_and_serves_dcp(folder):
    saved, state = {"w": values(0, 600, 700)}, {"w": on_card(values(1, 600, 700))}
    save_file(saved, folder / "model.safetensors")
    chunkpoint.load(folder / "model.safetensors", into=state)
    dcp.save(state, storage_writer=chunkpoint.dcp.Writer(folder / "store", step=1), no_dist=True)
    state["w"].write(torch.zeros(1))
    dcp.load(state, storage_reader=chunkpoint.dcp.Reader(folder / "store"), no_dist=True)
    assert_same(state, saved)
    assert not stand_in.copied_by_torch


class Counting(torch.optim.Optimizer):
    def __init__(self, parameters, **defaults):
        super().__init__(parameters, defaults)
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["count"] = on_card(torch.zeros(parameter.shape))

    def step(self, idle=False):
        for parameter, state in () if idle else self.state.items():
            for tensor in (parameter, state["count"]):
                tensor.write(tensor.read() + 1)


def training_state(**defaults):
    model = nn.ModuleDict({"dense": nn.Module(), "table": nn.Embedding(2, 2, max_norm=1)})
    model.dense.weight = nn.Parameter(on_card(values(0, 300_000)))
    model.dense.frozen = nn.Parameter(on_card(values(1, 10)), requires_grad=False)
    model.dense.register_buffer("mean", on_card(values(2, 10)))
    model.table.weight = nn.Parameter(on_card(values(3, 10)))
    both = on_card(values(4, 20))
    masters, ema = both[:10], both[10:]
    optimizer = Counting([model.dense.weight, model.table.weight, masters], **defaults)
    shards = {"masters": chunkpoint.FlatShard(masters, [9]), "ema": chunkpoint.FlatShard(ema, [9])}
    return {"model": model, "optim": optimizer, **shards}


def defers_what_only_a_step_changes(folder):
    state, deferred = training_state(), flagged(_library.PIECE_DEFERRED)
    optimizer, weight = state["optim"], state["model"].dense.weight
    stand_in.controls.hang_after(1000)  # within the first deferred tensor
    with chunkpoint.open(folder / "store", deferred_wait=True) as checkpoints:
        checkpoints.save(1, state)
        owners = ["model.dense.weight", "model.table.weight", "masters"]
        counts = {f"optim.state.{name}.count" for name in owners}
        assert deferred == {"model.dense.weight", "masters", *counts}
        assert weight.read().equal(values(0, 300_000))  # a forward pass is not held
        for use_stream in (stand_in.current_stream, stand_in.switch_stream):
            use_stream()
            assert not stand_in.stream_is_waiting()
            optimizer.step(idle=True)
            assert stand_in.stream_is_waiting()
        stand_in.controls.mend()
        optimizer.step()
        checkpoints.save(2, state)
        optimizer.step()
        for step in (1, 2):
            found = checkpoints.load(step)["model"]["dense.weight"]
            assert found.equal(values(0, 300_000) + (step - 1))
        assert len(optimizer._optimizer_step_pre_hooks) == 1
        checkpoints.save(3, state, blocking=True)
        assert not deferred
        checkpoints.save(4, training_state(capturable=True))
        assert not deferred
    assert not optimizer._optimizer_step_pre_hooks


def keeps_deferred_memory_until_the_fence(folder):
    state = training_state()
    weight = state["model"].dense.weight
    with chunkpoint.open(folder / "store", deferred_wait=True) as checkpoints:
        checkpoints.save(1, state)
        held = [weakref.ref(each) for _, each, _ in checkpoints._session.deferral._held]
        assert weight.data_ptr() in [each().data_ptr() for each in held]
        stream = stand_in.switch_stream()
        checkpoints.fence()
        assert [each() for each in held] == [None] * len(held)
        assert (weight.data_ptr(), stream.cuda_stream) in stand_in.recorded
        weight.write(torch.zeros(1))
        assert checkpoints.load()["model"]["dense.weight"].equal(values(0, 300_000))

        checkpoints.save(2, state)
        weight.write(torch.ones(1))
        with pytest.warns(chunkpoint.CheckpointWarning, match=r'dense.weight" changed.*fence'):
            checkpoints.wait()


def defers_nothing_unless_asked(folder):
    state, deferred = training_state(), flagged(_library.PIECE_DEFERRED)
    with chunkpoint.open(folder / "store") as checkpoints:
        checkpoints.save(1, state)
        checkpoints.fence()
        assert not deferred and not state["optim"]._optimizer_step_pre_hooks


def raises_what_cuda_says(folder):
    state = {"w": on_card(values(0, 1000))}
    with chunkpoint.open(folder / "store") as checkpoints:
        stand_in.controls.plan_fault(stand_in.Fault(b"cudaMemcpy", lasts=True))
        with pytest.raises(chunkpoint.DeviceError, match="cannot copy"):
            checkpoints.save(1, state).wait()
        stand_in.controls.mend()
        checkpoints.save(2, state)
        assert [each.step for each in checkpoints.checkpoints()] == [2]


def falls_back_with_one_notice(folder):
    os.environ["CHUNKPOINT_GPU_MODULE"] = str(folder / "absent.so")
    state, into = mixed(0), mixed(10)
    with warnings.catch_warnings(record=True) as said, chunkpoint.open(folder / "s") as checkpoints:
        warnings.simplefilter("always")
        checkpoints.save(0, {"host": torch.ones(1)})
        assert not said
        for step in (1, 2):
            checkpoints.save(step, state)
            checkpoints.load(into=into)
    assert_same(into, state)
    [notice] = said
    assert notice.category is chunkpoint.CheckpointWarning
    assert "PyTorch's own copies" in str(notice.message) and "absent.so" in str(notice.message)


def copies_a_chunk_at_a_time_without_the_module(folder):
    os.environ["CHUNKPOINT_GPU_MODULE"] = str(folder / "absent.so")
    warnings.filterwarnings("ignore", ".*PyTorch's own copies")
    sizes, copy = [], stand_in.OnCard.cpu
    stand_in.OnCard.cpu = lambda self: sizes.append(self.nbytes) or copy(self)
    state = {
        "flat": on_card(values(0, 700_001)),
        "long rows": on_card(values(1, 300_001, 3)).t(),
        "short rows": on_card(values(2, 7, 301, 203).double()).permute(2, 0, 1),
        "gaps": on_card(values(3, 600_000))[::2],
        "scalar": on_card(values(4, 1))[0],
    }
    with chunkpoint.open(folder / "store", staging_bytes="16MiB") as checkpoints:
        for step, blocking in enumerate([False, True]):
            checkpoints.save(step, state, blocking=blocking)
            assert_same(checkpoints.load(), state)
    assert max(sizes) == 1 << 20


def play(rank, scene, folder, *arguments):
    warnings.simplefilter("error", chunkpoint.CheckpointWarning)
    stand_in.install(folder / f"doubles{rank}")
    scene(folder, *arguments)


@pytest.mark.parametrize(
    "scene",
    [
        saves_and_loads_one_device_itself,
        holds_the_current_stream_and_no_tensor,
        compacts_within_a_bound,
        loads_safetensors_and_serves_dcp,
        defers_what_only_a_step_changes,
        keeps_deferred_memory_until_the_fence,
        defers_nothing_unless_asked,
        raises_what_cuda_says,
        falls_back_with_one_notice,
        copies_a_chunk_at_a_time_without_the_module,
    ],
)
def test_one_process(tmp_path, scene):
    run(0, play, scene, tmp_path)


def moves_its_random_state(folder):
    rank, generators = dist.get_rank(), stand_in.install_generators()
    old, new = generators[rank].manual_seed(10 + rank), generators[1 - rank]
    state = {"rng": chunkpoint.RNG}
    with chunkpoint.open(folder / "store") as checkpoints:
        with stand_in.device(rank):
            checkpoints.save(1, state)
        expected, untouched = torch.rand(3, generator=old), old.get_state()
        with stand_in.device(1 - rank):
            resumed = checkpoints.resume(state)
            assert torch.rand(3, generator=new).equal(expected)
            resumed.restore_rng()
            assert torch.rand(3, generator=new).equal(expected)
    assert old.get_state().equal(untouched)


def test_each_ranks_cuda_random_state_goes_to_its_current_device(tmp_path):
    run(2, play, moves_its_random_state, tmp_path)


def keeps_every_devices_random_state(folder):
    generators = stand_in.install_generators()

    def state_on(*indices):
        layers = [on_card(torch.ones(4), index) for index in indices]
        return {"rng": chunkpoint.RNG, "layers": layers}

    def draws(*indices):
        return [torch.rand(3, generator=generators[index]).tolist() for index in indices]

    with chunkpoint.open(folder / "store") as checkpoints:
        for step, (saved, resumed) in enumerate([((0, 1), (0, 1)), ((1, 1), (0, 0))]):
            generators[0].manual_seed(1), generators[1].manual_seed(2)
            checkpoints.save(step, state_on(*saved))
            expected = draws(*saved)
            checkpoints.resume(state_on(*resumed))
            assert draws(*resumed) == expected


def test_the_random_state_has_the_generator_of_every_device_that_the_state_is_on(tmp_path):
    run(0, play, keeps_every_devices_random_state, tmp_path)


def gathers(folder, way):
    rank = dist.get_rank()
    stand_in.call("cudaSetDevice", rank)
    torch.cuda.is_initialized = lambda: True
    dist.get_backend_config = lambda _: "cpu:gloo" if way == "gloo" else "cuda:nccl"
    if way == "failing" and rank == 1:
        stand_in.controls.plan_fault(stand_in.Fault(b"cudaStreamCreate"))
    whole = values(0, 2_000_000)
    shard = on_card(whole.chunk(2)[rank], rank)
    into = {"w": on_card(torch.zeros_like(whole), rank)}
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        checkpoints = chunkpoint.open(folder / f"disk{rank}", gather=True, window_bytes="4MiB")
    with checkpoints:
        checkpoints.save(1, {"w": chunkpoint.FlatShard(shard, whole.shape)})
        shard.write(torch.zeros(1))
        checkpoints.resume(into)
    assert_same(into, {"w": whole})
    counts = stand_in.controls.counts()
    assert (counts.sent_bytes >= shard.nbytes) == (way == "nccl")
    assert counts.communicators.live == 0 and not stand_in.copied_by_torch
    assert ["go over gloo" in str(each.message) for each in said] == [True] * (way == "failing")


def gathers_behind_training(folder):
    rank = dist.get_rank()
    stand_in.call("cudaSetDevice", rank)
    torch.cuda.is_initialized = lambda: True
    dist.get_backend_config = lambda _: "cuda:nccl"
    done = []
    work = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: done.append(time.sleep(0.5)))
    with chunkpoint.open(folder / "store", gather=True, writers=1) as checkpoints:
        stream = ctypes.c_void_p(stand_in.switch_stream(rank).cuda_stream)
        stand_in.call("cudaLaunchHostFunc", stream, work, None)
        checkpoints.save(1, {"on the host": chunkpoint.FlatShard(values(rank, 1000), [2000])})
        assert done


def test_a_gather_comes_after_the_work_of_the_current_stream(tmp_path):
    run(2, play, gathers_behind_training, tmp_path)


@pytest.mark.parametrize("way", ["nccl", "gloo", "failing"])
def test_two_ranks_gather_device_memory(tmp_path, way):
    run(2, play, gathers, tmp_path, way)
