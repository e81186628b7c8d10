"""Hugging Face's Trainer, saving through Chunkpoint. Each job is a process of its own."""

import chunkpoint
import pytest
from states import damage
from stores import steps_in
from trainer_checks import after, job, kept, kill, whole_and_resumed

TRAIN = "trainer_job.train"
SCORES = {2: 0.1, 4: 0.9, 6: 0.3, 8: 0.7, 10: 0.2, 12: 0.4, 14: 0.0}
RANKED = {
    "scores": SCORES,
    "save_steps": 2,
    "eval_strategy": "steps",
    "eval_steps": 2,
    "metric_for_best_model": "score",
}

# An epoch has 6 batches. Each case gives the steps at whose saves the job is killed.
CASES = {
    "mid-epoch, and before an epoch's evaluation": (
        [3, 6],
        {
            "save_steps": 3,
            "eval_strategy": "epoch",
            "logging_steps": 2,
            "train_sampling_strategy": "group_by_length",
        },
    ),
    "after an epoch": ([6], {"save_strategy": "epoch", "eval_strategy": "epoch", "max_steps": 7}),
    "accumulating, with random workers": (
        [3],
        {
            "gradient_accumulation_steps": 4,
            "save_steps": 3,
            "max_steps": 5,
            "dataloader_num_workers": 1,
            "dataloader_multiprocessing_context": "fork",
            "options": {"replay": True},
        },
    ),
    "the second pass over a stream": ([8], {"data": "stream", "max_steps": 13}),
    "DDP with LoRA": (
        [4],
        {"ranks": 2, "lora": True, "logging_steps": 3, "eval_strategy": "epoch", "max_steps": 7},
    ),
    "FSDP": ([2], {"ranks": 2, "fsdp": True, "save_steps": 2, "max_steps": 4}),
    "ZeRO-2 with LoRA": ([4], {"ranks": 2, "deepspeed": 2, "lora": True}),
    "ZeRO-3": ([4], {"ranks": 2, "deepspeed": 3}),
}


@pytest.mark.parametrize(("deaths", "settings"), CASES.values(), ids=CASES)
def test_a_killed_job_ends_bit_equal_to_one_that_never_saved(tmp_path, deaths, settings):
    settings = {"max_steps": 9, **settings}
    whole, resumed = whole_and_resumed(TRAIN, tmp_path, deaths, {"save_strategy": "no"}, **settings)

    assert len(set(whole["weights"].values())) > 3
    assert resumed["weights"] == after(deaths[-1], whole["weights"])
    assert resumed["losses"] == whole["losses"]
    assert resumed["evaluations"] == whole["evaluations"]
    assert list((tmp_path / "out").iterdir()) == []
    with chunkpoint.open(tmp_path / "store", "run") as run:
        saved = run.load()  # refused if anything were pickled
        assert run.checkpoint().metadata["args"]["learning_rate"] == 1e-2
    is_partial = "lora" in settings and "deepspeed" not in settings
    assert all("lora_" in name for name in saved["model"]) == is_partial
    if settings.get("eval_strategy") == "epoch" and "ranks" not in settings:
        assert kept(tmp_path / "store", "run")[6].metrics["eval_loss"] == whole["evaluations"][0][1]
    if "deepspeed" in settings:
        settings.update(ranks=1, deepspeed=1)
        assert list(job(TRAIN, tmp_path, "run", resume=8, **settings)["weights"]) == [9]
    if "fsdp" in settings:
        assert list(job(TRAIN, tmp_path, "run", resume=2, max_steps=4)["weights"]) == [3, 4]


def test_the_limit_counts_the_best_which_is_loaded_at_the_end(tmp_path):
    done = job(TRAIN, tmp_path, "run", save_total_limit=3, load_best_model_at_end=True, **RANKED)
    checkpoints = kept(tmp_path / "store", "run")
    assert list(checkpoints) == [4, 12, 14]
    assert checkpoints[4].metrics["eval_score"] == 0.9
    assert checkpoints[4].metrics["eval_perplexity"] > 1
    assert checkpoints[4].metrics["loss"] == done["losses"][4]
    assert (done["best"], done["final"]) == ("run@4", done["weights"][4])


def test_the_best_is_loaded_into_a_deepspeed_engine(tmp_path):
    done = job(TRAIN, tmp_path, "run", ranks=1, deepspeed=3, load_best_model_at_end=True, **RANKED)
    assert (done["best"], done["final"]) == ("run@4", done["weights"][4])


def test_best_k_and_a_mirror_are_passed_on(tmp_path):
    options = {"keep_last": 1, "keep_best": ("eval_score", "max", 2), "mirror": tmp_path / "far"}
    job(TRAIN, tmp_path, "run", options=options, save_only_model=True, **RANKED)
    assert list(kept(tmp_path / "store", "run")) == [4, 8, 14]
    with chunkpoint.open(tmp_path / "far", "run") as run:
        assert not {"optim", "sched", "rng"} & run.load(14).keys()


def test_a_step_that_is_saved_before_and_after_its_evaluation_ranks_once(tmp_path):
    options = {"every_steps": 6, "keep_last": 1, "keep_best": ("eval_score", "max", 2)}
    epochs = {"save_strategy": "epoch", "eval_strategy": "epoch", "max_steps": 18}
    settings = {**RANKED, **epochs, "scores": {6: 0.9, 12: 0.5, 18: 0.1}}
    # The first save has no score, which is warned of.
    done = job(TRAIN, tmp_path, "run", options=options, warns="ignore", **settings)
    assert (steps_in(tmp_path / "store", "run"), done["best"]) == ([6, 12, 18, 18], "run@6")


def test_the_last_full_checkpoint_outlasts_those_of_the_model_alone(tmp_path):
    job(TRAIN, tmp_path, "run", max_steps=2, save_total_limit=1)
    job(TRAIN, tmp_path, "run", max_steps=6, save_total_limit=1, save_only_model=True)
    assert steps_in(tmp_path / "store", "run") == [2, 6]


def test_a_resume_from_an_older_step_keeps_the_end_of_the_old_line(tmp_path):
    settings = {**RANKED, "save_total_limit": 2, "load_best_model_at_end": True}
    job(TRAIN, tmp_path, "run", options={"keep_every": 2}, **{**settings, "max_steps": 8})
    best = kept(tmp_path / "store", "run")[4]
    again = job(TRAIN, tmp_path, "run", resume=2, max_steps=4, **{**settings, "scores": {4: 0.5}})
    assert (steps_in(tmp_path / "store", "run"), again["best"]) == ([4, 8, 4], best.address)


def test_only_improvements_are_saved_when_asked(tmp_path):
    settings = {**RANKED, "save_strategy": "best", "greater_is_better": False}
    job(TRAIN, tmp_path, "run", **settings)
    assert list(kept(tmp_path / "store", "run")) == [2, 14]


def test_early_stopping_keeps_its_count_and_stays_stopped(tmp_path):
    settings = {**RANKED, "patience": 3, "load_best_model_at_end": True, "lora": True}
    kill(TRAIN, tmp_path, "run", dies_at=8, **settings)
    stopped = job(TRAIN, tmp_path, "run", seed=1, **settings)
    assert (list(stopped["weights"]), stopped["best"]) == ([9, 10], "run@4")
    again = job(TRAIN, tmp_path, "run", seed=2, **settings)
    assert (again["weights"], again["final"]) == ({}, stopped["final"])


def test_a_resume_takes_a_ref_or_falls_back_past_damage(tmp_path):
    whole = job(TRAIN, tmp_path, "run", options={"compress": False})
    fork = job(TRAIN, tmp_path, "fork", resume="run@8", seed=1, max_steps=14, save_strategy="no")
    assert fork["weights"] == after(8, whole["weights"])

    with chunkpoint.open(tmp_path / "store", "run") as run:
        moments = run.load(as_numpy=True)["optim"]["state"]["model.lm_head.weight"]["exp_avg"]
    damage(tmp_path / "store", moments.ravel())
    again = job(TRAIN, tmp_path, "run", seed=1, warns="ignore")
    assert again["weights"] == after(12, whole["weights"])


def test_a_job_moves_over_from_trainers_own_folders_imported_or_not(tmp_path):
    job("trainer_job.moves_over", tmp_path, **RANKED)
    assert list(kept(tmp_path / "store", "found")) == [8]


@pytest.mark.parametrize("option", ["gather", "node_local"])
def test_ranks_need_not_see_one_store(tmp_path, option):
    settings = {"load_best_model_at_end": True, **RANKED}
    done = job("trainer_job.apart", tmp_path, {option: True}, ranks=2, **settings)
    assert (list(done["weights"]), done["best"]) == ([3, 4], "run@4")
    assert any(tmp_path.glob("store1/saves/*")) == (option == "node_local")


def test_training_goes_on_during_a_save_and_waits_for_the_last(tmp_path):
    assert job("trainer_job.overlaps", tmp_path) == [True, True]
    assert list(kept(tmp_path / "out/chunkpoint", "default")) == [4, 6]


def test_the_last_saves_failure_is_raised(tmp_path):
    assert job("trainer_job.fails_at_the_end", tmp_path) == 2


def test_a_model_and_an_adapter_export_to_folders_that_from_pretrained_opens(tmp_path):
    job("trainer_job.exports", tmp_path)


def test_further_state_is_resumed(tmp_path):
    assert job("trainer_job.extra_state", tmp_path) == (5, [5, 5])


def test_what_is_not_covered_is_refused_by_name(tmp_path):
    job("trainer_job.refusals", tmp_path)
