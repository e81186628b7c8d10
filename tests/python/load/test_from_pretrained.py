"""A model from a store is the one that an export and the class's own from_pretrained give."""

import importlib
import tempfile

import chunkpoint
import peft
import pytest
import tiny_models
import torch
import transformers as hf
from chunkpoint import InvalidError, MismatchError, NotFoundError, Trainable
from chunkpoint.transformers import from_pretrained
from tiny_models import IDS, llama, mixtral, output

CAUSAL = hf.AutoModelForCausalLM


def facts(model):
    tensors = {**model.state_dict(keep_vars=True), **dict(model.named_buffers())}
    firsts = {id(tensor): name for name, tensor in reversed(tensors.items())}
    return {
        "class": type(model).__name__,
        "training": [part.training for part in model.modules()],
        "config": {**model.config.to_dict(), "_name_or_path": None},
        "generation": model.can_generate() and model.generation_config.to_dict(),
        "tensors": {
            name: (each.dtype, each.requires_grad, firsts[id(each)], each.tolist())
            for name, each in tensors.items()
        },
    }


@pytest.fixture
def compare(run, store, tmp_path):
    def call(cls, only=None, strict=True, **kwargs):
        folder = tempfile.mkdtemp(dir=tmp_path)
        run.export("latest", folder, only=only)
        model = from_pretrained(cls, store, "run@latest", only=only, strict=strict, **kwargs)
        assert facts(model) == facts(cls.from_pretrained(folder, **kwargs))
        return model

    return call


@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral", "llava", "t5", "bert", "vit"])
def test_a_saved_model_comes_back_as_from_its_export(run, compare, name):
    model = getattr(tiny_models, name)()
    run.save(1, {"model": model, "optim": torch.optim.AdamW(model.parameters())})
    assert torch.equal(output(compare(type(model))), output(model))
    compare(type(model), dtype=torch.float16)


@pytest.mark.parametrize("cls", [CAUSAL, hf.LlamaForCausalLM, hf.AutoModel])
def test_arguments_and_the_generation_config_count(run, compare, cls):
    model = llama(tie_word_embeddings=True).bfloat16()
    model.generation_config.update(do_sample=True, temperature=0.25)
    run.save(1, {"model": model})
    assert compare(cls).name_or_path == ""
    compare(cls, dtype="auto", use_cache=False, pad_token_id=3, attn_implementation="eager")
    compare(cls, dtype="float32", device_map="cpu", generation_config=hf.GenerationConfig())
    compare(cls, config=llama(tie_word_embeddings=True, rms_norm_eps=0.5).config)


def test_large_weights_can_be_trained_on(run, compare):
    config = hf.LlamaConfig(**{**tiny_models.TEXT, "vocab_size": 4096})
    run.save(1, hf.LlamaForCausalLM(config))
    model = compare(CAUSAL)
    before = model(IDS, labels=IDS).loss
    before.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert model(IDS, labels=IDS).loss < before


def test_the_text_model_of_a_larger_one_can_be_had(run, compare):
    sizes = {**tiny_models.TEXT, "head_dim": 8, "pad_token_id": 0}
    config = hf.Llama4Config(
        text_config={**sizes, "intermediate_size_mlp": 8, "num_local_experts": 2},
        vision_config={**tiny_models.VISION, "vision_output_dim": 8, "projector_input_dim": 8},
    )
    run.save(1, hf.Llama4ForConditionalGeneration(config))
    assert type(compare(CAUSAL)) is hf.Llama4ForCausalLM


def test_a_pattern_picks_the_winner_of_a_sweep(any_store):
    models = [llama() for _ in range(3)]
    for index, loss in enumerate([2, 1, 3]):
        with chunkpoint.open(any_store, f"sweep/{index}", keep_best=("loss", "min", 1)) as run:
            run.save(1, models[index], {"loss": loss})
    with chunkpoint.Store(any_store) as opened:
        for store in (any_store, opened):
            best = from_pretrained(CAUSAL, store, "sweep/*@best")
            assert torch.equal(output(best), output(models[1]))
        assert len(opened.runs()) == 3


def test_one_of_several_models_must_be_named(run, store, compare):
    run.save(1, {"model": llama(), "ema": (ema := llama())}).wait()
    for only in (None, "teacher"):
        with pytest.raises(InvalidError, match=r"choose one model of run@1 with `only`.*'ema\.'"):
            from_pretrained(CAUSAL, store, "run", only=only)
    assert torch.equal(output(compare(CAUSAL, only="ema")), output(ema))
    compare(hf.AutoModel, only="ema.model.")


def test_a_checkpoint_without_a_model_says_so(run, store):
    run.save(1, llama().state_dict()).wait()
    with pytest.raises(InvalidError, match="run@1 was neither saved from a transformers"):
        from_pretrained(CAUSAL, store, "run")
    with pytest.raises(InvalidError, match="takes a model class"):
        from_pretrained(hf.AutoTokenizer, store, "run")
    with pytest.raises(InvalidError, match="leave out variant"):
        from_pretrained(CAUSAL, store, "run", variant="fp16")


def test_no_weight_is_random_unless_that_is_asked_for(run, store):
    run.save(1, model := llama()).wait()
    classifier = hf.AutoModelForSequenceClassification
    with pytest.raises(MismatchError, match=r"it lacks score\.weight.*strict=False"):
        from_pretrained(classifier, store, "run")
    with pytest.raises(MismatchError, match=r"it lacks model\.layers\.2"):
        from_pretrained(CAUSAL, store, "run", num_hidden_layers=3)
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        from_pretrained(CAUSAL, store, "run", vocab_size=40)
    made, info = from_pretrained(classifier, store, "run", strict=False, output_loading_info=True)
    assert info["missing_keys"] == {"score.weight"}
    assert torch.equal(output(made.model), output(model.model))


@pytest.mark.parametrize("make", [llama, mixtral])
def test_damage_is_an_error(run, store, make):
    run.save(1, model := make()).wait()
    real = chunkpoint._engine._handles.Stored.fill

    def fill(stored, batch):
        if any("layers.1.mlp" in str(name) for name in batch.names):
            raise chunkpoint.CorruptError("a rotten chunk")
        real(stored, batch)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunkpoint._engine._handles.Stored, "fill", fill)
        with pytest.raises(chunkpoint.CorruptError, match="a rotten chunk"):
            from_pretrained(type(model), store, "run")


@pytest.mark.parametrize("form", ["shards", "pickle", "nested"])
def test_an_imported_folder_comes_back(store, tmp_path, form):
    model, top = (mixtral if form == "shards" else tiny_models.gpt2)(), tmp_path / "model"
    options = {"subfolder": "text"} if form == "nested" else {}
    model.save_pretrained(top / options.get("subfolder", ""), max_shard_size="8KB")
    if form == "pickle":
        for path in top.glob("model*"):
            path.unlink()
        torch.save(model.state_dict(), top / "pytorch_model.bin")
    if form == "nested":
        llama().save_pretrained(top / "other")
    chunkpoint.import_checkpoint(top, store, "base", 0)
    made = from_pretrained(CAUSAL, store, "base@0", **options)
    assert facts(made) == facts(CAUSAL.from_pretrained(top, **options))
    if form == "nested":
        with pytest.raises(NotFoundError, match="choose a `subfolder` of other, text"):
            from_pretrained(CAUSAL, store, "base@0")


@pytest.mark.parametrize("base", ["path", "import", "save", None])
def test_frozen_weights_come_from_the_base(run, store, tmp_path, compare, base):
    mixtral().save_pretrained(path := tmp_path / "base")
    model = CAUSAL.from_pretrained(path, dtype=torch.bfloat16).float()
    if base == "import":
        chunkpoint.import_checkpoint(path, store, "base", 0)
    elif base == "save":
        with chunkpoint.open(store, "base") as other:
            other.save(0, {"net": model})
    model.model.requires_grad_(False)
    model.lm_head.weight.data += 1
    given = {"path": path, None: None}.get(base, "base@0")
    run.resume(state := {"model": Trainable(model)}, base=given)
    run.save(1, state).wait()
    assert "model.norm.weight" not in run.load()["model"]
    if base:
        assert torch.equal(output(compare(CAUSAL)), output(model))
    if base == "path":
        mixtral().save_pretrained(path)
    if base in ("path", None):
        with pytest.raises(NotFoundError, match="has changed" if base else "has no base for"):
            from_pretrained(CAUSAL, store, "run")


def adapted(model, **settings):
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, **settings)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("cls", [CAUSAL, hf.LlamaForCausalLM, peft.AutoPeftModelForCausalLM])
@pytest.mark.parametrize("held", ["all", "base", "adapter", "import"])
def test_an_adapter_comes_back_on_its_base(run, store, tmp_path, compare, cls, held):
    llama().save_pretrained(path := tmp_path / "base")
    model = adapted(CAUSAL.from_pretrained(path), task_type="CAUSAL_LM")
    if held == "import":
        model.save_pretrained(tmp_path / "adapter")
        chunkpoint.import_checkpoint(tmp_path / "adapter", store, "run", 1)
    else:
        state = {"model": model if held == "all" else Trainable(model)}
        run.save(1, state, base=path if held == "base" else None)
    assert torch.equal(output(compare(cls)), output(model))
    compare(cls, dtype=torch.bfloat16)
    llama().save_pretrained(path)
    if held == "all":
        assert torch.equal(output(from_pretrained(cls, store, "run")), output(model))
    elif held == "adapter":
        with pytest.raises(MismatchError, match="trained on other weights"):
            from_pretrained(cls, store, "run")
        compare(cls, strict=False)


def test_an_adapter_that_changes_its_base_is_on_the_right_one(run, tmp_path, compare):
    llama().save_pretrained(tmp_path / "base")
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights="pissa")
    model = peft.get_peft_model(CAUSAL.from_pretrained(tmp_path / "base"), config)
    run.save(1, Trainable(model))
    assert torch.equal(output(compare(peft.AutoPeftModel)), output(model))
    compare(CAUSAL)


def test_a_trainers_adapter_brings_its_new_head_and_embeddings(store, tmp_path):
    llama(pad_token_id=0).save_pretrained(tmp_path / "base")
    cls = hf.AutoModelForSequenceClassification
    model = cls.from_pretrained(tmp_path / "base", num_labels=3)
    model.resize_token_embeddings(40)
    model = adapted(model, task_type="SEQ_CLS")
    args = hf.TrainingArguments(tmp_path / "out", max_steps=1, learning_rate=0.1, use_cpu=True)
    trainer = hf.Trainer(model, args, train_dataset=[{"input_ids": IDS[0], "labels": 2}])
    chunkpoint.transformers.enable(trainer, store, "sft")
    trainer.train()
    for each in (cls, peft.AutoPeftModelForSequenceClassification):
        assert torch.equal(output(from_pretrained(each, store, "sft")), output(model))


def test_an_adapter_leaves_no_weight_random_either(run, store, tmp_path):
    llama().save_pretrained(tmp_path / "base")
    classifier = hf.AutoModelForSequenceClassification
    run.save(1, Trainable(adapted(classifier.from_pretrained(tmp_path / "base")))).wait()
    with pytest.raises(MismatchError, match=r"it lacks score\.weight"):
        from_pretrained(classifier, store, "run")

    model = adapted(CAUSAL.from_pretrained(tmp_path / "base"), task_type="CAUSAL_LM")
    model.peft_config["default"].target_modules = {"q_proj", "v_proj"}
    model.save_pretrained(tmp_path / "short")
    chunkpoint.import_checkpoint(tmp_path / "short", store, "short", 0)
    for cls in (CAUSAL, peft.AutoPeftModelForCausalLM):
        with pytest.raises(MismatchError, match=r"it lacks .*v_proj\.lora_A"):
            from_pretrained(cls, store, "short")


def test_a_models_own_code_runs_only_if_it_is_trusted(run, store, tmp_path, monkeypatch):
    (tmp_path / "own_model.py").write_text(
        "import torch, transformers\n"
        "class OwnConfig(transformers.PretrainedConfig):\n"
        "    model_type = 'own'\n"
        "class OwnModel(transformers.PreTrainedModel):\n"
        "    config_class = OwnConfig\n"
        "    def __init__(self, config):\n"
        "        super().__init__(config)\n"
        "        self.layer = torch.nn.Linear(2, 2)\n"
        "        self.post_init()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(hf.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    own = importlib.import_module("own_model")
    own.OwnConfig.register_for_auto_class()
    own.OwnModel.register_for_auto_class("AutoModel")
    run.save(1, model := own.OwnModel(own.OwnConfig())).wait()
    with pytest.raises(ValueError, match="trust_remote_code"):
        from_pretrained(hf.AutoModel, store, "run", trust_remote_code=False)
    made = from_pretrained(hf.AutoModel, store, "run", trust_remote_code=True)
    assert torch.equal(made.layer.weight, model.layer.weight)
