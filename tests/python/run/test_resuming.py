"""Which checkpoint a job resumes from, and when it refuses: modes, damage, contracts and bases."""

import argparse
import ctypes
import functools
import math
import operator
import shutil
import signal

import chunkpoint
import numpy as np
import pytest
import torch
from chunkpoint import CheckpointWarning, MismatchError, Trainable
from chunkpoint._engine import _library
from safetensors.torch import save_file
from states import assert_same_weights, damage, mlp, train
from support.s3_proxy import error
from torchdata.stateful_dataloader import StatefulDataLoader


def numbered(step):
    return {"weights": np.random.default_rng(step).random(10_000), "step": step}


def test_modes(store):
    state = numbered(0)
    with chunkpoint.open(store, keep_best=("loss", "min", 1), keep_last=5) as run:
        assert run.resume(state) is None
        assert run.resume(state, mode="fresh") is None
        with pytest.raises(chunkpoint.NotFoundError):
            run.resume(state, mode="must")
        for step, loss in ((1, 3.0), (2, 1.0), (3, 2.0)):
            run.save(step, numbered(step), {"loss": loss}, tags=["first"] * (step == 1))
    with chunkpoint.open(store) as run:
        refs = {"latest": 3, 1: 1, "2": 2, "best": 2, "first": 1, run.checkpoints()[1].id: 2}
        for ref, step in refs.items():
            assert run.resume(state, ref).step == state["step"] == step
        with pytest.raises(chunkpoint.NotFoundError):
            run.resume(state, 9)
        with pytest.raises(chunkpoint.ExistsError, match="cannot start fresh"):
            run.resume(state, mode="fresh")
        with pytest.raises(chunkpoint.InvalidError, match="mode"):
            run.resume(state, mode="maybe")


def test_resuming_from_another_run_forks_it(run, store):
    parent = run.save(7, numbered(7)).wait()
    with chunkpoint.open(store, "fork") as fork:
        state = numbered(0)
        assert fork.resume(state, "run@latest").run == "run"
        assert fork.save(8, state).wait().reused_bytes >= state["weights"].nbytes
        assert fork.checkpoint().parent == parent.id


@pytest.mark.parametrize(("pruned", "other"), [("parent", "fork"), ("fork", "parent")])
def test_a_fork_and_its_parent_verify_when_the_other_is_pruned(store, command, pruned, other):
    state = numbered(1)
    for name in ("parent", "fork"):
        with chunkpoint.open(store, name) as run:
            run.resume(state, "latest" if name == "parent" else "parent")
            assert (run.save(1, state).wait().reused_bytes > 0) == (name == "fork")
    with chunkpoint.open(store, pruned, keep_last=1) as run:
        run.save(2, numbered(2))
        assert [each.step for each in run.checkpoints()] == [2]
    command("gc", store)
    command("verify", store)
    with chunkpoint.open(store, other) as run:
        assert np.array_equal(run.load()["weights"], numbered(1)["weights"])


def test_a_runs_name_alone_means_its_latest_unless_it_is_a_tag_here(store):
    with chunkpoint.open(store, "sweep/a") as parent, chunkpoint.open(store, "pre") as other:
        parent.save(7, numbered(7))
        other.save(3, numbered(3))
    with chunkpoint.open(store, "fork") as fork:
        assert fork.resume(numbered(0), ref="sweep/a").step == 7
        assert fork.load("pre")["step"] == 3
        fork.save(8, numbered(8), tags="pre")
        assert fork.checkpoint("pre").step == 8
        with pytest.raises(chunkpoint.NotFoundError, match="fork@neither"):
            fork.load("neither")


def test_a_job_that_did_not_resume_cannot_save_over_a_run(run, store):
    run.save(5, numbered(5)).wait()
    with chunkpoint.open(store, "run") as second:
        with pytest.raises(chunkpoint.ExistsError):
            second.save(5, numbered(6)).wait()
        second.save(5, numbered(6), overwrite=True)
        assert second.load()["step"] == 6


def test_resume_falls_back_past_damage_and_never_starts_afresh(store):
    with chunkpoint.open(store, compress=False) as run:
        for step in (1, 2):
            run.save(step, numbered(step))
    damage(store, numbered(2)["weights"])
    with chunkpoint.open(store) as run:
        state = numbered(0)
        with pytest.warns(CheckpointWarning, match='resumed from default@1.*"weights"') as warned:
            assert run.resume(state).step == state["step"] == 1
        assert warned[0].filename == __file__
        assert np.array_equal(state["weights"], numbered(1)["weights"])
        with pytest.raises(chunkpoint.CorruptError, match='"weights"'):
            run.resume(state, 2)
        damage(store, numbered(1)["weights"])
        with pytest.raises(chunkpoint.CorruptError, match="none of them loads"):
            run.resume(state)


@pytest.mark.parametrize("optional", [None, ["ema"]])
def test_a_fallback_must_replace_all_that_the_damaged_checkpoint_overwrote(store, optional):
    with chunkpoint.open(store, compress=False) as run:
        run.save(1, numbered(1))
        run.save(2, {"ema": np.full(10_000, 2.0), **numbered(2)})
    damage(store, numbered(2)["weights"])
    with chunkpoint.open(store) as run:
        state = {"ema": np.zeros(10_000), **numbered(0)}
        with pytest.raises(chunkpoint.CorruptError, match=r"@2 .* overwritten .*@1 .* lacks ema"):
            run.resume(state, optional=optional)
        state = {"ema": np.zeros(10_000), **numbered(0)}
        with pytest.warns(CheckpointWarning, match="lacks ema"):
            assert run.resume(state, 1, optional=["ema"]).step == 1
        assert not state["ema"].any()


def test_a_failed_resume_leaves_no_base_to_later_saves(store):
    with chunkpoint.open(store, run="sft") as run:
        run.save(1, {"model": mlp(0)})
    model = mlp(0)
    model[0].requires_grad_(False)
    with chunkpoint.open(store, run="first") as run:
        run.save(1, {"model": Trainable(model)}, base="sft@1")
        assert run.checkpoints()[0].base
    with chunkpoint.open(store, run="second") as run:
        with pytest.raises(MismatchError, match="lacks epoch"):
            run.resume({"model": Trainable(model), "epoch": 0}, "first@1")
        run.save(1, {"model": Trainable(model)})
        assert not run.checkpoints()[0].base


@pytest.mark.parametrize("optional", [True, ["optim", "extras", "rng"]])
def test_optional_parts_may_be_absent_but_weights_may_not(run, optional):
    run.save(1, {"model": mlp(0)})
    model = mlp(1)
    state = {"model": model, "optim": torch.optim.Adam(model.parameters()), "rng": chunkpoint.RNG}
    state["extras"] = {"epoch": 4}
    with pytest.raises(MismatchError, match="lacks optim, rng, extras"):
        run.resume(state)
    with pytest.warns(CheckpointWarning, match="lacks optim, rng, extras"):
        assert run.resume(state, optional=optional).skipped == ["optim", "rng", "extras"]
    assert_same_weights(model, mlp(0))
    assert state["extras"] == {"epoch": 4}
    with pytest.raises(MismatchError, match=r"lacks critic\.0\.weight"):
        run.resume({**state, "critic": mlp(2)}, optional=optional)


class Counter:
    def __init__(self, count):
        self.count = count

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


@pytest.mark.filterwarnings("ignore:.*set_vital")
def test_an_absent_scheduler_loader_or_callback_is_left_as_it_was(run):
    run.save(1, {"model": mlp(0)})
    model, callback = mlp(1), Counter(7)
    scheduler = torch.optim.lr_scheduler.StepLR(torch.optim.SGD(model.parameters()), 1)
    state = {"model": model, "sched": scheduler, "data": StatefulDataLoader(range(3))}
    state["callbacks"] = [callback]
    with pytest.raises(MismatchError, match=r"lacks sched, data, callbacks\.0"):
        run.resume(state)
    with pytest.warns(CheckpointWarning, match=r"lacks sched, data, callbacks\.0: not restored"):
        assert run.resume(state, optional=True).skipped == ["sched", "data", "callbacks.0"]
    assert_same_weights(model, mlp(0))
    assert (callback.count, scheduler.last_epoch, len(list(state["data"]))) == (7, 0, 3)


def test_the_epoch_the_step_the_batch_size_and_the_sampler_come_back(run, store):
    run.save(120, {"epoch": 3, "batch_size": 16, "sampler": Counter(640)}).wait()
    state = {"epoch": 0, "batch_size": 1, "sampler": Counter(0)}
    with chunkpoint.open(store, "run") as restarted:
        assert restarted.resume(state).step == 120
    assert (state["epoch"], state["batch_size"], state["sampler"].count) == (3, 16, 640)


def test_a_listing_that_fails_is_retried_or_raised_and_is_no_fresh_start(s3_store, s3_proxy):
    def resume():
        with chunkpoint.open(s3_store) as run:
            return run.resume(numbered(0))

    with chunkpoint.open(s3_store) as run:
        run.save(1, numbered(1))
    busy = s3_proxy.on("GET .*list-type=2", error(503, "SlowDown"), times=3)
    assert resume().step == 1 and busy.fired == 3
    s3_proxy.on("GET .*list-type=2", error(403, "AccessDenied"), times=math.inf)
    with pytest.raises(chunkpoint.StorageError, match="s3:ListBucket"):
        resume()


def test_metadata_metrics_and_tags_are_read_without_any_tensor(store):
    metadata = {"args": {"lr": 0.1}, "milestones": [1000, 2000]}
    with chunkpoint.open(store) as run:
        run.save(1, numbered(1), {"accuracy": 0.5}, metadata=metadata, tags="first")
    for pack in store.glob("saves/*/pack-*"):
        pack.unlink()
    with chunkpoint.open(store, read_only=True) as run:
        for each in (run.checkpoint(), *run.checkpoints()):
            assert (each.metadata, each.metrics) == (metadata, {"accuracy": 0.5})
            assert each.tags == ["first"]
        with pytest.raises(chunkpoint.CorruptError):
            run.load()


def test_settings_can_be_read_before_the_trainer_is_built(run, store, tmp_path):
    args = argparse.Namespace(data=tmp_path, dtype=torch.bfloat16, sizes=(1, np.int64(2)))
    metadata = {"args": args, "best": float("inf"), "note": "naïve"}
    run.save(3, {"model": mlp(), "sampler": {"epoch": 2, "start": 640}}, metadata=metadata).wait()
    with chunkpoint.open(store, "run", read_only=True) as reader:
        assert reader.checkpoint().metadata == {
            "args": {"data": str(tmp_path), "dtype": "torch.bfloat16", "sizes": [1, 2]},
            "best": "inf",
            "note": "naïve",
        }
        assert reader.load(only="sampler") == {"sampler": {"epoch": 2, "start": 640}}
        assert reader.resume({"model": mlp()}).metadata == reader.checkpoints()[0].metadata
    with pytest.raises(chunkpoint.InvalidError, match=r"metadata\.hook is a object"):
        run.save(4, {}, metadata={"hook": object()})


CONTRACT = {"data": {"name": "bridge", "crop": (224, 224)}, "batch": 32}


def test_a_different_contract_is_refused_with_the_difference(run):
    run.save(1, numbered(1), contract=CONTRACT)
    state = numbered(0)
    changed = {"data": {"name": "droid", "crop": [224, 224]}, "lr": 0.1}
    with pytest.raises(MismatchError) as raised:
        run.resume(state, contract=changed)
    assert (
        'data.name was "bridge" and is "droid"; batch was 32 and is nothing; '
        "lr was nothing and is 0.1" in str(raised.value)
    )
    with pytest.raises(MismatchError, match=r"1: lr was nothing and is 0\.1\. To"):
        run.resume(state, contract=changed, allow=["data", "batch"])
    assert state["step"] == 0
    for allow in (["data.name", "batch", "lr"], "contract", True):
        assert run.resume(state, contract=changed, allow=allow).step == 1


def test_a_missing_contract_is_refused_and_a_given_one_carries_over(run):
    run.save(1, numbered(1))
    with pytest.raises(MismatchError, match="has no contract"):
        run.resume(numbered(0), contract=CONTRACT)
    run.resume(numbered(0), contract=CONTRACT, allow="contract")
    run.save(2, numbered(2))
    with pytest.raises(MismatchError, match="was given none"):
        run.resume(numbered(0))
    assert run.resume(numbered(0), contract=CONTRACT).step == 2


def tuning(seed):
    model = mlp(seed)
    model[0].requires_grad_(False)
    return model, {"model": Trainable(model), "optim": torch.optim.Adam(model[2].parameters())}


def test_resume_loads_a_stored_base_and_then_the_delta(store, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "base").mkdir()  # a run's name comes before a folder's
    for name, seed in (("base", 0), ("copy", 0), ("other", 1)):
        save_file(mlp(seed).state_dict(), tmp_path / f"{name}.safetensors")
        command("import", tmp_path / f"{name}.safetensors", store, f"{name}@0")
    model, state = tuning(0)
    train(model, state["optim"])
    with chunkpoint.open(store, "tuned") as run:
        run.save(1, state, base="base")
        assert list(run.load()["model"]) == ["2.weight", "2.bias"]

        for base in (None, "base@0", "copy"):
            fresh, state = tuning(5)
            run.resume(state, base=base)
            assert_same_weights(fresh, model)
        with pytest.raises(MismatchError, match=r'not on other@.*tensor "0\.bias" differs'):
            run.resume(state, base="other")
        run.resume(state, base="other", allow="base")
        assert_same_weights(fresh[0], mlp(1)[0])

        whole = mlp(6)
        run.load(into={"model": whole})
        assert_same_weights(whole, model)
        with pytest.raises(chunkpoint.NotFoundError, match="neither a path nor stored"):
            run.save(2, state, base="absent@3")


def test_a_base_outlives_its_runs_retention_and_carries_over_a_resume(store):
    with chunkpoint.open(store, "pre", keep_last=1) as pre:
        pre.save(1, {"net": mlp(0)}).wait()
        with chunkpoint.open(store, "tuned", keep_last=1) as run:
            run.save(1, tuning(0)[1], base="pre@latest").wait()
            pre.save(2, {"net": mlp(1)}).wait()
            run.save(2, tuning(0)[1], base="pre@latest")
        with chunkpoint.open(store, "tuned") as run:
            model, state = tuning(5)
            run.resume(state)
            run.save(3, state)
            assert run.checkpoint().base == pre.checkpoint(1).address
    assert_same_weights(model, mlp(0))


def test_a_base_in_files_is_compared_by_content_and_not_by_path(store, tmp_path):
    first, moved = tmp_path / "first", tmp_path / "moved"
    first.mkdir()
    save_file(mlp(0).state_dict(), first / "model.safetensors")

    def resume(**options):
        model, state = tuning(5)
        with chunkpoint.open(store) as run:
            resumed = run.resume(state, **options)
        assert_same_weights(model, mlp(0))
        return resumed

    with chunkpoint.open(store) as run:
        run.save(1, tuning(0)[1], base=first)
    assert resume().step == 1
    shutil.copytree(first, moved)
    (moved / "README.md").write_text("no part of the weights")
    save_file(mlp(1).state_dict(), first / "model.safetensors")
    assert resume(base=str(moved)).step == 1
    for options in ({}, {"base": first}):
        with pytest.raises(MismatchError, match=r"trained on the base .*first \(SHA-256"):
            resume(**options)
    shutil.rmtree(first)
    with pytest.raises(MismatchError, match="is gone"):
        resume()


def test_a_base_in_any_format_is_checked_and_what_it_lacks_is_saved(run, tmp_path):
    torch.save(mlp(0).state_dict(), tmp_path / "base.pt")
    save_file({"other.name": torch.ones(1)}, tmp_path / "base.safetensors")
    run.save(1, tuning(0)[1], base=tmp_path / "base.pt")
    run.save(2, tuning(0)[1], base=tmp_path / "base.safetensors")
    assert [len(run.load(step)["model"]) for step in (1, 2)] == [2, 4]
    for step in (1, 2):
        model, state = tuning(5)
        assert run.resume(state, step).skipped == []
        assert_same_weights(model[0], mlp(0)[0])
    with pytest.raises(MismatchError, match=r"trained on the base .*base\.pt"):
        run.resume(tuning(0)[1], 1, base=tmp_path / "base.safetensors")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_while_the_engine_runs_never_passes_for_a_fresh_start(run, monkeypatch, number):
    def signal_then_resume(*arguments):
        # map calls both from C, so the engine's callback is the first Python code to run.
        raising = functools.partial(ctypes.CDLL(None)["raise"], number)
        calls = [raising, functools.partial(engine, *arguments)]
        return list(map(operator.methodcaller("__call__"), calls))[1]

    run.save(1, numbered(1)).wait()
    engine = _library.lib.ckpt_run_resume
    monkeypatch.setattr(_library.lib, "ckpt_run_resume", signal_then_resume)
    previous = signal.signal(number, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            run.resume(numbered(0))
        assert signal.getsignal(number) is signal.default_int_handler
    finally:
        signal.signal(number, previous)
