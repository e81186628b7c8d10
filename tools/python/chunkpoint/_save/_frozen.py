"""Which members of a Trainable a save leaves out: only those that can be had back.

That is one that equals its base's. Where no base can supply it, because there is none or the job
has quantized it, it is one that the job has never changed, and so will make again when it restarts.
Its checksum lets a resume tell whether it has.

Each save sums the members that it leaves out. Only when a sum is new do the ranks decide
together."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._engine import _library as c
from .._engine import _tensors
from .._engine._handles import Stored
from .._engine._tensors import tensor_sort, torch
from .._errors import InvalidError
from .._models import _bases, _checksums, _notes, _peft
from .._models._checksums import SumCache, Sums
from .._models._modules import Contents, Member
from .._models._quantized import hosts, is_quantized
from .._ranks._group import Ranks, Together
from .._state import _composites
from .._state._checks import Base
from .._state._markers import Trainable, parts, role
from .._state._tree import join

Key = tuple[str, int]  # a member's name in the state, and the rank whose own it is or SHARED
_SMALL_BUFFER_BYTES = 64 << 10
_VIAS = (None, "BF16", "F16")
# What a rank has found. The lowest bits say that it differs from the base's, by each of _VIAS.
_DIFFERS, _NOT_THE_JOBS, _CHANGED = 7, 8, 16


class _Candidates(NamedTuple):
    """One module's members that may be left out, with this rank's sums of them."""

    path: str
    marker: Trainable
    contents: Contents
    rank: int
    members: dict[str, tuple[Member, Sums]]


@dataclass
class _Decision:
    base: Base | None
    note: dict[str, Any] | None  # None if it is saved
    sums: Sums | None = None  # unknown while it is only what a resumed checkpoint says


def _is_tensor(value: Any) -> bool:
    return tensor_sort(type(value)) not in (None, "numpy") and not _composites.is_lazy(value)


def _optional(marker: Trainable, contents: Contents, trained: set[str]) -> list[Member]:
    """The members that need not be saved if they can be had back."""
    attached = hosts(contents.members)
    kept = trained | _peft.adapter_members(contents.modules, (m[0] for m in contents.members))

    # As transformers marks a model whose weights may be in buffers, as GPTQ's are.
    has_weight_buffers = any(vars(each).get("is_quantized") for each in contents.modules)

    def is_optional(member: Member) -> bool:
        name, _, value, owner, _ = member
        if not _is_tensor(value) or attached.get(name, name) in kept:
            return False
        if owner is not None or name in attached:
            return True
        is_large = value.numel() * value.element_size() >= _SMALL_BUFFER_BYTES
        return bool(is_large) and has_weight_buffers and not marker.buffers

    return list(filter(is_optional, contents.members))


class Frozen:
    """What one run knows of its state's frozen members."""

    def __init__(self, ranks: Ranks) -> None:
        self.base: Base | None = None
        self.is_undecided = False
        self._ranks = ranks
        self._sum_cache = SumCache()
        self._seen: dict[Key, str | None] = {}  # checksums, as the job had them when it resumed
        self._held: set[str] = set()  # members that a checkpoint of this history has
        self._whole: set[str] = set()  # and modules that one has all of
        self._decisions: dict[Key, _Decision] = {}
        self._candidates: list[_Candidates] = []

    def resumed(self, base: Base | None, held: set[str], left_out: dict[str, Any]) -> None:
        self._held |= held
        self._decisions = {
            (name, c.SHARED): _Decision(base, note) for name, note in left_out.items()
        }

    def see(self, state: Any, together: Together) -> None:
        """Collective. Notes the weights that a restarted job has too: any change from here on is
        the training's."""
        sums = {}
        with together() as vote:
            for path, marker, per_rank in parts(state):
                if role(type(marker)) == "trainable" and role(type(marker.model)) == "module":
                    rank = self._ranks.rank if per_rank else c.SHARED
                    for member in _optional(marker, Contents(marker.model), set()):
                        if self._seen.get((name := join(path, member[0]), rank)) is None:
                            sums[name, rank] = self._sum_cache.of(name, member[2])
            vote.is_set = bool(sums)
        if vote.is_set:
            self._seen.update(_checksums.totals(self._ranks, sums))

    def begin(self, base: Base | None) -> None:
        """Before each walk of the state."""
        self.base, self._candidates, self.is_undecided = base, [], False

    def end(self) -> None:
        self._candidates = []

    def note_whole(self, path: str) -> None:
        self._whole.add(path)

    def choose(
        self, path: str, marker: Trainable, contents: Contents, trained: set[str], per_rank: bool
    ) -> dict[str, Any]:
        """The notes on the members to leave out. They hold only if nothing `is_undecided`."""
        candidates = _Candidates(
            path, marker, contents, self._ranks.rank if per_rank else c.SHARED, {}
        )
        self._candidates.append(candidates)
        self._held.update(join(path, name) for name in trained)
        notes = {}
        for member in _optional(marker, contents, trained):
            name = join(path, member[0])
            decision = self._decisions.get((name, candidates.rank))
            is_current = decision is not None and decision.base == self.base
            if decision and is_current and decision.note is None:
                continue
            sums = self._sum_cache.of(name, member[2])
            candidates.members[member[0]] = (member, sums)
            if decision and is_current and decision.sums == sums:
                notes[member[0]] = decision.note
            else:
                self.is_undecided = True
        for name in trained:  # it may be frozen again later, and is then judged anew
            self._decisions.pop((join(path, name), candidates.rank), None)
        return notes

    def decide(
        self, together: Together, open_bases: Callable[[Base | None], Sequence[Stored]], warn: Any
    ) -> None:
        """Collective. Judges the members of the last walk."""
        sums = {
            (join(each.path, name), each.rank): own
            for each in self._candidates
            for name, (_, own) in each.members.items()
        }
        checksums = _checksums.totals(self._ranks, sums)
        with together() as vote:
            for key, checksum in checksums.items():
                old = self._decisions.pop(key, None)
                if (
                    old
                    and old.base == self.base
                    and (old.note or {}).get("checksum", "") == checksum
                ):
                    self._decisions[key] = _Decision(old.base, old.note, sums[key])
                else:
                    vote.is_set = True
                    if old and old.note and old.note.get("checksum") != checksum:
                        self._held.add(key[0])
        if not vote.is_set:
            return
        bases = open_bases(self.base)
        found: dict[Key, int] = {}
        origins: dict[Key, _bases.Origin] = {}
        with together():
            for each in self._candidates:
                self._compare(each, bases, checksums, found, origins, warn)
        for key, bits in _checksums.unite(self._ranks, found).items():
            self._decisions[key] = _Decision(self.base, None, sums[key])
            if (
                checksums[key] is not None
                and (source := _source(bits, origins.get(key))) is not None
            ):
                self._decisions[key].note = {"checksum": checksums[key], "base": source}
        for each in self._candidates:
            self._keep_together(each)

    def _compare(
        self,
        candidates: _Candidates,
        bases: Sequence[Stored],
        checksums: dict[Key, str | None],
        found: dict[Key, int],
        origins: dict[Key, _bases.Origin],
        warn: Any,
    ) -> None:
        path, marker, contents, rank, members = candidates
        keys = {name: (join(path, name), rank) for name in members}
        keys = {name: key for name, key in keys.items() if key not in self._decisions}
        attached = hosts(contents.members)
        needed = _notes.in_adapter_files(marker.model, contents) if keys else set()
        in_base: dict[str, _bases.Origin] = {}
        if bases and keys:
            sought = {name: {"checksum": checksums[key]} for name, key in keys.items()}
            try:
                in_base = _notes.find_in_bases(bases, marker.model, contents, sought, path)
            except InvalidError as cause:
                warn(f"the frozen weights are saved, since {cause}")
        for name, key in keys.items():
            member, origin = members[name][0], in_base.get(name)
            quantized = is_quantized(member, attached)
            if origin and not origin.misfit and not _composites.is_composite(member[2]):
                origins[key] = origin
                found[key] = _differences(origin, member[2])
                # Floats that were cast to 8 bits have scales too, and the job makes both.
                is_own = quantized and _tensors.torch_dtype(origin.entries[0].dtype).itemsize > 1
            else:
                found[key], is_own = _DIFFERS, quantized or not bases
            if self._seen.get(key) is not None:
                is_changed = self._seen[key] != checksums[key]
            elif member[3] is None:
                is_changed = name not in attached
            else:
                is_changed = marker._was_written(member[3])
            is_held = key[0] in self._held or path in self._whole or name in needed
            found[key] |= _CHANGED * (is_changed or is_held) | _NOT_THE_JOBS * (not is_own)

    def _keep_together(self, candidates: _Candidates) -> None:
        """A parameter that is saved takes its attachments along, and the other way round."""
        pairs = [
            [self._decisions.get((join(candidates.path, name), candidates.rank)) for name in pair]
            for pair in hosts(candidates.contents.members).items()
        ]
        for pair in pairs * 2:
            if any(each and each.note is None for each in pair):
                for each in filter(None, pair):
                    each.note = None


def _differences(origin: _bases.Origin, tensor: Any) -> int:
    """The bit of each of _VIAS by which the base's is not this rank's part."""
    bits = 0
    for local, geometry in _tensors.Locator().parts(tensor, tensor_sort(type(tensor))):
        if local.is_meta or 0 in local.shape:
            continue
        stored = _tensors.torch_dtype(origin.entries[0].dtype)
        values = origin.read(geometry, torch().empty(local.shape, dtype=stored, device="meta"))
        own = _tensors.host_copy(local)
        for index, via in enumerate(_VIAS):
            dtype = _bases.via_dtype({"base": {"via": via}})
            is_possible = via is None or (own.is_floating_point() and own.itemsize > 2)
            cast = is_possible and (values.to(dtype) if via else values).to(own.dtype)
            if not is_possible or not _composites.same(cast, own):
                bits |= 1 << index
            elif via is None and not geometry.boxes and not geometry.flat:  # it is the only part
                return 0
    return bits


def _source(bits: int, origin: _bases.Origin | None) -> Any:
    """What the note on a member says of its base: False if the job supplies it. None if it is to be
    saved."""
    for index, via in enumerate(_VIAS):
        if origin and not bits & 1 << index:
            names = [entry.name for entry in origin.entries]
            return {"depth": origin.depth, "names": names, **({"via": via} if via else {})}
    return None if bits & (_CHANGED | _NOT_THE_JOBS) else False
