"""A reader that follows docs/format.md, and uses none of the library."""

import hashlib
import io
import json
import math
import struct
from types import SimpleNamespace as Fields

import numpy as np
import pytest
import xxhash
import zstandard

pytestmark = pytest.mark.unsanitized

BITS = [None, 8, 8, 8, 16, 16, 32, 32, 64, 64, 16, 16, 32, 64, 64, 128, 8, 8, 8, 8, 8, 4, 6, 6]
TENSOR, BLOB, FILE = range(3)
LIVE, DAMAGED, REMOVED = range(3)


class Body:
    def __init__(self, data):
        self.stream = io.BytesIO(data)

    def take(self, size):
        data = self.stream.read(size)
        assert len(data) == size
        return data

    def end(self):
        assert self.stream.read() == b""

    def fixed(self, code):
        return struct.unpack("<" + code, self.take(struct.calcsize("<" + code)))

    def number(self):
        (byte,) = self.take(1)
        return byte if byte < 128 else byte - 128 + 128 * self.number()

    def numbers(self, count):
        return tuple(self.number() for _ in range(count))

    def text(self):
        return self.take(self.number()).decode(errors="surrogateescape")

    def id(self):
        return self.take(16).hex()

    def each(self, read):
        return [read() for _ in range(self.number())]

    def ref(self):
        return self.number(), self.take(16)

    def location(self):
        return self.id(), *self.fixed("III")

    def row(self):
        return self.fixed("32s16sIIIB")

    def metrics(self):
        return dict(self.each(lambda: (self.text(), *self.fixed("d"))))

    def policy(self):
        return self.each(lambda: (*self.numbers(2), self.text(), self.number()))

    def summary(self):
        facts, flags = Fields(id=self.id()), self.number()
        facts.parent = self.id() if flags & 1 else None
        facts.base = (self.id(), self.text()) if flags & 2 else None
        facts.attachment = self.text()
        facts.step, facts.generation, facts.world_size, _, facts.logical_bytes, _ = self.numbers(6)
        facts.metrics = self.metrics()
        return facts

    def description(self):
        return self.text(), self.summary(), self.each(self.text), self.text()

    def packs(self):
        packs, save = [], None
        for _ in range(self.number()):
            save = self.id() if self.number() else save
            packs.append((save, *self.numbers(3)))
        return packs

    def holding(self):
        return self.id(), *self.numbers(2), self.packs()

    def entry(self):
        return self.number(), self.text(), *self.numbers(2), tuple(self.each(self.number))

    def region(self, entry):
        is_box = self.number()
        return is_box, self.numbers(2 * len(entry[4]) if is_box else 2)


def open_envelope(data, kind, ref=None):
    assert xxhash.xxh3_128_digest(data[:-16]) == data[-16:]
    assert data[:8] == b"CKPT" + kind + struct.pack("<BH", 0, 1)
    assert ref in (None, (len(data), data[-16:]))
    return Body(data[8:-16])


def read_state(body):
    """Returns the last record's number and checksum, and the runs."""
    number, checksum, _ = body.number(), body.take(16), body.numbers(3)
    body.each(lambda: (body.id(), body.text(), body.numbers(4), body.id()))
    body.each(lambda: (body.id(), body.id()))
    body.each(body.location)
    runs = body.each(lambda: (body.text(), body.number(), Body(body.take(body.number()))))
    return number, checksum, {name: read_run(run) for name, _, run in runs}


def read_run(body):
    body.number()
    run = Fields(policy=body.policy(), checkpoints={})
    for _ in range(body.number()):
        saved = body.summary()
        saved.status, saved.root, saved.save = body.numbers(5)[0], body.ref(), body.holding()[0]
        run.checkpoints[saved.id] = saved
    run.tags = dict(body.each(lambda: (body.text(), body.id())))
    body.each(body.holding)
    body.each(body.id)
    body.end()
    return run


def apply_commit(body, run):
    save, (_, saved, tags, _), root, _ = body.id(), body.description(), body.ref(), body.packs()
    replaces, _, sets_policy = body.numbers(3)
    if sets_policy:
        run.policy = body.policy()
    if not replaces:
        run.tags.update(dict.fromkeys(tags, saved.id))
    saved = run.checkpoints.setdefault(saved.id, saved)
    saved.status, saved.root, saved.save = LIVE, root, save


def apply_record(body, kind, run, ids):
    if kind == 1:
        body.id(), body.numbers(2), body.id()
    elif kind == 2:
        apply_commit(body, run)
    elif kind == 3:
        body.id(), body.number(), body.text()
    elif kind == 4:
        run.checkpoints[ids[0]].metrics.update(body.metrics())
        tags, untags, _ = body.each(body.text), body.each(body.text), body.number()
        run.tags = {tag: owner for tag, owner in run.tags.items() if tag not in untags}
        run.tags.update(dict.fromkeys(tags, ids[0]))
    elif kind == 5:
        run.policy = body.policy()
    elif kind == 7:
        body.each(body.location)
    elif kind == 8:
        body.number()
    for name in ids if kind in (2, 6, 7) else ():
        run.checkpoints[name].status = DAMAGED if kind == 7 else REMOVED
    if kind in (2, 6):
        run.tags = {tag: owner for tag, owner in run.tags.items() if owner not in ids}


def record_key(number):
    digits = f"{number:012}"
    return f"log/{digits[:8]}/{digits[8:10]}/{digits[10:]}"


def replay(store, snapshot=None):
    marker = open_envelope((store / "chunkpoint.store").read_bytes(), b"M")
    assert marker.number() == 1
    number, checksum, runs = 0, bytes(16), {}
    if snapshot:
        body = open_envelope(snapshot.read_bytes(), b"S")
        number, checksum, runs = read_state(body)
        body.end()
    while (path := store / record_key(number + 1)).exists():
        data = path.read_bytes()
        body = open_envelope(data, b"L")
        assert (body.number(), body.take(16)) == (number + 1, checksum)
        number, checksum = number + 1, data[-16:]
        _, _, kind, name, ids = body.id(), *body.numbers(2), body.text(), body.each(body.id)
        if kind == 9:
            runs = read_state(body)[2]
        elif name:
            runs.setdefault(name, Fields(policy=[], checkpoints={}, tags={}))
        apply_record(body, kind, runs.get(name), ids)
        body.end()
    return runs


def inflate(frame, size):
    return zstandard.ZstdDecompressor().decompress(frame, max_output_size=size)


def merge_planes(body, raw_size):
    width, rotate = body.fixed("BB")
    count = raw_size // width
    elements = np.empty((count, width), np.uint8)
    for plane, size in enumerate(body.fixed("I" * width)):
        data = body.take(size)
        data = data if size in (1, count) else inflate(data, count)
        elements[:, plane] = np.frombuffer(data, np.uint8)
    if rotate:
        top = elements.view("<u2")[:, -1]
        top[:] = top >> 1 | top << 15
    raw = elements.tobytes() + body.take(raw_size % width)
    body.end()
    return raw


def read_chunk(store, pack, row):
    save, rank, number, size = pack
    data = (store / f"saves/{save}/pack-{rank}-{number}").read_bytes()
    assert len(data) == size
    index = open_envelope(data[-4 - int.from_bytes(data[-4:], "little") : -4], b"I")
    assert (index.id(), *index.fixed("II")) == pack[:3]
    assert row in [index.row() for _ in range(*index.fixed("I"))]
    index.end()

    sha256, checksum, raw_size, offset, stored_size, codec = row
    raw = data[offset : offset + stored_size]
    if codec != 0:
        raw = inflate(raw, raw_size) if codec == 1 else merge_planes(Body(raw), raw_size)
    assert (hashlib.sha256(raw).digest(), xxhash.xxh3_128_digest(raw)) == (sha256, checksum)
    return raw


def read_part(store, save, rank, ref):
    body = open_envelope((store / f"saves/{save}/part-{rank}").read_bytes(), b"P", ref)
    _, (_, own_rank, _, status), _, packs = body.id(), body.numbers(4), body.text(), body.packs()
    assert (own_rank, status) == (rank, 0)
    pieces = {}
    for _ in range(body.number()):
        entry = body.entry()
        region = body.region(entry)
        pieces[entry, region] = body.each(lambda: (packs[body.fixed("I")[0]], body.row()))
    body.each(lambda: (body.take(24), body.text()))
    body.end()
    return pieces


def place(whole, shape, region, data):
    is_box, bounds = region
    spans = tuple(slice(at, at + size) for at, size in zip(bounds[::2], bounds[1::2], strict=True))
    target = (whole.reshape(*shape[:-1], -1) if is_box else whole)[spans]
    target[...] = np.frombuffer(data, np.uint8).reshape(target.shape)


def read_checkpoint(store, saved):
    """Returns the metadata, and the shape and bytes of each entry by its kind and name."""
    body = open_envelope((store / f"saves/{saved.save}/root").read_bytes(), b"R", saved.root)
    assert body.id() == saved.save
    metadata = body.description()[3]
    parts = [read_part(store, saved.save, *each) for each in enumerate(body.each(body.ref))]
    entries, tilings = {}, []
    for _ in range(body.number()):
        entry, like = body.entry(), body.number()
        tilings.append(
            tilings[like - 1]
            if like
            else body.each(lambda e=entry: (body.number(), body.region(e)))
        )
        kind, name, _, dtype, shape = entry
        whole = np.zeros(math.prod(shape) * BITS[dtype] // 8, np.uint8)
        for rank, region in tilings[-1]:
            chunks = parts[rank][entry, region]
            place(whole, shape, region, b"".join(read_chunk(store, *each) for each in chunks))
        entries[kind, name] = shape, whole.tobytes()
    body.end()
    return metadata, entries


def live(run):
    found = [each for each in run.checkpoints.values() if each.status == LIVE]
    return sorted(found, key=lambda each: (each.generation, each.step))


def test_imported_tensors_and_files_read_back(cli, store, make_safetensors):
    random = np.random.default_rng(0)
    tensors = {
        "several chunks": random.standard_normal((700, 1001), dtype=np.float32),
        "half": random.standard_normal((64, 64)).astype(np.float16),
        "half too": random.standard_normal((64, 64)).astype(np.float16),
        "positions": np.arange(5000, dtype=np.int64),
        "mask": np.tri(100, dtype=np.bool_),
        "noise": random.integers(0, 256, 999, dtype=np.uint8),
        "scalar": np.array(1.5),
        "empty": np.zeros((3, 0), np.int32),
    }
    folder = make_safetensors(tensors, name="model/model.safetensors").parent
    (folder / "config.json").write_text('{"é": 1}' * 100, encoding="utf-8")
    cli("import", folder, store, "first@1")
    cli("import", folder, store, "second@7", "--meta", '{"lr": "high"}')

    (saved,) = live(replay(store)["second"])
    metadata, entries = read_checkpoint(store, saved)
    assert (saved.step, json.loads(metadata)) == (7, {"lr": "high"})
    assert not list(store.glob(f"saves/{saved.save}/pack-*"))
    assert entries[FILE, "config.json"][1] == (folder / "config.json").read_bytes()
    assert {name: value for (kind, name), value in entries.items() if kind == TENSOR} == {
        name: (array.shape, array.tobytes()) for name, array in tensors.items()
    }


def test_boxes_from_several_ranks_read_back(mpi_shards, store):
    mpi_shards(3, "save", store)
    (saved,) = live(replay(store)["matrix"])
    shape, data = read_checkpoint(store, saved)[1][TENSOR, "weight"]
    assert (saved.world_size, shape) == (3, (1000, 700))
    assert data == np.arange(700_000, dtype=np.float32).tobytes()

    (outcome,) = store.glob("signals/*.outcome")
    body = open_envelope(outcome.read_bytes(), b"G")
    assert (body.numbers(3)[1:], body.text(), body.id()) == ((1, 0), "", "0" * 32)
    body.numbers(2), body.each(body.id), body.each(body.location), body.end()


def test_the_log_and_its_snapshot_give_the_same_state(cli, store, add):
    cli("policy", store, "run", "--keep-last", 2)
    add("run@0", "--tag", "first")
    step = 0
    while not list(store.glob("snapshots/*")):
        step += 1
        add(f"run@{step}", loss=step)
    cli("tag", store, f"run@{step}", "good")
    cli("metric", store, f"run@{step}", "accuracy=0.5")
    cli("rm", store, f"run@{step - 1}")

    runs = replay(store)
    assert runs == replay(store, max(store.glob("snapshots/*")))
    first, last = live(runs["run"])
    assert (first.step, last.step, last.metrics) == (0, step, {"loss": step, "accuracy": 0.5})
    assert runs["run"].tags == {"first": first.id, "good": last.id}
    assert runs["run"].policy == [(1, 2, "", 0)]
    assert read_checkpoint(store, last)[1][TENSOR, "head.bias"][0] == (64,)
