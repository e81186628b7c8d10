"""Loading and importing what torch.save and torch.distributed.checkpoint wrote."""

import argparse
import json
import os
import pickle
import zipfile
from collections import OrderedDict

import chunkpoint
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from chunkpoint import CheckpointWarning, ConflictError, InvalidError
from chunkpoint._load import _mapped
from safetensors.torch import load_file, save_file

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is disabled", "ignore:Validating sparse", "ignore:Detected pickle"
)

INDEX = "pytorch_model.bin.index.json"


@pytest.fixture(autouse=True)
def small_slabs(monkeypatch):
    """So that small tensors are cut into slabs, and their pages are given back after each."""
    monkeypatch.setattr(_mapped, "SLAB_BYTES", 300_000)
    monkeypatch.setattr(_mapped, "RESIDENT_BYTES", 1)


def plain(value):
    """A form that compares with ==, types and bits included."""
    if isinstance(value, torch.Tensor):
        dense = value.detach().to_dense().resolve_conj()
        data = torch.empty(dense.shape, dtype=dense.dtype).copy_(dense).reshape(-1)
        return value.dtype, value.layout, value.shape, data.view(torch.uint8).numpy().tobytes()
    if isinstance(value, dict):
        return type(value), {key: plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value), list(map(plain, value))
    return type(value), value


def network(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.BatchNorm1d(7))
    return model, torch.optim.AdamW(model.parameters())


def train(model, optimizer):
    optimizer.zero_grad()
    model(torch.arange(20.0).reshape(4, 5).sin()).pow(3).sum().backward()
    optimizer.step()
    return plain(model.state_dict())


def everything():
    model, optimizer = network(0)
    train(model, optimizer)
    large = torch.randn(3, 401, 307)
    return {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "views": [large, large.permute(2, 0, 1), large[1, 5:, ::3], large[0, 0].expand(2, 307)],
        "dtypes": {
            str(dtype)[6:]: torch.arange(6).reshape(2, 3).to(dtype)
            for dtype in (torch.bfloat16, torch.bool, torch.complex128, torch.float8_e5m2)
        },
        "odd": (torch.tensor(1.5), torch.empty(0, 3), torch.randn(3, dtype=torch.cfloat).conj()),
        "sparse": torch.eye(3).to_sparse(),
        "values": {"epoch": 3, "best": float("inf"), "name": "é", 7: (1, [None, b"x"])},
    }


def imported(source, store, **options):
    chunkpoint.import_checkpoint(source, store, "run", 1, **options)
    with chunkpoint.open(store, "run", allow_pickle=options.get("allow_pickle", False)) as run:
        return run.load()


def rezip(path, compression, change=lambda name, data: data):
    with zipfile.ZipFile(path) as old:
        members = {name: change(name, old.read(name)) for name in old.namelist()}
    with zipfile.ZipFile(path, "w", compression, compresslevel=1) as new:
        for name, data in members.items():
            new.writestr(name, data)


def save_shards(folder, tensors, encoding="utf-8"):
    folder.mkdir(parents=True)
    names = {name: f"pytorch_model-{i + 1:05}-of-00002.bin" for i, name in enumerate(tensors)}
    for name, file in names.items():
        torch.save({name: tensors[name]}, folder / file)
    index = json.dumps({"weight_map": names, "metadata": {}}, indent=2)
    (folder / INDEX).write_bytes(index.replace("\n", "\r\n").encode(encoding))
    return folder


TWO = {"a.weight": torch.arange(6.0).reshape(2, 3), "b.weight": torch.ones(4, dtype=torch.int8)}


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("a b é.PT", "zip"),
        ("net.pth", "zip"),
        ("old.pth.tar", "legacy"),
        ("again.ckpt", "deflated"),
    ],
)
def test_a_file_gives_what_torch_load_would(tmp_path, store, name, form):
    state, path = everything(), tmp_path / name
    if form == "legacy":
        del state["dtypes"]["float8_e5m2"]  # which that format cannot hold
    torch.save(state, path, _use_new_zipfile_serialization=form != "legacy")
    if form == "deflated":
        rezip(path, zipfile.ZIP_DEFLATED)
    options = {"allow_pickle": form == "legacy"}
    if form == "legacy":
        with pytest.raises(InvalidError, match=r"not in the zip format.*allow_pickle=True"):
            chunkpoint.load(path)
    assert plain(chunkpoint.load(path, **options)) == plain(state)
    assert plain(imported(path, store, **options)) == plain(state)


def test_a_big_endian_file_keeps_its_swapped_pages(tmp_path):
    def swapped(name, data):
        if "/data/" in name:
            return np.frombuffer(data, "f4").byteswap().tobytes()
        return b"big" if name.endswith("/byteorder") else data

    state = {"a": torch.randn(200_000), "b": torch.randn(200_000)}
    torch.save(state, tmp_path / "m.pt")
    rezip(tmp_path / "m.pt", zipfile.ZIP_STORED, swapped)
    assert plain(chunkpoint.load(tmp_path / "m.pt")) == plain(state)


def test_a_file_need_not_hold_a_dict_or_have_an_ending(tmp_path, store):
    torch.save(torch.arange(4), tmp_path / "ids.pt")
    (tmp_path / "blob").symlink_to("ids.pt")
    assert chunkpoint.load(tmp_path / "blob").tolist() == [0, 1, 2, 3]
    assert imported(tmp_path / "ids.pt", store)["value"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("write", [torch.save, lambda s, path: dcp.save(s, checkpoint_id=path)])
@pytest.mark.parametrize("through_store", [False, True])
def test_training_goes_on_exactly(tmp_path, store, write, through_store):
    model, optimizer = network(0)
    train(model, optimizer)
    path = tmp_path / "last.ckpt"
    write({"model": model.state_dict(), "optim": optimizer.state_dict(), "step": 9}, path)
    state = dict(zip(("model", "optim"), network(1), strict=True), step=0)
    if through_store:
        chunkpoint.import_checkpoint(path, store, "run", 9)
        with chunkpoint.open(store, "run") as run:
            assert run.resume(state).step == 9
    else:
        assert chunkpoint.load(path, into=state) == ([], [])
    assert state["step"] == 9
    assert train(state["model"], state["optim"]) == train(model, optimizer)


def test_names_are_chosen_renamed_checked_and_cast(tmp_path):
    saved = {"net.weight": torch.randn(2, 3), "net.extra": torch.ones(1)}
    torch.save({"state_dict": saved, "epoch": 2}, tmp_path / "m.ckpt")
    layer = torch.nn.Linear(3, 2, dtype=torch.bfloat16)
    options = {"into": layer, "only": "state_dict.", "rename": {"state_dict.net.": ""}}
    with pytest.raises(chunkpoint.MismatchError, match=r"m\.ckpt does not fit: it lacks bias"):
        chunkpoint.load(tmp_path / "m.ckpt", **options)
    assert chunkpoint.load(tmp_path / "m.ckpt", strict=False, **options) == (["bias"], ["extra"])
    assert torch.equal(layer.weight, saved["net.weight"].bfloat16())
    assert chunkpoint.load(tmp_path / "m.ckpt", only="epoch") == {"epoch": 2}


def test_every_flat_range_is_cut_into_its_boxes():
    whole = np.arange(24).reshape(2, 3, 1, 4)
    for first in range(24):
        for count in range(25 - first):
            boxes = _mapped.flat_boxes(whole.shape, first, count)
            parts = [
                whole[tuple(slice(a, a + n) for a, n in zip(*box, strict=True))] for box in boxes
            ]
            assert [n for part in parts for n in part.flat] == list(range(first, first + count))


class Touches:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def as_metadata(value, path):
    dcp.save({"w": torch.ones(1)}, checkpoint_id=path)
    (path / ".metadata").write_bytes(pickle.dumps(value))


@pytest.mark.parametrize(
    "write",
    [
        torch.save,
        lambda value, path: torch.save(value, path, pickle_protocol=5),
        lambda value, path: torch.save(value, path, _use_new_zipfile_serialization=False),
        lambda value, path: path.write_bytes(pickle.dumps(value)),
        lambda value, path: dcp.save(value, checkpoint_id=path),
        as_metadata,
    ],
)
def test_a_pickle_that_wants_to_run_code_is_refused(tmp_path, store, write):
    path = tmp_path / "model.bin"
    write(OrderedDict(hook=Touches(tmp_path / "ran")), path)
    words = r"model\.bin.* wants to run posix\.mkdir: .*allow_pickle=True.*--allow-pickle"
    with pytest.raises(InvalidError, match=words):
        chunkpoint.load(path)
    with pytest.raises(InvalidError, match=words):
        imported(path, store)
    assert not (tmp_path / "ran").exists() and not store.exists()


@pytest.mark.parametrize("write", [torch.save, lambda s, path: dcp.save(s, checkpoint_id=path)])
def test_opting_in_gives_the_objects(tmp_path, store, write):
    state = {"w": torch.ones(2), "args": argparse.Namespace(lr=1), "odd": NotImplementedError}
    write(state, tmp_path / "m.pt")
    assert plain(chunkpoint.load(tmp_path / "m.pt", allow_pickle=True)) == plain(state)
    assert plain(imported(tmp_path / "m.pt", store, allow_pickle=True)) == plain(state)
    with chunkpoint.open(store, "run") as run:
        assert run.load(only=["w", "args"])["args"].lr == 1
        with pytest.raises(InvalidError, match='"odd" was pickled'):
            run.load()


def test_a_class_can_be_allowed_by_name(tmp_path):
    torch.save({"args": argparse.Namespace(lr=1)}, tmp_path / "m.pt")
    with pytest.raises(InvalidError, match=r"argparse\.Namespace"):
        chunkpoint.load(tmp_path / "m.pt")
    with torch.serialization.safe_globals([argparse.Namespace]):
        assert chunkpoint.load(tmp_path / "m.pt")["args"].lr == 1


def test_a_whole_module_gives_its_weights(tmp_path):
    model, other = network(0)[0], network(1)[0]
    torch.save(model, tmp_path / "m.pt")
    with pytest.warns(CheckpointWarning, match="whole Sequential"):
        chunkpoint.load(tmp_path / "m.pt", into=other, allow_pickle=True)
    assert plain(other.state_dict()) == plain(model.state_dict())


def test_a_dcp_folder_gives_its_nested_state(tmp_path, store):
    state = everything()
    del state["sparse"], state["odd"], state["values"][7]
    state["model"] = dict(state["model"])
    state["pair"] = (torch.ones(2), [1.5])
    dcp.save(state, checkpoint_id=tmp_path / "d")
    assert plain(chunkpoint.load(tmp_path / "d")) == plain(state)
    assert plain(imported(tmp_path / "d", store)) == plain(state)


def test_a_dcp_folder_from_an_early_python_3_11_loads(tmp_path, monkeypatch):
    def by_name(member, _):
        return getattr, (type(member), member.name)

    monkeypatch.setattr(dcp.metadata._MEM_FORMAT_ENCODING, "__reduce_ex__", by_name)
    dcp.save(dict(TWO), checkpoint_id=tmp_path)
    assert b"getattr" in (tmp_path / ".metadata").read_bytes()
    assert plain(chunkpoint.load(tmp_path)) == plain(TWO)


def test_a_dcp_value_that_is_not_wanted_is_not_unpickled(tmp_path):
    dcp.save({"m": {"w": torch.ones(2)}, "x": Touches(tmp_path / "ran")}, checkpoint_id=tmp_path)
    state = {"m": {"w": torch.zeros(2)}}
    chunkpoint.load(tmp_path, into=state)
    assert state["m"]["w"].tolist() == [1, 1]


def cut_short(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize(
    ("name", "harm", "words"),
    [
        ("dcp/.metadata", os.unlink, r"no \.metadata: its save did not finish"),
        ("dcp/.metadata", cut_short, r"\.metadata cannot be read"),
        ("dcp/__0_0.distcp", cut_short, r"__0_0\.distcp is truncated"),
        ("dcp/__0_0.distcp", lambda p: p.rename(p.with_stem("x")), r"distcp, which is missing"),
        ("bin/pytorch_model-00002-of-00002.bin", os.unlink, r"00002\.bin', which is missing"),
        ("bin/pytorch_model-00002-of-00002.bin", cut_short, r"00002\.bin is truncated"),
        ("bin/pytorch_model-00002-of-00002.bin", lambda p: torch.save(TWO, p), 'hold "a.weight"'),
        ("bin/pytorch_model-00002-of-00002.bin", lambda p: p.write_text("<html>"), "HTML"),
        (f"bin/{INDEX}", cut_short, "malformed JSON"),
    ],
)
def test_damage_is_named(tmp_path, store, name, harm, words):
    dcp.save(dict(TWO), checkpoint_id=tmp_path / "dcp")
    save_shards(tmp_path / "bin", TWO)
    harm(tmp_path / name)
    with pytest.raises(chunkpoint.Error, match=words):
        chunkpoint.load((tmp_path / name).parent)
    with pytest.raises(chunkpoint.Error, match=words):
        imported((tmp_path / name).parent, store)
    assert not store.exists()


def test_a_file_that_changes_meanwhile_fails_the_load(tmp_path):
    def rename(name):
        os.truncate(tmp_path / "m.pt", 10)
        return name

    torch.save({"w": torch.ones(100_000)}, tmp_path / "m.pt")
    with pytest.raises(ConflictError, match=r"m\.pt changed while it was being read"):
        chunkpoint.load(tmp_path / "m.pt", rename=rename)


def test_shards_with_an_index_as_an_editor_saves_it(tmp_path, store):
    folder = save_shards(tmp_path / "my model", TWO, "utf-8-sig")
    (folder / INDEX).rename(folder / INDEX.upper())
    assert plain(chunkpoint.load(folder)) == plain(TWO)
    assert plain(chunkpoint.load(folder / INDEX.upper())) == plain(TWO)
    assert plain(imported(folder, store)) == plain(TWO)


def test_the_parts_of_a_pipeline_go_back_to_their_folders(tmp_path, store, command):
    parts = {"unet": "diffusion_pytorch_model", "text_encoder": "pytorch_model"}
    for size, (part, stem) in enumerate(parts.items(), 1):
        (tmp_path / "in" / part).mkdir(parents=True)
        torch.save({"w": torch.ones(size)}, tmp_path / "in" / part / f"{stem}.bin")
    expected = plain({"unet/w": torch.ones(1), "text_encoder/w": torch.ones(2)})
    assert plain(chunkpoint.load(tmp_path / "in")) == expected
    assert plain(imported(tmp_path / "in", store)) == expected
    command("export", store, "run", tmp_path / "out")
    assert len(load_file(tmp_path / "out/unet/diffusion_pytorch_model.safetensors")["w"]) == 1
    assert len(load_file(tmp_path / "out/text_encoder/model.safetensors")["w"]) == 2


def test_of_a_folders_own_files_only_a_single_model_is_read(tmp_path, store, command):
    folder = tmp_path / "in"
    folder.mkdir()
    torch.save(TWO, folder / "net.pth")
    torch.save(Touches(tmp_path / "ran"), folder / "optimizer.pt")
    assert plain(chunkpoint.load(folder)) == plain(imported(folder, store)) == plain(TWO)
    command("export", store, "run", tmp_path / "out")
    assert (tmp_path / "out/optimizer.pt").read_bytes() == (folder / "optimizer.pt").read_bytes()

    torch.save(TWO, folder / "ema.pth")
    with pytest.raises(chunkpoint.Error, match=r"name one, as in .*in/ema\.pth"):
        chunkpoint.load(folder)
    assert imported(folder, tmp_path / "files") == {
        f.name: f.read_bytes() for f in folder.iterdir()
    }


def test_the_same_weights_in_another_format_take_no_more_space(tmp_path, store):
    weights = {"w": torch.randn(600, 1000)}
    save_file(weights, tmp_path / "m.safetensors")
    torch.save({"w": weights["w"].t().contiguous().t()}, tmp_path / "m.pt")
    chunkpoint.import_checkpoint(tmp_path / "m.safetensors", store, "run", 1)
    options = {"metadata": {"from": "pt"}, "tags": "old", "metrics": {"loss": 2}}
    made = chunkpoint.import_checkpoint(tmp_path / "m.pt", store, "run", 2, **options)
    assert (made.metrics, made.tags, made.metadata) == ({"loss": 2}, ["old"], {"from": "pt"})
    assert made.new_bytes < 2000


def test_only_the_shards_that_are_selected_are_fetched(hub, hub_cache, tmp_path):
    state = {"a.weight": torch.ones(300_000), "b.weight": torch.zeros(300_000)}
    hub.publish("org/m", save_shards(tmp_path / "repo", state))
    with pytest.raises(chunkpoint.NotFoundError, match=r"'c\.'; it has .*a\.weight"):
        chunkpoint.load("hf://org/m", only="c.")
    assert plain(chunkpoint.load("hf://org/m", only="b.")) == plain({"b.weight": state["b.weight"]})
    cached = [path.name for path in hub_cache.glob("*/snapshots/*/*.bin")]
    assert cached == ["pytorch_model-00002-of-00002.bin"]


def test_files_on_the_hub_and_in_its_cache(hub, hub_cache, tmp_path, store, monkeypatch):
    folder = save_shards(tmp_path / "repo", TWO)
    (folder / "tf_model.h5").write_bytes(b"the same weights again")
    dcp.save(dict(TWO), checkpoint_id=folder / "d")
    hub.publish("org/m", folder)
    monkeypatch.chdir(tmp_path)
    assert plain(chunkpoint.load("hf://org/m")) == plain(chunkpoint.load("org/m/d")) == plain(TWO)
    assert list(chunkpoint.load("org/m/pytorch_model-00001-of-00002.bin")) == ["a.weight"]
    with pytest.warns(CheckpointWarning, match=r"left out hf://org/m/tf_model\.h5"):
        assert list(imported("hf://org/m", store)) == ["d/a.weight", "d/b.weight", *TWO]

    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    [snapshot] = hub_cache.glob("*/snapshots/*")
    assert (snapshot / INDEX).is_symlink()
    assert plain(chunkpoint.load(snapshot)) == plain(chunkpoint.load("org/m")) == plain(TWO)


def test_the_hubs_cache_folder_can_be_chosen(hub, hub_cache, tmp_path, monkeypatch):
    (tmp_path / "repo").mkdir()
    torch.save(TWO, tmp_path / "repo/net.pth")
    hub.publish("org/m", tmp_path / "repo")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "chosen"))
    assert plain(chunkpoint.load("org/m/net.pth")) == plain(TWO)
    [cached] = (tmp_path / "chosen").glob("models--org--m/snapshots/*/net.pth")
    assert plain(torch.load(cached)) == plain(TWO) and not hub_cache.exists()


def test_objects_in_s3_leave_no_copies_behind(s3_server, s3_store, tmp_path, store, monkeypatch):
    state = {"w": torch.randn(2_200_000), "step": 1}
    dcp.save(dict(state), checkpoint_id=tmp_path / "up/checkpoint-2")
    (tmp_path / "up/checkpoint-1").mkdir()
    torch.save(state, tmp_path / "up/checkpoint-1/last.pt")
    client, prefix = s3_server.client(), s3_store.rpartition("/")[2]
    for file in (tmp_path / "up").glob("*/*"):
        key = f"{prefix}/{file.relative_to(tmp_path / 'up')}"
        client.put_object(Bucket=s3_server.bucket, Key=key, Body=file.read_bytes())
    (tmp_path / "copies").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "copies"))

    assert plain(chunkpoint.load(f"{s3_store}/checkpoint-1/last.pt")) == plain(state)
    assert plain(chunkpoint.load(f"{s3_store}/checkpoint-2")) == plain(state)
    assert [each.action for each in chunkpoint.import_run(s3_store, store, "r")] == ["imported"] * 2
    with chunkpoint.open(store, "r") as run:
        assert plain(run.load(1)) == plain(run.load(2)) == plain(state)
    assert not list((tmp_path / "copies").iterdir())


def test_a_second_import_compares_the_tensors_of_pytorch_files(store, tmp_path):
    def actions(**options):
        return [
            each.action for each in chunkpoint.import_run(tmp_path / "out", store, "r", **options)
        ]

    (folder := tmp_path / "out/checkpoint-1").mkdir(parents=True)
    state = {"w": torch.zeros(1 << 19), "epoch": 1}
    torch.save(state, folder / "pytorch_model.bin")
    assert actions() + actions() == ["imported", "present"]
    with pytest.warns(chunkpoint.CheckpointWarning, match="as they are"):
        assert actions(raw=True) == ["skipped"]
    for change in ({"epoch": 2}, {"w": torch.zeros(1 << 19).index_fill(0, torch.tensor(9), 1)}):
        torch.save(state | change, folder / "pytorch_model.bin")
        with pytest.warns(chunkpoint.CheckpointWarning, match="holds other files"):
            assert actions() == ["skipped"]
