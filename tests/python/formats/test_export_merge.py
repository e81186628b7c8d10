"""Merged adapters, compared with PEFT's merge_and_unload and with the adapted model's output."""

import copy
import json
from functools import partial

import chunkpoint
import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file
from tiny_models import SMALL, bert, gpt2, llama, llava, output, t5, vit

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.filterwarnings("error::chunkpoint.CheckpointWarning"),
]


def tied_llama():
    return llama(tie_word_embeddings=True)


def train(model):
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter) / 10)
    return model


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def adapt(tmp_path):
    """Gives a trained adapter on a model whose files are in `base`."""

    def adapted(make, config=None, **settings):
        if not (tmp_path / "base").exists():
            make().save_pretrained(tmp_path / "base")
        base = type(make()).from_pretrained(tmp_path / "base")
        return train(peft.get_peft_model(base, config or peft.LoraConfig(**{"r": 3, **settings})))

    return adapted


@pytest.fixture(params=["whole", "trainable", "imported"])
def keep(request, run, store, command, tmp_path):
    """Puts a model in the store as run@1, in each of the ways in which an adapter gets there."""

    def kept(model):
        if request.param == "imported":
            model.save_pretrained(tmp_path / "adapter")
            command("import", tmp_path / "adapter", store, "run@1")
        elif request.param == "whole":
            run.save(1, {"model": model}).wait()
        else:
            run.save(1, {"model": chunkpoint.Trainable(model)}, base=tmp_path / "base").wait()

    return kept


def opened(model, folder):
    loaded, report = type(model.get_base_model()).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    assert not list(folder.rglob("adapter*"))
    return loaded


def is_merged(model, folder):
    loaded = opened(model, folder)
    torch.testing.assert_close(output(loaded), output(model), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(loaded.state_dict(), model.merge_and_unload().state_dict())


PATTERNS = {
    "rank_pattern": {"q_proj": 5},
    "alpha_pattern": {r"layers\.\d+\.mlp.up_proj": 20, r"^model.layers.1.self_attn.[kv]_proj": 1.5},
}
CASES = {
    "linear": (llama, {"target_modules": "all-linear"}),
    "rslora and patterns": (
        llama,
        {"target_modules": "all-linear", "use_rslora": True, **PATTERNS},
    ),
    "conv1d": (gpt2, {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    "embeddings": (llama, {"target_modules": ["embed_tokens", "lm_head", "q_proj"]}),
    "modules to save": (llama, {"modules_to_save": ["lm_head", "norm"]}),
    "biases": (gpt2, {"target_modules": ["c_fc"], "bias": "all"}),
    "lora bias": (gpt2, {"target_modules": ["c_fc"], "bias": "lora_only", "lora_bias": True}),
    "tied": (tied_llama, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_merge_gives_what_peft_does(case, adapt, keep, store, command, out):
    model = adapt(CASES[case][0], **CASES[case][1])
    keep(model)
    command("export", store, "run@1", out, "--merge-adapter")
    is_merged(model, out)


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (vit, {"target_modules": ["projection"], "modules_to_save": ["classifier"]}),
        (llava, {"target_modules": ["q_proj"]}),
        (t5, {}),
        (llama, {"init_lora_weights": "pissa"}),
    ],
)
def test_a_saved_adapter_is_merged_into_convolutions_and_renamed_or_changed_weights(
    make, settings, adapt, run, out, tmp_path
):
    model = adapt(make, **settings)
    run.save(1, chunkpoint.Trainable(model), base=tmp_path / "base")
    run.export(1, out, merge_adapter=True, max_shard_size="5KB")
    assert (out / "model.safetensors.index.json").exists()
    is_merged(model, out)


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (tied_llama, {"target_modules": ["embed_tokens"]}),
        (tied_llama, {"target_modules": ["lm_head"]}),
        (tied_llama, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        (tied_llama, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        (tied_llama, {"modules_to_save": ["lm_head"]}),
        (gpt2, {"target_modules": ["attn.c_proj", "lm_head"]}),
    ],
)
def test_tied_embeddings_that_the_adapter_changes_are_untied(make, settings, adapt, keep, run, out):
    model = adapt(make, **settings)
    keep(model)
    run.export(1, out, merge_adapter=True)
    loaded = opened(model, out)
    assert not loaded.config.tie_word_embeddings
    torch.testing.assert_close(output(loaded), output(model), rtol=1e-4, atol=1e-4)


def test_untying_keeps_the_other_tied_weights(adapt, run, out):
    model = adapt(lambda: train(bert()), target_modules=["word_embeddings"])
    run.save(1, model)
    run.export(1, out, merge_adapter=True)
    torch.testing.assert_close(output(opened(model, out)), output(model), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("base", "dtype"), [(torch.bfloat16, None), (torch.float32, torch.bfloat16)]
)
def test_a_merge_in_bfloat16_is_within_one_rounding_of_pefts_in_float32(
    base, dtype, adapt, keep, run, out
):
    model = adapt(lambda: llama().to(base), modules_to_save=["lm_head"])
    keep(model)
    run.export(1, out, merge_adapter=True, dtype=dtype)
    ours = load_file(out / "model.safetensors")
    assert {tensor.dtype for tensor in ours.values()} == {torch.bfloat16}
    assert opened(model, out).dtype == torch.bfloat16
    theirs = model.float().merge_and_unload().state_dict()
    torch.testing.assert_close(ours, theirs, rtol=2**-8, atol=1e-7, check_dtype=False)


def test_an_average_of_merges_is_the_mean_of_the_merged_models(adapt, run, out, tmp_path):
    states = []
    for step, rank in enumerate([2, 3, 5], 1):
        model = adapt(llama, r=rank, lora_alpha=step, modules_to_save=["norm"])
        run.save(step, chunkpoint.Trainable(model), base=tmp_path / "base")
        states.append(copy.deepcopy(model).merge_and_unload().state_dict())
    run.export(1, out, merge_adapter=True, average=[2, 3])
    mean = {name: sum(state[name] for state in states) / 3 for name in states[0]}
    torch.testing.assert_close(opened(model, out).state_dict(), mean)


def test_layers_larger_than_the_window_are_merged_in_either_layout(run, out):
    layers = {"table": torch.nn.Embedding(700_001, 13), "fc": torch.nn.Linear(4099, 2101)}
    config = peft.LoraConfig(r=5, target_modules=list(layers), init_lora_weights=False)
    model = peft.get_peft_model(torch.nn.ModuleDict(layers), config)
    run.save(1, model)
    run.export(1, out, merge_adapter=True)
    torch.testing.assert_close(
        load_file(out / "model.safetensors"), model.merge_and_unload().state_dict()
    )


def test_an_imported_adapter_finds_a_base_beside_it_that_has_no_head(store, command, out, tmp_path):
    folder = tmp_path / "both"
    base = gpt2()
    base.transformer.save_pretrained(folder)
    base.config.architectures = ["GPT2LMHeadModel"]
    base.config.save_pretrained(folder)
    model = train(peft.get_peft_model(base, peft.LoraConfig(target_modules=["c_proj", "wte"])))
    model.save_pretrained(folder)
    command("import", folder, store, "run@1")
    command("export", store, "run@1", out, "--merge-adapter")
    torch.testing.assert_close(output(opened(model, out)), output(model), rtol=1e-4, atol=1e-4)


def test_an_imported_adapter_finds_its_base_on_the_hub(store, command, out, tmp_path):
    base = hf.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    model = train(peft.get_peft_model(base, peft.LoraConfig()))
    model.save_pretrained(tmp_path / "adapter")
    command("import", tmp_path / "adapter", store, "run@1")
    command("export", store, "run@1", out, "--merge-adapter")
    is_merged(model, out)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (peft.IA3Config(), "peft_type is IA3"),
        (peft.LoHaConfig(target_modules=["q_proj"]), "peft_type is LOHA"),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "PROMPT_TUNING"),
        (peft.LoraConfig(use_dora=True), "DoRA"),
        (peft.LoraConfig(trainable_token_indices=[1]), "trainable_token_indices"),
        (peft.LoraConfig(layer_replication=[(0, 2), (1, 2)]), "layer_replication"),
        (peft.LoraConfig(target_parameters=["up_proj.weight"]), "target_parameters"),
        (peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[1]), "alora_invocation"),
    ],
)
def test_other_kinds_of_adapter_are_refused_by_name(config, named, adapt, keep, run, out):
    keep(adapt(llama, copy.deepcopy(config)))
    with pytest.raises(chunkpoint.Error, match=f"cannot merge the adapter.*{named}"):
        run.export(1, out, merge_adapter=True)
    assert not out.exists()


@pytest.mark.parametrize(
    ("file", "edit", "named"),
    [
        ("adapter", {"init_lora_weights": "pissa"}, "init_lora_weights, pissa"),
        ("adapter", {"setting_of_the_future": 1}, "setting_of_the_future"),
        ("adapter", {"alpha_pattern": {"(?!k)._proj": 2}}, "alpha_pattern"),
        ("adapter", {"base_model_name_or_path": None}, "base_model_name_or_path"),
        ("adapter", {"base_model_name_or_path": "/no/such/base"}, "/no/such/base"),
        ("base", {"quantization_config": {"quant_method": "fp8"}}, "quantized"),
    ],
)
def test_an_import_that_cannot_be_merged_exactly_is_refused(
    file, edit, named, adapt, run, store, command, out, tmp_path
):
    adapt(llama).save_pretrained(tmp_path / "adapter")
    [path] = {*(tmp_path / file).glob("*config.json")} - {*tmp_path.glob("*/generation*")}
    path.write_text(json.dumps({**json.loads(path.read_text()), **edit}))
    command("import", tmp_path / "adapter", store, "run@1")
    with pytest.raises(chunkpoint.Error, match=named):
        run.export(1, out, merge_adapter=True)
    assert not out.exists()


def test_an_imported_adapter_is_refused_on_a_base_of_another_shape(
    adapt, run, store, command, out, tmp_path
):
    adapt(llama).save_pretrained(tmp_path / "adapter")
    command("import", tmp_path / "adapter", store, "run@1")
    hf.LlamaForCausalLM(
        hf.LlamaConfig(**{**SMALL, "hidden_size": 8}, vocab_size=32)
    ).save_pretrained(tmp_path / "base")
    with pytest.raises(chunkpoint.Error, match=r"lora_A.*does not fit"):
        run.export(1, out, merge_adapter=True)


@pytest.mark.parametrize(
    "layer", [torch.nn.MultiheadAttention(8, 2), torch.nn.Conv2d(4, 4, 3, groups=2)]
)
def test_attention_modules_and_grouped_convolutions_are_refused(layer, run, out):
    config = peft.LoraConfig(target_modules=["odd"])
    run.save(1, peft.get_peft_model(torch.nn.ModuleDict({"odd": layer}), config))
    with pytest.raises(chunkpoint.Error, match=r"cannot merge the adapter.*odd\."):
        run.export(1, out, merge_adapter=True)


def test_tied_embeddings_of_an_encoder_decoder_are_not_merged_into(adapt, keep, run, out):
    keep(adapt(t5, target_modules=["lm_head"]))
    with pytest.raises(chunkpoint.Error, match=r"lm_head.*tied"):
        run.export(1, out, merge_adapter=True)


def test_a_merge_needs_an_adapter_and_a_transformers_folder(adapt, run, out):
    run.save(1, {"w": torch.ones(1)})
    run.save(2, llama())
    run.save(3, adapt(llama))
    for step, message in ((1, "neither saved from a PEFT model"), (2, "has no adapter")):
        with pytest.raises(chunkpoint.InvalidError, match=message):
            run.export(step, out, merge_adapter=True)
    for ending, format in ((".pt", None), (".safetensors", None), ("", "peft"), ("", "dcp")):
        with pytest.raises(chunkpoint.InvalidError, match="format transformers"):
            run.export(3, f"{out}{ending}", merge_adapter=True, format=format)


@pytest.mark.parametrize("active", [["default"], ["second"], ["default", "second"]])
def test_of_several_adapters_those_that_were_active_are_merged(active, adapt, run, out):
    model = adapt(llama)
    model.add_adapter(
        "second", peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    )
    run.save(1, model)
    model.base_model.set_adapter(active)
    run.save(2, model)
    run.export(2, out, merge_adapter=True)
    is_merged(model, out)


def test_an_adapter_that_was_scaled_in_memory_counts_as_it_did_there(adapt, run, out):
    model = adapt(llama)
    run.save(1, model).wait()
    model.model.model.layers[0].self_attn.q_proj.set_scale("default", 0.25)
    run.save(2, model)
    run.export(2, out, merge_adapter=True)
    is_merged(model, out)


def test_square_layers_of_both_layouts_and_overlapping_patterns_are_told_apart(run, out):
    layers = {"one": hf.pytorch_utils.Conv1D(4, 4), "two": torch.nn.Linear(4, 4)}
    config = peft.LoraConfig(target_modules=list(layers), alpha_pattern={"two": 3, ".*": 5})
    model = train(peft.get_peft_model(torch.nn.ModuleDict(layers), config))
    run.save(1, model)
    run.export(1, out, merge_adapter=True)
    torch.testing.assert_close(
        load_file(out / "model.safetensors"), model.merge_and_unload().state_dict()
    )


def test_an_adapter_that_cannot_be_exported_is_refused_by_name(adapt, run, out):
    config = peft.PromptEncoderConfig(
        task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=4
    )
    run.save(1, adapt(llama, config))
    with pytest.raises(chunkpoint.Error, match="P_TUNING"):
        run.export(1, out, merge_adapter=True)


def test_lora_bias_is_refused_by_name_where_the_base_has_no_bias(adapt, keep, run, out):
    keep(adapt(llama, lora_bias=True))
    with pytest.raises(chunkpoint.Error, match=r"lora_bias.*no '.*_proj.bias'"):
        run.export(1, out, merge_adapter=True)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("order", [(0, 1), (1, 0), (0, 2), (2, 0)], ids=str)
def test_an_adapter_and_a_model_are_in_each_others_way(order, adapt, run, out, tmp_path):
    run.save(1, chunkpoint.Trainable(adapt(llama)), base=tmp_path / "base")
    run.save(2, llama())
    exports = [
        partial(run.export, 1),
        partial(run.export, 1, merge_adapter=True),
        partial(run.export, 2, max_shard_size="9KB"),
    ]
    old, new = (exports[index] for index in order)
    old(out)
    before = contents(out)
    with pytest.raises(chunkpoint.ExistsError):
        new(out)
    assert contents(out) == before
    new(out, overwrite=True)
    new(tmp_path / "fresh")
    stays = {name: before[name] for name in before.keys() & {"generation_config.json"}}
    assert contents(out) == stays | contents(tmp_path / "fresh")


def test_an_adapter_replaces_a_model_on_s3(adapt, run, s3_store):
    run.save(1, adapt(llama))
    run.export(1, f"{s3_store}/out", merge_adapter=True, max_shard_size="9KB")
    run.export(1, f"{s3_store}/out", overwrite=True)
    assert all("lora_" in name for name in chunkpoint.load(f"{s3_store}/out"))
    with pytest.raises(chunkpoint.ExistsError, match="adapter_config"):
        run.export(1, f"{s3_store}/out", merge_adapter=True)


def test_an_adapter_leaves_its_own_base_and_a_config_without_weights(adapt, run, out, tmp_path):
    base, model = tmp_path / "base", adapt(llama)
    before = contents(base)
    run.save(1, model)
    run.save(2, chunkpoint.Trainable(model), base=base)
    run.export(1, base)
    with pytest.warns(chunkpoint.CheckpointWarning, match="inside the base"):
        run.export(2, base, overwrite=True)
    assert contents(base).items() > before.items()
    out.mkdir()
    (out / "config.json").write_text('{"lr": 1}')
    run.export(2, out)
    assert (out / "config.json").read_text() == '{"lr": 1}'


def test_no_export_replaces_the_base_of_what_it_exports(adapt, run, store, command, tmp_path):
    base, model = tmp_path / "base", adapt(llama)
    model.save_pretrained(tmp_path / "adapter")
    command("import", tmp_path / "adapter", store, "imported@1")
    (tmp_path / "link").symlink_to(base)
    (tmp_path / "links").mkdir()
    for path in base.iterdir():
        (tmp_path / "links" / path.name).symlink_to(f"../base/{path.name}")
    with chunkpoint.open(store, "whole") as other:
        other.save(1, model)
    with chunkpoint.open(store, "linked") as other:
        other.save(1, chunkpoint.Trainable(model), base=tmp_path / "links")
    run.save(1, chunkpoint.Trainable(model), base=base)
    before = contents(base)
    for ref, destination, options in [
        (1, base, {"merge_adapter": True}),
        (1, tmp_path / "link", {"merge_adapter": True, "max_shard_size": "9KB"}),
        (1, f"file://{tmp_path}/links/../base/.", {"with_base": True}),
        (1, base / "model.safetensors", {}),
        (1, base, {"format": "safetensors"}),
        ("whole@1", base, {"merge_adapter": True, "average": 1}),
        ("imported@1", base, {"merge_adapter": True}),
        ("linked@1", base, {"format": "safetensors"}),
    ]:
        with pytest.raises(chunkpoint.InvalidError, match=r"cannot replace .* as its base"):
            run.export(ref, destination, overwrite=True, **options)
    assert contents(base) == before
    run.export(1, tmp_path / "links", merge_adapter=True, overwrite=True)
    assert contents(base) == before
    is_merged(model, tmp_path / "links")


@pytest.mark.parametrize("format", ["pt", "dcp"])
def test_pytorchs_formats_do_not_replace_the_base_of_a_base(format, run, store, tmp_path):
    base, state = tmp_path / f"base.{format}", {"w": torch.ones(2)}
    with chunkpoint.open(store, "first") as first:
        first.save(1, state)
        first.export(1, base, format=format)
    with chunkpoint.open(store, "second") as second:
        second.save(1, state, base=base)
    run.save(1, state, base="second@1")
    with pytest.raises(chunkpoint.InvalidError, match="as its base"):
        run.export(1, base, format=format, overwrite=True)


def test_an_average_of_merges_refuses_an_adapter_with_nan(adapt, run, out):
    model = adapt(llama)
    run.save(1, model).wait()
    model.model.model.layers[1].self_attn.q_proj.lora_B.default.weight.data[0, 0] = torch.nan
    run.save(2, model)
    with pytest.raises(chunkpoint.InvalidError, match=r"q_proj.weight' holds NaN in run@2"):
        run.export(1, out, merge_adapter=True, average=2)
