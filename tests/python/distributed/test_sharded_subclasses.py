"""Tensor subclasses, meta models and load hooks on several ranks."""

import warnings

import chunkpoint
import pytest
import torch
import torch.distributed as dist
from gloo_ranks import run
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, empty
from torchao import optim as ao
from torchao.quantization import Int8Tensor, PerRow
from zoo import assert_same, facts
from zoo_modules import MODULES, WIDTH, language, llama

OPTIMIZERS = {"8bit": ao.AdamW8bit, "4bit": ao.AdamW4bit, "fp8": ao.AdamWFp8}
ROWS = 384  # which gives one, two or three ranks whole blocks
UNEVEN = 127  # of two ranks' shards, only the first is large enough to be quantized


def mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def local(tensor):
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def dense(tensor):
    return tensor.dequantize() if hasattr(tensor, "codes") else tensor


def sharded(model):
    for each in (*model.children(), model):
        fully_shard(each, mesh=mesh())
    return model


def job(kind, seed, rows=ROWS):
    torch.manual_seed(seed)
    model = sharded(nn.Sequential(nn.Linear(WIDTH, rows)))
    return {"model": model, "optim": OPTIMIZERS[kind](model.parameters())}


def step(state, seed):
    """Returns the facts of this rank's part of the state."""
    torch.manual_seed(seed)
    state["optim"].zero_grad()
    state["model"](torch.randn(4, WIDTH)).square().mean().backward()
    state["optim"].step()
    moments = [list(map(local, each.values())) for each in state["optim"].state.values()]
    return dict(facts([list(map(local, state["model"].state_dict().values())), moments]))


def moment(state):
    return local(state["optim"].state[state["model"][0].weight]["exp_avg"])


def gathered(tensor):
    parts = [None] * dist.get_world_size()
    dist.all_gather_object(parts, tensor)
    return torch.cat(parts)


def resumes_exactly(store, name, make):
    unbroken, resumed = make(0), make(1)
    step(unbroken, 0)
    with chunkpoint.open(store, name) as checkpoints:
        checkpoints.save(1, unbroken)
        checkpoints.resume(resumed)
    assert_same(step(resumed, 1), step(unbroken, 1), f"in {name}")


def quantized_weight(seed):
    torch.manual_seed(seed)
    whole = Int8Tensor.from_hp(torch.randn(12, 8), PerRow())
    rows = 12 // dist.get_world_size()
    own = whole[dist.get_rank() * rows : (dist.get_rank() + 1) * rows]
    spec = empty(whole.shape, device_mesh=mesh(), placements=[Shard(0)])._spec
    return DTensor(own, spec, requires_grad=False)  # from_local needs a view, which it lacks


def saves(store):
    """Returns each optimizer's first moment, whole."""
    size, moments = dist.get_world_size(), {}
    for kind in OPTIMIZERS:
        for rows in (ROWS, UNEVEN):
            step(state := job(kind, 0, rows), 0)
            with chunkpoint.open(store, f"{kind}-{rows}-of{size}") as checkpoints:
                checkpoints.save(1, state)
            moments[kind, rows] = gathered(dense(moment(state)))
    with chunkpoint.open(store, f"weight-of{size}") as checkpoints:
        checkpoints.save(1, {"weight": quantized_weight(0)})
    return moments


def takes_over(store, size, moments):
    for (kind, rows), expected in moments.items():
        state = job(kind, 1, rows)
        with chunkpoint.open(store, f"{kind}-{rows}-of{size}") as checkpoints:
            checkpoints.load(into=state)
        assert torch.equal(gathered(dense(moment(state))), expected), (kind, rows)
        assert rows == UNEVEN or hasattr(moment(state), "codes")
        step(state, 1)
    with chunkpoint.open(store, f"weight-of{size}") as checkpoints:
        checkpoints.load(into={"weight": (weight := quantized_weight(1))})
    assert_same(dict(facts(local(weight))), dict(facts(local(quantized_weight(0)))))


def with_adam(model):
    return {"model": model, "optim": torch.optim.AdamW(model.parameters())}


def meta_llama(seed):
    torch.manual_seed(seed)
    with torch.device("meta" if seed else "cpu"):
        model = nn.Sequential(nn.Linear(WIDTH, WIDTH), language(llama()))
    return with_adam(sharded(model))


def hooked(names, wrap, seed, is_saving):
    torch.manual_seed(seed)
    kinds = [MODULES[name] for name in names]
    blocks = [each.build(is_saving) if each.changes else each.build() for each in kinds]
    return with_adam(wrap(nn.Sequential(*blocks)))


def hooks_run_as_after_torch_save(store, name, names, wrap):
    saver, resumed, control = (hooked(names, wrap, seed, seed == 0) for seed in (0, 1, 1))
    step(saver, 0)
    with chunkpoint.open(store, name) as checkpoints:
        checkpoints.save(1, saver)
        checkpoints.resume(resumed)
    for key, each in control.items():
        each.load_state_dict(saver[key].state_dict())
    assert_same(step(resumed, 1), step(control, 1), f"under {name}")


def eagerly(rank, work, *arguments):
    warnings.simplefilter("ignore")
    with torch.compiler.set_stance("force_eager"):
        return work(*arguments)


def on_two_ranks(store, moments_of_one):
    for kind in OPTIMIZERS:
        resumes_exactly(store, kind, lambda seed, kind=kind: job(kind, seed))
        resumes_exactly(store, f"{kind}-uneven", lambda seed, kind=kind: job(kind, seed, UNEVEN))
    step(uneven := job("8bit", 0, UNEVEN), 0)
    assert hasattr(moment(uneven), "codes") == (dist.get_rank() == 0)
    resumes_exactly(store, "meta", meta_llama)
    names = ["older version", "older names", "growing", "extra state", "cache", "older weight norm"]
    hooks_run_as_after_torch_save(store, "FSDP2", names[:-1], sharded)
    ddp = nn.parallel.DistributedDataParallel
    hooks_run_as_after_torch_save(store, "DDP", [*names, "renaming hooks", "QAT"], ddp)
    takes_over(store, 1, moments_of_one)
    moments = saves(store)
    takes_over(store, 2, moments)
    return moments


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A store, and the moments that two ranks saved in it once their scenes had passed."""
    store = tmp_path_factory.mktemp("subclasses") / "store"
    (of_one,) = run(1, eagerly, saves, store)
    return store, run(2, eagerly, on_two_ranks, store, of_one)[0]


@pytest.mark.parametrize("size", [1, 3])
def test_another_number_of_ranks_gets_the_same_values(saved, size):
    store, moments = saved
    run(size, eagerly, takes_over, store, 2, moments)


def test_whole_loads_and_exports_join_the_shards(saved, tmp_path):
    store, moments = saved
    for (kind, rows), expected in moments.items():
        with chunkpoint.open(store, f"{kind}-{rows}-of2") as checkpoints, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.load needs weights_only=False")
            loaded = checkpoints.load()["optim"]["state"]["model.0.weight"]["exp_avg"]
            checkpoints.export(1, tmp_path / "out.pt", overwrite=True)
        exported = torch.load(tmp_path / "out.pt", weights_only=False)["optim"]["state"][0]
        for found in (loaded, exported["exp_avg"]):
            assert torch.equal(dense(found), expected), (kind, rows)
            assert hasattr(found, "codes") == (rows == ROWS)


def test_a_dtensor_over_a_quantized_weight_is_loaded_and_exported_whole(saved, tmp_path):
    torch.manual_seed(0)
    expected = dict(facts(Int8Tensor.from_hp(torch.randn(12, 8), PerRow())))
    with chunkpoint.open(saved[0], "weight-of2") as checkpoints:
        assert_same(dict(facts(checkpoints.load()["weight"])), expected)
        checkpoints.export(1, tmp_path / "out.pt")
    assert_same(dict(facts(torch.load(tmp_path / "out.pt")["weight"])), expected)
