"""A blob in the Hub's cache counts only if it matches its name, by whatever route it is read."""

import io
import os
import shutil

import pytest
from model_files import files_of, values
from safetensors.numpy import save

LAYERS = {f"layer{n}": values(n, 1 << 17) for n in range(4)}
FILES = {"model.safetensors": save(LAYERS), "config.json": b'{"layers": 4}'}


def flip(link):
    before, data = link.stat(), bytearray(link.read_bytes())
    data[-3] ^= 1
    link.write_bytes(data)
    os.utime(link, ns=(before.st_atime_ns, before.st_mtime_ns))


def cut(link):
    link.write_bytes(b"")


@pytest.fixture
def cached(cli, hub, hub_cache, tmp_path):
    """Publishes the files as org/m and brings them to the cache. Gives their snapshot."""

    def publish(files=FILES):
        commit = hub.publish("org/m", files)
        cli("import", "hf://org/m", tmp_path / "first", "m@0", "--raw")
        hub.requests.clear()
        return hub_cache / "models--org--m/snapshots" / commit

    return publish


@pytest.mark.parametrize("name", FILES)
def test_online_a_damaged_file_is_fetched_again(cli, hub, store, cached, tmp_path, name):
    snapshot = cached()
    flip(snapshot / name)
    cli("import", "hf://org/m", store, "m@0")
    cli("export", store, "m", tmp_path / "out")
    assert files_of(tmp_path / "out") == files_of(snapshot) == FILES
    assert hub.seen("/resolve/") == hub.seen(f"/resolve/.*{name}") != []


@pytest.mark.parametrize("harm", [flip, cut])
@pytest.mark.parametrize("name", FILES)
def test_offline_a_damaged_file_is_named(cli, store, cached, monkeypatch, name, harm):
    def refusal(source):
        return cli.fails("import", source, store, "m@0")

    snapshot = cached()
    harm(snapshot / name)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert f"{name}: its copy in the cache" in refusal("hf://org/m")
    shutil.rmtree(snapshot.parents[1] / "trees")
    assert name in refusal("hf://org/m")
    assert f"{name} is damaged" in refusal(snapshot)
    assert not store.exists()


def test_a_damaged_blob_is_found_by_any_path_that_leads_to_it(cli, store, cached, tmp_path):
    link = cached() / "config.json"
    blob = link.resolve()
    flip(blob)
    (tmp_path / "to-link").symlink_to(link)
    (tmp_path / "to-blob").symlink_to(os.path.relpath(blob, tmp_path))
    blob.rename(tmp_path / "moved")
    blob.symlink_to(tmp_path / "moved")
    for source in (blob, tmp_path / "to-link", tmp_path / "to-blob"):
        assert "is damaged" in cli.fails("import", source, store, "m@0")

    (tmp_path / "blobs").mkdir()
    cli("import", shutil.copy(blob, tmp_path / "blobs"), store, "in-no-cache@0")


def test_a_good_snapshot_is_read_by_its_path_or_without_a_listing(cli, store, cached, tmp_path):
    snapshot = cached()
    shutil.rmtree(snapshot.parents[1] / "trees")
    for step, source in enumerate([snapshot, "hf://org/m"]):
        cli("import", source, store, f"m@{step}", env={"HF_HUB_OFFLINE": "1"})
        cli("export", store, f"m@{step}", tmp_path / str(step))
        assert files_of(tmp_path / str(step)) == FILES


def test_a_damaged_copy_in_place_of_a_link_gives_way_to_the_blob(cli, hub, store, cached):
    snapshot = cached()
    (snapshot / "config.json").unlink()
    (snapshot / "config.json").write_bytes(FILES["config.json"].upper())
    cli("import", "hf://org/m", store, "m@0")
    assert files_of(snapshot) == FILES and not hub.seen("/resolve/")


@pytest.mark.unsanitized
@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_a_load_of_one_tensor_checks_the_whole_cached_file(cached, monkeypatch, name):
    import chunkpoint
    import torch

    def load(source):
        return chunkpoint.load(source, only="layer3", as_numpy=True)["layer3"].tobytes()

    pickled = io.BytesIO()
    torch.save({key: torch.from_numpy(array) for key, array in LAYERS.items()}, pickled)
    data = FILES.get(name, pickled.getvalue())
    snapshot = cached({name: data})
    (snapshot / name).write_bytes(data.replace(LAYERS["layer3"][:4].tobytes(), bytes(16)))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for source in ("hf://org/m", snapshot):
        with pytest.raises(chunkpoint.Error, match=f"{name}.* is damaged"):
            load(source)
    monkeypatch.delenv("HF_HUB_OFFLINE")
    assert load("hf://org/m") == load(snapshot) == LAYERS["layer3"].tobytes()
