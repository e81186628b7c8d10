"""A cast that would change one rank's values is refused on all."""

import chunkpoint
import numpy as np
import pytest
import torch
from gloo_ranks import run


def resume_narrower(rank, store):
    for gather in (False, True):
        with chunkpoint.open(store, gather=gather) as opened:
            own = torch.zeros(1, dtype=torch.int8)
            with pytest.raises(chunkpoint.MismatchError, match="300, which int8 cannot hold"):
                opened.resume({"n": chunkpoint.Shard(own, (2,), offset=(rank,))})
            assert own == 0
            wider = torch.zeros(1, dtype=torch.int16)
            opened.resume({"n": chunkpoint.Shard(wider, (2,), offset=(rank,))})
            assert wider == [1, 300][rank]
    with chunkpoint.open(store) as opened:
        shared = chunkpoint.PerRank(own, reshard=lambda saved, _, size: saved[0] / size)
        with pytest.raises(chunkpoint.InvalidError, match=r"gave values that torch\.int8 cannot"):
            opened.resume({"n": np.zeros(2), "seen": shared})


def test_a_cast_that_would_change_one_ranks_values_is_refused_on_all(store):
    with chunkpoint.open(store) as opened:
        opened.save(1, {"n": np.array([1, 300]), "seen": chunkpoint.PerRank(torch.tensor([3]))})
    run(2, resume_narrower, store)
