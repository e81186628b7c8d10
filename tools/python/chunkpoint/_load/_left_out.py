"""The members of a module that a partial checkpoint lacks. A load leaves each as it is if its
checksum shows it to be right, takes it from the base if not, and otherwise fails."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from .._engine import _library as c
from .._engine import _tensors
from .._engine._tensors import tensor_sort
from .._errors import InvalidError, some
from .._models import _bases, _checksums, _notes, _quantized
from .._models._modules import Contents, Member, optimized, trained
from .._ranks._group import Ranks, Together
from .._state import _composites
from .._state._tree import Node, join

if TYPE_CHECKING:
    from ._restore import Restore


class LeftOut(NamedTuple):
    path: str
    module: Any
    contents: Contents
    node: Node  # the module's if it was saved as partial, and otherwise the root's
    is_marked: bool  # as Trainable, which says that the job has the rest
    members: list[Member]
    notes: dict[str, Any]  # by name; a checkpoint of format 1 has no checksums in them


def plan(
    restore: Restore,
    path: str,
    module: Any,
    contents: Contents,
    node: Node | None,
    is_marked: bool,
    absent: list[Member],
) -> list[Member]:
    """Takes on those of `absent` that were left out on purpose, and returns the others."""
    node = node if node and node.get("partial") else restore.root
    saved = _notes.left_out(node) if node.get("partial") else {}
    rename = restore.selection.renamed
    by_name = {rename(join(node.name, name)): note for name, note in saved.items()}
    notes = {each[0]: by_name.get(join(path, each[0])) for each in absent}
    if restore.root.get("version") == 1 or not node.get("partial"):  # as is an adapter's own file
        notes = {name: note or {} for name, note in notes.items()}
    members = [each for each in absent if notes[each[0]] is not None]
    wanted = [
        m for m in members if restore.selection.renames or restore.selection.takes(join(path, m[0]))
    ]
    if wanted:
        restore.left_out.append(LeftOut(path, module, contents, node, is_marked, wanted, notes))
    return [each for each in absent if notes[each[0]] is None]


def checksums(restore: Restore, ranks: Ranks, together: Together) -> dict[Any, str | None]:
    """Collective. Those of the job's own."""
    sum_cache, sums = _checksums.SumCache(), {}
    with together():
        for each in restore.left_out:
            for name, _, value, owner, _ in each.members:
                is_real = (value if owner is None else owner) not in restore.materialized
                if "checksum" in each.notes[name] and is_real and not _composites.is_lazy(value):
                    key = (join(each.path, name), each.node.rank)
                    sums[key] = sum_cache.of(key[0], value)
    return _checksums.totals(ranks, sums)


def settle(restore: Restore, own: dict[Any, str | None]) -> dict[str, Any]:
    """Plans what comes from the bases. Returns the notes that the job's next save can keep."""
    kept = {}
    while restore.left_out:
        each = restore.left_out.pop(0)
        with restore.at(each.path):
            _settle(restore, each, own)
        if each.node.rank == c.SHARED and not restore.options.any_base:
            notes = ((join(each.path, m[0]), each.notes[m[0]]) for m in each.members)
            kept.update(
                {n: {k: e[k] for k in ("checksum", "base")} for n, e in notes if "base" in e}
            )
    return kept


def _settle(restore: Restore, module: LeftOut, own: dict[Any, str | None]) -> None:
    path, options, notes = module.path, restore.options, module.notes
    bases = options.bases if module.node.get("partial") else ()
    right = {
        name
        for name, *_ in module.members
        if own.get((join(path, name), module.node.rank)) == notes[name].get("checksum", "")
    }
    # The places that a save has noted are those in its own base.
    sought = {
        name: {key: notes[name][key] for key in ("checksum", "base") if key in notes[name]}
        for name, _, value, _, _ in module.members
        if (options.any_base or name not in right) and tensor_sort(type(value))
    }
    if options.any_base:
        sought = {name: {k: v for k, v in n.items() if k != "base"} for name, n in sought.items()}
    try:
        origins = _notes.find_in_bases(bases, module.module, module.contents, sought, path)
    except InvalidError as cause:
        restore.problems.append(str(cause))
        return
    needed = _needed(restore, module) - right
    attached = _quantized.hosts(module.contents.members)
    wrong: list[str] = []
    for member in module.members:
        name, _, value, owner, _ = member
        whole, origin = join(path, name), origins.get(name)
        tensor = value if owner is None else owner
        if origin and _quantized.is_quantized(member, attached) and not notes[name].get("base"):
            origin = None if origin.misfit or _composites.is_composite(value) else origin
        if name in needed:
            restore.missing.append(whole)
        elif origin and origin.misfit:
            restore.problems.append(origin.misfit)
        elif origin:
            _load(
                restore,
                whole,
                value,
                origin,
                None if options.any_base else _bases.via_dtype(notes[name]),
            )
        elif not module.is_marked and name not in right and not (bases and owner is None):
            restore.missing.append(whole)
            restore.unfilled[whole] = tensor
        elif name not in right:
            restore.unfilled[whole] = tensor
            if (
                "checksum" in notes[name] or tensor in restore.materialized
            ) and not options.any_base:
                wrong.append(whole)
            elif bases and owner is not None:
                restore.skipped.append(whole)
    if not options.strict:
        restore.missing += wrong
        restore.skipped += wrong
    elif wrong:
        restore.problems.append(
            f"it leaves out the frozen {some(wrong)}, which differ from those that it was trained "
            'with. Load those weights first; or to go on with these, resume with allow="base", or '
            "load with strict=False"
        )


def _needed(restore: Restore, module: LeftOut) -> set[str]:
    """The members that this job trains, and the saving one did not."""
    if not module.is_marked:
        return set()
    names, by_optimizer = trained(module.contents.members, optimized(restore.optimizers))
    if by_optimizer:
        return names
    # Without its optimizers, a model cannot tell what was being trained; and a checksum tells more.
    unchecked = {name for name in names if "checksum" not in (module.notes.get(name) or {})}
    return set() if module.node.get("optimized") else unchecked


def _load(restore: Restore, path: str, tensor: Any, origin: _bases.Origin, via: Any) -> None:
    if len(origin.entries) == 1 and via is None:
        used, restore.used = restore.used, set()  # which is about the checkpoint's own names
        restore.load_dense(path, tensor, Node("tensor", origin.entries[0].name, origin.stored))
        restore.used = used
        return

    def copy() -> None:
        for local, geometry in restore.locator.parts(tensor, tensor_sort(type(tensor))):
            _tensors.copy_into(local, origin.read(geometry, local, via))

    restore.copies.append(copy)
