"""The fallbacks that every policy keeps, and whose policy counts."""

import json
import math
import shutil
import warnings

import chunkpoint
import numpy as np
import pytest
from stores import steps_in

FULL = {"model": {"w": np.ones(3)}, "optim": {"moment": np.ones(3)}}
WEIGHTS_ONLY = {"model": FULL["model"]}


@pytest.fixture
def fallbacks(store, command):
    """By step, as `prune --dry-run` gives them."""

    def read():
        rows = json.loads(command("prune", store, "--dry-run", "--json"))
        assert {row["action"] for row in rows} == {"keep"}
        return {row["step"]: row["kept_by"] for row in rows if "fallback" in row["kept_by"]}

    return read


def save(run, steps, state=FULL, **metrics):
    for step in steps:
        run.save(step, state, metrics).wait()


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_the_last_finite_checkpoint_stays_until_the_metric_recovers(store, fallbacks, bad):
    with chunkpoint.open(store, keep_last=2) as run:
        save(run, [1, 2], loss=1.0)
        save(run, [3, 4, 5], loss=bad)
        assert steps_in(store) == [2, 4, 5]
        assert fallbacks() == {2: "fallback: last before loss turned non-finite"}
        save(run, [6], loss=1.0)
    assert (steps_in(store), fallbacks()) == ([5, 6], {})


def test_the_end_of_a_line_stays_until_a_rollback_passes_it(store, fallbacks):
    with chunkpoint.open(store, keep_last=1, keep_best=("loss", "min")) as run:
        save(run, [10], loss=1.0)
        save(run, [20, 30], loss=2.0)
    with chunkpoint.open(store) as run:
        assert run.resume(dict(FULL), "best").step == 10
        save(run, [11, 12], loss=3.0)
        assert steps_in(store) == [10, 30, 12]
        assert fallbacks() == {30: "fallback: last before a rollback"}
        save(run, [31], loss=3.0)
    assert (steps_in(store), fallbacks()) == ([10, 31], {})


def test_the_last_full_checkpoint_stays_while_saves_lack_a_part(store, fallbacks):
    with chunkpoint.open(store, keep_last=1) as run:
        save(run, [1, 2])
        save(run, [3], WEIGHTS_ONLY)
    with chunkpoint.open(store) as run:
        save(run, [4, 5], WEIGHTS_ONLY)
        assert steps_in(store) == [2, 5]
        assert fallbacks() == {2: "fallback: has parts that later saves lack"}
        save(run, [6])
    assert (steps_in(store), fallbacks()) == ([6], {})


def test_no_older_checkpoint_takes_the_place_of_a_removed_fallback(store, fallbacks, command):
    with chunkpoint.open(store, keep_last=3) as run:
        save(run, [1, 2], loss=1.0)
        save(run, [3], loss=math.nan)
        command("rm", store, "default@2")
        save(run, [4, 5], loss=math.nan)
    assert (steps_in(store), fallbacks()) == ([3, 4, 5], {})


def script(store, steps, **options):
    with chunkpoint.open(store, **options) as run:
        run.resume(dict(FULL))
        save(run, steps)


def test_an_operators_policy_outlasts_a_restart_but_not_a_change_of_the_script(store, command):
    script(store, [1], keep_last=1)
    command("policy", store, "default", "--keep-last=1", "--keep-every=2")
    script(store, [2, 3], keep_last=1)
    script(store, [4, 5], keep_last=1)
    assert steps_in(store) == [2, 4, 5]
    script(store, [6], keep_last=2)
    assert steps_in(store) == [5, 6]


@pytest.mark.parametrize("own", [None, {"keep_last": 2}], ids=["following", "its own"])
def test_an_operators_policy_in_the_mirror_outlasts_a_restart(store, tmp_path, command, own):
    options = {"keep_last": 1, "mirror": tmp_path / "mirror", "mirror_policy": own}
    script(store, [1], **options)
    command("policy", options["mirror"], "default", "--keep-every=2")
    for step in range(2, 6):
        script(store, [step], **options)
    shutil.rmtree(store)
    script(store, [7], **options)
    assert (steps_in(store), steps_in(options["mirror"])) == ([7], [2, 4, 7])


@pytest.mark.parametrize("given", [2, None], ids=["given", "stored"])
def test_a_store_that_is_wiped_under_a_job_gets_its_policy_again(store, given):
    script(store, [1], keep_last=2)
    with warnings.catch_warnings(record=True), chunkpoint.open(store, keep_last=given) as run:
        save(run, [2])
        store.rename(store.with_name("gone"))  # at once, though the cleanup may be at work
        save(run, [3, 4, 5, 6])
    assert steps_in(store) == [5, 6]
