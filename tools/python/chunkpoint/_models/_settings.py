"""The settings that an optimizer was built with, as against those that a schedule has since given
it.

A fork takes its parent's optimizer state, and with it the parent's settings. So a fork that was
built with others must say whose count.

What is known of one setting is a dict. "value" is what it was built with. Where that cannot be told
any more, "last" may have its value at the first save. "default" is the constructor's argument."""

from __future__ import annotations

import math
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from .._engine._tensors import tensor_sort
from .._state import _values
from ._schedules import Schedule, drives, schedulers_in, unwrapped

Known = dict[str, dict[str, Any]]  # of one group, by the setting's name
NOT_SETTINGS = ("params", "param_names")

_built: WeakKeyDictionary[Any, list[Known]] = WeakKeyDictionary()


def _plain(value: Any) -> Any:
    if tensor_sort(type(value)) or hasattr(value, "item"):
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
            if key in defaults and not (is_driven and tensor_sort(type(defaults[key]))):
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


class Preference(NamedTuple):
    settings: str | None = None  # "saved" or "mine", if the caller has chosen
    is_fork: bool = False


class Choice:
    """Between an optimizer's own settings and the `saved` ones of each of its groups. It is made
    before the saved state is loaded."""

    def __init__(
        self, optimizer: Any, saved: list[Known], schedules: list[Schedule], preference: Preference
    ) -> None:
        self._optimizer, self._saved, self._preference = optimizer, saved, preference
        self._schedules = [each for each in schedules if drives(each.scheduler, optimizer)]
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
        self._own = [
            {
                key: value.clone() if tensor_sort(type(value)) == "torch" else value
                for key, value in group.items()
            }
            for group in (optimizer.param_groups if preference.settings == "mine" else ())
        ]
        for each in self._schedules if self._own else ():
            each.remember()
        # A job that is run again with "mine" goes on as it was, unless its settings have changed.
        self._is_mine = preference.settings == "mine" and (
            preference.is_fork or bool(self._changes())
        )

    def _changes(self) -> list[str]:
        groups: dict[str, list[str]] = {}
        for index, differences in enumerate(self._differences):
            for key, (theirs, mine) in differences.items():
                groups.setdefault(f"{key}={mine!r} (saved: {theirs!r})", []).append(str(index))
        changes = [
            change + (f" in group {', '.join(places)}" * (len(places) < len(self._differences)))
            for change, places in groups.items()
        ]
        return changes + [change for each in self._schedules for change in each.differences()]

    def refusal(self, where: str) -> str | None:
        settings, is_fork = self._preference
        if settings == "saved" and is_fork and any(each.is_another for each in self._schedules):
            return f'{where} has another class of scheduler, which takes settings="mine"'
        if settings is not None or not is_fork or not (changes := self._changes()):
            return None
        return (
            f"{where} was built with other settings than the one that was saved: "
            f'{", ".join(changes)}. Say which count, with settings="mine" or settings="saved"'
        )

    def apply(self) -> None:
        """Once the saved state is loaded."""
        if not self._is_mine:
            for mine, theirs in zip(self._mine, self._saved):
                mine.update(theirs)
            return
        restored = [each for each in self._schedules if each.is_restored]
        can_replay = all(each.can_replay() for each in restored)
        for index, group in enumerate(self._optimizer.param_groups[: len(self._differences)]):
            own, differences = self._own[index], self._differences[index]
            rate = group.get("lr")
            for key in own.keys() & {*differences, *(_scheduled(own, group) if can_replay else ())}:
                group[key] = own[key]
            if can_replay and "initial_lr" not in own:
                group.pop("initial_lr", None)
            if not can_replay and "lr" in differences:
                self._scale_rate(index, rate, *differences["lr"])
        for each in restored:
            (each.replay if can_replay else each.keep_settings)()

    def _scale_rate(self, index: int, rate: Any, theirs: float, mine: float) -> None:
        """A schedule that follows a metric keeps what it has reached, in proportion."""
        group, scale = self._optimizer.param_groups[index], mine / theirs if theirs else 0
        group["lr"] = _as(rate, float(rate) * scale if theirs else mine)
        if "initial_lr" in group:
            group["initial_lr"] = _as(group["initial_lr"], mine)
        for each in (inner for top in self._schedules for inner in schedulers_in(top.scheduler)):
            for name in vars(each).keys() & {"base_lrs", "_last_lr"}:
                rates = vars(each)[name] = list(vars(each)[name])
                rates[index] = _as(rates[index], mine if name == "base_lrs" else float(group["lr"]))


def _scheduled(*groups: Any) -> set[str]:
    """The keys that a scheduler sets."""
    is_cyclic = any("max_momentum" in group for group in groups)
    return {"lr", "initial_lr", "max_lr", "min_lr", "swa_lr"} | (
        {"betas", "momentum", "max_momentum", "base_momentum"} if is_cyclic else set()
    )


def _as(old: Any, value: Any) -> Any:
    """A number in the form of `old`."""
    return old.new_tensor(value) if tensor_sort(type(old)) == "torch" else value
