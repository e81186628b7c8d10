"""A killed job goes on exactly as if it had not been."""

import os
import random
import signal

import chunkpoint
import numpy as np
import torch
from gloo_ranks import Died, launch
from states import assert_same
from torchdata.stateful_dataloader import StatefulDataLoader
from transformers import GPT2Config, GPT2LMHeadModel


def job(_, store, name, seed, dies_at=None):
    torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)
    sizes = {"n_layer": 2, "n_head": 2, "n_embd": 32, "vocab_size": 97, "n_positions": 16}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=30)
    texts = torch.arange(40 * 16).reshape(40, 16) * 7 % 97
    loader = StatefulDataLoader(texts, batch_size=4, shuffle=True)
    state = {"model": model, "optim": optimizer, "sched": scheduler, "data": loader}
    state |= {"rng": chunkpoint.RNG, "losses": [], "seeds": []}

    with chunkpoint.open(store, name, every_steps=4, keep_last=2) as run:
        resumed = run.resume(state)
        state["seeds"].append(seed)
        batches = iter(loader)
        if resumed:
            resumed.restore_rng()
        for step in range(resumed.step + 1 if resumed else 1, 26):
            batch = next(batches, None)
            if batch is None:
                batch = next(batches := iter(loader))
            batch = (batch + random.randrange(3) + np.random.randint(3)) % 97
            loss = model(batch, labels=batch).loss
            optimizer.zero_grad(), loss.backward(), optimizer.step(), scheduler.step()
            state["losses"].append(loss.item())
            if run.due(step) or step == 25:
                run.save(step, state)
            if step == dies_at:
                os.kill(os.getpid(), signal.SIGKILL)


def test_a_transformer_killed_twice_ends_bit_equal_to_an_unbroken_run(store):
    jobs = [("whole", 0), ("broken", 0, 8), ("broken", 1, 19), ("broken", 2)]
    ends = [launch(0, job, store, *each)[0] for each in jobs]
    assert ends == [None, Died(signal.SIGKILL), Died(signal.SIGKILL), None]

    with chunkpoint.open(store, "whole") as run:
        whole, broken = run.load(25), run.load("broken@25")
    assert broken["seeds"] == [0, 1, 2]  # each job went on from the one before
    assert whole["losses"][-1] < whole["losses"][0] - 0.5
    for part in ("losses", "model", "optim", "sched", "rng"):
        assert_same(broken[part], whole[part], part)
