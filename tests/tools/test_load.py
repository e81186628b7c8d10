"""chunkpoint.load: safetensors without a store, on disk, in S3 and on the Hub."""

import chunkpoint
import numpy as np
import pytest
import torch
from model_files import INDEX, POINTER, frozen, sharded_model, values, write, write_folder
from safetensors.torch import save_file

pytestmark = pytest.mark.unsanitized

LAYERS = {f"layer{n}.weight": values(n, 1 << 18).reshape(512, 512) for n in range(10)}


def arrays(source, **options):
    return frozen(chunkpoint.load(source, as_numpy=True, **options))


def all_of(model):
    shards = [content for content in model.values() if isinstance(content, dict)]
    return frozen({name: array for shard in shards for name, array in shard.items()})


def test_every_kind_of_tensor_comes_back(tmp_path):
    saved = {
        "half": torch.randn(3, 5).bfloat16(),
        "scalar": torch.tensor(7),
        "none": torch.zeros(0, 4),
        "é/mask": torch.tensor([True, False]),
    }
    save_file(saved, tmp_path / "blob")
    torch.testing.assert_close(chunkpoint.load(tmp_path / "blob"), saved, rtol=0, atol=0)


def test_a_folder_gives_the_model_that_transformers_would_open(tmp_path):
    others = ["model.fp16.safetensors", "checkpoint-5/model.safetensors", "extra.safetensors"]
    write_folder(tmp_path, {**sharded_model(), **{name: {"llm.a": values(9)} for name in others}})
    for source in (tmp_path, tmp_path / INDEX, tmp_path.as_uri()):
        assert arrays(source) == all_of(sharded_model())


def test_a_folder_of_several_models_names_them_by_folder(tmp_path):
    names = ["unet/model", "unet/model.fp16", "vae/model"]
    write_folder(tmp_path, {f"{n}.safetensors": {"w": values(len(n))} for n in names})
    assert arrays(tmp_path) == frozen({"unet/w": values(10), "vae/w": values(9)})


def test_a_model_is_filled_with_renaming_casting_and_checks(tmp_path):
    saved = {"net.weight": values(1, 6).reshape(2, 3), "net.bias": values(2, 2), "head": values(3)}
    source = write(tmp_path / "m.safetensors", saved)
    layer = torch.nn.Linear(3, 2, dtype=torch.bfloat16)
    before = layer.weight.clone()
    with pytest.raises(chunkpoint.MismatchError, match="no place for head"):
        chunkpoint.load(source, layer, rename={"net.": ""})
    with pytest.raises(chunkpoint.MismatchError, match="shape"):
        chunkpoint.load(source, torch.nn.Linear(4, 2), rename={"net.": ""}, strict=False)
    assert torch.equal(layer.weight, before)

    assert chunkpoint.load(source, layer, rename={"net.": ""}, strict=False) == ([], ["head"])
    assert torch.equal(layer.weight, torch.from_numpy(saved["net.weight"]).bfloat16())
    assert chunkpoint.load(source, into={"m": layer}, only="net.", rename={"net.": "m."}) == (
        [],
        [],
    )


@pytest.mark.parametrize(
    ("files", "name", "words"),
    [
        ({"last.pt": "PK"}, "last.pt", "last.pt is neither safetensors nor a file that"),
        ({"pytorch_model.bin": POINTER}, "", "pytorch_model.bin is a Git LFS pointer"),
        ({".metadata": "", "__0_0.distcp": "PK"}, ".metadata", "name the folder"),
        ({"config.json": "{}"}, "", "holds no safetensors"),
        ({"model.safetensors": POINTER}, "", "Git LFS pointer"),
        ({"a": ""}, "absent.safetensors", "No such file"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, files, name, words):
    with pytest.raises(chunkpoint.Error, match=words):
        chunkpoint.load(write_folder(tmp_path, files) / name)


def test_objects_in_s3(cli, store, s3_store, tmp_path):
    cli("import", write_folder(tmp_path / "m", sharded_model()), store, "m@0")
    cli("export", store, "m", s3_store)
    assert arrays(s3_store) == all_of(sharded_model())
    assert list(arrays(f"{s3_store}/{INDEX}", only="llm.")) == ["llm.a", "llm.step"]


@pytest.fixture
def layers(hub, tmp_path):
    hub.publish("org/m", write_folder(tmp_path / "m", {"model.safetensors": LAYERS}))


def test_a_subset_costs_only_its_ranges(hub, hub_cache, layers):
    wanted = ["layer1.weight", "layer2.weight", "layer7.weight"]
    assert arrays("hf://org/m", only=wanted) == frozen({name: LAYERS[name] for name in wanted})
    assert hub.cdn.sent == (3 << 20) + (128 << 10)
    assert len(hub.cdn.requests) == 3 and len(hub.seen("/resolve/")) == 1
    assert not hub_cache.exists()


def test_a_whole_model_is_cached_even_if_it_is_cast_in_waves(hub, layers, monkeypatch):
    monkeypatch.setattr("chunkpoint._engine._transfer.DETOUR_BYTES", 1)
    state = {name: np.zeros((512, 512), np.float64) for name in LAYERS}
    chunkpoint.load("hf://org/m", into=state)
    assert all(np.array_equal(state[name], LAYERS[name]) for name in LAYERS)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert arrays("hf://org/m/model.safetensors") == frozen(LAYERS)


def test_a_name_that_is_no_local_path_means_the_hub(hub, layers, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert arrays("org/m/model.safetensors") == arrays("org/m") == frozen(LAYERS)
    with pytest.raises(chunkpoint.NotFoundError, match=r"no local path.*no such model repository"):
        chunkpoint.load("org/other/model.safetensors")

    hub.requests.clear()
    write(tmp_path / "org/m/model.safetensors", {"local": values(1)})
    assert list(arrays("org/m/model.safetensors")) == ["local"]
    with pytest.raises(chunkpoint.NotFoundError, match="No such file"):
        chunkpoint.load("org/slip/model.safetensors")
    assert not hub.requests
