"""What sharded ranks saved, exported for transformers, PEFT and torch.distributed.checkpoint."""

import chunkpoint
import torch
import torch.distributed.checkpoint as dcp
from gloo_ranks import run
from llama_job import STRATEGIES, Job, assert_same
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from transformers import LlamaForCausalLM

SHARDINGS = ["fsdp1-original-parameters", "fsdp2"]


def adapted():
    import peft  # not at the top, where the ranks that only read would pay for it

    config = peft.LoraConfig(
        target_modules=["q_proj"], modules_to_save=["input_layernorm"], init_lora_weights=False
    )
    base = Job("plain").model
    torch.manual_seed(0)
    return peft.get_peft_model(base, config)


def save_and_export(rank, folder):
    saved = {}
    for strategy in SHARDINGS:
        job, tuned = Job(strategy).train(), adapted()
        tuned.base_model.model = STRATEGIES[strategy](tuned.base_model.model)
        with chunkpoint.open(folder / "store", strategy) as checkpoints:
            checkpoints.save(1, job.state)
            checkpoints.export(1, folder / strategy / "model")
            checkpoints.export(1, folder / strategy / "dcp", format="dcp")
            checkpoints.save(2, {"model": chunkpoint.Trainable(tuned)})
            checkpoints.export(2, folder / strategy / "adapter")
        saved[strategy] = job.whole()
    return saved


def load_with_dcp(rank, folder):
    loaded = {}
    for strategy in SHARDINGS:
        job = Job("fsdp2", seed=1)
        weights, moments = get_state_dict(job.model, job.optimizer)
        state = {"model": weights, "optim": moments}
        dcp.load(state, checkpoint_id=folder / strategy / "dcp")
        set_state_dict(
            job.model, job.optimizer, model_state_dict=weights, optim_state_dict=state["optim"]
        )
        loaded[strategy] = job.whole()
    return loaded


def test_a_sharded_job_is_exported_whole_in_each_format(tmp_path):
    from peft import PeftModel

    saved = run(2, save_and_export, tmp_path)[0]
    for strategy in SHARDINGS:
        model = LlamaForCausalLM.from_pretrained(tmp_path / strategy / "model")
        assert model.config.architectures == ["LlamaForCausalLM"]
        weights = model.state_dict()
        assert_same(weights, {name: saved[strategy][name] for name in weights})
        tuned = PeftModel.from_pretrained(Job("plain").model, tmp_path / strategy / "adapter")
        assert_same(tuned.state_dict(), adapted().state_dict())
    assert_same(run(3, load_with_dcp, tmp_path)[0], saved)
