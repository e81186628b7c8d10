"""A reader that follows docs/format.md, and uses none of the library."""

import hashlib
import io
import math
import re
import struct
from types import SimpleNamespace as Fields

import numpy as np
import xxhash
import zstandard

BITS = [None, 8, 8, 8, 16, 16, 32, 32, 64, 64, 16, 16, 32, 64, 64, 128, 8, 8, 8, 8, 8, 4, 6, 6]
TENSOR, BLOB, FILE = range(3)
LIVE, DAMAGED, REMOVED = range(3)
BEGIN, COMMIT, ABORT, UPDATE, POLICY, REMOVE, DAMAGE = range(1, 8)
SWEEP, RESET, RELEASE, HOLD, CLEAR, MIRROR, ERASE = range(8, 15)
VERSIONS = {b"M": 1, b"L": 2, b"S": 2, b"R": 2, b"P": 2, b"I": 1, b"G": 1, b"H": 1, b"D": 1}
MAY_BE_SKIPPED = 1
BLOCK = 16384


class NewerFormatError(Exception):
    pass


class Body:
    def __init__(self, data, version=None, flags=0):
        self.stream, self.version, self.flags = io.BytesIO(data), version, flags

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

    def tags(self):
        rows = self.each(lambda: (self.text(), self.id(), self.numbers(self.version > 1)))
        return {name: owner for name, owner, _ in rows}

    def policy(self):
        return self.each(lambda: (*self.numbers(2), self.text(), self.number()))

    def optional(self):
        return self.policy() if self.number() else None

    def summary(self):
        facts, flags = Fields(id=self.id()), self.number()
        facts.parent = self.id() if flags & 1 else None
        facts.base = (self.id(), self.text()) if flags & 2 else None
        facts.lineage = self.id() if flags & 8 else None
        facts.fuller = self.id() if flags & 16 else None
        facts.revision = self.number() if flags & 32 else 0
        facts.claim = self.id() if flags & 128 else None
        facts.share = self.numbers(4) if flags & 512 else None
        facts.reach = self.number() if flags & 1024 else 0
        facts.has_metadata_object = bool(flags & 2048)
        facts.nans = (self.number(), self.each(self.text)) if flags & 4096 else None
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
            if self.version > 1:
                assert self.numbers(2)[0] <= packs[-1][3]
        return packs

    def holding(self):
        return self.id(), *self.numbers(2), self.packs()

    def manifest(self):
        """Returns the checkpoint and its tags."""
        save, (_, saved, tags, _), root, _ = self.id(), self.description(), self.ref(), self.packs()
        saved.status, saved.root, saved.save = LIVE, root, save
        return saved, tags

    def checkpoint(self):
        saved = self.summary()
        saved.status, saved.root, saved.save = self.numbers(5)[0], self.ref(), self.holding()[0]
        self.numbers(3 * (self.version > 1))
        return saved

    def entry(self):
        return self.number(), self.text(), *self.numbers(2), tuple(self.each(self.number))

    def region(self, entry):
        is_box = self.number()
        return is_box, self.numbers(2 * len(entry[4]) if is_box else 2)


def open_envelope(data, kind, ref=None):
    assert xxhash.xxh3_128_digest(data[:-16]) == data[-16:]
    assert data[:5] == b"CKPT" + kind
    assert ref in (None, (len(data), data[-16:]))
    flags, version = struct.unpack("<BH", data[5:8])
    if version > VERSIONS[kind]:
        raise NewerFormatError
    return Body(data[8:-16], version, flags)


def read_marker(store):
    body = open_envelope((store / "chunkpoint.store").read_bytes(), b"M")
    marker = Fields(format=body.number())
    if marker.format == 2:
        marker.store, marker.has_commits = body.id(), body.number()
    return marker


def read_leases(store):
    """Returns the save and the end of each."""
    leases = []
    for path in store.glob("leases/[0-9a-f]*"):
        open_envelope(path.read_bytes(), b"H").end()
        save, until = re.fullmatch(r"([0-9a-f]{32})\.[0-9a-f]{16}-(\d+)", path.name).groups()
        leases.append((save, int(until)))
    return leases


def new_run():
    return Fields(
        policy=[], job_rules=None, checkpoints={}, tags={}, held={}, ended=set(), is_erased=False
    )


def read_state(body):
    """Returns the last record's number and checksum, and the runs."""
    number, checksum, _ = body.number(), body.take(16), body.numbers(3)
    order = 32 * (body.version > 1)
    body.each(lambda: (body.id(), body.text(), body.numbers(4), body.id(), body.take(order)))
    body.each(lambda: (body.id(), body.id()))
    body.each(body.location)
    runs = body.each(lambda: read_named_run(body))
    return number, checksum, dict(runs)


def read_named_run(body):
    name, _, is_erased = body.text(), body.number(), body.version > 1 and body.number()
    run = read_run(Body(body.take(body.number()), body.version))
    run.is_erased = bool(is_erased)
    return name, run


def read_run(body):
    run = new_run()
    body.number()
    run.policy = body.policy()
    run.checkpoints = {saved.id: saved for saved in body.each(body.checkpoint)}
    run.tags = body.tags()
    run.ended = {saved.save for saved in run.checkpoints.values()}
    run.ended.update(holding[0] for holding in body.each(body.holding))
    run.ended.update(body.each(body.id))
    if body.version > 1:
        (_, job_policy), job_rules = body.numbers(2), body.policy()
        run.job_rules = job_rules if job_policy == 1 else None
        run.held = {saved.save: saved for saved in body.each(body.checkpoint)}
        body.number(), body.text(), body.each(lambda: (body.id(), body.number()))
        body.numbers(2), body.tags()
        body.numbers(2), body.each(lambda: (body.id(), body.numbers(2)))
    body.end()
    return run


def end_saves(run, saves):
    run.ended.update(saves)
    run.held = {save: saved for save, saved in run.held.items() if save not in saves}


def set_rules(run, rules, job_rules):
    run.policy = run.policy if rules is None else rules
    run.job_rules = run.job_rules if job_rules is None else job_rules


def apply_commit(body, run):
    (saved, tags), (replaces, _), rules = body.manifest(), body.numbers(2), body.optional()
    set_rules(run, rules, body.optional() if body.version > 1 else rules)
    end_saves(run, [saved.save, *(body.each(body.id) if body.version > 1 else [])])
    run.is_erased = False
    known = run.checkpoints.setdefault(saved.id, saved)
    if replaces:
        known.status, known.root, known.save = LIVE, saved.root, saved.save
    if known is saved or replaces == 2:
        known.metrics.update(saved.metrics)
        run.tags.update(dict.fromkeys([] if saved.attachment else tags, saved.id))


def apply_update(body, run, target):
    (run.checkpoints.get(target) or run.held[target]).metrics.update(body.metrics())
    tags, untags, _ = body.each(body.text), body.each(body.text), body.number()
    run.tags = {tag: owner for tag, owner in run.tags.items() if tag not in untags}
    run.tags.update(dict.fromkeys(tags, target))


def apply_record(body, kind, run, ids):
    if kind == BEGIN:
        body.id(), body.numbers(2), body.id(), body.take(48 * (body.version > 1))
        end_saves(run, ids)
    elif kind == COMMIT:
        apply_commit(body, run)
    elif kind == ABORT:
        end_saves(run, [body.id()])
        body.number(), body.text()
    elif kind == UPDATE:
        apply_update(body, run, ids[0])
    elif kind == POLICY:
        set_rules(run, body.policy(), body.optional() if body.version > 1 else None)
        run.is_erased &= body.numbers(body.version > 1) == (2,)
    elif kind == REMOVE:
        body.numbers(body.version > 1)
    elif kind == MIRROR:
        body.text()
    elif kind in (DAMAGE, CLEAR):
        body.each(body.location)
    elif kind == SWEEP:
        body.number()
    elif kind == HOLD:
        saved, _ = body.manifest()
        run.held[saved.save], run.is_erased = saved, False
    elif kind == ERASE:
        end_saves(run, body.each(body.id))
        body.each(body.id), body.number()
        vars(run).update(vars(new_run()), ended=run.ended, is_erased=True)
    status = {COMMIT: REMOVED, REMOVE: REMOVED, DAMAGE: DAMAGED, CLEAR: LIVE}.get(kind)
    for name in ids if status is not None else ():
        if run.checkpoints[name].status != REMOVED:
            run.checkpoints[name].status = status
    if status == REMOVED:
        run.tags = {tag: owner for tag, owner in run.tags.items() if owner not in ids}


def record_key(number):
    digits = f"{number:012}"
    return f"log/{digits[:8]}/{digits[8:10]}/{digits[10:]}"


def replay(store, snapshot=None):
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
        nonce, _, kind = body.id(), *body.numbers(2)
        if kind > ERASE:
            if not body.flags & MAY_BE_SKIPPED:
                raise NewerFormatError
            continue
        name, ids = body.text(), body.each(body.id)
        if kind == RESET:
            runs = read_state(body)[2]
        elif name:
            runs.setdefault(name, new_run())
        apply_record(body, kind, runs.get(name), ids)
        if kind == ERASE:
            runs[name].ended.add(nonce)
        body.end()
    return runs


def held_saves(store, runs):
    """Returns the saves with a root and no outcome, whatever the log knows of them."""
    held = []
    for path in sorted(store.glob("saves/*/root")):
        data = path.read_bytes()
        body = open_envelope(data, b"R")
        save, (name, saved, _, _) = body.id(), body.description()
        saved.status, saved.root, saved.save = LIVE, (len(data), data[-16:]), save
        run = runs.get(name, new_run())
        passed = any(
            each.step > saved.step and each.generation >= saved.generation and not each.attachment
            for each in run.checkpoints.values()
        )
        if save not in run.ended and not passed:
            held.append(saved)
    return held


def inflate(frame, size):
    return zstandard.ZstdDecompressor().decompress(frame, max_output_size=size)


def join_planes(planes, rotate):
    elements = np.stack([np.frombuffer(each, np.uint8) for each in planes], axis=1)
    if rotate:
        top = elements.view("<u2")[:, -1]
        top[:] = top >> 1 | top << 15
    return elements.tobytes()


def read_planes(body, raw_size):
    width, rotate = body.fixed("BB")
    count = raw_size // width
    stored = [body.take(size) for size in body.fixed("I" * width)]
    planes = [
        each * (count // len(each)) if len(each) in (1, count) else inflate(each, count)
        for each in stored
    ]
    raw = join_planes(planes, rotate) + body.take(raw_size % width)
    body.end()
    return raw


def read_plane_form(body):
    """Returns the one byte of a constant plane, or else each tier's values by code."""
    (depth,) = body.take(1)
    if depth == 255:
        return body.take(1)
    return [b"\0" + body.take(2 ** body.take(1)[0] - 1) for _ in range(depth)]


def read_block(body, tiers, count):
    if not tiers:
        return np.frombuffer(body.take(count), np.uint8)
    (escapes,), bits = body.fixed("H"), len(tiers[0]).bit_length() - 1
    words = np.frombuffer(body.take(math.ceil(count / 32) * bits * 4), np.uint8)
    digits = np.unpackbits(words, bitorder="little").reshape(-1, bits, 32)
    codes = sum(digits[:, bit] << bit for bit in range(bits)).ravel()[:count]
    found = np.frombuffer(tiers[0], np.uint8)[codes]
    assert np.count_nonzero(codes == 0) == escapes
    found[codes == 0] = read_block(body, tiers[1:], escapes)
    return found


def read_tiers(body, raw_size):
    width, rotate = body.fixed("BB")
    count = raw_size // width
    forms = [read_plane_form(body) for _ in range(width)]
    planes = [
        form * count if isinstance(form, bytes) else b"" if form else body.take(count)
        for form in forms
    ]
    tail = body.take(raw_size % width)
    for first in range(0, count, BLOCK):
        for plane, form in enumerate(forms):
            if isinstance(form, list) and form:
                planes[plane] += read_block(body, form, min(BLOCK, count - first)).tobytes()
    body.end()
    return join_planes(planes, rotate) + tail


def read_stored(store, pack, row):
    save, rank, number, size = pack
    data = (store / f"saves/{save}/pack-{rank}-{number}").read_bytes()
    assert len(data) == size
    index = open_envelope(data[-4 - int.from_bytes(data[-4:], "little") : -4], b"I")
    assert (index.id(), *index.fixed("II")) == pack[:3]
    assert row[1:] in [index.row()[1:] for _ in range(*index.fixed("I"))]
    index.end()

    sha256, checksum, raw_size, offset, stored_size, codec = row
    raw = data[offset : offset + stored_size]
    if codec == 1:
        raw = inflate(raw, raw_size)
    elif codec != 0:
        raw = {2: read_planes, 3: read_tiers}[codec](Body(raw), raw_size)
    assert xxhash.xxh3_128_digest(raw) == checksum
    assert sha256 in (bytes(32), hashlib.sha256(raw).digest())
    return raw


def read_row(body, packs):
    found = packs[body.fixed("I")[0]], body.row()
    if body.version > 1 and body.numbers(1)[0]:
        body.id()
    return found


def read_links(body, packs):
    base = read_row(body, packs)
    deltas = body.each(lambda: (read_row(body, packs), body.take(16))) if body.version > 1 else []
    assert len(deltas) < 64
    body.numbers(2 if deltas else 0)
    return base, deltas


def apply_delta(raw, delta):
    body = Body(delta)
    (width,), at = body.fixed("H"), 0
    while body.stream.tell() < len(delta):
        gap, difference = body.fixed("Bb")
        if difference == -128:
            difference = int.from_bytes(body.take(max(width, 2))[:width], "little")
        at += gap * width
        value = int.from_bytes(raw[at : at + width], "little") + difference
        assert at + width <= len(raw)
        raw[at : at + width] = (value % 256**width).to_bytes(width, "little")


def read_chunk(store, base, deltas):
    raw = bytearray(read_stored(store, *base))
    for stored, result in deltas:
        apply_delta(raw, read_stored(store, *stored))
        assert xxhash.xxh3_128_digest(raw) == result
    return bytes(raw)


def read_part(store, save, rank, ref):
    body = open_envelope((store / f"saves/{save}/part-{rank}").read_bytes(), b"P", ref)
    _, (_, own_rank, _, status), _, packs = body.id(), body.numbers(4), body.text(), body.packs()
    assert (own_rank, status) == (rank, 0)
    pieces = {}
    for _ in range(body.number()):
        entry = body.entry()
        region, _ = body.region(entry), body.numbers(body.version > 1)
        pieces[entry, region] = body.each(
            lambda: (read_links(body, packs), body.numbers(body.version > 1))[0]
        )
    body.each(lambda: (body.take(24), body.text()))
    body.numbers(body.version > 1)
    body.end()
    return pieces


def place(whole, shape, region, data):
    is_box, bounds = region
    spans = tuple(slice(at, at + size) for at, size in zip(bounds[::2], bounds[1::2], strict=True))
    target = (whole.reshape(*shape[:-1], -1) if is_box else whole)[spans]
    target[...] = np.frombuffer(data, np.uint8).reshape(target.shape)


def read_checkpoint(store, saved):
    """Returns the metadata, and the shape and bytes of each entry by its kind and name.

    What a share leaves to other nodes is zero.
    """
    body = open_envelope((store / f"saves/{saved.save}/root").read_bytes(), b"R", saved.root)
    assert body.id() == saved.save
    metadata = body.description()[3]
    refs = enumerate(body.each(body.ref))
    parts = {rank: read_part(store, saved.save, rank, ref) for rank, ref in refs if ref[0]}
    entries, tilings = {}, []
    for _ in range(body.number()):
        entry, _, like = body.entry(), body.numbers(body.version > 1), body.number()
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


def read_metadata(store, name, saved):
    """Of a checkpoint that has an object for it, whether or not it has been removed."""
    path = store / f"metadata/{xxhash.xxh3_128_hexdigest(name.encode())}/{saved.save}"
    body = open_envelope(path.read_bytes(), b"D")
    assert body.id() == saved.save
    text = body.text()
    body.end()
    return text


def live(run):
    found = [
        each for each in run.checkpoints.values() if each.status == LIVE and not each.attachment
    ]
    return sorted(found, key=lambda each: (each.generation, each.step, each.revision))
