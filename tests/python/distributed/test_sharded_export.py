"""What sharded ranks saved, exported for transformers, PEFT and torch.distributed.checkpoint."""

import chunkpoint
import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
from gloo_ranks import run
from llama_job import STRATEGIES, Job, assert_same
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from transformers import LlamaForCausalLM

pytestmark = pytest.mark.unsanitized


def save_and_export(rank, folder, strategy):
    job = Job(strategy).train()
    with chunkpoint.open(folder / "store") as checkpoints:
        checkpoints.save(1, job.state)
        checkpoints.export(1, folder / "model")
        checkpoints.export(1, folder / "dcp", format="dcp")
    return job.whole()


def load_with_dcp(rank, folder):
    job = Job("fsdp2", seed=1)
    weights, moments = get_state_dict(job.model, job.optimizer)
    state = {"model": weights, "optim": moments}
    dcp.load(state, checkpoint_id=folder / "dcp")
    set_state_dict(
        job.model, job.optimizer, model_state_dict=weights, optim_state_dict=state["optim"]
    )
    return job.whole()


@pytest.mark.parametrize(("strategy", "readers"), [("fsdp1", 1), ("fsdp2", 3)])
def test_a_sharded_job_is_exported_whole(tmp_path, strategy, readers):
    saved = run(2, save_and_export, tmp_path, strategy)[0]
    model = LlamaForCausalLM.from_pretrained(tmp_path / "model")
    assert model.config.architectures == ["LlamaForCausalLM"]
    assert_same(model.state_dict(), {name: saved[name] for name in model.state_dict()})
    assert_same(run(readers, load_with_dcp, tmp_path)[0], saved)


def adapted():
    config = peft.LoraConfig(
        target_modules=["q_proj"], modules_to_save=["input_layernorm"], init_lora_weights=False
    )
    return peft.get_peft_model(Job("plain").model, config)


def export_adapters(rank, folder):
    with chunkpoint.open(folder / "store") as checkpoints:
        for step, strategy in enumerate(["fsdp1-original-parameters", "fsdp2"]):
            model = adapted()
            model.base_model.model = STRATEGIES[strategy](model.base_model.model)
            checkpoints.save(step, {"model": chunkpoint.Trainable(model)})
            checkpoints.export(step, folder / f"adapter {step}")


def test_a_sharded_adapter_is_exported_whole(tmp_path):
    run(2, export_adapters, tmp_path)
    for step in (0, 1):
        loaded = peft.PeftModel.from_pretrained(Job("plain").model, tmp_path / f"adapter {step}")
        assert_same(loaded.state_dict(), adapted().state_dict())
