"""Modules whose real weights another library keeps are refused, and not saved as shells."""

import accelerate
import chunkpoint
import pytest
import torch
from states import mlp


def test_an_offloaded_model_is_not_taken_for_one_on_the_meta_device(store, tmp_path):
    model = accelerate.disk_offload(mlp(), tmp_path / "offload", torch.device("cpu"))
    with chunkpoint.open(store) as checkpoints:
        checkpoints.save(1, {"model": mlp(1)})
        for call in (checkpoints.resume, lambda state: checkpoints.save(2, state)):
            with pytest.raises(chunkpoint.InvalidError, match="Accelerate has offloaded"):
                call({"model": model})
