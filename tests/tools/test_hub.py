"""Models and stores at hf:// addresses, and the cache that is shared with huggingface_hub."""

import fcntl
import filecmp
import hashlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from model_files import INDEX, files_of, sharded_model, tensors_in, values, write_folder
from safetensors.numpy import save

REAL = "sentence-transformers/all-MiniLM-L6-v2"
WEIGHTS = save({"w": values(1)})


def reference(script, *arguments):
    """Runs huggingface_hub in a process of its own, since it reads its settings on import."""
    prelude = "import sys; from huggingface_hub import *; "
    argv = [sys.executable, "-c", prelude + script, *arguments]
    return subprocess.run(argv, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


@pytest.fixture
def model(hub, tmp_path):
    extras = {"a b+%/é #?.txt": "text", "empty": ""}
    folder = write_folder(tmp_path / "model", {**sharded_model(), **extras})
    hub.publish("org/model", folder)
    return folder


@pytest.fixture
def through(cli, store, tmp_path_factory):
    """Imports a source and gives the files that an export then writes."""

    def through(source, *flags):
        out = tmp_path_factory.mktemp("out")
        through.warnings = cli("import", source, store, "m@0", "--overwrite", *flags).stderr
        cli("export", store, "m", out)
        return files_of(out)

    return through


def test_a_repository_comes_back_and_is_downloaded_once(hub, model, through):
    assert through("hf://org/model") == files_of(model)
    hub.requests.clear()
    assert through("hf://models/org/model/") == files_of(model)
    assert len(hub.requests) == len(hub.seen("/revision/main")) == 1


def test_a_file_an_index_or_a_folder_may_be_named(cli, store, hub, model, through):
    everything = files_of(model)
    shard = "model-00001-of-00002.safetensors"
    assert through(f"hf://org/model/{shard}") == {"model.safetensors": everything[shard]}
    assert through(f"hf://org/model/{INDEX}") == {
        name: data for name, data in everything.items() if name.startswith("model")
    }
    assert through("hf://org/model/a b+%") == {"é #?.txt": b"text"}
    cli("attach", store, "m", "hf://org/model/config.json")
    cli("attach", store, "m", "hf://org/model@main")
    assert cli.json("ls", store)[0]["attachments"] == ["config.json", "model"]


def test_revisions_and_kinds_of_repository(hub, through):
    first = hub.publish("org/r", {"v.txt": b"first"})
    for ref in ("main", "v1.0", "refs/pr/7", "work/new"):
        hub.publish("org/r", {"v.txt": ref.encode()}, ref)
    hub.publish("datasets/org/r", {"v.txt": b"data"})
    expected = {
        "org/r": "main",
        f"org/r@{first}": "first",
        "org/r@v1.0": "v1.0",
        "org/r@refs/pr/7": "refs/pr/7",
        "org/r@work%2Fnew": "work/new",
        "datasets/org/r": "data",
    }
    for address, text in expected.items():
        assert through(f"hf://{address}/v.txt") == {"v.txt": text.encode()}


def test_a_push_during_an_import_changes_nothing(hub, model, through):
    def push(request, usual):
        hub.publish("org/model", dict.fromkeys(files_of(model), b"newer"))
        return usual

    hub.on("/revision/", push)
    assert through("hf://org/model") == files_of(model)


def test_copies_of_the_weights_are_left_out_unless_raw(hub, through):
    kept = {
        "model.safetensors": WEIGHTS,
        "config.json": b"{}",
        "training_args.bin": b"arguments",
        "optimizer.pt": b"moments",
        "2_Dense/pytorch_model.bin": b"the only form",
    }
    copies = ["pytorch_model.bin", "pytorch_model.bin.index.json", "model.ckpt", "tf_model.h5"]
    copies += ["flax_model.msgpack", "onnx/model.onnx", "onnx/config.json", "original/a.pth"]
    files = {**kept, **{name: name.encode() for name in copies}}
    files["model.fp16.safetensors"] = save({"w": values(1).astype("float16")})
    files["consolidated.safetensors"] = save({"w": values(2)})
    hub.publish("org/many", files)
    assert through("hf://org/many") == kept
    assert "and 9 more" in through.warnings and "raw" in through.warnings
    assert not hub.seen("onnx|fp16|tf_model")
    assert through("hf://org/many", "--raw") == files

    pickles = {"pytorch_model.bin": b"weights", "tf_model.h5": b"too"}
    hub.publish("org/old", pickles)
    assert through("hf://org/old") == pickles


def test_a_long_listing_is_paged_and_only_as_far_as_needed(hub, through):
    hub.page_size = 4
    files = {f"{folder}/{n}.txt": b"%d" % n for folder in "abc" for n in range(6)}
    hub.publish("org/big", files)
    assert through("hf://org/big/c") == {f"{n}.txt": b"%d" % n for n in range(6)}
    assert len(hub.seen("/tree/")) == 3
    assert through("hf://org/big/b/5.txt") == {"5.txt": b"5"}
    assert through("hf://org/big") == files


@pytest.fixture
def uploaded(cli, hub, store, add, make_safetensors):
    """A store in a folder of a repository."""
    add("sft@1", "--tag", "first", loss=2.0)
    cli("import", make_safetensors({"big": values(0, 1 << 20)}, seed=2), store, "sft@2")
    objects = {name: data for name, data in files_of(store).items() if "catalog" not in name}
    hub.publish("datasets/org/runs", {f"a store/{name}": data for name, data in objects.items()})
    return "hf://datasets/org/runs/a store"


def test_a_store_is_read_in_place(cli, store, uploaded, tmp_path):
    assert cli.json("ls", uploaded) == cli.json("ls", store)
    assert cli.json("show", uploaded, "sft@first") == cli.json("show", store, "sft@first")
    assert cli.json("sql", uploaded, "select value from metrics") == [{"value": 2.0}]
    cli("verify", uploaded)
    cli("export", uploaded, "sft", tmp_path / "out.safetensors")
    assert tensors_in(tmp_path / "out.safetensors") == tensors_in(tmp_path / "model-2.safetensors")
    cli("sync", uploaded, tmp_path / "copy")
    cli("verify", tmp_path / "copy")
    ids = [[row["id"] for row in cli.json("ls", each)] for each in (store, tmp_path / "copy")]
    assert ids[0] == ids[1]
    assert "no Chunkpoint store" in cli.fails("ls", "hf://datasets/org/runs/other")


def test_an_uncached_pack_is_not_taken_for_damage(cli, uploaded, monkeypatch):
    listed = cli.json("ls", uploaded)
    cli("verify", uploaded)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert cli.json("ls", uploaded) == listed
    line = cli.fails("verify", uploaded)
    assert "HF_HUB_OFFLINE" in line and "damage" not in line


def test_writing_is_refused(cli, hub, store, uploaded, model):
    for command in [
        ("import", "hf://org/model", uploaded, "new@0"),
        ("export", store, "sft", "hf://org/absent/out"),
        ("sync", store, "hf://org/model/copy"),
        ("tag", uploaded, "sft", "best-yet"),
        ("rm", uploaded, "sft@2"),
    ]:
        line = cli.fails(*command)
        assert "read-only" in line and "folder" in line, command
    assert not hub.seen("^(PUT|POST|DELETE)|org/model/resolve|absent")


def test_each_side_uses_what_the_other_cached(cli, hub, hub_cache, model, through, monkeypatch):
    hub.publish("org/theirs", model)
    hub.publish("org/single", model)
    reference("snapshot_download('org/theirs'); hf_hub_download('org/single', 'config.json')")
    through("hf://org/model")
    hub.requests.clear()
    assert through("hf://org/theirs") == files_of(model)
    assert not hub.seen("/resolve/|/tree/")

    hub.requests.clear()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert through("hf://org/theirs") == files_of(model)
    assert list(through("hf://org/single/config.json")) == ["config.json"]
    script = "print(snapshot_download('org/model'), len(scan_cache_dir().warnings))"
    snapshot, warnings = reference(script).split()
    assert files_of(Path(snapshot)) == files_of(model) and warnings == "0"
    for source in ("hf://org/other", "hf://org/model@v2", f"hf://org/single/{INDEX}"):
        assert "HF_HUB_OFFLINE" in cli.fails("import", source, hub_cache / "store", "m@0")
    assert not hub.requests

    def layout(name):
        folder = hub_cache / f"models--org--{name}"
        (snapshot,) = (folder / "snapshots").iterdir()
        (listing,) = (folder / "trees").iterdir()
        links = {str(p.relative_to(snapshot)): os.readlink(p) for p in files_in(snapshot)}
        assert (folder / "refs/main").read_text() == snapshot.name
        return links, sorted(os.listdir(folder / "blobs")), json.loads(listing.read_text())

    assert layout("model") == layout("theirs")


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_offline_a_partly_cached_repository_gives_its_model(hub, model, through, monkeypatch):
    wanted = through(f"hf://org/model/{INDEX}")
    monkeypatch.setenv("HF_HUB_OFFLINE", "true")
    assert through("hf://org/model") == wanted
    assert "not in the cache" in through.warnings


def test_a_download_waits_for_another_that_holds_the_lock(cli, store, hub, hub_cache):
    hub.publish("org/m", {"model.safetensors": WEIGHTS})
    name = hashlib.sha256(WEIGHTS).hexdigest()
    lock = write_folder(hub_cache / ".locks/models--org--m", {f"{name}.lock": ""}) / f"{name}.lock"
    with open(lock) as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        waiting = cli.start("import", "hf://org/m", store, "m@0")
        while not hub.seen("/tree/"):
            time.sleep(0.01)
        with pytest.raises(subprocess.TimeoutExpired):
            waiting.wait(0.3)
        write_folder(hub_cache / "models--org--m/blobs", {name: WEIGHTS})
    waiting.communicate(timeout=60)
    assert waiting.returncode == 0 and not hub.seen("/resolve/")


def test_a_cached_file_that_was_cut_short_is_fetched_again(hub, hub_cache, model, through):
    through("hf://org/model")
    for blob in (hub_cache / "models--org--model/blobs").iterdir():
        blob.write_bytes(blob.read_bytes()[:-1])
    assert through("hf://org/model") == files_of(model)


@pytest.mark.unsanitized
def test_a_real_model_equals_the_copy_of_huggingface_hub(cli, store, tmp_path, request):
    theirs = Path(reference("print(hf_hub_download(sys.argv[1], 'model.safetensors'))", REAL))
    cache = request.getfixturevalue("hub_cache")
    cli("import", f"hf://{REAL}", store, "base@0", timeout=600)
    cli("export", store, "base", tmp_path / "out")
    assert filecmp.cmp(tmp_path / "out/model.safetensors", theirs, shallow=False)
    assert (tmp_path / "out/1_Pooling/config.json").is_file()

    script = "print(hf_hub_download(sys.argv[1], 'model.safetensors', local_files_only=True))"
    ours = Path(reference(script, REAL))
    assert ours == cache / theirs.relative_to(theirs.parents[3])
    assert filecmp.cmp(ours, theirs, shallow=False)
