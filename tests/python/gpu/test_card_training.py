"""Real training on the card, around saves and resumes."""

import copy
from functools import partial

import card
import chunkpoint
import pytest
import torch
from card import DEVICE, IS_CUDA, assert_same, busy
from torch import nn

pytestmark = card.no_fallback
WIDTH = 4096 if IS_CUDA else 64


class Job:
    def __init__(self, optimizer=torch.optim.AdamW, seed=0):
        torch.manual_seed(seed)
        with torch.device(DEVICE):
            layers = [nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Dropout()]
            self.model = nn.Sequential(*layers, nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 1))
        self.optimizer = optimizer(self.model.parameters(), lr=1e-3)
        self.state = {"model": self.model, "optim": self.optimizer, "rng": chunkpoint.RNG}

    def step(self):
        self.optimizer.zero_grad()
        loss = self.model(torch.randn(16, WIDTH, device=DEVICE)).square().mean()
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def snapshot(self):
        return copy.deepcopy([self.model.state_dict(), self.optimizer.state_dict()["state"]])


OPTIMIZERS = {
    "foreach": torch.optim.AdamW,
    "fused": partial(torch.optim.AdamW, fused=True),
    "sgd": partial(torch.optim.SGD, momentum=0.9),
}


@pytest.mark.parametrize("deferred_wait", [False, True])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_resume_goes_on_to_the_same_bits(tmp_path, optimizer, deferred_wait):
    first = Job(OPTIMIZERS[optimizer])
    with chunkpoint.open(tmp_path, deferred_wait=deferred_wait) as run:
        first.step()
        run.save(1, first.state)
        losses = [first.step() for _ in range(3)]
    second = Job(OPTIMIZERS[optimizer], seed=1)
    with chunkpoint.open(tmp_path) as run:
        assert run.resume(second.state).step == 1
    assert_same([second.step() for _ in range(3)], losses)
    assert_same(second.snapshot(), first.snapshot())


@pytest.mark.parametrize("staging", [None, "32MiB"])
def test_each_deferred_save_holds_its_own_step(tmp_path, staging):
    job, expected = Job(), {}
    with chunkpoint.open(tmp_path, deferred_wait=True, staging_bytes=staging) as run:
        for step in range(3):
            job.step()
            expected[step] = job.snapshot()
            busy()  # the host runs ahead, so the copy and the next step start together
            run.save(step, job.state)
            assert bool(job.optimizer._optimizer_step_pre_hooks) == IS_CUDA
        job.step()
        for step, snapshot in expected.items():
            run.load(step, into=job.state)
            assert_same(job.snapshot(), snapshot)
    assert not job.optimizer._optimizer_step_pre_hooks


def test_a_fence_lets_other_code_change_the_parameters(tmp_path):
    job = Job()
    job.step()
    with chunkpoint.open(tmp_path, deferred_wait=True) as run:
        run.save(1, job.state)
        job.step()
        expected = job.snapshot()
        run.wait()
        busy()
        run.save(2, job.state)
        run.fence()
        for parameter in job.model.parameters():
            parameter.detach().zero_()
        run.load(2, into=job.state)
    assert_same(job.snapshot(), expected)
