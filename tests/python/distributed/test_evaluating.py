"""An evaluator with several ranks."""

import chunkpoint
import numpy as np
import pytest
from gloo_ranks import run


def evaluate(rank, store, gather):
    share, seen = np.zeros(2), []
    with chunkpoint.open(store, gather=gather) as checkpoints:
        into = {"weights": chunkpoint.FlatShard(share, (4,))}
        for checkpoint in checkpoints.watch("score", into, until=2):
            seen.append((checkpoint.step, share.tolist()))
            if rank == 0:
                checkpoints.log_metrics(checkpoint, {"score": share.sum()})
    return seen


@pytest.mark.parametrize("gather", [False, True])
def test_each_rank_gets_its_share_of_each_checkpoint(store, gather):
    with chunkpoint.open(store) as training:
        for step in (1, 2):
            training.save(step, {"weights": step * np.arange(4.0)})
        training.wait()
        assert run(2, evaluate, store, gather) == [
            [(1, [0, 1]), (2, [0, 2])],
            [(1, [2, 3]), (2, [4, 6])],
        ]
        assert [each.metrics for each in training.checkpoints()] == [{"score": 1}, {"score": 2}]
