"""Learning-rate schedulers, as far as a fork has to choose between its own and its parent's."""

from __future__ import annotations

import copy
import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from .._engine._tensors import derives, torch
from .._state import _values

# What PyTorch's own schedulers keep of their arguments under other names.
_RENAMED = ("min_lrs", "max_lrs", "_milestones", "total_size", "step_ratio", "_schedule_phases")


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


def kinds(stateful: Any) -> list[str]:
    return [type(each).__name__ for each in schedulers_in(stateful)]


def _setting_names(scheduler: Any) -> list[str]:
    """Only PyTorch's own classes are known not to change these as they step."""
    home = next(each for each in type(scheduler).__mro__ if "__init__" in vars(each))
    if home.__module__ != "torch.optim.lr_scheduler":
        return []
    names = {*inspect.signature(home).parameters, *_RENAMED} - {"optimizer", "last_epoch"}
    return sorted(names & vars(scheduler).keys())


def _differences(scheduler: Any, saved: Any) -> Iterator[str]:
    for name in _setting_names(scheduler):
        mine = vars(scheduler)[name]
        if name in saved and _values.is_plain([mine, saved[name]]) and mine != saved[name]:
            yield f"{name.lstrip('_')}={mine!r} (saved: {saved[name]!r})"
    for pair in zip(vars(scheduler).get("_schedulers", ()), saved.get("_schedulers", ())):
        yield from _differences(*pair)


def _position(scheduler: Any) -> int:
    epochs = (vars(each).get("last_epoch") for each in schedulers_in(scheduler))
    return next((epoch for epoch in epochs if isinstance(epoch, int)), 0)


class Schedule:
    """One of the job's schedulers, before the checkpoint's state is loaded into it. `saved` gives
    that state, or is None if there is none. `saved_kinds` is None in a checkpoint of format 1."""

    def __init__(
        self, stateful: Any, saved_kinds: list[str] | None, saved: Callable[[], Any] | None
    ) -> None:
        self.scheduler = next(schedulers_in(stateful))
        self._kinds, self._saved_kinds, self._saved = kinds(stateful), saved_kinds, saved
        self.is_another = saved_kinds not in (None, self._kinds)
        self._start = _position(self.scheduler)
        self._own: list[tuple[Any, dict[str, Any]]] = []

    @property
    def is_restored(self) -> bool:
        return self._saved is not None and not self.is_another

    def differences(self) -> list[str]:
        if self._saved is None or self.is_another:
            saved = "+".join(self._saved_kinds or ["none"])
            return [f"the scheduler {'+'.join(self._kinds)} (saved: {saved})"]
        state = self._saved()
        found = _differences(self.scheduler, state) if isinstance(state, dict) else ()
        return [f"the scheduler's {each}" for each in found]

    def remember(self) -> None:
        """Before the load, for `replay` and `keep_settings` after it."""
        self._own = [
            (each, {name: _copied(value) for name, value in vars(each).items()})
            for each in schedulers_in(self.scheduler)
        ]

    def can_replay(self) -> bool:
        """Not if its steps follow a metric, or if the job's own is past the checkpoint's."""
        parameters = inspect.signature(self.scheduler.step).parameters.values()
        takes_metric = any(
            p.default is p.empty and p.kind == p.POSITIONAL_OR_KEYWORD for p in parameters
        )
        is_plateau = derives(type(self.scheduler), "torch.optim.lr_scheduler", "ReduceLROnPlateau")
        return not takes_metric and not is_plateau and _position(self.scheduler) >= self._start

    def replay(self) -> None:
        """Steps the job's own schedule to where the saved one is, as an unbroken run would have."""
        steps = _position(self.scheduler) - self._start
        for each, own in self._own:
            vars(each).clear()
            vars(each).update(own)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that the optimizer has not stepped
            for _ in range(steps):
                self.scheduler.step()

    def keep_settings(self) -> None:
        for each, own in self._own:
            vars(each).update({name: own[name] for name in _setting_names(each) if name in own})


def _copied(value: Any) -> Any:
    return copy.copy(value) if isinstance(value, (list, dict)) else value
