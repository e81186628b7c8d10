"""Lightning, saving through Chunkpoint. Each job is a process of its own."""

import chunkpoint
import pytest
from stores import steps_in
from trainer_checks import after, job, kept, kill, whole_and_resumed

FIT = "lightning_job.fit"
SCORES = {3: 0.25, 6: 0.75, 9: 0.125, 12: 0.5, 15: 0.375, 18: 0.0}
RANKED = {"scores": SCORES, "val_check_interval": 3}
BEST = {"monitor": "score", "mode": "max"}

# An epoch has 6 batches, or 3 on each of two ranks. Each case gives the batches after which the
# job is killed, and the batch that the last resume should follow.
CASES = {
    "in the first epoch, and in the second": ([3, 11], 10, {}),
    "after an epoch": (
        [12],
        12,
        {"max_epochs": 3, "saving": [{}], "reload_dataloaders_every_n_epochs": 1},
    ),
    "at a validation, with averaged weights": (
        [9],
        9,
        {"saving": [{"save_last": True}], "val_check_interval": 3, "averaging": True},
    ),
    "while accumulating": (
        [4],
        3,
        {
            **RANKED,
            "scores": None,
            "saving": [{"monitor": "val_loss"}],
            "accumulate_grad_batches": 2,
        },
    ),
    "random workers, and a loader's own generator": ([6, 9], 8, {"data": "workers"}),
    "a stream": ([3], 2, {"data": "stream", "max_steps": 7}),
    "a stateful loader": ([6, 9], 8, {"data": "stateful"}),
    "a stateful stream": ([6, 9], 8, {"data": "stateful stream"}),
    "DDP": ([4], 4, {"ranks": 2}),
    "FSDP": ([2], 2, {"ranks": 2, "strategy": "fsdp", "max_steps": 4}),
    "ModelParallelStrategy": ([2], 2, {"ranks": 2, "strategy": "parallel", "max_steps": 4}),
    "DeepSpeedStrategy": ([2], 2, {"ranks": 2, "strategy": "deepspeed", "max_steps": 4}),
}


@pytest.mark.parametrize(("deaths", "start", "settings"), CASES.values(), ids=CASES)
def test_a_killed_job_ends_bit_equal_to_one_that_never_saved(tmp_path, deaths, start, settings):
    settings = {"max_epochs": 2, **settings}
    whole, resumed = whole_and_resumed(FIT, tmp_path, deaths, {"saving": ()}, **settings)

    assert resumed["losses"] == after(start, whole["losses"])
    assert resumed["validations"] == whole["validations"][-len(resumed["validations"]) :]
    assert (resumed["final"], resumed["counts"]) == (whole["final"], whole["counts"])
    assert resumed["note"] == f"step {start // settings.get('accumulate_grad_batches', 1)}"
    assert not list(tmp_path.rglob("*.ckpt"))
    with chunkpoint.open(tmp_path / "store", "run") as run:
        saved = run.load()["model"]  # refused if anything were pickled
    assert "net.lm_head.weight" in saved.get("module", saved)

    if settings.get("strategy") == "parallel":
        with pytest.raises(AssertionError, match="were saved by a sharded strategy"):
            job(FIT, tmp_path, "run")


def test_a_job_that_stops_within_an_epoch_is_taken_up_there(tmp_path):
    whole = job(FIT, tmp_path, None, saving=(), max_steps=7)
    job("lightning_job.terminated", tmp_path)
    assert list(job(FIT, tmp_path, "run", saving=[{}], max_steps=4)["losses"]) == [3, 4]
    longer = job(FIT, tmp_path, "run", saving=[{}], seed=1, max_steps=7)
    assert longer["losses"] == after(4, whole["losses"])
    assert steps_in(tmp_path / "store", "run") == [7]


@pytest.mark.parametrize("settings", [{}, {"ranks": 2, "strategy": "parallel"}], ids=["one", "two"])
def test_the_save_at_a_stop_and_the_one_at_its_epochs_end_are_one(tmp_path, settings):
    job(FIT, tmp_path, "run", saving=[{}], max_steps=2, **settings)
    assert steps_in(tmp_path / "store", "run") == [2]


def test_weights_that_a_hook_changes_after_a_stop_are_saved_with_the_place_in_the_epoch(tmp_path):
    job("lightning_job.rescaled_as_it_stops", tmp_path)
    assert steps_in(tmp_path / "store", "run") == [4, 4]
    assert list(job(FIT, tmp_path, "run", max_epochs=1)["losses"]) == [5, 6]


def test_a_second_fit_may_train_other_layers(tmp_path):
    job("lightning_job.in_two_stages", tmp_path)
    assert steps_in(tmp_path / "store", "run") == [12]


def test_the_last_full_checkpoint_outlasts_those_of_weights_alone(tmp_path):
    job(FIT, tmp_path, "run", saving=[{}], max_epochs=1)
    job(FIT, tmp_path, "run", saving=[{"save_weights_only": True}], max_epochs=3)
    assert steps_in(tmp_path / "store", "run") == [6, 18]


def test_after_a_rollback_the_best_path_names_the_best_and_not_its_steps_successor(tmp_path):
    settings = {**RANKED, "saving": [{**BEST, "save_top_k": -1}], "max_epochs": 1}
    first = job(FIT, tmp_path, "run", **settings)
    best = kept(tmp_path / "store", "run")[6]
    again = job(FIT, tmp_path, "run", resume=3, **{**settings, "scores": {6: 0.5}})
    assert steps_in(tmp_path / "store", "run") == [3, 6, 6]
    assert (first["best"], again["best"]) == (("run@6", 0.75), (best.address, 0.75))


def test_the_top_k_and_the_last_are_kept_and_the_best_is_tested(tmp_path):
    saving = [{**BEST, "save_top_k": 2, "save_last": True}]
    done = job(FIT, tmp_path, "run", saving=saving, **RANKED)
    checkpoints = kept(tmp_path / "store", "run")
    assert list(checkpoints) == [6, 12, 18]
    assert checkpoints[12].metrics == {
        "loss": done["losses"][12],
        "score": 0.5,
        "val_loss": done["validations"][3],
    }
    assert (done["best"], done["tested"]) == (("run@6", 0.75), done["weights"][6])
    sharded = job("lightning_job.validate", tmp_path, "run", "best", ranks=2, strategy="parallel")
    assert sharded == ("run@6", done["weights"][6])


def test_several_callbacks_share_a_run_and_old_metrics_do_not_rank(tmp_path):
    saving = [BEST, {"every_n_train_steps": 4}]
    options = {"keep_last": 2, "mirror": tmp_path / "far"}
    job(FIT, tmp_path, "run", saving=saving, options=options, **RANKED)
    checkpoints = kept(tmp_path / "store", "run")
    assert list(checkpoints) == [6, 12, 16]
    assert "score" not in checkpoints[16].metrics
    assert 16 in kept(tmp_path / "far", "run")


def test_early_stopping_keeps_its_count_and_stays_stopped(tmp_path):
    settings = {**RANKED, "saving": [{**BEST, "save_last": True}], "patience": 3}
    kill(FIT, tmp_path, "run", dies_at=13, **settings)
    assert list(job(FIT, tmp_path, "run", **settings)["losses"]) == [13, 14, 15]
    again = job(FIT, tmp_path, "run", **settings)
    assert (again["losses"], again["best"]) == ({}, ("run@6", 0.75))


def test_lightnings_files_are_resumed_imported_and_exported(tmp_path):
    job("lightning_job.files_in_and_out", tmp_path)
    assert list(kept(tmp_path / "store", "moved")) == [12]


@pytest.mark.parametrize("option", ["gather", "node_local"])
def test_ranks_need_not_see_one_store(tmp_path, option):
    saving = [{**BEST, "save_last": True}]
    done = job("lightning_job.apart", tmp_path, {option: True}, ranks=2, saving=saving, **RANKED)
    assert (min(done["losses"]), done["best"]) == (4, ("run@6", 0.75))
    assert done["tested"] == done["weights"][6]
    assert any(tmp_path.glob("store1/saves/*")) == (option == "node_local")


def test_a_module_is_made_from_its_hyperparameters_and_its_model_exported(tmp_path):
    assert job("lightning_job.hyperparameters", tmp_path) == (0.25, abs, "step 6")
    assert kept(tmp_path / "store", "default")[6].metadata["hyper_parameters"]["rate"] == 0.25


def test_training_goes_on_during_a_save_and_waits_for_the_last(tmp_path):
    assert job("lightning_job.overlaps", tmp_path) == [True, True]
    assert list(kept(tmp_path / "out/chunkpoint", "default")) == [4, 8]


def test_the_last_saves_failure_is_raised(tmp_path):
    assert job("lightning_job.fails_at_the_end", tmp_path) == 6


def test_a_trainer_can_be_sent_to_another_process(tmp_path):
    job("lightning_job.pickled", tmp_path)
    assert list(kept(tmp_path / "store", "default")) == [6]


def test_what_is_not_covered_is_refused_by_name(tmp_path):
    job("lightning_job.refusals", tmp_path)
