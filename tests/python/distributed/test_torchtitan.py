"""torchtitan, saving through Chunkpoint. Each job is a process of its own."""

import shutil

import chunkpoint
import pytest
from trainer_checks import after, job, kept, kill

TRAIN = "titan_job.train"


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    """An unbroken job's losses, and the folders that torchtitan itself wrote for it."""
    folder = tmp_path_factory.mktemp("own")
    return job(TRAIN, folder, None, ranks=2), folder / "checkpoint"


def test_a_killed_job_goes_on_exactly_and_then_on_another_number_of_ranks(own, tmp_path):
    kill(TRAIN, tmp_path, "run", ranks=2, dies_at=5)
    shutil.copytree(tmp_path / "store", tmp_path / "other/store")
    assert job(TRAIN, tmp_path, "run", ranks=2, seed=1, keep_latest_k=2) == after(4, own[0])
    assert list(kept(tmp_path / "store", "run")) == [8, 9]
    assert [each.name for each in (tmp_path / "checkpoint").iterdir()] == ["step-9"]
    with_one = job(TRAIN, tmp_path / "other", "run", ranks=1, seed=1)
    assert with_one == pytest.approx(after(4, own[0]), rel=1e-5)


def test_a_model_in_several_parts_resumes_from_a_chosen_step(tmp_path):
    settings = {"ranks": 1, "stages": 2, "last_save_model_only": False}
    whole = job(TRAIN, tmp_path, "run", **settings)
    assert job(TRAIN, tmp_path, "run", seed=1, load_step=4, **settings) == after(4, whole)
    assert not (tmp_path / "checkpoint").exists()


def test_its_own_checkpoint_resumes_once_imported_and_where_it_lies(own, tmp_path):
    chunkpoint.import_checkpoint(own[1] / "step-6", tmp_path / "store", "run", 6)
    assert job(TRAIN, tmp_path, "run", ranks=2, seed=1, warns="ignore") == after(6, own[0])
    shutil.copytree(own[1] / "step-4", tmp_path / "moved/checkpoint/step-4")
    resumed = job(TRAIN, tmp_path / "moved", "run", ranks=1, seed=1)
    assert resumed == pytest.approx(after(4, own[0]), rel=1e-5)


def test_a_missing_hook_and_another_config_are_refused_by_name(tmp_path):
    job("titan_job.refusals", tmp_path)
