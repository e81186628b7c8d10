"""A reader keeps its checkpoint's files for as long as it reads, and no longer."""

import math

import chunkpoint
import pytest
from safetensors.numpy import load_file
from states import assert_same
from stores import objects, packs, steps_in, weights
from support.s3_proxy import error


def save(store, step):
    """Closing waits for the cleanup."""
    with chunkpoint.open(store, keep_last=1) as run:
        return run.save(step, {"w": weights(step)}).wait().id


def meanwhile(action):
    """A `rename`, which is called once the checkpoint is open and before any tensor is read."""
    pending = [action]

    def rename(name):
        if pending:
            pending.pop()()
        return name

    return rename


@pytest.mark.parametrize("call", ["load", "resume"])
def test_a_load_outlasts_the_rotation_of_its_checkpoint(any_store, command, call):
    def overtake():
        save(any_store, 2)
        command("gc", any_store)
        assert steps_in(any_store) == [2]

    first, state = save(any_store, 1), {"w": weights(0)}
    with chunkpoint.open(any_store) as reader:
        if call == "load":
            reader.load(into=state, rename=meanwhile(overtake))
        else:
            reader.resume(state, rename=meanwhile(overtake))
    assert_same(state, {"w": weights(1)})
    assert objects(any_store, "leases/") == []
    command("gc", any_store)
    assert packs(any_store, first) == []


def test_an_export_outlasts_the_rotation_of_its_checkpoint(s3_store, s3_proxy, command, tmp_path):
    def overtake(request):
        save(s3_store, 2)
        return s3_proxy.forward(request)

    s3_proxy.on(f"GET .*/{save(s3_store, 1)}/pack-", overtake)
    command("export", s3_store, "default@latest", tmp_path / "out.safetensors")
    assert steps_in(s3_store) == [2]
    assert_same(load_file(tmp_path / "out.safetensors"), {"w": weights(1)})


@pytest.mark.parametrize(("read_only", "count"), [(False, 1), (True, 0)])
def test_a_load_takes_a_lease_unless_it_is_read_only(store, read_only, count):
    save(store, 1)
    seen = []
    with chunkpoint.open(store, read_only=read_only) as reader:
        reader.load(rename=meanwhile(lambda: seen.append(len(objects(store, "leases/")))))
    assert seen == [count]


def test_a_reader_that_may_not_write_loads_without_a_lease(s3_store, s3_proxy):
    save(s3_store, 1)
    refusal = s3_proxy.on("PUT .*/leases/", error(403, "AccessDenied"), times=math.inf)
    with chunkpoint.open(s3_store) as reader:
        assert_same(reader.load(as_numpy=True), {"w": weights(1)})
    assert refusal.fired
