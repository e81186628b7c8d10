"""A Lightning trainer's ModelCheckpoint callbacks, which say when to save and what to keep, and are
told what was saved."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from typing import Any

from .._engine._tensors import torch
from .._errors import InvalidError, NotFoundError, some
from .._run._run import Run
from ._common import Rule, address, address_of, best_ref, look_up, require, with_policy, wrap

_TRIGGERS = ("_save_topk_checkpoint", "_save_last_checkpoint")


def is_a(value: Any, *names: str) -> bool:
    """By name, since Lightning comes as two packages whose classes are unrelated."""
    return any(each.__name__ in names for each in type(value).__mro__)


def model_checkpoints(trainer: Any) -> list[Any]:
    return [each for each in trainer.callbacks if is_a(each, "ModelCheckpoint")]


class Callbacks:
    """Those that the trainer has at the moment. `name` is the run's."""

    def __init__(self, trainer: Any, name: str) -> None:
        self._trainer, self._name = trainer, name
        self.asked = False  # for a save, whatever the metrics are
        self.candidates: list[Any] = []  # those that ask for one if their metric is good

    def __iter__(self) -> Iterator[Any]:
        return iter(model_checkpoints(self._trainer))

    def __bool__(self) -> bool:
        return bool(model_checkpoints(self._trainer))

    def require(self, library: str) -> None:
        for each in self:
            require(each, library, *_TRIGGERS, "_last_global_step_saved")

    def policy(self, options: Mapping[str, Any]) -> Any:
        last: int | None = None
        best: dict[str, Rule] = {}
        for each in self:
            if each.monitor is not None and each.save_top_k:
                count = max(each.save_top_k, best.get(each.monitor, ("", "", 1))[2])
                best[each.monitor] = (each.monitor, each.mode, count)
            if each.save_top_k == -1:
                last = 0
            elif last is None and (each.save_last or each.monitor is None):
                last = 1
        return with_policy(options, last, list(best.values()))

    def listen(self, cleanup: ExitStack) -> None:
        """Until `cleanup` ends, they ask for saves and make none."""
        for each in self:
            for name, ask in zip(_TRIGGERS, (self._ask_top_k, self._ask_last)):
                wrap(each, name, ask)
                cleanup.callback(vars(each).pop, name, None)  # for its next trainer

    def _ask_top_k(self, method: Any, trainer: Any, candidates: Any) -> None:
        (callback,) = method.args
        callback._last_global_step_saved = trainer.global_step
        if callback.save_top_k == 0:
            return
        if callback.monitor is None:
            self.asked = True
        elif callback.monitor not in candidates and trainer.fit_loop.epoch_loop.val_loop._has_run:
            raise InvalidError(
                f'ModelCheckpoint monitors "{callback.monitor}", '
                f"which is not among the logged metrics: {some(list(candidates))}"
            )
        elif callback not in self.candidates:
            self.candidates.append(callback)

    def _ask_last(self, method: Any, trainer: Any, candidates: Any) -> None:
        self.asked |= bool(method.args[0].save_last)

    def describe(self, run: Run) -> None:
        """Gives each ModelCheckpoint addresses in place of its paths."""
        live = [each for each in look_up(run, run.checkpoints) if each.state == "live"]
        for callback in self if live else ():
            callback.last_model_path = address(self._name, live[-1].step)
            if callback.monitor is None:
                callback.best_model_path = callback.last_model_path
                continue
            with suppress(NotFoundError):
                best = look_up(run, run.checkpoint, best_ref(callback.monitor, callback.mode))
                callback.best_model_path = address_of(run, best)
                callback.best_model_score = torch().tensor(best.metrics[callback.monitor])

    def note_saved(self, metrics: dict[str, float]) -> None:
        """Without the catalog, since asking it would wait for the save."""
        saved = address(self._name, self._trainer.global_step)
        for each in self:
            each.last_model_path = each._last_checkpoint_saved = saved
            value = metrics.get(each.monitor, math.nan)
            sign = 1 if each.mode == "min" else -1
            best = math.inf if each.best_model_score is None else sign * each.best_model_score
            if each.monitor is None:
                each.best_model_path = saved
            elif sign * value < best:
                each.best_model_path, each.best_model_score = saved, torch().tensor(value)
