"""Real processes in a gloo group on loopback.

Importing PyTorch takes seconds, so each rank is forked from a server that has done so once."""

import faulthandler
import gc
import multiprocessing
import os
import pickle
import socket
import time
import traceback
import warnings
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

PATIENCE_S = 180

_server = multiprocessing.get_context("forkserver")
_server.set_forkserver_preload(
    [
        "lightning.pytorch",
        "peft",
        "pytest",
        "torch._dynamo",
        "torch.distributed.checkpoint",
        "torch.distributed.checkpoint.state_dict",
        "torch.distributed.fsdp",
        "torch.distributed.pipelining",
        "torch.distributed.tensor.parallel",
        "transformers.models.llama.modeling_llama",
        "transformers.trainer_seq2seq",
    ]
)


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


def _main(rank, size, listener, pipe, environment, work, arguments):
    gc.freeze()  # or each rank would walk, and so copy, all that the server has imported
    os.environ.clear()
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
    faulthandler.dump_traceback_later(PATIENCE_S - 5)
    warnings.simplefilter("ignore", FutureWarning)
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    torch.set_num_threads(1)
    try:
        if size:
            _join(rank, size, listener)
        pipe.send_bytes(pickle.dumps((None, work(rank, *arguments))))
    except BaseException:
        pipe.send_bytes(pickle.dumps((traceback.format_exc(), None)))
    pipe.poll(PATIENCE_S)  # others may still need this rank's sockets
    os._exit(0)


def launch(size, work, *arguments):
    """Returns work(rank, *arguments) of each rank, or Died. A size of 0 is one process with no
    process group."""
    ranks = {}
    try:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            for rank in range(size or 1):
                ours, theirs = _server.Pipe()
                settings = (rank, size, listener, theirs, dict(os.environ), work, arguments)
                ranks[ours] = _server.Process(target=_main, args=settings, name=f"rank {rank}")
                ranks[ours].start()
                theirs.close()
        return _collect(ranks)
    finally:
        for pipe, process in ranks.items():
            process.kill()
            process.join()
            pipe.close()


def _collect(ranks):
    results, deadline = {}, time.monotonic() + PATIENCE_S
    while waiting := [pipe for pipe in ranks if pipe not in results]:
        ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
        assert ready, f"these hang: {[ranks[pipe].name for pipe in waiting]}"
        for pipe in ready:
            try:
                failure, results[pipe] = pickle.loads(pipe.recv_bytes())
            except EOFError:
                ranks[pipe].join()
                failure, results[pipe] = None, Died(-ranks[pipe].exitcode)
            assert failure is None, f"{ranks[pipe].name} failed:\n{failure}"
    return [results[pipe] for pipe in ranks]


def run(size, work, *arguments):
    """The same, where every rank must live."""
    results = launch(size, work, *arguments)
    assert not any(isinstance(each, Died) for each in results), results
    return results


def damage(store, values):
    """Flips a bit of these values in the one file that holds them."""
    start = values[:16].tobytes()
    [pack] = [path for path in store.rglob("*") if path.is_file() and start in path.read_bytes()]
    data = bytearray(pack.read_bytes())
    data[data.index(start)] ^= 1
    pack.chmod(0o600)
    pack.write_bytes(data)
