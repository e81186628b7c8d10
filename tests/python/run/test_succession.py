"""What a save may do to those before it: second saves of a step, and jobs that do not follow on."""

import chunkpoint
import numpy as np
import pytest
from states import assert_same
from stores import steps_in, weights


def test_a_second_save_with_other_contents_is_stored_as_well(run):
    first = run.save(7, {"w": weights(1)}, {"loss": 0.9, "rate": 1}, tags="raw").wait()
    averaged = {"w": weights(2), "decay": 0.99}
    second = run.save(7, averaged, {"loss": 0.1}, tags="final").wait()
    assert [(each.id, each.metrics, each.tags) for each in run.checkpoints()] == [
        (first.id, {"loss": 0.9, "rate": 1}, ["raw"]),
        (second.id, {"loss": 0.1}, ["final"]),
    ]
    for ref in (7, "latest", "final"):
        assert_same(run.load(ref, as_numpy=True), averaged)
    assert_same(run.load("raw", as_numpy=True), {"w": weights(1)})


def test_a_job_may_save_again_the_step_that_it_resumed_from(store):
    with chunkpoint.open(store) as run:
        first = run.save(7, {"w": weights(1)}).wait()
    state = {"w": weights(0)}
    with chunkpoint.open(store) as run:
        run.resume(state)
        assert run.save(7, state, {"loss": 1}).wait().id == first.id
        assert [each.metrics for each in run.checkpoints()] == [{"loss": 1}]
        run.save(7, {"w": weights(2)})
        assert_same(run.load(7, as_numpy=True), {"w": weights(2)})


def test_one_step_takes_one_place_among_the_last(store):
    with chunkpoint.open(store, keep_last=2) as run:
        for seed, step in enumerate([1, 2, 2, 2]):
            run.save(step, {"w": weights(seed)})
        assert [each.step for each in run.checkpoints()] == [1, 2, 2, 2]
        for step in (3, 4):
            run.save(step, {"w": weights(step)})
    assert steps_in(store) == [3, 4]


@pytest.mark.parametrize("flags", [(False, True), (True, False)])
def test_a_step_that_is_also_saved_for_its_metric_counts_among_the_last(store, flags):
    with chunkpoint.open(store, keep_last=2) as run:
        for best_only in flags:
            run.save(1, {"w": weights(1)}, best_only=best_only)
        run.save(2, {"w": weights(2)})
    assert steps_in(store) == [1, 2]


def test_a_counter_that_starts_again_after_a_resume_is_refused(store):
    state = {"w": weights(0)}
    with chunkpoint.open(store, keep_last=1) as run:
        run.save(1000, state)
    with chunkpoint.open(store) as run:
        run.resume(state)
        with pytest.raises(chunkpoint.ExistsError, match="resumed from step 1000, so step 1 was"):
            run.save(1, state).wait()
        assert steps_in(store) == [1000]
        run.save(1, state, overwrite=True).wait()
        assert run.checkpoint().step == 1
    with chunkpoint.open(store, "fork") as run:
        run.resume(state, "default@1000")
        run.save(1, state)
    assert steps_in(store, "fork") == [1]


def test_a_job_that_did_not_resume_cannot_replace_another_model(store):
    with chunkpoint.open(store) as first:
        for step in (1, 2):
            first.save(step, {"vision": weights(step)}).wait()
        with (
            chunkpoint.open(store, keep_last=1) as other,
            pytest.raises(chunkpoint.ExistsError, match="other tensors at step 2, so step 50 was"),
        ):
            other.save(50, {"text": weights(0)}).wait()
        first.save(3, {"vision": weights(3)})  # it was not fenced, and has no new policy
    assert steps_in(store) == [1, 2, 3]
    with chunkpoint.open(store) as other:
        other.save(50, {"text": weights(0)}, overwrite=True)
    assert steps_in(store) == [1, 2, 3, 50]


def test_an_import_may_bring_other_tensors(run, store, tmp_path):
    run.save(1, {"vision": weights(1)}).wait()
    with chunkpoint.open(store, "other") as other:
        other.save(1, {"text": weights(2)})
        other.export(1, tmp_path / "text.safetensors")
    chunkpoint.import_checkpoint(tmp_path / "text.safetensors", store, "run", 2)
    assert list(run.load(2)) == ["text"]


def test_a_run_may_be_opened_anew_for_each_save(store):
    parts = [["model"], ["model", "optim"], ["model"], ["model", "optim"], ["model", "optim"]]
    for step, names in enumerate(parts, 1):
        with chunkpoint.open(store, keep_last=2) as run:
            run.save(step, {name: np.full(3, step) for name in names})
    assert steps_in(store) == [4, 5]
