"""A save that was acknowledged loads, whatever was purged or not yet copied around it."""

import json
import shutil
import warnings

import chunkpoint
import numpy as np
import pytest
from chunkpoint import CheckpointWarning
from states import assert_same, damage
from stores import delete, lose_last_record, objects, packs, steps_in, weights


def trained(step):
    """Only the small parts stay the same."""
    return {"w": weights(step), "mask": np.ones(100), "config": {"layers": 2}}


def tuned(step):
    return {"frozen": weights(0), "head": np.full(10, step)}


def save(store, *steps, **options):
    with chunkpoint.open(store, **options) as run:
        run.resume(trained(0))
        return [run.save(step, trained(step)).wait().id for step in steps]


def resumed_step(store, make=trained):
    state = make(999)
    with chunkpoint.open(store) as run:
        step = run.resume(state).step
    assert_same(state, make(step))
    return step


def test_a_fully_trained_state_needs_nothing_of_the_saves_before(store):
    *_, last = save(store, 1, 2, 3, keep_last=1)
    assert {key.split("/")[1] for key in objects(store, "saves/")} == {last}
    assert resumed_step(store) == 3


@pytest.fixture
def purged(store):
    """All that was there before step 3 began is gone, the marker and the catalog too."""
    with chunkpoint.open(store) as run:
        for step in (1, 2):
            run.save(step, trained(step)).wait()
        older = [key for key in objects(store) if not key.startswith("catalog")]
        run.save(3, trained(3), {"loss": 0.5}, metadata={"epoch": 1}, tags="final")
    delete(store, *older, *(key for key in objects(store) if key.startswith("catalog")))
    return store


def test_a_purge_of_all_older_files_loses_nothing_of_a_save(purged, command):
    with pytest.raises(chunkpoint.CorruptError, match="chunkpoint repair"):
        resumed_step(purged)
    command("repair", purged)
    assert resumed_step(purged) == 3
    with chunkpoint.open(purged) as run:
        found = run.checkpoint("final")
    assert (found.metrics, found.metadata) == ({"loss": 0.5}, {"epoch": 1})
    save(purged, 4)
    assert resumed_step(purged) == 4
    command("verify", purged)


@pytest.mark.parametrize("blocking", [False, True])
def test_a_lost_pack_is_written_again_and_older_checkpoints_are_mended(any_store, blocking):
    with warnings.catch_warnings(record=True), chunkpoint.open(any_store) as run:
        first = run.save(1, tuned(1)).wait()
        assert run.save(2, tuned(2)).wait().reused_bytes == weights(0).nbytes
        delete(any_store, *packs(any_store, first.id))
        assert run.save(3, tuned(3), blocking=blocking).wait().reused_bytes == 0
    assert resumed_step(any_store, tuned) == 3
    with chunkpoint.open(any_store) as run:
        assert_same(run.load(2, as_numpy=True), tuned(2))


@pytest.mark.parametrize("saves_per_job", [32, 8])
def test_a_rotten_chunk_is_found_within_32_saves(store, saves_per_job):
    with pytest.warns(CheckpointWarning, match="damaged"):
        for start in range(0, 32, saves_per_job):
            with chunkpoint.open(store, keep_last=2, compress=False) as run:
                if start == 0:
                    run.save(0, tuned(0)).wait()
                    damage(store, weights(0))
                for step in range(start + 1, start + saves_per_job + 1):
                    run.save(step, tuned(step))
    assert resumed_step(store, tuned) == 32


def test_a_save_whose_commit_record_is_lost_is_resumed(any_store):
    save(any_store, 1, 2)
    lose_last_record(any_store)
    assert steps_in(any_store) == [1]
    with pytest.warns(CheckpointWarning, match="default@2 was whole.*recovered"):
        assert resumed_step(any_store) == 2
    assert steps_in(any_store) == [1, 2]


@pytest.fixture
def live_copy(store, tmp_path):
    """Its log was copied before step 2 was saved, and its saves after step 1 was rotated away."""
    copy = tmp_path / "copy"
    save(store, 1, keep_last=1)
    shutil.copytree(store, copy, ignore=shutil.ignore_patterns("saves"))
    save(store, 2)
    shutil.copytree(store / "saves", copy / "saves")
    return copy


def test_gc_holds_the_save_that_a_copy_of_a_live_store_has_no_record_of(live_copy, command):
    before = objects(live_copy, "saves/")
    report = json.loads(command("gc", live_copy, "--silent-for=1ms", "--json"))
    assert [row["action"] for row in report] == ["held"]
    assert objects(live_copy, "saves/") == before
    with pytest.warns(CheckpointWarning, match="default@2 was whole.*recovered"):
        assert resumed_step(live_copy) == 2


def test_a_person_can_remove_a_held_save(live_copy, command):
    command("gc", live_copy)
    command("rm", live_copy, "default@2")
    assert objects(live_copy, "saves/") == []


def test_checkpoints_that_a_resume_found_missing_come_back_with_their_files(store, tmp_path):
    _, *late = save(store, 1, 2, 3)
    copy = tmp_path / "copy"
    shutil.copytree(store, copy, ignore=shutil.ignore_patterns(*late))
    with pytest.warns(CheckpointWarning, match="resumed from default@1"):
        assert resumed_step(copy) == 1
    shutil.copytree(store / "saves", copy / "saves", dirs_exist_ok=True)
    assert resumed_step(copy) == 3
    with chunkpoint.open(copy) as run:
        assert run.checkpoint(3).state == "live"


@pytest.mark.parametrize("missing", [["saves"], ["saves", "log"]], ids=" and ".join)
def test_a_store_that_is_half_copied_is_no_fresh_start(store, tmp_path, missing):
    save(store, 1)
    copy = tmp_path / "copy"
    shutil.copytree(store, copy, ignore=shutil.ignore_patterns(*missing))
    with pytest.raises(chunkpoint.CorruptError, match="chunkpoint repair"):
        resumed_step(copy)
    for name in missing:
        shutil.copytree(store / name, copy / name, dirs_exist_ok=True)
    assert resumed_step(copy) == 1
