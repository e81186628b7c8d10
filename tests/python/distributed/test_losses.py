"""Lost objects, rotation and failed saves, where a job has two ranks."""

import resource
import warnings

import chunkpoint
import numpy as np
import pytest
import torch.distributed as dist
from chunkpoint import FlatShard
from gloo_ranks import run
from stores import delete, lose_last_record, objects, packs, steps_in, weights


def state_at(rank, step):
    frozen = weights(rank)
    head = np.full(3, step + rank)
    return {"frozen": FlatShard(frozen, (2 * frozen.size,)), "head": FlatShard(head, (6,))}


def resumed_step(rank, store, **options):
    state = state_at(9, 0)
    with chunkpoint.open(store) as checkpoints:
        step = checkpoints.resume(state, **options).step
    for name, saved in state_at(rank, step).items():
        assert np.array_equal(state[name].tensor, saved.tensor)
    return step


def lose_a_pack(rank, store):
    warnings.simplefilter("ignore", chunkpoint.CheckpointWarning)
    with chunkpoint.open(store) as checkpoints:
        first = checkpoints.save(1, state_at(rank, 1)).wait()
        if rank == 1:
            own = packs(store, first.id)
            delete(store, *own[len(own) // 2 :])
        dist.barrier()
        reused = checkpoints.save(2, state_at(rank, 2)).wait().reused_bytes
    return reused, resumed_step(rank, store)


def test_a_rank_whose_pack_is_lost_writes_it_again(any_store):
    assert run(2, lose_a_pack, any_store) == [(weights(0).nbytes, 2), (0, 2)]


def lose_a_commit(rank, store):
    warnings.simplefilter("ignore", chunkpoint.CheckpointWarning)
    with chunkpoint.open(store) as checkpoints:
        for step in (1, 2):
            checkpoints.save(step, state_at(rank, step))
    dist.barrier()
    if rank == 0:
        lose_last_record(store)
        assert steps_in(store) == [1]
    dist.barrier()
    return resumed_step(rank, store)


def test_all_ranks_resume_a_save_whose_commit_record_is_lost(any_store):
    assert run(2, lose_a_commit, any_store) == [2, 2]


def overtaken(rank, store):
    leases = []

    def overtake(name):
        if rank == 1 and not leases:
            leases.append(len(objects(store, "leases/")))
            with chunkpoint.open(store, group=False, keep_last=1) as successor:
                successor.save(2, {"frozen": np.zeros(1), "head": np.zeros(1)})
            assert steps_in(store) == [2]
        return name

    with chunkpoint.open(store) as checkpoints:
        checkpoints.save(1, state_at(rank, 1))
    return resumed_step(rank, store, rename=overtake), leases


def test_one_lease_holds_a_checkpoint_until_the_slowest_rank_has_read_it(any_store):
    assert run(2, overtaken, any_store) == [(1, []), (1, [1])]


def fail_once(rank, store, has_seen, gather):
    too_large = pytest.raises(chunkpoint.StorageError, match=r"default@1.*too large")
    with chunkpoint.open(store, gather=gather) as checkpoints:
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, resource.RLIM_INFINITY))
        failed = checkpoints.save(1, state_at(rank, 1))
        assert checkpoints.checkpoints() == []  # waits, and raises nothing
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        if rank in has_seen:
            with too_large:
                failed.wait()
        with too_large:
            checkpoints.save(2, state_at(rank, 2))
    return resumed_step(rank, store)


@pytest.mark.parametrize(
    ("has_seen", "gather"), [([], False), ([0], False), ([1], False), ([1], True)]
)
def test_a_failed_save_is_raised_on_all_ranks_and_the_next_is_stored(store, has_seen, gather):
    assert run(2, fail_once, store, has_seen, gather) == [2, 2]
    assert steps_in(store) == [2]


def take_over(rank, store):
    with chunkpoint.open(store) as first:
        first.save(1, state_at(rank, 1)).wait()
        with (
            chunkpoint.open(store, keep_last=1) as other,
            pytest.raises(chunkpoint.ExistsError, match="other tensors at step 1"),
        ):
            other.save(50, {"text": weights(0)}).wait()
        first.save(2, state_at(rank, 2))


def test_another_models_job_is_refused_on_all_ranks_and_stops_nobody(store):
    run(2, take_over, store)
    assert steps_in(store) == [1, 2]


def save_stages(rank, store):
    """Rank 0 alone cannot tell that its job has all of the tensors."""
    own = {f"stage{rank}": weights(rank)}
    with chunkpoint.open(store) as first, chunkpoint.open(store) as second:
        first.save(1, own).wait()
        for step in (2, 3):
            second.save(step, own).wait()
        with pytest.raises(chunkpoint.ConflictError, match="a newer job has taken over"):
            first.save(4, own).wait()


def test_a_job_whose_ranks_have_the_tensors_between_them_takes_the_run_over(store):
    run(2, save_stages, store)
    assert steps_in(store) == [1, 2, 3]


def save_thrice(rank, store):
    with chunkpoint.open(store) as checkpoints:
        states = [state_at(rank, 1), state_at(rank, 1), state_at(rank, 1 + rank)]
        ids = [checkpoints.save(1, state).wait().id for state in states]
        assert ids[0] == ids[1] != ids[2]
        assert [each.id for each in checkpoints.checkpoints()] == ids[1:]
        return checkpoints.load(1)["head"].tolist()


def test_a_second_save_is_a_new_checkpoint_if_any_ranks_shard_differs(store):
    assert run(2, save_thrice, store) == [[1, 1, 1, 3, 3, 3]] * 2
