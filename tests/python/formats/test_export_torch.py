"""Exports to PyTorch's own formats, read back with PyTorch alone."""

import collections
import json
import os
import random
import signal
import weakref
import zipfile
from pathlib import Path

import chunkpoint
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from chunkpoint._formats import _torch_state, _torch_write
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:Validating sparse")


def job(steps):
    layers = [torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 1)]
    model = torch.nn.Sequential(*layers)
    groups = [{"params": model[2].parameters(), "lr": 0.1}, {"params": model[:2].parameters()}]
    optimizer = torch.optim.AdamW(groups)
    state = {"model": model, "optim": optimizer}
    state["sched"] = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])
    advance(state, steps)
    return state


def advance(state, steps):
    for _ in range(steps):
        state["optim"].zero_grad()
        state["model"](torch.arange(12.0).view(3, 4)).square().mean().backward()
        state["optim"].step()
        state["sched"].step()
    return state["model"].state_dict()


def assert_same(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)


def test_training_goes_on_from_a_pt_file_that_the_command_wrote(run, store, command, tmp_path):
    state, path = job(2), tmp_path / "new folder" / "Last.PT"
    run.save(1, state).wait()
    report = json.loads(command("export", store, "run", path, "--json"))
    assert report["files"] == [{"path": str(path), "bytes": path.stat().st_size}]
    assert zipfile.ZipFile(path).testzip() is None

    saved, fresh = torch.load(path, weights_only=True, mmap=True), job(0)
    for name, part in fresh.items():
        part.load_state_dict(saved[name])
    assert_same(advance(fresh, 3), advance(state, 3))


def test_training_goes_on_from_a_dcp_folder(run, tmp_path):
    state, fresh = job(2), job(0)
    run.save(1, {**state, "pair": (torch.ones(2), 3)})
    run.export(1, tmp_path / "dcp", format="dcp")

    weights, moments = get_state_dict(fresh["model"], fresh["optim"])
    loaded = {"model": weights, "optim": moments, "sched": fresh["sched"].state_dict(), "pair": ()}
    dcp.load(loaded, checkpoint_id=tmp_path / "dcp")
    assert_same(loaded["pair"], (torch.ones(2), 3))
    set_state_dict(
        fresh["model"], fresh["optim"], model_state_dict=weights, optim_state_dict=loaded["optim"]
    )
    fresh["sched"].load_state_dict(loaded["sched"])
    assert_same(advance(fresh, 3), advance(state, 3))


def test_an_imported_pt_file_comes_back_as_the_same_state(run, store, tmp_path):
    state = {name: part.state_dict() for name, part in job(2).items() if name != "sched"}
    torch.save(state, tmp_path / "old.pt")
    chunkpoint.import_checkpoint(tmp_path / "old.pt", store, "old", 500)
    run.export("old@500", tmp_path / "new.pt")
    run.export("old@500", tmp_path / "dcp", format="dcp")
    saved, weights = torch.load(tmp_path / "new.pt"), job(0)["model"].state_dict()
    assert saved["optim"].pop("param_groups") == state["optim"].pop("param_groups")
    assert_same(saved, state)
    dcp.load({"model": weights}, checkpoint_id=tmp_path / "dcp")
    assert_same(weights, state["model"])


def test_tied_weights_are_written_once(run, tmp_path):
    model = torch.nn.Sequential(torch.nn.Embedding(4, 4), torch.nn.Linear(4, 4))
    model[1].weight = model[0].weight
    run.save(1, model)
    run.export(1, tmp_path / "model.pt")
    saved = torch.load(tmp_path / "model.pt")
    assert_same(saved, model.state_dict())
    assert saved["0.weight"].data_ptr() == saved["1.weight"].data_ptr()


def test_values_become_what_the_safe_loader_takes(run, tmp_path):
    generator = torch.Generator().manual_seed(3)
    state = {
        "args": {"out": Path("a/b"), "rate": np.float32(0.5), "big": 1 << 70},
        "recent": collections.deque([1, 2], 2),
        "counts": collections.defaultdict(int, {3: b"x", 4: b""}),
        "sets": [{1}, frozenset([2])],
        "array": np.arange(3),
        "empty": [torch.zeros(0), torch.zeros(0, 2)],
        "generator": generator,
        "python": random.Random(1),
        "rng": chunkpoint.RNG,
        "cursor": chunkpoint.PerRank(7),
    }
    run.save(1, state)
    run.export(1, tmp_path / "state.pt")
    saved = torch.load(tmp_path / "state.pt", weights_only=True)
    assert saved["args"] == {"out": "a/b", "rate": 0.5, "big": 1 << 70}
    assert (saved["recent"], saved["cursor"], saved["counts"]) == ([1, 2], [7], {3: b"x", 4: b""})
    assert saved["python"] == random.Random(1).getstate()
    assert_same(saved["empty"], state["empty"])
    assert_same([saved["array"], saved["generator"]], [torch.arange(3), generator.get_state()])


class Loud:
    def __reduce__(self):
        return print, ("unpickled",)


def test_a_pickled_object_is_carried_over_without_being_run(store, tmp_path, capsys):
    with chunkpoint.open(store, allow_pickle=True) as run:
        run.save(1, {"w": torch.ones(1), "objects": [KeyError("k"), Loud()]})
    with chunkpoint.open(store) as run:
        with pytest.warns(chunkpoint.CheckpointWarning, match="weights_only=False .* objects.0"):
            run.export(1, tmp_path / "all.pt")
        run.export(1, tmp_path / "dcp", format="dcp")
        run.export(1, tmp_path / "w.pt", only="w")
    assert "unpickled" not in capsys.readouterr().out
    assert list(torch.load(tmp_path / "w.pt", weights_only=True)) == ["w"]
    from_dcp = {"objects": None}
    dcp.load(from_dcp, checkpoint_id=tmp_path / "dcp", no_dist=True)
    for saved in (torch.load(tmp_path / "all.pt", weights_only=False), from_dcp):
        assert repr(saved["objects"][0]) == "KeyError('k')"
    assert capsys.readouterr().out == "unpickled\n" * 2


def test_a_part_is_selected_stripped_and_cast(run, tmp_path):
    state = job(1)
    run.save(1, state)
    run.export(1, tmp_path / "all.pth", dtype="bf16")
    moments = torch.load(tmp_path / "all.pth")["optim"]["state"][0]
    assert (moments["exp_avg"].dtype, moments["step"].dtype) == (torch.bfloat16, torch.float32)
    for part, prefix in ((state["model"], "model."), (state["model"][1], "model.1.")):
        path = tmp_path / f"{prefix}bin"
        run.export(1, path, only=prefix, strip=prefix, dtype=torch.float64)
        assert_same(torch.load(path), part.double().state_dict())
    with pytest.raises(chunkpoint.NotFoundError, match="starts with 'net"):
        run.export(1, tmp_path / "none.pt", only=["model.", "net."])
    with pytest.warns(chunkpoint.CheckpointWarning, match="nothing was stripped"):
        run.export(1, tmp_path / "same.pt", strip="net.")


@pytest.mark.parametrize("strip", ["model.", "model"])
def test_a_prefix_is_stripped_with_its_dot_in_every_format(run, tmp_path, strip):
    run.save(1, {"model.flat": torch.ones(1), "model": {"nested": torch.ones(1)}})
    for name, read in (("a.pt", torch.load), ("a.safetensors", load_file)):
        run.export(1, tmp_path / name, strip=strip)
        assert set(read(tmp_path / name)) == {"flat", "nested"}


def test_what_a_format_cannot_hold_is_named(run, store, tmp_path):
    (folder := tmp_path / "old").mkdir()
    torch.save({"w": torch.ones(1), "links": torch.eye(2).to_sparse()}, folder / "net.pt")
    (folder / "config.json").write_text("{}")
    chunkpoint.import_checkpoint(folder, store, "run", 1)
    with pytest.warns(chunkpoint.CheckpointWarning, match="left out the files config.json"):
        run.export(1, tmp_path / "new.pt")
    with pytest.raises(chunkpoint.InvalidError, match='"links" is sparse'):
        run.export(1, tmp_path / "dcp", format="dcp")


def test_a_delta_takes_the_rest_from_a_chain_of_bases(run, tmp_path):
    model = job(1)["model"]
    run.save(0, {"net": model})
    for step, layer in ((1, model[0]), (2, model[2])):
        model.requires_grad_(False)
        torch.nn.init.normal_(layer.requires_grad_().weight)
        run.save(step, {"model": chunkpoint.Trainable(model)}, base=f"run@{step - 1}")
    for name, read in (("a.pt", torch.load), ("a.safetensors", load_file)):
        run.export(2, tmp_path / name, strip="model.")
        assert set(read(tmp_path / name)) - set(dict(model.named_buffers())) == {
            "2.weight",
            "2.bias",
        }
        run.export(2, tmp_path / name, strip="model.", with_base=True, overwrite=True)
        assert_same(read(tmp_path / name), model.state_dict())
        run.export(
            2, tmp_path / name, only="model.1.", strip="model.1.", with_base=True, overwrite=True
        )
        assert_same(read(tmp_path / name), model[1].state_dict())


@pytest.mark.parametrize("format", ["pt", "dcp"])
def test_tensors_are_let_go_as_they_are_written(format, run, tmp_path, monkeypatch):
    read, storages, held = _torch_state.State.read, [], []

    def watched(self, keys):
        for tensor in read(self, keys):
            storages.append(weakref.ref(tensor.untyped_storage()))
            held.append(sum(each().nbytes() for each in storages if each() is not None))
            yield tensor

    monkeypatch.setattr(_torch_state.State, "read", watched)
    monkeypatch.setattr(_torch_state, "WAVE_BYTES", 1)
    run.save(1, {f"w{i}": torch.rand(100) for i in range(8)})
    run.export(1, tmp_path / "out", format=format)
    assert len(held) == 8 and 400 <= max(held) <= 800


@pytest.mark.parametrize("format", ["pt", "dcp"])
def test_the_destination_changes_only_when_the_export_is_whole(format, run, store, tmp_path):
    def files():
        return {path: path.read_bytes() for path in place.rglob("*") if path.is_file()}

    place = tmp_path / "place"
    for step in (1, 2):
        run.save(step, {"w": torch.rand(1 << 16)})
        run.export(step, place / "out", format=format, overwrite=True)
    before = files()
    with pytest.raises(chunkpoint.ExistsError, match="exists already"):
        run.export(1, place / "out", format=format)
    with pytest.raises(chunkpoint.ExistsError, match=r"not a DCP folder|is a folder"):
        run.export(1, place, format=format, overwrite=True)

    for pack in store.glob("saves/*/pack-*"):
        if (size := pack.stat().st_size) > 1 << 16:
            with pack.open("r+b") as file:
                file.seek(size // 2)
                file.write(bytes(64))
    with pytest.raises(chunkpoint.CorruptError, match='"w"'):
        run.export(1, place / "out", format=format, overwrite=True)
    assert files() == before and [path.name for path in place.iterdir()] == ["out"]


@pytest.mark.parametrize("format", ["pt", "dcp"])
def test_an_export_clears_a_killed_one_and_spares_a_running_one(
    format, run, python, tmp_path, monkeypatch
):
    def drafts():
        return set(place.glob(".chunkpoint-export-*"))

    (place := tmp_path / "place").mkdir()
    run.save(1, {"w": torch.ones(2)})
    killed = """
        import os, signal, sys
        from chunkpoint._engine._library import create, lib
        draft = create(lib.ckpt_draft_open, os.fsencode(sys.argv[1]))
        os.makedirs(lib.ckpt_draft_path(draft) + b"/half/written")
        os.kill(os.getpid(), signal.SIGKILL)
    """
    python(killed, place / "out", status=-signal.SIGKILL)
    (dead,) = drafts()
    write = _torch_write.WRITERS[format]

    def write_beside_another_export(path, *rest):
        write(path, *rest)
        assert drafts() == {path.parent} != {dead}
        run.export(1, place / "other")

    monkeypatch.setitem(_torch_write.WRITERS, format, write_beside_another_export)
    run.export(1, place / "out", format=format)
    assert sorted(os.listdir(place)) == ["other", "out"]


@pytest.mark.parametrize("format", [None, "pt", "dcp"])
def test_the_ending_of_another_format_is_refused(format, run, tmp_path):
    run.save(1, {"w": torch.ones(2)})
    with pytest.raises(chunkpoint.InvalidError, match=r"not the format \.npz"):
        run.export(1, tmp_path / "new/w.npz", format=format)
    assert not (tmp_path / "new").exists()


def test_the_ending_asks_for_a_pt_file_even_of_plain_values(run, tmp_path):
    run.save(1, {"epoch": 3})
    run.export(1, tmp_path / "best.pth.tar")
    assert torch.load(tmp_path / "best.pth.tar") == {"epoch": 3}


def test_a_base_is_known_by_its_weights_whatever_their_case(run, tmp_path):
    model, base = torch.nn.Linear(2, 2), tmp_path / "base"
    base.mkdir()
    save_file(model.state_dict(), base / "MODEL.SAFETENSORS")
    model.weight.requires_grad_(False)
    run.save(1, chunkpoint.Trainable(model), base=base)
    (base / "README.md").write_text("new")
    for name, read in (("a.pt", torch.load), ("a.safetensors", load_file)):
        run.export(1, tmp_path / name, with_base=True)
        assert_same(read(tmp_path / name), model.state_dict())
