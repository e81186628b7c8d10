"""The members of a module that a partial checkpoint lacks. A load leaves each as it is if its
checksum shows it to be right, takes it from the base if not, and otherwise fails."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from .._engine import _library as c
from .._engine import _tensors
from .._engine._tensors import family
from .._errors import InvalidError, some
from .._models import _bases, _checksums, _notes, _quantized
from .._models._modules import Contents, Member, optimized, trained
from .._ranks._group import Ranks, Together
from .._state import _composites
from .._state._tree import Ref, join

if TYPE_CHECKING:
    from ._restore import Restore


class LeftOut(NamedTuple):
    path: str
    module: Any
    contents: Contents
    ref: Ref  # the module's if it was saved as partial, and otherwise the root's
    is_marked: bool  # as Trainable, which says that the job has the rest
    members: list[Member]
    notes: dict[str, Any]  # by name; a checkpoint of format 1 has no checksums in them


def plan(
    walk: Restore,
    path: str,
    module: Any,
    contents: Contents,
    ref: Ref | None,
    is_marked: bool,
    absent: list[Member],
) -> list[Member]:
    """Takes on those of `absent` that were left out on purpose, and returns the others."""
    ref = ref if ref and ref.get("partial") else walk.root
    saved = _notes.left_out(ref) if ref.get("partial") else {}
    rename = walk.selection.renamed
    by_name = {rename(join(ref.name, name)): note for name, note in saved.items()}
    notes = {each[0]: by_name.get(join(path, each[0])) for each in absent}
    if walk.root.get("version") == 1 or not ref.get("partial"):  # as is an adapter's own file
        notes = {name: note or {} for name, note in notes.items()}
    members = [each for each in absent if notes[each[0]] is not None]
    wanted = [
        m for m in members if walk.selection.renames or walk.selection.takes(join(path, m[0]))
    ]
    if wanted:
        walk.left_out.append(LeftOut(path, module, contents, ref, is_marked, wanted, notes))
    return [each for each in absent if notes[each[0]] is None]


def checksums(walk: Restore, ranks: Ranks, together: Together) -> dict[Any, str | None]:
    """Collective. Those of the job's own."""
    summer, sums = _checksums.Summer(), {}
    with together():
        for each in walk.left_out:
            for name, _, value, owner, _ in each.members:
                is_real = (value if owner is None else owner) not in walk.materialized
                if "checksum" in each.notes[name] and is_real and not _composites.is_lazy(value):
                    key = (join(each.path, name), each.ref.rank)
                    sums[key] = summer.of(key[0], value)
    return _checksums.totals(ranks, sums)


def settle(walk: Restore, own: dict[Any, str | None]) -> dict[str, Any]:
    """Plans what comes from the bases. Returns the notes that the job's next save can keep."""
    kept = {}
    while walk.left_out:
        each = walk.left_out.pop(0)
        with walk.at(each.path):
            _settle(walk, each, own)
        if each.ref.rank == c.SHARED and not walk.terms.any_base:
            notes = ((join(each.path, m[0]), each.notes[m[0]]) for m in each.members)
            kept.update(
                {n: {k: e[k] for k in ("checksum", "base")} for n, e in notes if "base" in e}
            )
    return kept


def _settle(walk: Restore, module: LeftOut, own: dict[Any, str | None]) -> None:
    path, terms, notes = module.path, walk.terms, module.notes
    bases = terms.bases if module.ref.get("partial") else ()
    right = {
        name
        for name, *_ in module.members
        if own.get((join(path, name), module.ref.rank)) == notes[name].get("checksum", "")
    }
    # The places that a save has noted are those in its own base.
    sought = {
        name: {key: notes[name][key] for key in ("checksum", "base") if key in notes[name]}
        for name, _, value, _, _ in module.members
        if (terms.any_base or name not in right) and family(type(value))
    }
    if terms.any_base:
        sought = {name: {k: v for k, v in n.items() if k != "base"} for name, n in sought.items()}
    try:
        origins = _notes.find_in_bases(bases, module.module, module.contents, sought, path)
    except InvalidError as cause:
        walk.problems.append(str(cause))
        return
    needed = _needed(walk, module) - right
    attached = _quantized.hosts(module.contents.members)
    wrong: list[str] = []
    for member in module.members:
        name, _, value, owner, _ = member
        whole, origin = join(path, name), origins.get(name)
        tensor = value if owner is None else owner
        if origin and _quantized.is_quantized(member, attached) and not notes[name].get("base"):
            origin = None if origin.misfit or _composites.is_composite(value) else origin
        if name in needed:
            walk.missing.append(whole)
        elif origin and origin.misfit:
            walk.problems.append(origin.misfit)
        elif origin:
            _load(
                walk,
                whole,
                value,
                origin,
                None if terms.any_base else _bases.via_dtype(notes[name]),
            )
        elif not module.is_marked and name not in right and not (bases and owner is None):
            walk.missing.append(whole)
            walk.unfilled.append(tensor)
        elif name not in right:
            walk.unfilled.append(tensor)
            if ("checksum" in notes[name] or tensor in walk.materialized) and not terms.any_base:
                wrong.append(whole)
            elif bases and owner is not None:
                walk.skipped.append(whole)
    if not terms.strict:
        walk.missing += wrong
        walk.skipped += wrong
    elif wrong:
        walk.problems.append(
            f"it leaves out the frozen {some(wrong)}, which differ from those that it was trained "
            'with. Load those weights first; or to go on with these, resume with allow="base", or '
            "load with strict=False"
        )


def _needed(walk: Restore, module: LeftOut) -> set[str]:
    """The members that this job trains, and the saving one did not."""
    if not module.is_marked:
        return set()
    names, by_optimizer = trained(module.contents.members, optimized(walk.optimizers))
    if by_optimizer:
        return names
    # Without its optimizers, a model cannot tell what was being trained; and a checksum tells more.
    unchecked = {name for name in names if "checksum" not in (module.notes.get(name) or {})}
    return set() if module.ref.get("optimized") else unchecked


def _load(walk: Restore, path: str, tensor: Any, origin: _bases.Origin, via: Any) -> None:
    if len(origin.entries) == 1 and via is None:
        used, walk.used = walk.used, set()  # which is about the checkpoint's own names
        walk.load_dense(path, tensor, Ref("tensor", origin.entries[0].name, origin.stored))
        walk.used = used
        return

    def copy() -> None:
        for local, geometry in walk.locator.parts(tensor, family(type(tensor))):
            _tensors.copy_into(local, origin.read(geometry, local, via))

    walk.copies.append(copy)
