"""The settings that an optimizer was built with, as against those that a schedule has since given
it.

A fork takes its parent's optimizer state, and with it the parent's settings. So a fork that was
built with others must say whose count.

What is known of one setting is a dict. "value" is what it was built with. Where that cannot be told
any more, "last" may have its value at the first save. "default" is the constructor's argument."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

from .._engine._tensors import derives, family, torch
from .._state import _values

Known = dict[str, dict[str, Any]]  # of one group, by the setting's name
NOT_SETTINGS = ("params", "param_names")

_built: WeakKeyDictionary[Any, list[Known]] = WeakKeyDictionary()


def unwrapped(optimizer: Any) -> Any:
    """Accelerate and Lightning wrap the real one."""
    base = torch().optim.Optimizer
    while isinstance(
        inner := vars(optimizer).get("optimizer", vars(optimizer).get("_optimizer")), base
    ):
        optimizer = inner
    return optimizer


def schedulers_in(stateful: Any) -> Iterator[Any]:
    """An object itself if it is a scheduler, and those that it wraps or chains."""
    own = getattr(stateful, "__dict__", {})
    if derives(type(stateful), "torch.optim.lr_scheduler", "LRScheduler"):
        yield stateful
        for each in own.get("_schedulers", ()):
            yield from schedulers_in(each)
    elif own.get("scheduler") is not None and own["scheduler"] is not stateful:
        yield from schedulers_in(own["scheduler"])


def drives(scheduler: Any, optimizer: Any) -> bool:
    own = getattr(scheduler, "optimizer", None)
    return own is not None and unwrapped(own) is unwrapped(optimizer)


def _plain(value: Any) -> Any:
    if family(type(value)) or hasattr(value, "item"):
        return value.tolist()
    return [_plain(each) for each in value] if isinstance(value, (list, tuple)) else value


def _equal(one: Any, other: Any) -> bool:
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_equal, one, other))
    if isinstance(one, float) and isinstance(other, float):  # one may have been a float32
        return math.isclose(one, other, rel_tol=1.2e-7) or (math.isnan(one) and math.isnan(other))
    return bool(one == other)


def infer(groups: list[Any], defaults: Any, is_new: bool, is_scheduled: bool) -> list[Known]:
    """From the groups as they are now. `is_new` says that no step has been taken."""
    found: list[Known] = [{} for _ in groups]
    for group, known in zip(groups, found):
        for key in group.keys() - {*NOT_SETTINGS, "initial_lr"}:
            now = _plain(group.get("initial_lr", group[key]) if key == "lr" else group[key])
            is_recorded = key == "lr" and "initial_lr" in group
            # A cyclic scheduler sets the momentum too, and any may change a tensor in place.
            is_cycled = key in ("betas", "momentum") and "max_momentum" in group
            is_driven = is_cycled or (key == "lr" and is_scheduled and not (is_recorded or is_new))
            own = {}
            if key in defaults and not (is_driven and family(type(defaults[key]))):
                own["default"] = _plain(defaults[key])
            # A schedule would have moved every group away from the default.
            is_unmoved = "default" in own and any(
                _equal(_plain(each.get(key)), own["default"]) for each in groups
            )
            if is_recorded or (not is_cycled and (is_new or is_unmoved)):
                own["value"] = now
            elif not is_driven:
                own["last"] = now
            if _values.is_plain(own):
                known[key] = dict(sorted(own.items()))
    return [dict(sorted(known.items())) for known in found]


def built(optimizer: Any, is_new: bool, is_scheduled: bool = False) -> list[Known]:
    """For each group, from the first time that it was seen."""
    optimizer = unwrapped(optimizer)
    known, groups = _built.setdefault(optimizer, []), optimizer.param_groups
    if len(known) != len(groups):
        now = infer(groups, getattr(optimizer, "defaults", {}), is_new, is_scheduled)
        known[:] = [*known, *now[len(known) :]] if len(known) < len(groups) else now
    return known


def _is_default(known: dict[str, Any]) -> bool:
    return "default" in known and _equal(known.get("value", known["default"]), known["default"])


def _has_moved(mine: dict[str, Any], theirs: dict[str, Any]) -> bool:
    """Whether a training loop has changed it, as shows in a group that is built with the
    default."""
    return "last" in theirs and "default" in theirs and _is_default(mine)


def _difference(
    mine: dict[str, Any], theirs: dict[str, Any], has_moved: bool
) -> tuple[Any, Any] | None:
    if "value" in mine and "value" in theirs:
        pair = (theirs["value"], mine["value"])
    elif "default" in theirs and _is_default(mine):
        pair = (theirs["default"], mine["default"])
    elif "value" in mine and "last" in theirs and not has_moved:
        pair = (theirs["last"], mine["value"])
    else:
        return None
    return None if _equal(*pair) else pair


class Choice:
    """Between an optimizer's own settings and the `saved` ones of each of its groups. It is made
    before the saved state is loaded."""

    def __init__(self, optimizer: Any, saved: list[Known], schedulers: list[Any]) -> None:
        self._optimizer, self._saved = optimizer, saved
        self._schedulers = [each for each in schedulers if drives(each, optimizer)]
        self._mine = built(optimizer, True)
        pairs = [
            {key: (mine[key], theirs[key]) for key in mine if key in theirs}
            for mine, theirs in zip(self._mine, saved)
        ]
        moved = {key for group in pairs for key, pair in group.items() if _has_moved(*pair)}
        self._differences = [
            {k: found for k, pair in group.items() if (found := _difference(*pair, k in moved))}
            for group in pairs
        ]
        self._groups = [dict(group) for group in optimizer.param_groups]
        self._peaks = [list(vars(each).get("max_lrs", ())) for each in self._schedulers]

    def refusal(self, where: str) -> str | None:
        several = len(self._differences) > 1
        groups: dict[str, list[str]] = {}
        for index, differences in enumerate(self._differences):
            for key, (theirs, mine) in differences.items():
                groups.setdefault(f"{key}={mine!r} (saved: {theirs!r})", []).append(str(index))
        changes = [
            f"{change} in group {', '.join(places)}"
            if several and len(places) < len(self._differences)
            else change
            for change, places in groups.items()
        ]
        if not changes:
            return None
        return (
            f"{where} was built with other settings than the one that was saved: "
            f'{", ".join(changes)}. Say which count, with settings="mine" or settings="saved"'
        )

    def apply(self, settings: str) -> None:
        """Once the saved state is loaded."""
        if settings == "mine":
            self._keep_mine()
        else:
            for mine, theirs in zip(self._mine, self._saved):
                mine.update(theirs)

    def _keep_mine(self) -> None:
        """What a schedule has reached stays, in proportion."""
        for index, group in enumerate(self._optimizer.param_groups[: len(self._differences)]):
            for key, (theirs, mine) in self._differences[index].items():
                if key == "lr":
                    self._keep_rate(index, group, theirs, mine)
                else:
                    group[key] = _as(self._groups[index][key], mine)
        if any(self._differences):
            for scheduler, peaks in zip(self._schedulers, self._peaks):
                if peaks:
                    scheduler.max_lrs = peaks

    def _keep_rate(self, index: int, group: Any, theirs: float, mine: float) -> None:
        floor = min((getattr(each, "eta_min", 0) for each in self._schedulers), default=0)

        def moved(rate: Any) -> float:
            if not self._schedulers or theirs == floor or _equal(float(rate), theirs):
                return mine
            return float(floor + (float(rate) - floor) / (theirs - floor) * (mine - floor))

        group["lr"] = _as(group["lr"], moved(group["lr"]))
        if "initial_lr" in group:
            group["initial_lr"] = _as(group["initial_lr"], mine)
        for scheduler in self._schedulers:
            for name in vars(scheduler).keys() & {"base_lrs", "_last_lr"}:
                rates = vars(scheduler)[name] = list(vars(scheduler)[name])
                rates[index] = _as(rates[index], moved(rates[index]))


def _as(old: Any, value: Any) -> Any:
    """A plain value in the form of `old`."""
    if isinstance(old, (list, tuple)) and isinstance(value, list):
        return type(old)(map(_as, old, value))
    return old.new_tensor(value) if family(type(old)) == "torch" else value
