"""What torch.load and dcp.load give back also survives a load, an import and an export."""

import argparse
import dataclasses
import enum
import io
import json
from collections import OrderedDict, namedtuple

import chunkpoint
import chunkpoint.dcp
import pytest
import torch
import torch.distributed.checkpoint as dcp
from chunkpoint.dcp import Reader, Writer
from omegaconf import OmegaConf
from torch import nn
from torchao.optim import AdamW4bit, AdamW8bit, AdamWFp8
from torchao.quantization import Int8WeightOnlyConfig, quantize_

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is disabled",
    "ignore:Validating sparse",
    "ignore:Sparse",
    "ignore:.*quantize",
    "ignore:TypedStorage",
)
Pair = namedtuple("Pair", "low high")


class Mode(enum.Enum):
    FAST = 1


@dataclasses.dataclass
class Config:
    mode: Mode
    pair: Pair
    scale: object = None


class Hparams(dict):
    pass


@pytest.fixture(autouse=True)
def end_jobs(tmp_path):
    yield
    chunkpoint.dcp.close()


def exact(value):
    """A form that compares with ==, types and bits included."""
    if hasattr(value, "__tensor_flatten__"):
        return type(value), [exact(getattr(value, n)) for n in value.__tensor_flatten__()[0]]
    if isinstance(value, torch.Tensor):
        dense = value.int_repr() if value.is_quantized else value.detach().to_dense()
        bits = dense.reshape(-1).view(torch.uint8).tolist()
        return value.dtype, value.layout, value.shape, bits
    if isinstance(value, dict):
        pairs = [(exact(key), exact(item)) for key, item in value.items()]
        return type(value), pairs, getattr(value, "_metadata", None)
    if isinstance(value, (list, tuple)):
        return type(value), list(map(exact, value))
    if isinstance(value, (Config, argparse.Namespace)):
        return type(value), exact(vars(value))
    return type(value), value.getvalue() if isinstance(value, io.BytesIO) else value


def routes(tmp_path, state, **options):
    """The state after each way through a file. The store is read without pickle."""
    torch.save(state, file := tmp_path / "in.pt")
    yield chunkpoint.load(file, **options)
    chunkpoint.import_checkpoint(file, tmp_path / "store", "default", 0, **options)
    with chunkpoint.open(tmp_path / "store") as run:
        yield run.load(0)
        run.export(0, tmp_path / "out.pt")
    yield torch.load(tmp_path / "out.pt", weights_only=False)


def fp4(*shape):
    return torch.randint(256, shape, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)


def int8_layer():
    quantize_(model := nn.Sequential(nn.Linear(32, 8)), Int8WeightOnlyConfig())
    return model


def stepped(kind):
    model = nn.Linear(128, 64, bias=False)
    optimizer = kind(model.parameters())
    model(torch.randn(2, 128)).square().sum().backward()
    with torch.compiler.set_stance("force_eager"):
        optimizer.step()
    return optimizer


@pytest.mark.filterwarnings("ignore:torch.load needs weights_only")
def test_config_objects_keep_their_types_without_pickle(tmp_path):
    state = Hparams(
        args=argparse.Namespace(rate=0.1, mask=torch.ones(2)),
        config=Config(Mode.FAST, Pair(1, torch.ones(1))),
        omega=OmegaConf.create({"a": 1, "b": "${a}"}),
        model=nn.BatchNorm1d(2).state_dict(),
    )
    for found in routes(tmp_path, state, allow_pickle=True):
        assert exact(found) == exact(state)


def test_tensors_of_every_sort_come_back(tmp_path):
    state = {
        "coo": torch.eye(3).to_sparse(),
        "csr": torch.eye(3).to_sparse_csr(),
        "quantized": torch.quantize_per_tensor(torch.randn(4), 0.1, 2, torch.qint8),
        "fp4": fp4(3, 4),
        "int8": int8_layer().state_dict(),
    }
    for found in routes(tmp_path, state):
        assert exact(found) == exact(state)
    into = {"fp4": fp4(3, 4), "int8": int8_layer(), "coo": torch.ones(3, 3).to_sparse()}
    chunkpoint.load(tmp_path / "in.pt", into, only=list(into))
    into["int8"] = into["int8"].state_dict()
    assert exact(into) == exact({key: state[key] for key in into})
    refusal = pytest.raises(chunkpoint.InvalidError, match="quantized")
    with chunkpoint.open(tmp_path / "store") as run, refusal:
        run.export(0, tmp_path / "half.pt", only="int8", dtype="bf16")


def test_a_process_that_has_not_imported_torchao_reads_its_tensors(tmp_path, python):
    torch.save(int8_layer().state_dict(), tmp_path / "in.pt")
    code = "import chunkpoint; print(type(chunkpoint.load('in.pt')['0.weight']).__module__)"
    assert python(code).stdout.startswith("torchao")


@pytest.mark.parametrize("kind", [AdamW8bit, AdamW4bit, AdamWFp8])
def test_a_quantized_optimizer_loads_from_a_file(tmp_path, kind):
    saved, fresh = stepped(kind), kind(nn.Linear(128, 64, bias=False).parameters())
    torch.save({"optim": saved.state_dict()}, tmp_path / "in.pt")
    chunkpoint.load(tmp_path / "in.pt", into={"optim": fresh})
    assert exact(fresh.state_dict()["state"]) == exact(saved.state_dict()["state"])


def test_shared_tensors_stay_shared(tmp_path):
    def optimizer(rate):
        groups = [{"params": [pair]} for pair in nn.Linear(2, 2).named_parameters()]
        return torch.optim.AdamW(groups, lr=torch.tensor(rate))

    weight = torch.ones(2, 2)
    state = {"optim": optimizer(0.5).state_dict(), "a": weight, "b": weight.detach(), "c": weight.T}
    for found in routes(tmp_path, state):
        one, other = found["optim"]["param_groups"]
        assert one["lr"] is other["lr"]
        assert found["a"].data_ptr() == found["b"].data_ptr()
        assert exact(found) == exact(state)
    chunkpoint.load(tmp_path / "in.pt", {"optim": (fresh := optimizer(0.1))}, only="optim")
    one, other = fresh.param_groups
    assert (one["lr"] is other["lr"], one["lr"], other["param_names"]) == (True, 0.5, ["bias"])


class Versioned(nn.Linear):
    _version = 3

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        self.saved_by = metadata.get("version")
        super()._load_from_state_dict(state, prefix, metadata, *rest)


@pytest.mark.parametrize("folders", [[""], ["a/", "b/"]])
def test_modules_hear_their_versions_across_shards_and_folders(tmp_path, folders):
    def make():
        model = Versioned(2, 2)
        model.inner = Versioned(2, 2)
        return model

    state = make().state_dict()
    for folder in (tmp_path / "model" / name for name in folders):
        folder.mkdir(parents=True)
        for key, tensor in state.items():
            shard = OrderedDict({key: tensor})
            shard._metadata = {(name := key.rpartition(".")[0]): state._metadata[name]}
            torch.save(shard, folder / f"{key}.bin")
        index = {"weight_map": {key: f"{key}.bin" for key in state}}
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    chunkpoint.import_checkpoint(tmp_path / "model", tmp_path / "store", "default", 0)
    choice = {"only": folders[0], "rename": {folders[0]: ""}} if folders[0] else {}
    with chunkpoint.open(tmp_path / "store") as run:
        run.load(0, into=(model := make()), **choice)
        assert run.load(0, **choice)._metadata == state._metadata
    assert (model.saved_by, model.inner.saved_by) == (3, 3)


def test_modules_take_what_dcp_saved_for_their_own_version(tmp_path):
    state = {"model": Versioned(2, 2).state_dict()}
    dcp.save(state, checkpoint_id=tmp_path / "source")
    dcp.save(state, storage_writer=Writer(tmp_path / "store", step=0))
    chunkpoint.load(tmp_path / "source", into={"model": (direct := Versioned(2, 2))})
    with chunkpoint.open(tmp_path / "store") as run:
        run.resume({"model": (resumed := Versioned(2, 2))})
    assert (direct.saved_by, resumed.saved_by) == (3, 3)


def colliding(start):
    values = iter(torch.arange(start, start + 9.0).split(1))
    return {
        "loss.avg": next(values),
        "loss": {"avg": next(values), "a.b": next(values), "a": {"b": next(values)}},
        "loss.a": {"b": next(values)},
        "loss.avg~": next(values),
        "by_key": {1: next(values), "1": next(values)},
        "list": [next(values)],
        "list.0": start,
    }


def test_keys_that_join_to_one_name_are_kept_apart(tmp_path):
    state = colliding(1)
    for found in routes(tmp_path, state):
        assert exact(found) == exact(state)
    chunkpoint.load(tmp_path / "in.pt", into := colliding(20))
    assert exact(into) == exact(state)
    part = {"loss.avg": torch.zeros(1), "by_key": {1: torch.zeros(1)}}
    chunkpoint.load(tmp_path / "in.pt", {"m": part}, rename={"": "m."}, strict=False)
    assert (part["loss.avg"], part["by_key"][1]) == (state["loss.avg"], state["by_key"][1])


def test_a_run_keeps_such_keys_apart_too(run):
    run.save(1, colliding(1))
    run.resume(into := colliding(20))
    assert exact(into) == exact(run.load(1)) == exact(colliding(1))


def test_a_module_and_a_key_of_one_name_are_refused(run):
    with pytest.raises(chunkpoint.InvalidError, match="two parts"):
        run.save(1, {"model": nn.Linear(1, 1), "model.bias": torch.ones(1)})


def described(reader):
    metadata = reader.read_metadata()
    items = metadata.state_dict_metadata.items()
    return {key: getattr(each, "size", None) for key, each in items}, metadata.planner_data


def read_flat(reader):
    items = reader.read_metadata().state_dict_metadata.items()
    state = {k: torch.empty(v.size) if hasattr(v, "size") else None for k, v in sorted(items)}
    planner = dcp.DefaultLoadPlanner(flatten_state_dict=False)
    dcp.load(state, storage_reader=reader, planner=planner)
    return exact(planner.state_dict)


@pytest.mark.parametrize("flatten", [True, False])
@pytest.mark.parametrize("inside", ["", "weights"])
def test_a_dcp_folder_keeps_its_keys_and_side_files(tmp_path, flatten, inside):
    state = {
        "layers.0/w": torch.randn(2, 3),
        "rng/shard_0_1": [{"seed": 5, "state": torch.ones(2)}, {}, {"extra": io.BytesIO(b"x")}],
        "rng/shard_0_1.0": torch.zeros(1),
        "optim": {"param_groups": [{"betas": (0.9, torch.ones(1))}]},
        "config": Config(Mode.FAST, Pair(1, 2), torch.ones(1)),
    }
    if not flatten:
        state["optim.param_groups.0.betas.1"] = torch.zeros(2)
    source, store, back = tmp_path / "source", tmp_path / "store", tmp_path / "back"
    dcp.save(state, checkpoint_id=source / inside, planner=dcp.DefaultSavePlanner(flatten))
    torch.save({"args": argparse.Namespace(a=1)}, source / inside / "common.pt")
    (source / "context").mkdir()
    (source / "context/metadata.json").write_text('{"sharded_backend": "torch_dist"}')
    chunkpoint.import_checkpoint(source, store, "default", 0, allow_pickle=True)
    dcp.save(
        state, storage_writer=Writer(store, "w", step=0), planner=dcp.DefaultSavePlanner(flatten)
    )
    with chunkpoint.open(store) as run:
        run.export(0, back, format="dcp")
        run.export(0, back, format="dcp", overwrite=True)
        run.export("w@0", tmp_path / "written", format="dcp")
    right = dcp.FileSystemReader(source / inside)
    exports = map(dcp.FileSystemReader, (back / inside, tmp_path / "written"))
    for reader in (*exports, Reader(store), Reader(store, "w")):
        assert described(reader) == described(right)
        assert read_flat(reader) == read_flat(right)
    for name in (f"./{inside}/common.pt", "context/metadata.json"):
        assert (back / name).read_bytes() == (source / name).read_bytes()


def test_a_reader_gives_a_config_and_a_sparse_tensor_that_a_run_saved(tmp_path):
    def make(number):
        return {"config": OmegaConf.create({"a": number}), "s": (torch.eye(3) * number).to_sparse()}

    with chunkpoint.open(tmp_path / "store") as run:
        run.save(0, make(1))
    dcp.load(into := make(2), storage_reader=Reader(tmp_path / "store"))
    assert exact(into) == exact(make(1))


def dcp_state(number):
    torch.manual_seed(number)
    return {
        "config": Config(Mode.FAST, Pair(number, 2), torch.randn(2)),
        "pair": Pair(torch.randn(2), torch.randn(2, 2).to_sparse()),
        "omega": OmegaConf.create([number, {"a": number}]),
        "fp4": fp4(3, 4),
        "int8": int8_layer().state_dict(),
        "optim": {k.__name__: stepped(k).state_dict()["state"] for k in (AdamW8bit, AdamW4bit)},
    }


@pytest.mark.parametrize("way", ["save", "async_save", "run.save", "import", "export"])
def test_dcp_takes_records_and_tensor_subclasses_without_pickle(tmp_path, way):
    state, store = dcp_state(1), tmp_path / "store"
    reader = Reader(store)
    if way == "save":
        dcp.save(state, storage_writer=Writer(store, step=0))
    elif way == "async_save":
        dcp.async_save(state, storage_writer=Writer(store, step=0)).result()
    elif way == "import":
        dcp.save(state, checkpoint_id=tmp_path / "source")
        chunkpoint.import_checkpoint(tmp_path / "source", store, "default", 0, allow_pickle=True)
    else:
        with chunkpoint.open(store) as run:
            run.save(0, state)
            if way == "export":
                run.export(0, tmp_path / "out", format="dcp")
                reader = dcp.FileSystemReader(tmp_path / "out")
    dcp.load(into := dcp_state(2), storage_reader=reader)
    assert exact(into) == exact(state)
    with chunkpoint.open(store) as run:
        run.load(0, into={"int8": (model := int8_layer())}, only="int8")
    assert exact(model.state_dict()) == exact(state["int8"])
