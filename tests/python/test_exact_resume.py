"""A killed job goes on exactly as if it had not been."""

import signal

import chunkpoint
from states import assert_same

# The libraries are imported once, and each job is a fork that starts from other random states.
JOBS = """
    import gc, os, random, signal, sys
    import numpy as np, torch
    from torchdata.stateful_dataloader import StatefulDataLoader
    from transformers import GPT2Config, GPT2LMHeadModel
    import chunkpoint

    def job(name, seed, dies_at=None):
        torch.set_num_threads(1)
        torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)
        sizes = dict(n_layer=2, n_head=2, n_embd=32, vocab_size=97, n_positions=16)
        model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).train()
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=30)
        texts = torch.arange(40 * 16).reshape(40, 16) * 7 % 97
        loader = StatefulDataLoader(texts, batch_size=4, shuffle=True)
        state = {"model": model, "optim": optimizer, "sched": scheduler, "data": loader,
                 "rng": chunkpoint.RNG, "losses": []}

        with chunkpoint.open(sys.argv[1], name, every_steps=4, keep_last=2) as run:
            resumed = run.resume(state)
            batches = iter(loader)
            if resumed:
                resumed.restore_rng()
                print(name, "resumed", resumed.step, flush=True)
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

    gc.freeze()
    for arguments in [("whole", 0), ("broken", 0, 8), ("broken", 1, 19), ("broken", 2)]:
        if os.fork() == 0:
            job(*arguments)
            sys.exit()
        print("status", os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


def test_a_transformer_killed_twice_ends_bit_equal_to_an_unbroken_run(python, store):
    done = python(JOBS, store)
    lines = done.stdout.splitlines()
    statuses = [int(line.split()[1]) for line in lines if line.startswith("status")]
    assert statuses == [0, -signal.SIGKILL, -signal.SIGKILL, 0], done.stderr
    assert sum("broken resumed" in line for line in lines) == 2

    with chunkpoint.open(store, "whole") as run:
        whole, broken = run.load(25), run.load("broken@25")
    assert whole["losses"][-1] < whole["losses"][0] - 0.5
    for part in ("losses", "model", "optim", "sched", "rng"):
        assert_same(broken[part], whole[part], part)
