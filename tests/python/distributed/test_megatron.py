"""megatron-core, saving through Chunkpoint. Each job is a process of its own."""

import chunkpoint
import pytest
from trainer_checks import after, job, kill

TRAIN = "megatron_job.train"


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    """The losses of an unbroken job after its save, and the folder that Megatron itself wrote."""
    folder = tmp_path_factory.mktemp("own")
    return after(4, job(TRAIN, folder, None, ranks=2)), folder / "iter_0000004"


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("killed")
    kill(TRAIN, folder, "run", ranks=2, dies_at=5, is_async=True)
    return folder


def test_a_killed_job_goes_on_exactly_and_on_another_number_of_ranks(own, killed):
    assert [each.name for each in killed.iterdir()] == ["store"]
    assert job(TRAIN, killed, "run", 4, ranks=2, seed=1) == own[0]
    assert job(TRAIN, killed, "run", 4, ranks=1, seed=1) == pytest.approx(own[0], rel=1e-4)


def test_an_export_is_a_folder_that_megatron_loads(own, killed, tmp_path, command):
    command("export", killed / "store", "run@4", tmp_path / "iter_0000004", "--format", "dcp")
    assert job(TRAIN, tmp_path, None, 4, ranks=2, seed=1) == own[0]


def test_its_own_checkpoint_imports_resumes_and_exports(own, tmp_path):
    chunkpoint.import_run(own[1].parent, tmp_path / "store", "run", allow_pickle=True)
    assert job(TRAIN, tmp_path, "run", 4, ranks=2, seed=1) == own[0]
    with chunkpoint.open(tmp_path / "store", "run") as run:
        run.export(4, tmp_path / "iter_0000004", format="dcp")
    assert job(TRAIN, tmp_path, None, 4, ranks=1, seed=1) == pytest.approx(own[0], rel=1e-4)


def test_the_checkpointer_saves_and_loads_by_itself_and_refuses_by_name(tmp_path):
    job("megatron_job.directly", tmp_path, ranks=1)
