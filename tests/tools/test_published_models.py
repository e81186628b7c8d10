"""A real model from the Hugging Face Hub goes through import and export."""

import filecmp
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors import safe_open
from transformers import AutoModel, AutoTokenizer

pytestmark = pytest.mark.unsanitized

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
FILES = ["model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json"]


def assert_same_tensors(source, shards, dtype):
    with safe_open(source, "pt") as wanted:
        left = set(wanted.keys())
        for shard in shards:
            with safe_open(shard, "pt") as got:
                assert got.metadata() == wanted.metadata()
                for name in list(got.keys()):
                    left.remove(name)
                    tensor = got.get_tensor(name)
                    assert torch.equal(tensor, wanted.get_tensor(name))
                    assert tensor.dtype == (dtype if tensor.is_floating_point() else torch.int64)
    assert not left


def hidden_states(folder):
    tokens = AutoTokenizer.from_pretrained(folder)("Save early, save often.", return_tensors="pt")
    with torch.no_grad():
        return AutoModel.from_pretrained(folder, dtype=torch.float32)(**tokens).last_hidden_state


def published(dtype, folder):
    """As it was published, which is in float32, or as transformers saves it in another dtype."""
    source = Path(snapshot_download(MODEL, allow_patterns=FILES))
    if dtype == torch.float32:
        return source
    AutoModel.from_pretrained(source, dtype=dtype).save_pretrained(folder)
    AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("dtype", "largest_share"), [(torch.float32, 0.85), (torch.bfloat16, 0.68)], ids=str
)
def test_a_published_model_comes_back(cli, store, tmp_path, dtype, largest_share):
    source = published(dtype, tmp_path / "source")
    saved = cli.json("import", source, store, "base@0")
    assert saved["new_bytes"] < largest_share * saved["logical_bytes"]

    same = tmp_path / "same"
    cli("export", store, "base", same)
    files = {str(path.relative_to(source)) for path in source.rglob("*") if path.is_file()}
    assert files >= set(FILES)
    assert set(filecmp.cmpfiles(source, same, files, shallow=False)[0]) == files

    sharded = tmp_path / "sharded"
    cli("export", store, "base", sharded, "--max-shard-size", "30MB")
    shards = list(sharded.glob("model-*.safetensors"))
    assert len(shards) > 1
    assert_same_tensors(source / "model.safetensors", shards, dtype)
    torch.testing.assert_close(hidden_states(sharded), hidden_states(source), rtol=1e-4, atol=1e-4)
