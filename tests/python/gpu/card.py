"""The device under test, and ways to keep it busy so that a missing wait shows."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import chunkpoint
import pytest
import torch

DEVICE = os.environ.get("CHUNKPOINT_TEST_DEVICE", "cuda")
IS_CUDA = DEVICE == "cuda"
MIB = 1 << 20
PATIENCE_S = 150

# Falling back to PyTorch's copies, or to gloo, gives a warning.
no_fallback = pytest.mark.filterwarnings("error::chunkpoint.CheckpointWarning")


def busy(seconds=0.2):
    """Queues a kernel that spins for at least this long on the current stream."""
    if IS_CUDA:
        torch.cuda._sleep(int(seconds * 3e9))


def is_busy():
    return IS_CUDA and not torch.cuda.current_stream().query()


def synchronize():
    if IS_CUDA:
        torch.cuda.synchronize()


def new_stream():
    """A block that runs on another stream."""
    return torch.cuda.stream(torch.cuda.Stream()) if IS_CUDA else contextlib.nullcontext()


def noise(*shape, dtype=torch.float32):
    return (torch.randn(shape, device=DEVICE) * 50).to(dtype)


def large(mebibytes=256):
    """On a card, large enough that copying it takes far longer than overwriting it."""
    return noise(mebibytes * MIB // (4 if IS_CUDA else 256))


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_device=False)


def start(script, *arguments, **environment):
    """A script of this folder in a new interpreter."""
    package = str(Path(chunkpoint.__file__).parents[1])
    paths = os.pathsep.join([package, *filter(None, [os.environ.get("PYTHONPATH")])])
    return subprocess.Popen(
        [sys.executable, Path(__file__).with_name(script), *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": paths, **environment},
    )


def finish(*processes):
    try:
        assert [each.wait(PATIENCE_S) for each in processes] == [0] * len(processes)
    finally:
        for each in processes:
            each.kill()
            each.wait()
