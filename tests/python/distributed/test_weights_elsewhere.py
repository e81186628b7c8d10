"""Modules whose real weights another library keeps are refused, and not saved as shells."""

import importlib
import os

import accelerate
import chunkpoint
import pytest
import torch
from gloo_ranks import run
from states import mlp


def engine(stage):
    deepspeed = importlib.import_module("deepspeed")
    # Its own all-reduce would have to be compiled, and gloo does the same.
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000},
    }
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters())
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def refuses_deepspeed(_, store):
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK="0", RANK="0", WORLD_SIZE="1")
    with chunkpoint.open(store, allow_pickle=True) as checkpoints:
        checkpoints.save(1, {"model": mlp()})
        for stage in (2, 3):
            made = engine(stage)
            for part in (made, chunkpoint.Trainable(made), made.optimizer):
                with pytest.raises(chunkpoint.InvalidError, match="DeepSpeed keeps the real"):
                    checkpoints.save(2, {"model": part})
            for part in (made, made.module, made.optimizer):
                with pytest.raises(chunkpoint.InvalidError, match=r"DeepSpeed.* keeps the real"):
                    checkpoints.resume({"model": part})
        with pytest.raises(chunkpoint.InvalidError, match="ZeRO-3 keeps the real weights"):
            checkpoints.save(2, {"model": made.module})
        assert [each.step for each in checkpoints.checkpoints()] == [1]


def test_a_deepspeed_engine_is_refused_and_so_is_what_is_inside_it(store):
    run(1, refuses_deepspeed, store)


def test_an_offloaded_model_is_not_taken_for_one_on_the_meta_device(store, tmp_path):
    model = accelerate.disk_offload(mlp(), tmp_path / "offload", torch.device("cpu"))
    with chunkpoint.open(store) as checkpoints:
        checkpoints.save(1, {"model": mlp(1)})
        for call in (checkpoints.resume, lambda state: checkpoints.save(2, state)):
            with pytest.raises(chunkpoint.InvalidError, match="Accelerate has offloaded"):
                call({"model": model})
