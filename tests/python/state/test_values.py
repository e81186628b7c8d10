"""Plain values and arrays come back with their types, and nothing is pickled unasked."""

import argparse
import dataclasses
import datetime
import decimal
import fractions
import itertools
import random
import time
import uuid
from collections import Counter, OrderedDict, UserDict, defaultdict, deque
from pathlib import Path

import chunkpoint
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from states import assert_same

texts = st.text(st.characters(), max_size=6)
keys = st.recursive(
    st.none() | st.booleans() | st.integers() | texts | st.binary(max_size=4),
    lambda inner: st.tuples(inner, inner),
    max_leaves=3,
)
plain = st.recursive(
    keys | st.floats() | st.integers(-(1 << 200), 1 << 200) | st.sets(keys, max_size=3),
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(keys, inner, max_size=4)
        | st.dictionaries(keys, inner, max_size=3).map(OrderedDict)
        | st.dictionaries(keys, st.integers(), max_size=3).map(Counter)
    ),
    max_leaves=15,
)
arrays = hnp.arrays(hnp.scalar_dtypes(), hnp.array_shapes(min_dims=0, min_side=0, max_side=3))
mixed = st.recursive(
    plain | arrays | arrays.map(lambda array: array.T),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(st.integers() | st.text("abc", min_size=1, max_size=2), inner, max_size=3)
    ),
    max_leaves=6,
)
steps = itertools.count()
quick = settings(
    max_examples=40, deadline=None, derandomize=True, suppress_health_check=HealthCheck
)


@quick
@given(plain)
def test_any_tree_of_plain_values_returns_exactly(run, value):
    run.save(next(steps), {"value": value})
    assert_same(run.load()["value"], value)


@quick
@given(mixed)
def test_any_tree_with_arrays_returns_exactly(run, value):
    run.save(next(steps), {"value": value})
    into = {"value": None}
    run.load(into=into)
    assert_same(into["value"], value)


def test_the_values_of_real_trainers_return_with_their_types(run):
    state = {
        "milestones": Counter({30: 1, 80: 2}),
        "best": float("-inf"),
        "pcg": (1 << 127) + 5,
        7: {1: "one", "1": "text"},
        "empty": [{}, [], (), set(), b"", ""],
        "scalars": [np.float32(0.1), np.int8(-3), np.bool_(True), np.float64(2), np.str_("")],
        "dtypes": [torch.bfloat16, np.dtype(">u2"), torch.device("cuda:3"), torch.Size([2, 3])],
        "paths": [Path("/data/é"), Path("bad\udcff")],
        "window": deque([1.5, torch.ones(2)], maxlen=5),
        "seen": defaultdict(list, a=[1]),
        "args": argparse.Namespace(lr=3e-4, layers=(1, 2)),
        "words": np.array(["a", "bcd"]),
        "other": [1 + 2j, range(1, 9, 2), slice(None, 3), bytearray(b"x"), frozenset({1})],
        "exact": [decimal.Decimal("0.10"), fractions.Fraction(1, 3), uuid.UUID(int=9)],
        "times": [
            datetime.datetime(2024, 2, 29, tzinfo=datetime.timezone.utc),
            datetime.timedelta(-1),
        ],
    }
    run.save(1, state)
    loaded = run.load()
    assert_same(loaded, state)
    assert (loaded["window"].maxlen, loaded["seen"].default_factory) == (5, list)


def test_tensors_of_every_dtype_and_layout_return_exactly(run):
    names = "bool uint8 int8 int16 uint16 int32 int64 float16 bfloat16 float32 float64 complex64"
    grid = torch.arange(24.0).reshape(2, 3, 4)
    state = {name: grid.to(getattr(torch, name)) for name in f"{names} float8_e4m3fn".split()}
    state |= {
        "transposed": grid.permute(2, 0, 1),
        "sliced": grid[:, 1:, ::2],
        "expanded": torch.arange(3).expand(4, 3),
        "conjugate": torch.tensor([1 + 2j]).conj(),
        "scalar": torch.tensor(2.5),
        "none": torch.empty(0, 3),
        "reversed": np.arange(6)[::-1],
        "field": np.array([(1, 2.5), (2, 3.5)], "u1,f4")["f1"],
    }
    run.save(1, state)
    assert_same(run.load(), state)


@pytest.mark.parametrize("root", [[1, np.ones(2)], (np.ones(2), "a"), np.ones(3), 5, {}])
def test_a_state_need_not_be_a_dict(run, root):
    run.save(1, root)
    assert_same(run.load(), root)


def test_containers_are_restored_in_place(run):
    run.save(1, {"log": {"losses": [3.0, 2.0], "seen": {1}}, "args": argparse.Namespace(lr=1)})
    losses, seen, args = [9.0], {7}, argparse.Namespace(lr=2, stale=True)
    log = {"losses": losses, "seen": seen}
    run.resume({"log": log, "args": args})
    assert (losses, seen, args) == ([3.0, 2.0], {1}, argparse.Namespace(lr=1))
    assert log["losses"] is losses


@pytest.mark.parametrize("dtype", [">f4", "i4,f8", "datetime64[s]", "U3"])
def test_arrays_of_any_dtype_are_restored_in_place(run, dtype):
    saved = np.arange(1, 4).astype(dtype)
    run.save(1, {"replay": saved, "log": {"rows": saved}, "mask": bytearray(b"ab")})
    replay, rows, mask = np.zeros(3, dtype), np.zeros(3, dtype), bytearray(2)
    run.resume({"replay": replay, "log": {"rows": rows}, "mask": mask})
    assert_same([replay, rows, mask], [saved, saved, bytearray(b"ab")])


def test_a_container_in_two_places_stays_one_only_if_it_was_saved_alike(run):
    saved = {"last": {"loss": 2}, "best": {"loss": 1}, "same": {"loss": 2}, "rows": [[1], [2]]}
    run.save(1, saved)
    shared = {}
    state = {"last": shared, "best": shared, "same": shared, "rows": [[]] * 2}
    run.resume(state)
    assert_same(state, saved)
    assert state["last"] is state["same"] is shared


def test_what_cannot_be_filled_is_refused_and_not_passed_over(run):
    class Attributes(UserDict):
        pass

    run.save(1, {"model": {"w": torch.ones(2)}, "progress": {"epoch": 3}})
    weights = torch.zeros(2)
    for state, named in [
        (Attributes(model={"w": weights}), "the state"),
        ({"model": Attributes(w=weights)}, '"model"'),
        ({"model": {"w": weights}, "progress": Attributes(epoch=0)}, '"progress"'),
    ]:
        with pytest.raises(chunkpoint.InvalidError, match=f"{named} is a .*Attributes"):
            run.resume(state)
    assert not weights.any()


def test_a_state_that_was_pickled_whole_cannot_be_resumed_in_place(store):
    with chunkpoint.open(store, allow_pickle=True) as run:
        run.save(1, UserDict(epoch=3))
        with pytest.raises(chunkpoint.InvalidError, match="cannot be filled"):
            run.resume(UserDict(epoch=0))
        assert run.load() == {"epoch": 3}


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (random.Random, lambda each: each.gauss(0, 1)),
        (np.random.default_rng, lambda each: each.random()),
        (lambda seed: np.random.Generator(np.random.Philox(seed)), lambda each: each.random()),
        (np.random.RandomState, lambda each: each.randn()),
        (torch.Generator().manual_seed, lambda each: torch.rand(1, generator=each).item()),
    ],
)
def test_generators_go_on_where_they_were(run, make, draw):
    generator = make(1)
    draw(generator)
    run.save(1, {"noise": generator})
    expected = [draw(generator) for _ in range(3)]
    other, loaded = make(2), run.load()["noise"]
    run.resume({"noise": other})
    assert [draw(other) for _ in range(3)] == [draw(loaded) for _ in range(3)] == expected


@dataclasses.dataclass
class Settings:
    rate: float = 0.5


cycle = [np.ones(1)]
cycle.append(cycle)


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (object(), "builtins.object cannot be saved"),
        (Settings(len), "builtin_function_or_method cannot be saved"),
        (time.gmtime(0), "struct_time cannot be saved"),
        (len, "cannot be saved"),
        (np.array([None]), "ndarray cannot be saved"),
        (np.ma.masked_array([1], [True]), "MaskedArray cannot be saved"),
        (defaultdict(lambda: 1), "defaultdict cannot be saved"),
        (torch.empty(2, device="meta"), "meta device"),
        ({"a\0b": np.ones(1)}, "NUL"),
        (cycle, "holds itself"),
    ],
)
def test_an_unsupported_object_fails_the_save_at_once_and_is_named(run, value, reason):
    with pytest.raises(chunkpoint.InvalidError, match=reason) as raised:
        run.save(1, {"extra": [0, {"thing": value}]})
    assert "extra.1.thing" in str(raised.value)
    assert run.checkpoints() == []
    assert run.save(1, {"fine": 1}).wait().step == 1


def test_a_failing_state_dict_is_named_and_kept_as_the_cause(run):
    class Broken:
        load_state_dict = None

        def state_dict(self):
            raise KeyError("lost")

    with pytest.raises(chunkpoint.Error, match=r'"callbacks\.0": KeyError') as raised:
        run.save(1, {"callbacks": [Broken()]})
    assert isinstance(raised.value.__cause__, KeyError)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_pickles_need_consent_to_save_and_again_to_load(store, tmp_path):
    sprung = tmp_path / "sprung"
    with chunkpoint.open(store, allow_pickle=True) as run:
        run.save(1, {"settings": Settings(0.25), "trap": Trap(sprung), "weights": np.ones(2)})
        assert run.load(only="settings") == {"settings": Settings(0.25)}
    with chunkpoint.open(store) as run:
        with pytest.raises(chunkpoint.InvalidError, match='"trap" was pickled'):
            run.load(only="trap")
        assert run.load(only="weights")["weights"].tolist() == [1, 1]
    assert not sprung.exists()
