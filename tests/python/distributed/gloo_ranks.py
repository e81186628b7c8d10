"""Real processes in a gloo group on loopback.

Importing PyTorch and the trainers takes longer than most tests. So a server is forked from pytest
once that has imported them, and before it has run any test, and the server forks each rank."""

import faulthandler
import gc
import importlib
import multiprocessing.connection
import os
import pickle
import socket
import sys
import time
import traceback
import warnings
from datetime import timedelta
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist

PATIENCE_S = 300

# What the ranks use, and a test's module may not have imported.
_PRELOADED = [
    "torch._dynamo",
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.fsdp",
    "torch.distributed.tensor.parallel",
]

_forks = multiprocessing.get_context("fork")
_server = None


class Died(NamedTuple):
    signal: int


def _join(rank, size, listener):
    """Rank 0 hosts the group's key-value store, as it does with init_method="env://"."""
    host, port = listener.getsockname()
    timeout = timedelta(seconds=PATIENCE_S)
    own = {"master_listen_fd": listener.detach()} if rank == 0 else {}
    listener.close()
    keys = dist.TCPStore(host, port, size, rank == 0, timeout, **own)
    dist.init_process_group("gloo", store=keys, rank=rank, world_size=size, timeout=timeout)


def _main(rank, size, listener, pipe, job):
    faulthandler.dump_traceback_later(PATIENCE_S - 5, file=2)
    warnings.simplefilter("ignore", FutureWarning)
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    torch.set_num_threads(1)
    try:
        environment, work, arguments = pickle.loads(job)
        os.environ.clear()
        os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
        if size:
            _join(rank, size, listener)
        pipe.send((None, pickle.dumps(work(rank, *arguments))))
    except BaseException:
        pipe.send((traceback.format_exc(), None))
    time.sleep(PATIENCE_S)  # until it is killed, as others may still need its sockets
    os._exit(0)


def _collect(ranks):
    results, deadline = {}, time.monotonic() + PATIENCE_S
    while waiting := [pipe for pipe in ranks if pipe not in results]:
        ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
        if not ready:
            return f"these hang: {[ranks[pipe].name for pipe in waiting]}", None
        for pipe in ready:
            try:
                failure, results[pipe] = pipe.recv()
            except EOFError:
                ranks[pipe].join()
                failure, results[pipe] = None, pickle.dumps(Died(-ranks[pipe].exitcode))
            if failure:
                return f"{ranks[pipe].name} failed:\n{failure}", None
    return None, [results[pipe] for pipe in ranks]


def _prepare(modules):
    """Does once what each rank would do."""
    gc.disable()
    for name in (*_PRELOADED, *modules):
        importlib.import_module(name)
    if conversions := sys.modules.get("transformers.conversion_mapping"):
        conversions.get_checkpoint_conversion_mapping("llama")  # compiles a thousand patterns
    gc.freeze()  # or each rank would walk, and so copy, all of that
    gc.enable()


def _fork_ranks(size, job, modules):
    """Returns a failure or None, and the ranks' pickled results."""
    ranks = {}
    try:
        _prepare(modules)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            for rank in range(size or 1):
                ours, theirs = _forks.Pipe()
                settings = (rank, size, listener, theirs, job)
                ranks[ours] = _forks.Process(target=_main, args=settings, name=f"rank {rank}")
                ranks[ours].start()
                theirs.close()
        return _collect(ranks)
    except Exception:
        return traceback.format_exc(), None
    finally:
        for pipe, process in ranks.items():
            process.kill()
            process.join()
            pipe.close()


def start_server():
    """It ends with this process."""
    global _server
    _server, requests = _forks.Pipe()
    if os.fork() == 0:
        try:
            _server.close()
            while True:
                requests.send(_fork_ranks(*requests.recv()))
        finally:
            os._exit(0)
    requests.close()


def launch(size, work, *arguments, imports=()):
    """Returns work(rank, *arguments) of each rank, or Died. A size of 0 is one process with no
    process group. The server imports `imports` first, which spares every later rank that time."""
    _server.send((size, pickle.dumps((dict(os.environ), work, arguments)), imports))
    failure, results = _server.recv()
    assert failure is None, failure
    return [pickle.loads(each) for each in results]


def run(size, work, *arguments, imports=()):
    """The same, where every rank must live."""
    results = launch(size, work, *arguments, imports=imports)
    assert not any(isinstance(each, Died) for each in results), results
    return results


def torchrun(ranks, script, *arguments, restarts=0):
    """Call it in a launched process. The workers are forked, and need not import PyTorch again."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the ranks would each want a GPU of their own
    # PyTorch replaces its thread pool at the first use after a fork, and takes no lock for that.
    # If the first use is by autograd's threads, which start together, the worker may abort.
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
    flags = [f"--nproc-per-node={ranks}", f"--max-restarts={restarts}", "--start-method=fork"]
    flags += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    words = [*flags, "--run-path", *map(str, (script, *arguments))]
    # To name itself in each line of its log, it would search every module that is loaded.
    with mock.patch("torch.distributed.elastic.rendezvous.dynamic_rendezvous.get_method_name", str):
        importlib.import_module("torch.distributed.run").main(words)
