"""Small models, an exact comparison of states, and damage to stored ones."""

import struct
from collections import deque
from collections.abc import Mapping

import numpy as np
import torch
from torch import nn


def mlp(seed=0, width=6):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 2))


def train(model, *steppers, steps=2, seed=0):
    """Steps optimizers and schedulers on batches that depend on the seed alone."""
    generator = torch.Generator().manual_seed(seed)
    dtype = next(model.parameters()).dtype
    for _ in range(steps):
        model.zero_grad()
        model(torch.randn(8, 4, generator=generator).to(dtype)).square().mean().backward()
        for each in steppers:
            each.step()


def bits(tensor):
    plain = tensor.detach().resolve_conj().contiguous().reshape(-1)
    return plain.clone().view(torch.uint8).numpy().tobytes()


def assert_same(got, want, path="state"):
    """Types, order and bits must all be equal."""
    if isinstance(want, torch.Tensor):
        assert isinstance(got, torch.Tensor), path
        assert (got.dtype, got.shape, bits(got)) == (want.dtype, want.shape, bits(want)), path
        return
    assert type(got) is type(want), path
    if isinstance(want, np.ndarray | np.generic):
        assert (got.dtype, got.shape, got.tobytes()) == (want.dtype, want.shape, want.tobytes()), (
            path
        )
    elif isinstance(want, Mapping):
        assert_same(list(got), list(want), path)
        for key, mine, theirs in zip(want, got.values(), want.values(), strict=True):
            assert_same(mine, theirs, f"{path}.{key}")
    elif isinstance(want, list | tuple | deque):
        assert len(got) == len(want), path
        for index, (mine, theirs) in enumerate(zip(got, want, strict=True)):
            assert_same(mine, theirs, f"{path}.{index}")
    elif isinstance(want, float):
        assert struct.pack("d", got) == struct.pack("d", want), path
    else:
        assert got == want, path


def assert_same_weights(got, want):
    assert_same(got.state_dict(), want.state_dict())


def assert_same_optimizer(got, want):
    mine, theirs = got.state_dict(), want.state_dict()
    assert_same(dict(sorted(mine["state"].items())), dict(sorted(theirs["state"].items())))
    assert mine["param_groups"] == theirs["param_groups"]


def damage(store, values):
    """Flips a bit of this array in the one file that holds it, which is not compressed."""
    start = values.ravel()[:16].tobytes()
    [pack] = [path for path in store.rglob("*") if path.is_file() and start in path.read_bytes()]
    data = bytearray(pack.read_bytes())
    data[data.index(start)] ^= 1
    pack.chmod(0o600)
    pack.write_bytes(data)
