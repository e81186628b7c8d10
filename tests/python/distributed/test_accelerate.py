"""A loop on Accelerate, saving through Chunkpoint. Each job is a process of its own."""

import pytest
from trainer_checks import after, job, whole_and_resumed

TRAIN = "accelerate_job.train"
# An epoch has 12 batches, or 6 on each of two ranks. Each case gives the steps of the deaths.
CASES = {
    "in the first epoch, and in the second": ([1, 17], {}),
    "at an epoch's last batch": ([12], {}),
    "a seedable sampler": ([5, 17], {"loading": {"use_seedable_sampler": True}}),
    "a stateful loader": ([17], {"loading": {"use_stateful_dataloader": True}, "data": "numbers"}),
    "a stateful stream": ([17], {"loading": {"use_stateful_dataloader": True}, "data": "counted"}),
    "random workers": ([17], {"data": "workers", "options": {"replay": True}}),
    "DDP with accumulation": ([5], {"ranks": 2, "accumulation": 2}),
    "a stream that rank 0 hands out": ([10], {"ranks": 2, "data": "stream"}),
    "FSDP": ([10], {"ranks": 2, "plugin": "fsdp"}),
    "DeepSpeed": ([10], {"ranks": 2, "plugin": "deepspeed"}),
}


@pytest.mark.parametrize(("deaths", "settings"), CASES.values(), ids=CASES)
def test_a_killed_job_goes_on_with_the_losses_of_an_unbroken_one(tmp_path, deaths, settings):
    whole, resumed = whole_and_resumed(TRAIN, tmp_path, deaths, {}, **settings)
    assert len(resumed["losses"]) > 3
    assert resumed["batches"] == after(deaths[-1], whole["batches"])
    assert resumed["losses"] == after(deaths[-1], whole["losses"])
    assert resumed["scores"].items() <= whole["scores"].items() and resumed["scores"]


def test_another_number_of_ranks_goes_on_with_the_samples_that_are_left(tmp_path):
    settings = {"data": "numbers", "loading": {"use_seedable_sampler": True}}
    whole, _ = whole_and_resumed(TRAIN, tmp_path, [8], {}, ranks=2, **settings)
    with_one = job(TRAIN, tmp_path, "run", ref=8, seed=3, **settings)

    def samples(batches):
        return [row for batch in batches.values() for row in batch]

    assert samples(with_one["batches"]) == samples(after(8, whole["batches"]))


def test_saves_are_numbered_and_found_by_the_names_of_their_folders(tmp_path):
    assert job("accelerate_job.named_and_numbered", tmp_path) == [2, 3]


def test_what_is_not_covered_is_refused_by_name(tmp_path):
    job("accelerate_job.refusals", tmp_path)


def test_what_is_prepared_after_a_load_is_not_taken_for_restored(tmp_path):
    job("accelerate_job.out_of_order", tmp_path)
