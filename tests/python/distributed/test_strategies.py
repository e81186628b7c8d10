"""Training under each kind of parallelism: exact resume, and loading under any other."""

import os
import signal
from contextlib import suppress
from pathlib import Path

import chunkpoint
import pytest
import torch
import torch.distributed as dist
from gloo_ranks import Died, launch, run, torchrun
from llama_job import Job, assert_same
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe


def save_and_go_on(rank, store, strategy):
    job = Job(strategy).train(2)
    with chunkpoint.open(store) as checkpoints:
        checkpoints.save(2, job.state)
        saved = job.whole()
        unbroken = job.train(2).whole()
        job = Job(strategy, seed=1)
        assert checkpoints.resume(job.state).step == 2
    assert_same(job.whole(), saved)
    assert_same(job.train(2).whole(), unbroken)
    return saved


def resume_and_train(rank, store, strategy):
    job = Job(strategy, seed=1)
    with chunkpoint.open(store, read_only=True) as checkpoints:
        checkpoints.resume(job.state, mode="must")
    restored = job.whole()
    job.train()
    return restored


@pytest.mark.parametrize(
    ("strategy", "size"),
    [
        ("ddp", 2),
        ("fsdp1", 3),
        ("fsdp1-original-parameters", 2),
        ("hsdp", 4),
        ("fsdp2-tensor-parallel", 4),
    ],
)
def test_training_resumes_exactly_and_loads_with_no_process_group(tmp_path, strategy, size):
    saved = run(size, save_and_go_on, tmp_path, strategy)[0]
    assert_same(run(0, resume_and_train, tmp_path, "plain")[0], saved)


def evaluate_around_a_resume(rank, store, strategy):
    def evaluate(job):
        with torch.no_grad():
            job.model(torch.zeros(1, 4, dtype=torch.int64))
        return job

    job = evaluate(Job(strategy).train())
    with chunkpoint.open(store) as checkpoints:
        checkpoints.save(1, job.state)
        unbroken = job.train().whole()
        job = evaluate(Job(strategy, seed=1))
        checkpoints.resume(job.state)
        checkpoints.save(2, job.train().state)
    assert_same(job.whole(), unbroken)


@pytest.mark.parametrize("strategy", ["fsdp1-original-parameters", "fsdp2"])
def test_parameters_that_an_evaluation_left_gathered_are_saved_and_replaced(tmp_path, strategy):
    run(2, evaluate_around_a_resume, tmp_path, strategy)


@pytest.fixture(scope="module")
def saved_on_four(tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    return store, run(4, save_and_go_on, store, "fsdp2")[0]


@pytest.mark.parametrize(
    ("strategy", "size"),
    [
        ("plain", 0),
        ("fsdp2", 1),
        ("fsdp2", 2),
        ("fsdp2", 3),
        ("fsdp1", 2),
        ("fsdp1-original-parameters", 3),
        ("fsdp2-tensor-parallel", 4),
    ],
)
def test_what_four_ranks_saved_loads_under_any_other_sharding(saved_on_four, strategy, size):
    store, saved = saved_on_four
    for restored in run(size, resume_and_train, store, strategy):
        assert_same(restored, saved)


def test_one_process_reads_whole_tensors_without_a_model(saved_on_four):
    store, saved = saved_on_four
    with chunkpoint.open(store, read_only=True) as checkpoints:
        tree = checkpoints.load()
    assert_same(tree["model"], {name: saved[name] for name in tree["model"]})
    name = "model.layers.1.mlp.up_proj.weight"
    assert_same(tree["optim"]["state"][f"model.{name}"]["exp_avg"], saved[f"{name}:exp_avg"])


def train_to_six(rank, store, dies_at):
    job = Job("fsdp2")
    with chunkpoint.open(store, every_steps=2, keep_last=1) as checkpoints:
        resumed = checkpoints.resume(job.state)
        for step in range(resumed.step + 1 if resumed else 1, 7):
            job.train()
            if checkpoints.due(step):
                checkpoints.save(step, job.state)
            if step == dies_at:
                # Or one rank could report the other's death before its own.
                with suppress(RuntimeError):
                    dist.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
    return resumed and resumed.step, job.whole()


def test_a_job_killed_during_a_save_ends_like_an_unbroken_one(tmp_path):
    unbroken = run(2, train_to_six, tmp_path / "unbroken", None)[0][1]
    assert launch(2, train_to_six, tmp_path / "killed", 4) == [Died(signal.SIGKILL)] * 2
    step, resumed = run(2, train_to_six, tmp_path / "killed", None)[0]
    assert step in (2, 4)
    assert_same(resumed, unbroken)


def restarting(_, store):
    torchrun(2, Path(__file__).with_name("torchrun_job.py"), store, restarts=1)


def test_torchrun_restarts_a_job_that_then_ends_like_an_unbroken_one(tmp_path):
    run(0, restarting, tmp_path, imports=["torch.distributed.run"])
    with chunkpoint.open(tmp_path, run="killed") as checkpoints:
        assert checkpoints.checkpoint().metadata["resumed"] in (2, 4)
        killed, unbroken = checkpoints.load(6), checkpoints.load("unbroken@6")
    assert_same(killed["model"], unbroken["model"])
    assert_same(killed["optim"]["state"], unbroken["optim"]["state"])


class Stage(nn.Module):
    """Some of four layers, under the names that they have in the whole model."""

    def __init__(self, numbers):
        super().__init__()
        self.layers = nn.ModuleDict({str(number): nn.Linear(6, 6) for number in numbers})

    def forward(self, values):
        for layer in self.layers.values():
            values = layer(values).tanh()
        return values


def pipeline(rank, store, saves):
    size = dist.get_world_size()
    model = Stage(range(4 * rank // size, 4 * (rank + 1) // size))
    optimizer = torch.optim.AdamW(model.parameters())
    state = {"model": model, "optim": optimizer}
    with chunkpoint.open(store) as checkpoints:
        if saves:
            stage = PipelineStage(model, rank, size, torch.device("cpu"))
            schedule = ScheduleGPipe(stage, 2, loss_fn=nn.functional.mse_loss)
            schedule.step(*[torch.randn(4, 6)][rank:], target=torch.ones(4, 6))
            optimizer.step()
            checkpoints.save(1, state)
        else:
            checkpoints.resume(state, mode="must")
    return {
        name: {"value": parameter.detach(), **optimizer.state[parameter]}
        for name, parameter in model.named_parameters()
    }


def test_pipeline_stages_make_one_model_that_splits_any_other_way(tmp_path):
    first, second = run(2, pipeline, tmp_path, True)
    assert first.keys().isdisjoint(second) and "exp_avg" in first["layers.0.bias"]
    for size in (1, 3):
        stages = run(size, pipeline, tmp_path, False)
        assert_same(
            {name: each for stage in stages for name, each in stage.items()}, first | second
        )


def replicas(rank, store):
    model = nn.parallel.DistributedDataParallel(
        nn.Sequential(nn.Linear(1024, 1024), nn.BatchNorm1d(1024))
    )
    model(torch.randn(4, 1024) + rank)
    with chunkpoint.open(store) as checkpoints:
        saved = checkpoints.save(1, {"model": model}).wait()
        return saved.total_bytes, model.module.state_dict(), checkpoints.load()["model"]


def test_replicas_share_the_writing_and_buffers_come_from_rank_0(tmp_path):
    (share, own, loaded), (other_share, other, _) = run(2, replicas, tmp_path)
    assert not torch.equal(own["1.running_mean"], other["1.running_mean"])
    assert_same(loaded, dict(own))
    assert [round(each / 2**20) for each in (share, other_share)] == [2, 2]


def save_on_rank_0_alone(rank, store):
    job = Job("fsdp2").train(2)
    options = StateDictOptions(full_state_dict=True, cpu_offload=True)
    weights, _ = get_state_dict(job.model, job.optimizer, options=options)
    assert bool(weights) == (rank == 0)
    saved = job.whole()
    with chunkpoint.open(store, run="weights") as checkpoints:
        checkpoints.save(2, {"model": weights})
        job = Job("fsdp2", seed=1)
        checkpoints.load(into={"model": job.model})
    restored = {name: each.full_tensor() for name, each in job.model.state_dict().items()}
    assert_same(restored, {name: saved[name] for name in restored})

    if rank == 0:
        alone = Job("plain").train(2)
        with chunkpoint.open(store, run="all", group=False) as checkpoints:
            checkpoints.save(2, alone.state)
    with chunkpoint.open(store, run="all") as checkpoints:
        checkpoints.resume(job.state, mode="must")
    restored = job.whole()
    if rank == 0:
        assert_same(restored["lm_head.weight"], alone.model.lm_head.weight)
        moment = alone.optimizer.state[alone.model.model.norm.weight]["exp_avg_sq"]
        assert_same(restored["model.norm.weight:exp_avg_sq"], moment)


def test_a_full_state_that_rank_0_holds_is_scattered_on_load(tmp_path):
    run(2, save_on_rank_0_alone, tmp_path)


def delta_over_a_base(rank, store, strategy):
    job = Job(strategy)
    trained = [each for name, each in job.model.named_parameters() if "norm" in name]
    optimizer = torch.optim.SGD(trained, lr=1, momentum=0.9)
    state = {"model": chunkpoint.Trainable(job.model), "optim": optimizer}
    with chunkpoint.open(store, run="base") as checkpoints:
        checkpoints.save(0, {"model": job.model})
    tokens = torch.arange(8)[None]
    job.model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    with chunkpoint.open(store, run="tuned") as checkpoints:
        checkpoints.save(1, state, base="base@0")
        assert all("norm" in name for name in checkpoints.load()["model"])
        other = Job(strategy, seed=1)
        checkpoints.load(into={"model": other.model}, only="model.")
    assert_same(other.model.eval()(tokens).logits, job.model.eval()(tokens).logits)


@pytest.mark.parametrize("strategy", ["fsdp2", "fsdp1-original-parameters"])
def test_only_trained_shards_are_saved_and_the_base_supplies_the_rest(tmp_path, strategy):
    run(2, delta_over_a_base, tmp_path, strategy)
