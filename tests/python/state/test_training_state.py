"""Modules, optimizers, schedulers, scalers, random states and the markers, in one process."""

import copy
import gc
import random
import weakref

import chunkpoint
import numpy as np
import pytest
import torch
from chunkpoint import RNG, Files, FlatShard, MismatchError, PerRank, Trainable
from states import assert_same, assert_same_optimizer, assert_same_weights, mlp, train
from torch import nn, optim
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.optim import lr_scheduler
from torchdata.stateful_dataloader import StatefulDataLoader


@pytest.mark.parametrize(
    "make",
    [
        *(optim.Adam, optim.NAdam, optim.RAdam, optim.Adamax, optim.Adagrad, optim.Adadelta),
        *(optim.RMSprop, optim.ASGD, optim.Rprop, optim.Adafactor),
        lambda parameters: optim.AdamW(parameters, amsgrad=True, fused=True),
        lambda parameters: optim.AdamW(parameters, lr=torch.tensor(0.01)),
        lambda parameters: optim.SGD(parameters, lr=0.1, momentum=0.9),
    ],
)
def test_a_new_optimizer_goes_on_exactly_with_no_hidden_step(run, make):
    model, fresh = mlp(0), mlp(1)
    optimizer, new = make(model.parameters()), make(fresh.parameters())
    train(model, optimizer)
    run.save(2, {"model": model, "optim": optimizer})
    new.register_step_pre_hook(lambda *_: steps.append(1))
    steps = []
    run.resume({"optim": new, "model": fresh})
    assert steps == []
    assert_same_optimizer(new, optimizer)
    train(model, optimizer, seed=1)
    train(fresh, new, seed=1)
    assert_same_weights(fresh, model)


def test_lbfgs_keeps_its_history(run):
    def job(seed):
        model = mlp(seed)
        return {"model": model, "optim": optim.LBFGS(model.parameters(), max_iter=3)}

    def step(state):
        state["optim"].step(lambda: train(state["model"], steps=1) or torch.tensor(next(losses)))

    first, second, losses = job(0), job(1), iter(np.arange(99.0, 0, -1))
    step(first)
    run.save(1, first)
    run.resume(second)
    assert_same_optimizer(second["optim"], first["optim"])


def test_parameters_without_optimizer_state_come_back_without_it(run):
    model, fresh = mlp(0), mlp(1)
    optimizer, used = optim.AdamW(model.parameters()), optim.AdamW(fresh.parameters())
    run.save(0, {"model": model, "optim": optimizer})
    model[0](torch.ones(4)).sum().backward()
    optimizer.step()
    run.save(1, {"model": model, "optim": optimizer})
    train(fresh, used)
    run.resume({"model": fresh, "optim": used})
    assert set(used.state) == set(fresh[0].parameters())
    assert_same_optimizer(used, optimizer)
    run.resume({"model": fresh, "optim": used}, 0)
    assert not used.state


def test_optimizer_state_follows_names_when_the_order_changes(run):
    def job(seed, order):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        groups = [{"params": list(model[i].parameters())[::order], "lr": seed + i} for i in (0, 1)]
        return {"model": model, "optim": optim.Adam(groups[::order])}

    saved, restored = job(1, 1), job(5, -1)
    train(*saved.values())
    run.save(1, saved)
    run.resume(restored)
    assert [group["lr"] for group in restored["optim"].param_groups] == [2, 1]
    for mine, theirs in zip(
        restored["model"].parameters(), saved["model"].parameters(), strict=True
    ):
        assert_same(restored["optim"].state[mine], saved["optim"].state[theirs])
    assert run.load()["optim"]["param_groups"][1]["params"] == ["model.1.weight", "model.1.bias"]

    joined = optim.Adam(restored["model"].parameters())
    with pytest.raises(MismatchError, match="groups with different settings"):
        run.resume({"model": restored["model"], "optim": joined})
    with pytest.raises(MismatchError, match="its model must be in the state"):
        run.resume({"optim": joined})


class Masters(optim.Optimizer):
    """Keeps fp32 copies of bf16 parameters, and plain values beside them."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            state.setdefault("master", parameter.float()).sub_(0.01 * parameter.grad.float())
            state.update(count=state.get("count", 0) + 1, rounding="nearest")
            parameter.copy_(state["master"])


def test_a_scheduler_is_refused_if_the_groups_changed_places(run):
    def job(direction):
        model = nn.Linear(3, 3)
        groups = [{"params": [model.weight], "lr": 1.0}, {"params": [model.bias], "lr": 0.01}]
        optimizer = optim.SGD(groups[::direction])
        return {"model": model, "optim": optimizer, "sched": lr_scheduler.LinearLR(optimizer)}

    run.save(1, job(1))
    assert run.resume(job(1)).step == 1
    with pytest.raises(MismatchError, match='"optim" are in another order'):
        run.resume(job(-1))


def test_masters_several_optimizers_a_scheduler_and_a_scaler(run):
    def job(seed):
        model = mlp(seed).bfloat16()
        optimizers = [Masters(model[0].parameters()), optim.Adam(model[2].parameters())]
        parts = [
            lr_scheduler.LinearLR(optimizers[1]),
            lr_scheduler.MultiStepLR(optimizers[1], [1, 4]),
        ]
        scheduler = lr_scheduler.SequentialLR(optimizers[1], parts, [1])
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0 ** (seed + 3))
        return {"model": model, "optims": optimizers, "sched": scheduler, "scaler": scaler}

    saved, restored = job(0), job(1)
    train(saved["model"], *saved["optims"], saved["sched"])
    run.save(2, saved)
    run.resume(restored)
    assert restored["scaler"].get_scale() == 8
    for state in (saved, restored):
        train(state["model"], *state["optims"], state["sched"], steps=5, seed=1)
    assert_same_weights(restored["model"], saved["model"])
    for mine, theirs in zip(restored["optims"], saved["optims"], strict=True):
        assert_same_optimizer(mine, theirs)


@pytest.mark.parametrize("in_state", [True, False])
def test_an_optimizer_over_tensors_that_are_in_no_module(run, in_state):
    def job(seed, size=3):
        alpha = torch.full((size,), float(seed), requires_grad=True)
        return alpha, {"optim": optim.Adam([alpha]), **({"alpha": alpha} if in_state else {})}

    alpha, saved = job(1)
    alpha.square().sum().backward()
    saved["optim"].step()
    run.save(1, saved)
    restored = job(2)[1]
    run.resume(restored)
    assert_same_optimizer(restored["optim"], saved["optim"])
    assert list(run.load()["optim"]["state"]) == ["alpha" if in_state else "#0"]
    with pytest.raises(MismatchError, match=r"shape \[3\], not \[4\]"):
        run.resume(job(2, size=4)[1])


class Average:
    """A callback that replaces its tensors when it is loaded."""

    def __init__(self, model):
        self.shadow, self.updates = copy.deepcopy(model.state_dict()), 0

    def state_dict(self):
        return {"shadow": self.shadow, "updates": self.updates}

    def load_state_dict(self, state):
        self.shadow, self.updates = state["shadow"], state["updates"]


@pytest.mark.filterwarnings("ignore:.*set_vital")
def test_several_models_a_callback_and_a_loader(run):
    def job(seed):
        models = {"student": mlp(seed), "critic": mlp(seed + 10)}
        return {
            "models": models,
            "optims": {role: optim.AdamW(model.parameters()) for role, model in models.items()},
            "ema": Average(models["student"]),
            "data": StatefulDataLoader(range(20), batch_size=3, shuffle=True),
        }

    saved = job(0)
    for role, model in saved["models"].items():
        train(model, saved["optims"][role])
    saved["ema"].updates = 2
    batches = iter(saved["data"])
    next(batches), next(batches)
    run.save(2, saved)
    restored = job(1)
    run.resume(restored)
    for role, model in saved["models"].items():
        assert_same_weights(restored["models"][role], model)
        assert_same_optimizer(restored["optims"][role], saved["optims"][role])
    assert_same(restored["ema"].state_dict(), saved["ema"].state_dict())
    assert_same(list(restored["data"]), list(batches))

    evaluated = mlp(2)
    run.load(into=evaluated, only="ema.shadow.", rename={"ema.shadow.": ""})
    assert_same_weights(evaluated, mlp(0))


def test_an_object_may_hand_over_live_parts(run):
    class Trainer:
        def __init__(self, seed):
            self.model, self.scale = mlp(seed), nn.Parameter(torch.tensor(seed + 1.0))
            self.optimizer = optim.Adam([*self.model.parameters(), self.scale])
            self.parts = {**vars(self), "ema": Average(self.model), "epoch": seed}

        def state_dict(self):
            return self.parts

        def load_state_dict(self, parts):
            self.parts = parts

    saved, restored = Trainer(0), Trainer(1)
    saved.scale.square().backward()
    train(saved.model, saved.optimizer)
    run.save(1, {"trainer": saved})
    run.resume({"trainer": restored})
    assert_same_weights(restored.model, saved.model)
    assert_same_optimizer(restored.optimizer, saved.optimizer)
    assert_same(restored.scale, saved.scale)
    assert_same(restored.parts["ema"].shadow, saved.parts["ema"].shadow)
    assert restored.parts["epoch"] == 0


def test_names_are_free_of_wrappers(run):
    model = mlp(0)
    model[0] = checkpoint_wrapper(model[0])
    model[2] = torch.compile(model[2])
    wrapped = torch.compile(nn.DataParallel(model))
    optimizer = optim.Adam(wrapped.parameters())
    average = optim.swa_utils.AveragedModel(mlp(0))
    run.save(1, {"model": wrapped, "optim": optimizer, "average": average})
    loaded = run.load()
    names = list(mlp().state_dict())
    assert list(loaded["model"]) == names
    assert loaded["optim"]["param_groups"][0]["params"] == [f"model.{name}" for name in names]
    assert "module.0.weight" in loaded["average"]  # its own child's name, and no wrapper's

    run.save(2, {"model": mlp(3)})
    run.resume({"model": wrapped})
    assert_same(list(wrapped.parameters()), list(mlp(3).parameters()))


def test_buffers_extra_state_and_a_modules_own_hooks(run):
    class Packed(nn.Module):
        def __init__(self, seed):
            super().__init__()
            self.norm, self.note = nn.BatchNorm1d(4), {"seed": seed}
            self.weight = nn.Parameter(torch.full((2,), float(seed)))
            self.register_buffer("cache", torch.tensor(seed), persistent=False)
            self.register_state_dict_post_hook(lambda _, state, *__: self.scale(state, 2))
            self.register_load_state_dict_pre_hook(lambda _, state, *__: self.scale(state, 0.5))

        def scale(self, state, factor):
            state["weight"] = state["weight"] * factor

        def get_extra_state(self):
            return self.note

        def set_extra_state(self, state):
            self.note = state

    saved, restored = Packed(1), Packed(5)
    saved.norm(torch.randn(3, 4))
    run.save(1, {"model": saved, "optim": optim.SGD(saved.parameters())})
    run.resume({"model": restored})
    assert_same_weights(restored, saved)
    assert (restored.weight.tolist(), restored.note, restored.cache) == ([1, 1], {"seed": 1}, 5)
    assert "model.weight" in run.load()["optim"]["param_groups"][0]["params"]


def test_a_module_may_leave_a_part_out_of_its_state_dict(run):
    class Head(nn.Linear):
        def state_dict(self, **options):
            return {"weight": super().state_dict(**options)["weight"].clone()}

    saved, loaded = Head(3, 2), Head(3, 2)
    run.save(1, {"model": saved})
    run.resume({"model": loaded})
    assert_same_weights(loaded, saved)


def test_a_module_that_cannot_load_its_own_state_dict_is_named(run):
    class Renaming(nn.Linear):
        def state_dict(self, **options):
            return {"kernel": self.weight.detach().clone()}

    run.save(1, {"model": Renaming(3, 2)})
    with pytest.raises(chunkpoint.InvalidError, match=r'"model".*kernel'):
        run.resume({"model": Renaming(3, 2)})


def test_a_module_may_list_its_children_as_torchscript_does(run):
    class Children(dict):
        def keys(self):
            return list(self)

    saved, loaded = mlp(1), mlp(2)
    for model in (saved, loaded):
        model._modules = Children(model._modules)
    run.save(1, {"model": saved})
    run.resume({"model": loaded})
    assert_same_weights(loaded, saved)


def test_tied_weights_load_under_both_names_and_are_stored_once(store):
    def make(tied):
        model = nn.Sequential(nn.Embedding(1024, 512), nn.Linear(512, 1024, bias=False))
        if tied:
            model[1].weight = model[0].weight
        return model

    saved, tied, apart = make(True), make(True), make(False)
    with chunkpoint.open(store, compress=False) as run:
        assert run.save(1, {"model": saved}).wait().written_bytes < 1.05 * saved[0].weight.nbytes
        for model in (tied, apart):
            run.resume({"model": model})
            assert_same_weights(model, saved)
        run.save(2, {"0.weight": saved[0].weight})  # as safetensors files have it
        assert run.load(into=make(True)) == ([], [])
        assert run.load(into=apart, strict=False).missing == ["1.weight"]


def test_trainable_saves_what_the_optimizers_own(run):
    model = mlp(0)
    run.save(1, {"model": Trainable(model), "optim": optim.Adam(model[2].parameters())})
    assert list(run.load()["model"]) == ["2.weight", "2.bias"]
    other = mlp(1)
    run.resume({"model": Trainable(other)}, allow="base")
    assert_same_weights(other[2], model[2])
    assert_same_weights(other[0], mlp(1)[0])
    with pytest.raises(MismatchError, match=r"lacks model\.0\.weight"):
        run.resume({"model": Trainable(other), "optim": optim.Adam(other.parameters())})
    with pytest.raises(MismatchError, match=r"lacks model\.0\.weight"):
        run.resume({"model": other})


def test_trainable_leaves_out_frozen_parameters_and_must_select_something(run):
    model = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.BatchNorm1d(4))
    run.save(1, {"a": Trainable(model)})
    run.save(2, {"a": Trainable(model), "optim": optim.Adam(model.parameters())})
    assert list(run.load(1)["a"]) == list(run.load(2)["a"]) == list(model.state_dict())[2:]
    with pytest.raises(chunkpoint.InvalidError, match='"a": Trainable selects nothing'):
        run.save(3, {"a": Trainable(model.requires_grad_(False))})


def draws(generator):
    return random.random(), np.random.randn(), torch.rand(1).item(), generator.random()


def test_random_states_are_restored_last_and_can_be_restored_again(run):
    class Noisy:
        def state_dict(self):
            return {"drawn": draws(generator)}

        def load_state_dict(self, _):
            draws(generator)

    generator = np.random.default_rng(0)
    state = {"rng": RNG, "own": PerRank(generator), "noisy": Noisy()}
    run.save(1, state)
    expected = draws(generator)
    resumed = run.resume(state)
    assert draws(generator) == expected
    resumed.restore_rng()
    assert draws(generator) == expected
    run.load(into={"rng": RNG, "own": PerRank(generator)})
    assert draws(generator) == expected


def test_a_generator_of_another_sort_is_refused(run):
    run.save(1, {"noise": np.random.default_rng(0)})
    with pytest.raises(MismatchError, match="numpy PCG64 generator, not a torch cpu"):
        run.resume({"noise": torch.Generator()})


def test_per_rank_values_come_back_in_their_marker(run):
    run.save(1, {"cursor": PerRank(41), "seen": PerRank({"ids": torch.arange(3), "epoch": 2})})
    cursor, seen = PerRank(0), {"ids": torch.zeros(3, dtype=torch.int64), "epoch": 0}
    run.resume({"cursor": cursor, "seen": PerRank(seen)})
    assert (cursor.obj, seen["ids"].tolist(), seen["epoch"]) == (41, [0, 1, 2], 2)
    assert run.load()["cursor"] == [41]


def test_flat_shards_lose_their_padding_and_so_do_their_moments(run):
    def job(length):
        master = torch.arange(float(length)).requires_grad_()
        return master, {"master": FlatShard(master, (2, 3)), "optim": optim.Adam([master])}

    master, saved = job(8)
    master.square().sum().backward()
    saved["optim"].step()
    run.save(1, saved)
    loaded = run.load()
    assert_same(loaded["master"], master[:6].reshape(2, 3))
    assert loaded["optim"]["state"]["master"]["exp_avg"].shape == (2, 3)

    other, restored = job(7)
    run.resume(restored)
    moment = saved["optim"].state[master]["exp_avg"]
    assert other.tolist() == [*master[:6].tolist(), 0]
    assert restored["optim"].state[other]["exp_avg"].tolist() == [*moment[:6].tolist(), 0]
    with pytest.raises(chunkpoint.InvalidError, match=r"5 elements cannot hold \[2, 3\]"):
        run.save(2, job(5)[1])


def test_files_return_byte_for_byte(run, tmp_path):
    contents = {"a/b/big.bin": random.randbytes(3 << 20), "empty": b"", "bad\udcff name": b"x"}
    for name, data in contents.items():
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_bytes(data)
    (tmp_path / "one.txt").write_text("one")
    run.save(1, {"folder": Files(tmp_path / "in"), "file": Files(tmp_path / "one.txt")})
    (tmp_path / "in" / "a/b/big.bin").write_bytes(b"changed after the call")

    out = tmp_path / "out"
    run.resume({"folder": Files(out), "file": Files(tmp_path / "two.txt")})
    found = {str(p.relative_to(out)): p.read_bytes() for p in out.rglob("*") if p.is_file()}
    assert found == contents == run.load()["folder"]
    assert (tmp_path / "two.txt").read_text() == "one"
    with pytest.raises(chunkpoint.InvalidError, match=r'"folder": .*absent does not exist'):
        run.save(2, {"folder": Files(tmp_path / "absent")})


def test_no_tensor_is_kept_after_a_save_or_a_resume(run):
    model = mlp()
    state = {"model": Trainable(model), "optim": optim.Adam(model.parameters()), "rng": RNG}
    state["loose"] = torch.ones(3)
    gc.disable()
    try:
        kept = run.save(1, state), run.resume(state)
        watched = weakref.ref(state.pop("loose"))
        assert watched() is None, kept
    finally:
        gc.enable()
