"""Exports that transformers and PEFT open, compared with what their own save_pretrained writes."""

import copy

import chunkpoint
import peft
import pytest
import torch
import transformers as hf
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from tiny_models import (
    SMALL,
    bert,
    contents,
    gpt2,
    llama,
    llava,
    mixtral,
    output,
    t5,
    vit,
)
from tokenizers import Tokenizer, models, pre_tokenizers

pytestmark = pytest.mark.filterwarnings("error::chunkpoint.CheckpointWarning")


def train(model):
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter) / 10)
    return model


def opens_as(model, folder):
    loaded, report = type(model).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(output(loaded), output(model))
    return loaded


def tokenizer():
    words = Tokenizer(models.WordLevel({"?": 0, "a": 1, "b": 2}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, unk_token="?")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.mark.parametrize("make", [llama, gpt2, mixtral, llava, t5, bert, vit])
def test_the_command_writes_what_save_pretrained_would(make, run, store, command, out, tmp_path):
    model = train(make())
    run.save(1, {"model": model, "optim": torch.optim.SGD(model.parameters()), "step": 1}).wait()
    command("export", store, "run", out)
    opens_as(model, out)
    model.save_pretrained(tmp_path / "theirs")
    assert contents(out) == contents(tmp_path / "theirs")


def test_weights_that_are_joined_on_disk_stay_apart_and_still_open(run, out):
    model = train(hf.NomicBertModel(hf.NomicBertConfig(**SMALL, vocab_size=32)))
    run.save(1, model)
    with pytest.warns(chunkpoint.CheckpointWarning, match="the layout that they have in memory"):
        run.export(1, out)
    opens_as(model, out)


def test_a_published_model_is_tuned_and_exported_with_its_tokenizer(run, out):
    def embed(model, words):
        with torch.no_grad():
            return model.eval()(**words("Save early, save often.", return_tensors="pt"))[0]

    files = ["model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json"]
    base = snapshot_download("sentence-transformers/all-MiniLM-L6-v2", allow_patterns=files)
    model, words = hf.AutoModel.from_pretrained(base), hf.AutoTokenizer.from_pretrained(base)
    run.save(1, {**tuned(model), "tokenizer": words}, base=base)
    run.export("latest", out, max_shard_size="30MB")
    loaded = hf.AutoModel.from_pretrained(out), hf.AutoTokenizer.from_pretrained(out)
    torch.testing.assert_close(embed(*loaded), embed(model, words), rtol=1e-4, atol=1e-4)


def test_a_model_and_its_base_go_to_s3(run, s3_server, s3_store, out):
    model = mixtral()
    run.save(0, model)
    run.save(1, {**tuned(model), "tokenizer": tokenizer()}, base="run@0")
    run.export(1, s3_store, max_shard_size="8KB")
    client, prefix = s3_server.client(), s3_store.split("/", 3)[3]
    out.mkdir()
    for item in client.list_objects_v2(Bucket=s3_server.bucket, Prefix=prefix)["Contents"]:
        body = client.get_object(Bucket=s3_server.bucket, Key=item["Key"])["Body"]
        (out / item["Key"].removeprefix(f"{prefix}/")).write_bytes(body.read())
    opens_as(model, out)


def test_a_cast_and_shards_keep_the_config_true(run, store, command, out, tmp_path):
    model = llama(tie_word_embeddings=True)
    run.save(1, {"model": model, "ema": train(copy.deepcopy(model))}).wait()
    flags = ["--dtype", "bf16", "--max-shard-size", "4KB"]
    command("export", store, "run", out, "--only", "model.", "--strip", "model.", *flags)
    assert len(list(out.glob("model-*.safetensors"))) > 2
    loaded = hf.AutoModelForCausalLM.from_pretrained(out)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    torch.testing.assert_close(loaded.state_dict(), model.bfloat16().state_dict(), rtol=0, atol=0)

    command("import", out, store, "imported@0")
    run.export("imported", tmp_path / "again", dtype=torch.float16)
    assert hf.AutoModelForCausalLM.from_pretrained(tmp_path / "again").dtype == torch.float16


def test_each_part_of_a_composite_gets_its_own_config(run, tmp_path):
    model = torch.nn.ModuleDict({"encoder": vit(), "llm": llava(), "bridge": torch.nn.Linear(2, 2)})
    run.save(1, {"model": torch.nn.DataParallel(model)})
    for path in ("encoder", "llm", "llm.model.language_model", "llm.model.vision_tower"):
        run.export(1, tmp_path / path, only=f"model.{path}")
        opens_as(model.get_submodule(path), tmp_path / path)

    with pytest.warns(chunkpoint.CheckpointWarning, match="'model.encoder.' .*'model.llm.' "):
        run.export(1, tmp_path / "all")
    assert "model.bridge.bias" in load_file(tmp_path / "all" / "model.safetensors")
    with pytest.raises(chunkpoint.InvalidError, match="choose one transformers model"):
        run.export(1, tmp_path / "which", format="transformers")


def test_a_later_save_has_what_changed_in_between(run, out):
    model, words = llama(), tokenizer()
    images = hf.WhisperFeatureExtractor(feature_size=8)
    state = {"model": model, "text": {"tokenizer": words}, "extractor": images}
    run.save(1, state)
    words.add_tokens(["c"])
    words.chat_template = "{{ messages }}"
    model.resize_token_embeddings(40, mean_resizing=False)
    model.generation_config.max_new_tokens = 3
    run.save(2, state)
    run.export(2, out)
    assert opens_as(model, out).generation_config.max_new_tokens == 3
    loaded = hf.AutoTokenizer.from_pretrained(out)
    assert (loaded("b c a").input_ids, loaded.chat_template) == ([2, 3, 1], "{{ messages }}")
    assert hf.AutoFeatureExtractor.from_pretrained(out).feature_size == 8

    assert run.resume({**state, "added": tokenizer()}).skipped == []
    assert state["text"]["tokenizer"] is words
    assert (
        run.load(2)["text"]["tokenizer"]["tokenizer.json"] == (out / "tokenizer.json").read_bytes()
    )


def test_a_processor_is_exported_whole(run, out):
    processor = hf.Wav2Vec2Processor(hf.Wav2Vec2FeatureExtractor(sampling_rate=8000), tokenizer())
    run.save(1, {"model": llama(), "processor": processor})
    processor.tokenizer.add_tokens(["c"])
    run.save(2, {"model": llama(), "processor": processor})
    run.export(2, out)
    loaded = hf.AutoProcessor.from_pretrained(out)
    assert (loaded.feature_extractor.sampling_rate, loaded.tokenizer("c").input_ids) == (8000, [3])


def test_a_model_takes_the_tokenizer_nearest_to_it(run, out):
    parts = {name: {"model": gpt2(), "tokenizer": tokenizer()} for name in ("student", "teacher")}
    parts["teacher"]["tokenizer"].add_tokens(["c"])
    run.save(1, parts)
    run.export(1, out, only="teacher.model.")
    assert hf.AutoTokenizer.from_pretrained(out)("c").input_ids == [3]


def test_a_model_that_cannot_be_described_is_still_saved(run, out):
    model = llama()
    model.config.hook = object()
    run.save(1, {"model": model})
    with pytest.raises(chunkpoint.Error, match="not JSON serializable"):
        run.export(1, out)
    run.export(1, out, format="safetensors")
    assert "model.lm_head.weight" in load_file(out / "model.safetensors")


def tuned(model):
    model.requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(".1." in name and "expert" not in name)
    return {"model": chunkpoint.Trainable(train(model))}


@pytest.mark.parametrize("make", [gpt2, mixtral])
@pytest.mark.parametrize("kind", ["saved", "imported", "folder"])
def test_a_delta_is_exported_with_its_base(make, kind, run, store, command, out, tmp_path):
    model, base = make(), tmp_path / "base"
    # Like GPT-2 on the Hub, this base has no head and so no "transformer." in its names.
    (model.transformer if make is gpt2 else model).save_pretrained(base)
    if kind == "saved":
        base = f"run@{run.save(0, {'net': model}).wait().id}"
    elif kind == "imported":
        command("import", base, store, "base@0")
        base = "base@0"
    run.save(1, tuned(model), base=base).wait()
    command("export", store, "run@1", out)
    opens_as(model, out)


def test_a_base_that_is_absent_or_changed_is_refused(run, out, tmp_path):
    model, base = llama(), tmp_path / "base"
    model.save_pretrained(base)
    run.save(1, tuned(model))
    with pytest.raises(chunkpoint.NotFoundError, match="names no base"):
        run.export(1, out)

    run.save(2, tuned(model), base=base)
    model.resize_token_embeddings(40, mean_resizing=False)
    run.save(3, tuned(model))
    run.export(3, tmp_path / "grown")
    assert torch.equal(output(type(model).from_pretrained(tmp_path / "grown")), output(model))

    llama().save_pretrained(base)
    with pytest.raises(chunkpoint.InvalidError, match="weights have changed"):
        run.export(2, out)
    assert not out.exists()


ADAPTERS = {
    "lora": lambda: peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"]),
    "dora": lambda: peft.LoraConfig(
        target_modules=["v_proj"], use_dora=True, task_type="CAUSAL_LM"
    ),
    "ia3": lambda: peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[]),
    "vera": lambda: peft.VeraConfig(r=4, target_modules=["q_proj"]),
    "prompt": lambda: peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"),
}


@pytest.mark.parametrize(
    "wrap", [lambda model: model, chunkpoint.Trainable], ids=["all", "trained"]
)
@pytest.mark.parametrize("method", ADAPTERS)
def test_an_adapter_is_what_peft_would_write(method, wrap, run, store, command, out, tmp_path):
    base = llama()
    model = train(peft.get_peft_model(copy.deepcopy(base), ADAPTERS[method]()))
    run.save(1, {"model": wrap(model)}).wait()
    command("export", store, "run", out)
    assert torch.equal(output(peft.PeftModel.from_pretrained(base, out)), output(model))
    model.save_pretrained(tmp_path / "theirs")
    assert contents(out) == contents(tmp_path / "theirs")


def test_several_adapters_get_a_folder_each(run, out, tmp_path):
    base = llama()
    model = train(peft.get_peft_model(copy.deepcopy(base), ADAPTERS["lora"]()))
    model.add_adapter("other", ADAPTERS["lora"]())
    model.set_adapter("other")
    run.save(1, {"model": train(model)})
    run.export(1, out)
    model.save_pretrained(tmp_path / "theirs")
    assert contents(out) == contents(tmp_path / "theirs")

    model.base_model.model.model.norm.requires_grad_(True)
    run.save(2, {"model": chunkpoint.Trainable(train(model))})
    run.export(2, tmp_path / "trained", format="peft")
    loaded = peft.PeftModel.from_pretrained(base, tmp_path / "trained")
    assert torch.equal(output(loaded), output(model))
    assert (tmp_path / "trained" / "default" / "adapter_model.safetensors").exists()
    with pytest.raises(chunkpoint.InvalidError, match="PEFT reads no shards"):
        run.export(2, tmp_path / "cut", max_shard_size="1KB")


def test_an_adapter_that_transformers_added_opens_in_peft(run, out):
    base = llama()
    model = copy.deepcopy(base)
    model.add_adapter(ADAPTERS["lora"]())
    run.save(1, {"model": train(model)})
    run.export(1, out)
    assert torch.equal(output(peft.PeftModel.from_pretrained(base, out)), output(model))


def test_an_adapter_carries_embeddings_that_have_grown(run, out, tmp_path):
    llama().save_pretrained(tmp_path / "base")

    def grown():
        model = hf.LlamaForCausalLM.from_pretrained(tmp_path / "base")
        model.resize_token_embeddings(40, mean_resizing=False)
        return model

    model = train(peft.get_peft_model(grown(), ADAPTERS["dora"]()))
    run.save(1, {"model": chunkpoint.Trainable(model)})
    run.export(1, out)
    assert torch.equal(output(peft.PeftModel.from_pretrained(grown(), out)), output(model))


@pytest.mark.parametrize("safe", [True, False])
def test_an_adapters_file_loads_into_the_active_adapter(safe, out):
    def wrapped():
        config = peft.LoraConfig(
            init_lora_weights=False, use_dora=True, modules_to_save=["lm_head"]
        )
        return peft.get_peft_model(llama(), config)

    saved, fresh = wrapped(), wrapped()
    saved.save_pretrained(out, safe_serialization=safe)
    assert chunkpoint.load(out, into=chunkpoint.Trainable(fresh)) == ([], [])
    adapters = map(peft.get_peft_model_state_dict, (fresh, saved))
    torch.testing.assert_close(*adapters, rtol=0, atol=0)
