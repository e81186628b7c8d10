"""A process whose engine has no GPU module."""

import sys
import warnings

import chunkpoint
import torch
from card import IS_CUDA, assert_same, busy, noise

with (
    warnings.catch_warnings(record=True) as notices,
    chunkpoint.open(sys.argv[1], deferred_wait=True) as run,
):
    warnings.simplefilter("always", chunkpoint.CheckpointWarning)
    on_host = {"w": torch.ones(3), "rng": chunkpoint.RNG}
    run.save(0, on_host)
    run.fence()
    run.resume(on_host)
    assert not torch.cuda.is_initialized()

    for step in (1, 2):
        state, into = ({"a": noise(1000, 700), "b": noise(20, 30).t()} for _ in range(2))
        busy()
        state["a"] += 1
        run.save(step, state)
        run.load(into=into)
        assert_same(into, state)

said = [str(each.message) for each in notices if each.category is chunkpoint.CheckpointWarning]
assert len(said) == IS_CUDA, said
assert all("PyTorch's own copies" in each and "module is missing" in each for each in said), said
