"""Modules that have a say in how they are loaded, and models on the meta device."""

import bitsandbytes as bnb
import chunkpoint
import pytest
import torch
import zoo_modules
from chunkpoint._load import _module_plan
from torch import nn
from zoo import assert_same, facts
from zoo_modules import MODULES, WIDTH

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


def built(name, seed, is_saving=False):
    torch.manual_seed(seed)
    kind = MODULES[name]
    return kind.build(is_saving) if kind.changes else kind.build()


def shown(model):
    """With the tensors' identities, which an optimizer depends on."""
    held = [(id(each), type(each)) for each in (*model.parameters(), *model.buffers())]
    return dict(facts([model.state_dict(), held]))


@pytest.mark.parametrize(
    "name",
    [
        "lazy",
        "QAT",
        "observed",
        "converted",
        "dynamic",
        "older version",
        "older names",
        "older weight norm",
        "growing",
        "renaming hooks",
        "metrics",
        "odd buffers",
        "tensor as extra state",
        "torchao int8",
        "bitsandbytes int8",
    ],
)
def test_a_refused_resume_takes_back_what_hooks_did(run, name):
    saved = built(name, 0, is_saving=True)
    saved(torch.randn(4, WIDTH))
    run.save(1, {"model": saved, "head": torch.ones(2)})
    model, twin = built(name, 1), built(name, 1)
    before = shown(model)
    with pytest.raises(chunkpoint.MismatchError, match=r'fit: "head" was saved with the shape'):
        run.resume({"model": model, "head": torch.ones(3)})
    assert_same(shown(model), before)
    outputs = []
    for each in (model, twin):
        torch.manual_seed(2)
        outputs.append(each(torch.randn(4, WIDTH)))
    assert torch.equal(*outputs)


def pair(hook=None):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    if hook:
        model.register_load_state_dict_pre_hook(hook)
    return model


@pytest.mark.parametrize("budget", [0, _module_plan.TRIAL_BYTES], ids=["large", "small"])
def test_a_hook_may_swap_two_entries(run, monkeypatch, budget):
    def swap(_module, state, prefix, *_):
        state["0.weight"], state["1.weight"] = state["1.weight"], state["0.weight"]
        state["0.bias"] = state["0.bias"].mul_(2)

    monkeypatch.setattr(_module_plan, "TRIAL_BYTES", budget)
    saved, model = pair(), pair(swap)
    run.save(1, {"model": saved})
    run.resume({"model": model})
    assert torch.equal(model[0].weight, saved[1].weight)
    assert torch.equal(model[1].weight, saved[0].weight)
    assert torch.equal(model[0].bias, saved[0].bias * 2)


def test_a_hook_that_refuses_entries_that_fit_leaves_everything_unchanged(run):
    def refuse(*_):
        raise ValueError("another vocabulary")

    run.save(1, {"first": pair(), "second": pair()})
    state = {"first": pair(), "second": pair(refuse)}
    before = shown(nn.ModuleDict(state))
    with pytest.raises(chunkpoint.MismatchError, match="another vocabulary"):
        run.resume(state)
    assert_same(shown(nn.ModuleDict(state)), before)


def test_hooks_whose_entries_fit_do_not_run_for_a_resume_that_is_refused(run):
    calls = []
    run.save(1, {"model": pair(), "head": torch.ones(2)})
    model = pair(lambda *_: calls.append("hook"))
    with pytest.raises(chunkpoint.MismatchError, match="head"):
        run.resume({"model": model, "head": torch.ones(3)})
    assert not calls
    run.resume({"model": model, "head": torch.ones(2)})
    assert calls == ["hook"]


def test_a_layer_that_does_not_load_all_that_it_saves_is_refused_unchanged(run):
    def layer(seed):
        torch.manual_seed(seed)
        return bnb.nn.Linear4bit(WIDTH, WIDTH, quant_type="nf4").to("cpu")

    run.save(1, {"model": layer(0)})
    model = layer(1)
    before = shown(model)
    with pytest.raises(chunkpoint.MismatchError, match="does not take its own"):
        run.resume({"model": model})
    assert_same(shown(model), before)


def test_a_new_tie_of_other_values_is_refused_under_a_hook_too(run):
    run.save(1, {"model": pair()})
    model = pair(lambda *_: None)
    model[1].weight = model[0].weight
    with pytest.raises(chunkpoint.MismatchError, match="share one tensor"):
        run.resume({"model": model})


def test_frozen_weights_from_a_base_pass_through_the_hooks(store):
    def make(seed):
        frozen = built("renaming hooks", seed).requires_grad_(False)
        return nn.Sequential(frozen, nn.Linear(WIDTH, 2))

    saved, model, x = make(0), make(1), torch.randn(4, WIDTH)
    with chunkpoint.open(store, "base") as run:
        run.save(1, {"model": saved})
    with chunkpoint.open(store, "tuned") as run:
        run.save(1, {"model": chunkpoint.Trainable(saved)}, base="base@1")
        run.resume({"model": chunkpoint.Trainable(model)}, base="base@1")
    assert torch.equal(model(x), saved(x))


@pytest.mark.parametrize("name", ["recurrent", "old weight norm", "tied", "Llama"])
def test_a_refused_resume_leaves_a_model_on_the_meta_device(run, name):
    run.save(1, {"model": built(name, 0), "head": torch.ones(2)})
    with torch.device("meta"):
        model = built(name, 1)
    held = [*model.parameters(), *model.buffers()]
    with pytest.raises(chunkpoint.MismatchError, match="head"):
        run.resume({"model": model, "head": torch.ones(3)})
    assert list(map(id, held)) == list(map(id, [*model.parameters(), *model.buffers()]))
    assert all(each.is_meta for each in held)


def test_a_meta_model_gets_its_rotary_buffers_and_its_optimizer_trains_it(run):
    def job():
        model = zoo_modules.llama(tie_word_embeddings=True)
        return {"model": model, "optim": torch.optim.AdamW(model.parameters())}

    def step(state):
        ids = torch.arange(12).view(2, 6)
        state["optim"].zero_grad()
        state["model"](input_ids=ids, labels=ids).loss.backward()
        state["optim"].step()
        return dict(facts([[*state["model"].parameters()], [*state["model"].buffers()]]))

    unbroken = job()
    step(unbroken)
    run.save(1, unbroken)
    with torch.device("meta"):
        resumed = job()
    run.resume(resumed)
    assert_same(step(resumed), step(unbroken))
    assert resumed["model"].lm_head.weight is resumed["model"].model.embed_tokens.weight


def test_a_parameter_on_the_meta_device_keeps_its_class_and_its_hooks(run):
    class Tagged(nn.Parameter):
        pass

    run.save(1, {"model": (saved := nn.Linear(2, 2))})
    model, calls = nn.Linear(2, 2, device="meta"), []
    model.weight = Tagged(model.weight.data)
    model.weight.register_hook(lambda _: calls.append("before"))
    model.weight.register_post_accumulate_grad_hook(lambda _: calls.append("after"))
    run.resume({"model": model})
    model(torch.ones(2)).sum().backward()
    assert type(model.weight) is Tagged and torch.equal(model.weight, saved.weight)
    assert calls == ["before", "after"]


def test_a_meta_model_takes_the_quantized_weights_that_were_saved(run):
    saved = nn.Sequential(built("torchao int8", 0), built("renaming hooks", 0))
    run.save(1, {"model": saved})
    with torch.device("meta"):
        plain = zoo_modules.Block(nn.Sequential(zoo_modules.linear()))
        model = nn.Sequential(plain, built("renaming hooks", 1))
    run.resume({"model": model})
    assert_same(dict(facts(model.state_dict())), dict(facts(saved.state_dict())))


def test_a_meta_buffer_that_nothing_can_compute_is_refused(run):
    def make():
        model = nn.Sequential(nn.Linear(2, 2))
        model.register_buffer("ramp", torch.arange(2.0), persistent=False)
        return model

    run.save(1, {"model": make()})
    with torch.device("meta"):
        model = make()
    with pytest.raises(chunkpoint.InvalidError, match="ramp"):
        run.resume({"model": model})
    assert model[0].weight.is_meta and model.ramp.is_meta
