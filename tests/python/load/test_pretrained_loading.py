"""Loading a transformers model from files gives what from_pretrained gives."""

import copy
import json
import shutil

import chunkpoint
import pytest
import torch
import transformers
from chunkpoint import CheckpointWarning, MismatchError
from safetensors.torch import load_file, save_file
from transformers import conversion_mapping, core_model_loading

TEXT = {
    "vocab_size": 40,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
MODELS = {
    "LlamaForCausalLM": {**TEXT, "tie_word_embeddings": True},
    "BertForMaskedLM": TEXT,
    "ViTModel": {**TEXT, "image_size": 8, "patch_size": 4},
    "MixtralForCausalLM": {**TEXT, "num_key_value_heads": 2, "num_local_experts": 11},
    "NomicBertModel": TEXT,
    "Wav2Vec2Model": {
        **TEXT,
        **dict.fromkeys(["conv_dim", "conv_stride", "conv_kernel"], (4,)),
        "num_conv_pos_embeddings": 4,
        "num_conv_pos_embedding_groups": 2,
    },
}


def make(name, **settings):
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**{**MODELS[name], **settings}))
    for each in model.parameters():
        torch.nn.init.normal_(each)
    return model


def assert_as_pretrained(model, folder, kind=None):
    right = (kind or type(model)).from_pretrained(folder).state_dict()
    torch.testing.assert_close(model.state_dict(), right, rtol=0, atol=0)


def assert_opens(tmp_path, folder, like):
    """Directly, and as an import that is resumed or followed."""
    direct, imported, followed = (copy.deepcopy(like) for _ in range(3))
    assert chunkpoint.load(folder, into=direct) == ([], [])
    assert_as_pretrained(direct, folder)
    chunkpoint.import_checkpoint(folder, tmp_path / "store", "default", 0)
    with chunkpoint.open(tmp_path / "store") as run:
        run.resume(imported)
        next(run.watch(into=followed, newest=True))
    assert_as_pretrained(imported, folder)
    torch.testing.assert_close(followed.state_dict(), imported.state_dict(), rtol=0, atol=0)


def rewrite(folder, change):
    path = folder / "model.safetensors"
    save_file(change(load_file(path)), path, {"format": "pt"})


def files(folder):
    paths = filter(lambda path: path.is_file(), folder.rglob("*"))
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("form", ["shards", "bin", "export"])
def test_names_and_layouts_on_disk_are_converted(tmp_path, name, form):
    folder = tmp_path / "model"
    if form == "export":
        with chunkpoint.open(tmp_path / "own") as run:
            run.save(1, {"model": make(name)})
            run.export(1, folder)
    else:
        make(name).save_pretrained(folder, max_shard_size="4KB" if form == "shards" else "1GB")
    if form == "bin":
        torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
        (folder / "model.safetensors").unlink()
    assert_opens(tmp_path, folder, make(name))


def test_a_conversion_that_rearranges_values_is_run(tmp_path):
    loading = core_model_loading
    register = conversion_mapping.register_checkpoint_conversion_mapping
    kind = type("Turned", (transformers.LlamaModel,), {})
    rules = [loading.WeightConverter("q_proj.weight", "q_proj.weight", [loading.Transpose(0, 1)])]
    register("Turned", rules, overwrite=True)
    config = make("LlamaForCausalLM").config
    model = kind(config)
    model.save_pretrained(tmp_path / "model")
    name = "layers.0.self_attn.q_proj.weight"
    on_disk = load_file(tmp_path / "model/model.safetensors")[name]
    assert torch.equal(on_disk.T, model.state_dict()[name])
    assert_opens(tmp_path, tmp_path / "model", kind(config))

    torch.save(model.state_dict(), tmp_path / "as_in_memory.pt")
    chunkpoint.load(tmp_path / "as_in_memory.pt", into=(other := kind(config)))
    assert torch.equal(other.state_dict()[name], model.state_dict()[name])


@pytest.mark.parametrize(
    ("name", "changes", "extra"),
    [
        (
            "BertForMaskedLM",
            {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"},
            "bert.embeddings.position_ids",
        ),
        (
            "Wav2Vec2Model",
            {f"parametrizations.weight.original{n}": f"weight_{e}" for n, e in enumerate("gv")},
            None,
        ),
        (
            "LlamaForCausalLM",
            {"model.embed_tokens": "lm_head"},
            "model.layers.0.self_attn.rotary_emb.inv_freq",
        ),
    ],
)
def test_files_of_older_releases_load(tmp_path, name, changes, extra):
    def old(key):
        for pair in changes.items():
            key = key.replace(*pair)
        return key

    make(name).save_pretrained(folder := tmp_path / "model")
    added = {extra: torch.ones(4)} if extra else {}
    rewrite(folder, lambda state: {**{old(key): each for key, each in state.items()}, **added})
    assert_opens(tmp_path, folder, make(name))


def test_the_base_models_prefix_may_be_extra_or_missing(tmp_path):
    whole = make("MixtralForCausalLM")
    whole.save_pretrained(tmp_path / "whole")
    base = make("MixtralForCausalLM").model
    assert_opens(tmp_path, tmp_path / "whole", base)
    assert chunkpoint.load(tmp_path / "whole", base, strict=False) == ([], ["lm_head.weight"])

    whole.model.save_pretrained(tmp_path / "base")
    fresh = make("MixtralForCausalLM")
    with pytest.raises(MismatchError, match=r"lacks lm_head\.weight"):
        chunkpoint.load(tmp_path / "base", into=fresh)
    assert chunkpoint.load(tmp_path / "base", fresh, strict=False) == (["lm_head.weight"], [])
    assert_as_pretrained(fresh.model, tmp_path / "base")


def test_a_wrapped_nested_or_meta_model_is_converted_too(tmp_path):
    make("MixtralForCausalLM").bfloat16().save_pretrained(tmp_path)
    right = transformers.MixtralForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    with torch.device("meta"):
        model = make("MixtralForCausalLM")
    holder = torch.nn.ModuleDict({"policy": torch.compile(model, backend="eager")})
    chunkpoint.load(tmp_path, into={"model": holder}, rename={"": "model.policy."})
    torch.testing.assert_close(model.state_dict(), right.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("lost", ["experts.3.w1.", "experts.3."])
def test_a_lost_expert_is_refused_before_anything_changes(tmp_path, lost):
    make("MixtralForCausalLM").save_pretrained(tmp_path)
    rewrite(tmp_path, lambda state: {key: each for key, each in state.items() if lost not in key})
    model = make("MixtralForCausalLM")
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(MismatchError, match="gate_up_proj"):
        chunkpoint.load(tmp_path, into=model, strict=False)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def stale_index(folder):
    make("ViTModel").save_pretrained(folder, max_shard_size="3KB")
    make("ViTModel").save_pretrained(folder)


def whole_beside_shards(folder):
    make("ViTModel").save_pretrained(folder, max_shard_size="3KB", save_original_format=False)
    make("ViTModel").save_pretrained(folder.with_name("other"))
    shutil.copy(folder.with_name("other") / "model.safetensors", folder)


def stale_bin(folder):
    make("ViTModel").save_pretrained(folder, max_shard_size="3KB")
    torch.save(make("ViTModel").state_dict(), folder / "pytorch_model.bin")
    (folder / "pytorch_model.bin.index.json").write_text('{"weight_map": {"w": "gone.bin"}}')


def named_in_config(folder, name="best.safetensors"):
    make("ViTModel").save_pretrained(folder)
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / "model.safetensors").rename(folder / name)
    make("ViTModel").save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "transformers_weights": name}))


def named_below(folder):
    named_in_config(folder, "best/model.safetensors")


@pytest.mark.filterwarnings("ignore::chunkpoint.CheckpointWarning")
@pytest.mark.parametrize(
    "fill", [stale_index, whole_beside_shards, stale_bin, named_in_config, named_below]
)
def test_the_files_that_count_are_those_that_from_pretrained_opens(tmp_path, fill):
    fill(folder := tmp_path / "model")
    assert_opens(tmp_path, folder, make("ViTModel"))
    with chunkpoint.open(tmp_path / "store") as run:
        run.export(0, tmp_path / "back")
    assert files(tmp_path / "back") == files(folder)


def test_a_stale_index_gives_way_when_an_export_makes_shards(tmp_path):
    stale_index(folder := tmp_path / "model")
    with pytest.warns(CheckpointWarning, match="has lost its shards"):
        chunkpoint.import_checkpoint(folder, tmp_path / "store", "default", 0)
    with chunkpoint.open(tmp_path / "store") as run:
        run.export(0, tmp_path / "back", max_shard_size="5KB")
    assert not (tmp_path / "back/model.safetensors").exists()
    assert_as_pretrained(transformers.ViTModel.from_pretrained(tmp_path / "back"), folder)


def test_a_models_bin_is_preferred_to_unrelated_safetensors(tmp_path):
    model = make("ViTModel")
    model.config.save_pretrained(folder := tmp_path / "model")
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    save_file({"w": torch.ones(1)}, folder / "value_head.safetensors")
    assert_opens(tmp_path, folder, make("ViTModel"))
