"""Statistics, differences of values, and what each save notes of NaN."""

import math

import chunkpoint
import numpy as np
import pytest
import torch

FLOATS = [
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
    torch.float8_e4m3fnuz,
    torch.float8_e5m2fnuz,
    torch.float8_e8m0fnu,
]
INTEGERS = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]


def noise(count, seed=0):
    return torch.randn(count, generator=torch.Generator().manual_seed(seed))


def patterns(dtype):
    """Every value of a narrow dtype, and a spread of a wide one's."""
    if dtype.itemsize > 2:
        return torch.cat([noise(5000), torch.tensor([math.nan, math.inf, -math.inf])]).to(dtype)
    bits = torch.arange(256**dtype.itemsize).to([torch.uint8, torch.int16][dtype.itemsize - 1])
    return bits.view(dtype)


def save(store, *states, **options):
    with chunkpoint.open(store, "run", **options) as run:
        for step, state in enumerate(states, 1):
            run.save(step, state)
    return chunkpoint.Store(store)


def by_name(rows):
    return {row["name"]: row for row in rows}


def test_statistics_are_those_of_pytorch_in_every_dtype(store):
    state = {f"all {dtype}": patterns(dtype) for dtype in FLOATS}
    state |= {f"{dtype}": (noise(700_003) * 20).to(dtype) for dtype in [*FLOATS[:4], *INTEGERS]}
    state["scalar"] = torch.tensor(-3.0)
    with save(store, state) as opened:
        rows = by_name(opened.stats("run"))
    assert rows.keys() == state.keys()
    for name, tensor in state.items():
        values = tensor.double().reshape(-1)
        finite, row = values[values.isfinite()], rows[name]
        assert (row["nans"], row["infinities"]) == (values.isnan().sum(), values.isinf().sum())
        assert (row["min"], row["max"]) == (finite.min(), finite.max()), name
        assert row["norm"] == pytest.approx(finite.norm().item(), rel=1e-12)
        assert row["mean"] == pytest.approx(finite.mean().item(), abs=1e-12 * row["norm"])


def test_statistics_leave_out_what_a_tensor_does_not_have(store):
    state = {
        "empty": torch.zeros(0, 3),
        "nan": torch.full((600,), math.nan),
        "complex": torch.tensor([3 + 4j]),
        "huge": torch.full((1024,), 1e200, dtype=torch.float64),
    }
    with save(store, state) as opened:
        rows = by_name(opened.stats("run"))
    assert (rows["empty"]["norm"], rows["nan"]["max"], rows["nan"]["nans"]) == (None, None, 600)
    assert (rows["complex"]["norm"], rows["complex"]["min"]) == (5, None)
    assert rows["huge"]["norm"] == pytest.approx(32e200)


def test_a_diff_of_values_says_how_far_tensors_moved(store):
    large = noise(17_000_000)  # more than one window
    moved = large.clone()
    moved[[5, -1]] += torch.tensor([1.0, -2.0])
    nan, wide = torch.tensor([math.nan, 1]), torch.tensor([2**60])
    first = {"large": large, "cast": noise(999), "nan": nan, "turned": nan.nan_to_num()}
    first |= {"wide": wide, "same": nan, "grown": torch.ones(2), "step": torch.tensor(1.0)}
    second = {"large": moved, "cast": noise(999).bfloat16(), "nan": nan * 4, "turned": nan}
    second |= {"wide": wide + 1, "same": nan, "grown": torch.ones(3), "step": torch.tensor(3.0)}
    with save(store, first, second) as opened:
        rows = by_name(opened.diff("run@1", "run@2", values=True))
    for name in ("large", "cast", "step"):
        difference, row = second[name].double() - first[name].double(), rows[name]
        assert row["changed_values"] == difference.count_nonzero()
        assert row["max_diff"] == difference.abs().max()
        assert row["diff_norm"] == pytest.approx(difference.norm().item())
        assert row["relative_diff"] == pytest.approx(row["diff_norm"] / first[name].double().norm())
    found = {name: (row["changed_values"], row["max_diff"]) for name, row in rows.items()}
    assert [found[name] for name in ("nan", "wide", "same")] == [(1, 3), (1, 1), (0, 0)]
    assert found["grown"] == (None, None) and math.isnan(found["turned"][1])


def test_a_diff_of_values_tells_a_new_dtype_from_a_new_shape_and_takes_moduli(store):
    far = torch.zeros(300_001, dtype=torch.complex64)
    far[[0, -1]] = torch.tensor([3 + 4j, 1j])
    first = {"cast": torch.ones(2), "grown": torch.ones(2), "complex": far}
    second = {"cast": torch.ones(2).bfloat16(), "grown": torch.ones(3), "complex": far * 0}
    with save(store, first, second) as opened:
        rows = by_name(opened.diff("run@1", "run@2", values=True))
    assert [rows[name]["change"] for name in first] == ["retyped", "reshaped", "changed"]
    assert (rows["complex"]["changed_values"], rows["complex"]["max_diff"]) == (2, 5)
    assert rows["complex"]["diff_norm"] == pytest.approx(26**0.5)


def test_values_settle_whether_another_sharding_is_the_same(store):
    whole = noise(64 * 10).reshape(64, 10)

    def in_columns(tensor):
        halves = [(tensor[:, :3], 0), (tensor[:, 3:], 3)]
        return [chunkpoint.Shard(half, tensor.shape, offset=(0, at)) for half, at in halves]

    with save(store, {"w": whole}, {"w": in_columns(whole)}, {"w": in_columns(-whole)}) as opened:
        assert by_name(opened.diff("run@1", "run@2"))["w"]["change"] == "resharded"
        rows = [by_name(opened.diff("run@1", f"run@{n}", values=True))["w"] for n in (2, 3)]
        assert [(row["change"], row["relative_diff"]) for row in rows] == [
            ("same", 0),
            ("changed", pytest.approx(2)),
        ]
        assert opened.stats("run@2")[0]["norm"] == pytest.approx(whole.norm().item())


@pytest.mark.parametrize("options", [{}, {"compress": False}, {"deltas": True}], ids=str)
@pytest.mark.parametrize("dtype", [*FLOATS, torch.complex64], ids=str)
def test_a_save_notes_one_nan_anywhere_and_takes_no_infinity_for_one(store, dtype, options):
    clean = noise(600_001).abs().to(dtype)

    def with_one(value, at):
        tensor = clean.clone()
        tensor[at : at + 1] = torch.tensor([value]).to(dtype)
        return tensor

    first = {"clean": clean, "bits": torch.full((9,), -1, dtype=torch.int16)}
    second = first | {f"at {at}": with_one(math.nan, at) for at in (0, 300_017, 600_000)}
    if torch.tensor([math.inf]).to(dtype).to(torch.complex128).isinf():
        second["infinite"] = with_one(-math.inf, 77)
    spoiled = second | {"clean": with_one(-math.nan, 5), "at 0": clean}
    with save(store, first, second, second, spoiled, **options) as opened:
        noted = [(each.nan_count, each.nan_tensors) for each in opened.checkpoints()]
    three = ["at 0", "at 300017", "at 600000"]
    assert noted == [(0, []), (3, three), (3, three), (3, [*three[1:], "clean"])]


def test_notes_survive_a_resume_and_a_sync_and_show_in_sql(store, tmp_path):
    state = {f"w{n:02}": np.full(50_000, math.nan if n else 0, np.float32) for n in range(12)}
    save(store, {"w00": state["w00"]}, state).close()
    with chunkpoint.open(store, "run") as run:
        run.resume(state, 2)
        run.save(3, state)
    with chunkpoint.Store(store) as opened:
        opened.sync(tmp_path / "copy")
    with chunkpoint.Store(tmp_path / "copy") as opened:
        assert opened.checkpoint("run").nan_tensors == sorted(state)[1:9]
        counts = opened.sql("SELECT nan_count AS n FROM checkpoints ORDER BY step")
        assert [row["n"] for row in counts] == [0, 11, 11]
        first = opened.sql("SELECT step, tensor FROM nans ORDER BY 1, 2 LIMIT 1")
        assert first == [{"step": 2, "tensor": "w01"}]


@pytest.mark.parametrize(
    ("counts", "kept"),
    [
        ([0, 0, 1, 3, 3, 3], [2, 6]),
        ([1, 1, 1, 3, 3], [3, 5]),
        ([0, 1, 1, 1, 2, 3, 3], [1, 4, 7]),
        ([0, 2, 2, 0, 0], [5]),
        ([2, 2, 2], [3]),
    ],
)
def test_the_last_checkpoint_before_nan_stays_as_a_fallback(store, counts, kept):
    states = [
        {f"w{n}": np.array([math.nan if n < count else step]) for n in range(4)}
        for step, count in enumerate(counts)
    ]
    with save(store, *states, keep_last=1) as opened:
        reasons = {row["step"]: row["kept_by"] for row in opened.prune(dry_run=True)}
    assert list(reasons) == kept
    assert all(reasons[step] == "fallback: last before tensors turned NaN" for step in kept[:-1])


@pytest.mark.filterwarnings("error")
def test_a_resume_warns_of_nan_that_an_earlier_checkpoint_lacks(store):
    def state(*values):
        return {f"w{n}": np.array([value]) for n, value in enumerate((math.nan, *values))}

    save(store, state(1.0, 1.0), state(2.0, 2.0)).close()
    with chunkpoint.open(store, "run") as run:
        run.resume(state(0.0, 0.0))
        run.save(3, state(math.nan, 3.0))
        run.save(4, state(math.nan, math.nan))
        with pytest.warns(chunkpoint.CheckpointWarning, match="NaN: 3, and at step 2: 1"):
            assert run.resume(state(0.0, 0.0)).step == 4
        run.resume(state(0.0, 0.0), 3)


def test_a_fork_starts_from_the_best_of_a_sweep(store):
    for name, loss in [("sweep/a", 2), ("sweep/b", 1), ("other", 0)]:
        with chunkpoint.open(store, name, keep_best=("loss", "min", 1)) as run:
            run.save(1, {"w": np.full(2, loss)}, {"loss": loss})
    with chunkpoint.open(store, "sweep/fork") as run:
        assert run.load("sweep/*@best:loss:max", as_numpy=True)["w"].tolist() == [2, 2]
        state = {"w": np.full(2, 9)}
        assert run.resume(state, start_from="sweep/*@best").run == "sweep/b"
        assert state["w"].tolist() == [1, 1]
        run.save(2, state)
    with chunkpoint.Store(store) as opened:
        assert opened.checkpoint("sweep/fork").parent == opened.checkpoint("sweep/b").id


def test_lineage_follows_forks_both_ways(store):
    state = {"w": np.ones(2)}
    for name, start in [("a", None), ("b", "a@1"), ("c", "b@3"), ("d", "b@3")]:
        with chunkpoint.open(store, name) as run:
            step = run.resume(state, start_from=start).step if start else 0
            run.save(step + 1, state)
            run.save(step + 2, state)
    with chunkpoint.Store(store) as opened:
        opened.remove("a@1")

        def relatives(address):
            rows = opened.lineage(address)
            return [f"{row['relation']} {row['run']}@{row['step']} {row['state']}" for row in rows]

        origin = "origin a@1 removed"
        assert relatives("c") == ["parent c@4 live", "origin b@3 live", origin]
        assert relatives("b") == ["parent b@2 live", origin, "fork c@4 live", "fork d@4 live"]
