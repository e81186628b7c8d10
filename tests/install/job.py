"""job.py STORE STEP: must resume from STEP, or afresh from 0, and then saves three more steps."""

import sys

import chunkpoint
import numpy as np

store, expected = sys.argv[1], int(sys.argv[2])
start = np.random.default_rng(0).integers(1000, size=1 << 20).astype(np.float32)
state = {"weights": start.copy()}
with chunkpoint.open(store, run="sft", keep_last=2) as run:
    resumed = run.resume(state)
    assert (resumed.step if resumed else 0) == expected
    assert np.array_equal(state["weights"], start + expected)
    for step in range(expected + 1, expected + 4):
        state["weights"] += 1
        run.save(step, state, metrics={"loss": 1 / step})
