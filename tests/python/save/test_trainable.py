"""Trainable leaves out only what can be had back, from a base or from the job itself."""

import copy
import warnings

import chunkpoint
import peft
import pytest
import torch
import transformers as hf
from chunkpoint import MismatchError, Trainable
from chunkpoint._models import _checksums
from safetensors.torch import load_file, save_file
from states import assert_same, assert_same_weights, train
from tiny_models import TEXT, bert, gpt2, llama, llava, mixtral, output, vit
from torch import nn

pytestmark = pytest.mark.filterwarnings("error::chunkpoint.CheckpointWarning")

HEAD = ["3.weight", "3.bias"]
STATISTICS = ["1.running_mean", "1.running_var", "1.num_batches_tracked"]


def probe(seed=0):
    """A head over frozen layers."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 2))
    nn.init.normal_(model[1].weight)
    model[:3].requires_grad_(False)
    return model


def state_of(model):
    return {"model": Trainable(model), "optim": torch.optim.SGD(model[3].parameters(), 0.1)}


def held(run, ref="latest"):
    return [name for name in run.load(ref)["model"] if name not in (*HEAD, *STATISTICS)]


def with_base(run, folder, ref="latest", **options):
    """The whole module, as the engine exports it and as the package does."""
    files = [folder / "whole.safetensors", folder / "whole.pt"]
    for file in files:
        run.export(
            ref, file, only="model.", strip="model.", with_base=True, overwrite=True, **options
        )
    found = load_file(files[0])
    torch.testing.assert_close(found, torch.load(files[1]), rtol=0, atol=0)
    return found


def assert_whole(run, folder, model, ref="latest"):
    torch.testing.assert_close(with_base(run, folder, ref), model.state_dict(), rtol=0, atol=0)


@pytest.fixture
def base(tmp_path):
    save_file(probe().state_dict(), tmp_path / "base.safetensors")
    return tmp_path / "base.safetensors"


def test_the_statistics_of_frozen_layers_come_back(run, base, tmp_path):
    model, fresh = probe(), probe(1)
    state = state_of(model)
    train(model, state["optim"])
    run.save(1, state, base=base)
    assert held(run) == []
    run.resume(state_of(fresh))
    assert_same_weights(fresh, model)
    assert_whole(run, tmp_path, model)


def test_without_a_base_a_resume_checks_the_jobs_own_frozen_weights(run):
    model = probe()
    run.save(1, state_of(model))
    assert held(run) == []
    assert run.resume(state_of(probe())).step == 1

    other = probe()
    other[0].weight.data[2, 3] += 1e-6
    other[3].bias.data.zero_()
    before = copy.deepcopy(other)
    with pytest.raises(MismatchError, match=r'frozen model\.0\.weight, which.*allow="base"'):
        run.resume(state_of(other))
    with pytest.raises(MismatchError, match=r"model\.0\.weight"):
        run.load(into={"model": Trainable(other)}, only="model.")
    assert_same_weights(other, before)
    with pytest.warns(chunkpoint.CheckpointWarning, match=r"lacks model\.0\.weight"):
        loaded = run.load(into={"model": Trainable(other)}, only="model.", strict=False)
    assert loaded.missing == ["model.0.weight"]
    run.resume(state_of(other), allow="base")
    assert_same([other[0].weight, other[3].bias], [before[0].weight, model[3].bias])


CHANGES = {
    "in place": lambda weight: torch.no_grad()(weight.add_)(1),
    "behind autograd's back": lambda weight: weight.data[0, 0].neg_(),
    "by swapping rows": lambda weight: weight.data.copy_(weight.data.flip(0)),
    "for new memory": lambda weight: setattr(weight, "data", weight.data * 2),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("first", ["resume", "save", "resume with a base", "save with a base"])
def test_a_frozen_weight_that_the_job_changes_is_saved_from_then_on(run, base, first, change):
    model, fresh = probe(), probe()
    state, given = state_of(model), base if "base" in first else None
    run.resume(state, base=given) if "resume" in first else run.save(0, state, base=given)
    change(model[0].weight)
    for step in (1, 2):
        run.save(step, state)
        assert held(run) == ["0.weight"]
    run.resume(state_of(fresh))
    assert_same_weights(fresh, model)


def test_a_change_before_the_first_save_shows_against_the_base_or_the_marker(run, base):
    model = probe()
    state = state_of(model)
    with torch.no_grad():
        model[0].bias += 1
    run.save(1, state)
    run.save(2, state_of(model), base=base)
    assert held(run, 1) == held(run, 2) == ["0.bias"]


def test_what_was_trained_and_then_frozen_stays_in_every_descendant(store):
    model = probe()
    model[0].requires_grad_(True)
    with chunkpoint.open(store, "first") as run:
        train(model, torch.optim.SGD(model.parameters(), 0.1))
        run.save(1, {"model": Trainable(model)})
        model.zero_grad()
        model[0].requires_grad_(False)
        run.save(2, {"model": Trainable(model)})
    for name, ref in [("first", "latest"), ("fork", "first@3"), ("fork", "latest")]:
        with chunkpoint.open(store, name, keep_last=1) as run:
            state = {"model": Trainable(fresh := probe())}
            run.save(run.resume(state, ref).step + 1, state)
            assert held(run) == ["0.weight", "0.bias"]
            assert_same_weights(fresh, model)


def test_what_a_whole_checkpoint_gave_is_kept_unless_that_is_the_base(store):
    with chunkpoint.open(store, "whole") as run:
        run.save(1, {"model": probe(1)})
    for name, base, count in [("alone", None, 4), ("based", "whole@1", 0)]:
        with chunkpoint.open(store, name) as run:
            state = {"model": Trainable(probe())}
            run.resume(state, "whole@1")
            run.save(2, state, base=base)
            assert len(held(run)) == count
            run.resume({"model": Trainable(fresh := probe(2))})
            assert_same_weights(fresh, probe(1))


@pytest.mark.parametrize("dtypes", [["bfloat16"], ["float16", "float32"], ["float64"]], ids=str)
def test_a_base_that_was_cast_on_loading_is_left_out_and_cast_again(run, base, tmp_path, dtypes):
    model, fresh = probe(), probe(1)
    for dtype in dtypes:
        model.to(getattr(torch, dtype))
        fresh.to(getattr(torch, dtype))
    run.save(1, state_of(model), base=base)
    assert held(run) == []
    run.resume(state_of(fresh))
    assert_same_weights(fresh, model)
    assert_whole(run, tmp_path, model)
    widened = with_base(run, tmp_path, dtype="f64")
    assert_same(widened["0.weight"], model[0].weight.double())


def test_a_base_that_could_hold_the_module_twice_is_never_guessed_at(run, store, tmp_path):
    with chunkpoint.open(store, "pre") as pre:
        pre.save(0, {"ema": probe(1), "net": probe()})
        pre.save(1, {"ema": probe(1), "model": probe()})
    tie = r"under 'ema\.' or under 'net\.'"
    with pytest.warns(chunkpoint.CheckpointWarning, match=tie):
        run.save(1, state_of(probe()), base="pre@0")
    run.save(2, state_of(probe()), base="pre@1")
    assert (len(held(run, 1)), held(run, 2)) == (4, [])
    for step in (1, 2):
        run.resume(state_of(fresh := probe(2)), step)
        assert_same_weights(fresh, probe())
        assert_whole(run, tmp_path, probe(), step)
    with pytest.raises(MismatchError, match=tie):
        run.resume(state_of(probe(2)), 2, base="pre@0", allow="base")


@pytest.mark.parametrize("part", ["inside the base", "inside the module"])
def test_the_base_and_the_module_may_each_be_a_part_of_the_other(run, tmp_path, part):
    def make(seed):
        return probe(seed) if part == "inside the base" else nn.ModuleDict({"net": probe(seed)})

    prefix = "backbone." if part == "inside the base" else ""
    file = tmp_path / "base.safetensors"
    save_file({prefix + name: each for name, each in probe().state_dict().items()}, file)
    run.save(1, {"model": Trainable(make(0))}, base=file)
    assert len(run.load()["model"]) == len(HEAD + STATISTICS)
    run.resume({"model": Trainable(fresh := make(1))})
    assert_same_weights(fresh, make(0))
    assert_whole(run, tmp_path, fresh)


def test_a_rank_can_have_a_trainable_of_its_own(run, base, tmp_path):
    run.save(1, {"own": chunkpoint.PerRank(Trainable(probe()))}, base=base)
    assert list(run.load()["own"][0]) == [*STATISTICS, *HEAD]
    run.resume({"own": chunkpoint.PerRank(Trainable(fresh := probe(1)))})
    assert_same_weights(fresh, probe())
    run.export(1, tmp_path / "own.pt", with_base=True)
    torch.testing.assert_close(torch.load(tmp_path / "own.pt")["own"], [fresh.state_dict()])


@pytest.mark.parametrize(
    ("is_quantized", "is_seen", "buffers"),
    [(True, True, False), (False, True, False), (True, False, False), (True, True, True)],
)
def test_a_buffer_is_left_out_only_as_a_quantized_weight_that_is_known_unchanged(
    run, is_quantized, is_seen, buffers
):
    model = probe()
    model.register_buffer("qweight", torch.arange(20_000))
    model.is_quantized = is_quantized
    state = {"model": Trainable(model, buffers=buffers)}
    if is_seen:
        run.resume(state)
    run.save(1, state)
    model.qweight[7] = 0
    run.save(2, state)
    assert held(run, 1) == ([] if is_quantized and is_seen and not buffers else ["qweight"])
    assert held(run, 2) == ["qweight"]
    assert "1.running_mean" in run.load(1)["model"]


def test_a_model_on_the_meta_device_takes_its_frozen_weights_from_the_base(run, base):
    run.save(1, state_of(probe()))
    run.save(2, state_of(probe()), base=base)
    with torch.device("meta"):
        fresh = probe()
    with pytest.raises(MismatchError, match=r"frozen model\.0\.weight"):
        run.resume(state_of(fresh), 1)
    assert all(each.is_meta for each in fresh.state_dict().values())
    run.resume(state_of(fresh), 2)
    assert_same_weights(fresh, probe())


def tied_llama():
    return llama(tie_word_embeddings=True)


MODELS = {
    llama: "q_proj",
    tied_llama: "q_proj",
    gpt2: "c_proj",
    mixtral: "q_proj",
    llava: "q_proj",
    bert: "query",
    vit: "classifier",
}


def lora(model, target, **settings):
    config = peft.LoraConfig(r=2, target_modules=[target], init_lora_weights=False, **settings)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")
        return peft.get_peft_model(model, config)


@pytest.mark.parametrize("make", MODELS, ids=lambda make: make.__name__)
@pytest.mark.parametrize("is_imported", [False, True], ids=["folder", "imported"])
def test_a_pretrained_folder_supplies_what_is_under_an_adapter(run, tmp_path, make, is_imported):
    folder = base = tmp_path / "base"
    make().save_pretrained(folder)
    if is_imported:
        base = chunkpoint.import_checkpoint(folder, run.store, "base", 0)
    kind = type(make())
    model, fresh = lora(kind.from_pretrained(folder), MODELS[make]), lora(make(), MODELS[make])
    run.save(1, {"model": Trainable(model)}, base=base)
    assert all("lora_" in name for name in run.load()["model"])
    run.resume({"model": Trainable(fresh)})
    assert_same_weights(fresh, model)
    assert_whole(run, tmp_path, model)

    run.export(1, tmp_path / "both", with_base=True, max_shard_size="10KB")
    assert len(list((tmp_path / "both").glob("model-*.safetensors"))) > 1
    (tmp_path / "adapter").mkdir()
    for file in (tmp_path / "both").glob("adapter_*"):
        file.rename(tmp_path / "adapter" / file.name)
    opened = kind.from_pretrained(tmp_path / "both")
    assert_same_weights(opened, kind.from_pretrained(folder))
    assert_same(output(peft.PeftModel.from_pretrained(opened, tmp_path / "adapter")), output(model))


def test_an_adapter_with_its_base_opens_where_the_base_is_not(run, tmp_path):
    llama().save_pretrained(tmp_path / "base")
    pretrained = hf.LlamaForCausalLM.from_pretrained(tmp_path / "base")
    model = lora(pretrained, "q_proj", modules_to_save=["lm_head"], task_type="CAUSAL_LM")
    run.save(1, {"model": Trainable(model)}, base=tmp_path / "base")
    run.export(1, tmp_path / "both", with_base=True)
    (tmp_path / "base").rename(tmp_path / "gone")
    assert_same(output(hf.LlamaForCausalLM.from_pretrained(tmp_path / "both")), output(model))


@pytest.mark.parametrize("name", ["out", "out.safetensors", "out.pt"])
def test_with_base_is_refused_where_it_cannot_be_done(run, tmp_path, base, name):
    model = lora(llama(), "q_proj")
    model.save_pretrained(tmp_path / "adapter")
    chunkpoint.import_checkpoint(tmp_path / "adapter", run.store, "imported", 0)
    run.save(1, {"model": Trainable(model)})
    run.save(2, {"model": {"3.bias": torch.ones(2)}}, base=base)
    for ref, reason in [(1, "base"), (2, "does not say which"), ("imported@0", "does not say")]:
        with pytest.raises(chunkpoint.Error, match=reason):
            run.export(ref, tmp_path / name, with_base=True)
    run.save(3, {"model": probe()})
    run.export(3, tmp_path / name, with_base=True)


@pytest.mark.parametrize("config", ["lora", "adalora"])
def test_every_adapter_is_saved_be_it_frozen_or_inactive(run, config):
    def make(seed):
        torch.manual_seed(0)
        model = llama()
        torch.manual_seed(seed)
        settings = {"target_modules": ["v_proj"], "init_lora_weights": False}
        if config == "lora":
            first, second = peft.LoraConfig(**settings), peft.LoraConfig(**settings)
        else:
            first = peft.AdaLoraConfig(**settings, total_step=4)
            second = peft.AdaLoraConfig(**settings, total_step=4, inference_mode=True)
        model = peft.get_peft_model(model, first)
        model.add_adapter("spare", second)
        return model

    run.save(1, {"model": Trainable(make(1))})
    assert not any("base_layer" in name for name in run.load()["model"])
    run.resume({"model": Trainable(fresh := make(2))})
    assert_same_weights(fresh, make(1))


def test_an_adapters_export_has_the_statistics_of_its_frozen_base(run, tmp_path):
    model = lora(probe(), "0")
    model.train()(torch.randn(8, 4) + 3)
    run.save(1, {"model": Trainable(model)})
    run.export(1, tmp_path / "out")
    opened, x = peft.PeftModel.from_pretrained(probe(), tmp_path / "out"), torch.randn(3, 4)
    assert_same(opened.eval()(x), model.eval()(x))


QUANTIZED = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "fp4, twice": {"load_in_4bit": True, "bnb_4bit_use_double_quant": True},
    "int8": {"load_in_8bit": True},
    "torchao": None,
}


def qlora(folder, way):
    """A model that has been quantized on loading, with its optimizer."""
    torch.manual_seed(0)
    if QUANTIZED[way]:
        config = hf.BitsAndBytesConfig(**QUANTIZED[way])
    else:
        config = hf.TorchAoConfig(
            pytest.importorskip("torchao.quantization").Int8WeightOnlyConfig()
        )
    model = hf.LlamaForCausalLM.from_pretrained(
        folder, quantization_config=config, device_map={"": "cpu"}, dtype=torch.bfloat16
    )
    if QUANTIZED[way]:
        model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    model = lora(model, "q_proj", task_type="CAUSAL_LM").train()
    return model, torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.01)


def losses(model, optimizer):
    ids, found = torch.arange(16).view(2, 8), []
    for _ in range(2):
        optimizer.zero_grad()
        found.append(model(ids, labels=ids).loss)
        found[-1].backward()
        optimizer.step()
    return found


@pytest.mark.parametrize("way", QUANTIZED)
@pytest.mark.parametrize("saving", ["with its base", "without a base", "whole"])
def test_qlora_resumes_exactly(run, tmp_path, way, saving):
    def pretrained(name):
        config = hf.LlamaConfig(**{**TEXT, "hidden_size": 64, "intermediate_size": 64})
        hf.LlamaForCausalLM(config).save_pretrained(tmp_path / name)
        return tmp_path / name

    def state(job):
        return {"model": job[0] if saving == "whole" else Trainable(job[0]), "optim": job[1]}

    folder, other = pretrained("base"), pretrained("other")
    job = qlora(folder, way)
    run.resume(state(job), base=folder if saving == "with its base" else None)
    losses(*job)
    run.save(2, state(job))
    run.resume(state(fresh := qlora(folder, way)))
    assert_same(losses(*fresh), losses(*job))
    if saving == "whole":
        return
    weights = [name for name in run.load()["model"] if name.endswith(".weight")]
    assert all("lora_" in name for name in weights)
    with pytest.raises(MismatchError, match=r"frozen .*_proj"):
        run.resume(state(qlora(other, way)))
    with pytest.raises(chunkpoint.Error, match="base"):
        run.export(2, tmp_path / "whole.safetensors", with_base=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.uint8])
def test_a_devices_fingerprint_shows_the_changes_that_training_makes(dtype):
    values = (torch.rand(300, 301, generator=torch.Generator().manual_seed(0)) * 99).to(dtype)
    for tensor in (values, values.view(-1)[1:], values.t(), values[:3, :3]):
        mark = _checksums.fingerprint(tensor)
        assert torch.equal(mark, _checksums.fingerprint(tensor))
        for change in (torch.Tensor.neg_, lambda t: t.copy_(t.flip(0)), lambda t: t[-1].add_(1)):
            before = tensor.clone()
            change(tensor)
            assert not torch.equal(mark, _checksums.fingerprint(tensor))
            tensor.copy_(before)


@pytest.mark.parametrize("wrap", [Trainable, lambda model: model], ids=["trainable", "whole"])
def test_a_merged_adapter_is_refused_since_it_would_count_twice(run, wrap):
    model = lora(llama(), "q_proj")
    run.save(1, {"model": wrap(model)})
    model.merge_adapter()
    for call in (run.resume, lambda state: run.save(2, state)):
        with pytest.raises(chunkpoint.InvalidError, match=r'"default" is merged.*unmerge_adapter'):
            call({"model": wrap(model)})


def test_a_new_head_that_an_adapter_has_copied_need_not_be_made_again(run, tmp_path):
    llama().save_pretrained(tmp_path / "base")

    def classifier():
        model = hf.LlamaForSequenceClassification.from_pretrained(tmp_path / "base")
        return lora(model, "q_proj", task_type="SEQ_CLS")

    run.save(1, {"model": Trainable(model := classifier())})
    run.resume({"model": Trainable(fresh := classifier())})
    assert_same_weights(fresh, model)
    run.export(1, tmp_path / "ours")
    model.save_pretrained(tmp_path / "theirs")
    files = [tmp_path / each / "adapter_model.safetensors" for each in ("ours", "theirs")]
    assert load_file(files[0]).keys() == load_file(files[1]).keys()


@pytest.mark.parametrize("wrap", [Trainable, lambda model: model], ids=["trainable", "plain"])
def test_an_evaluator_needs_only_the_right_frozen_weights(run, wrap):
    run.save(1, {"model": Trainable(probe())})
    model = probe().requires_grad_(True)
    model[3].weight.data.zero_()
    assert run.load(into={"model": wrap(model)}) == ([], [])
    assert_same_weights(model, probe())
    with pytest.raises(MismatchError, match=r"model\.0\.weight"):
        run.load(into={"model": wrap(probe(1))})
