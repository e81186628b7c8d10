"""Whose optimizer settings count when Lightning, and not a resume, loads the optimizers' state."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from .._errors import MismatchError
from .._models import _schedules, _settings

Built = list[list[_settings.Known]]  # by optimizer, then by group


def built(trainer: Any) -> Built:
    """Call it first before the optimizers have taken a step."""
    return [list(map(dict, _settings.built(each, is_new=True))) for each in trainer.optimizers]


@contextmanager
def unchanged(trainer: Any) -> Iterator[None]:
    """Around a resume that fills the optimizers, so that the choice is still to be made."""
    own = built(trainer)
    yield
    for optimizer, known in zip(trainer.optimizers, own):
        _settings.built(optimizer, is_new=True)[:] = known


def record(trainer: Any) -> dict[str, Any]:
    """What a fork needs to know of a checkpoint's optimizers and schedulers."""
    kinds = [_schedules.kinds(config.scheduler) for config in trainer.lr_scheduler_configs]
    return {"optimizers": built(trainer), "schedulers": kinds}


@contextmanager
def choosing(
    trainer: Any, saved: dict[str, Any], preference: _settings.Preference
) -> Iterator[None]:
    """Around Lightning's loading of optimizers and schedulers. `saved` is a `record`."""
    states = trainer._checkpoint_connector._loaded_checkpoint.get("lr_schedulers", [])
    schedules = []
    for index, config in enumerate(trainer.lr_scheduler_configs):
        if _schedules.kinds(config.scheduler):
            kinds = saved["schedulers"][index] if index < len(saved.get("schedulers", ())) else None
            state = partial(states.__getitem__, index) if index < len(states) else None
            schedules.append(_schedules.Schedule(config.scheduler, kinds, state))
            if schedules[-1].is_another and preference.settings == "mine":
                states[index] = config.scheduler.state_dict()
    pairs = zip(trainer.optimizers, saved.get("optimizers", ()))
    choices = [_settings.Choice(*pair, schedules, preference) for pair in pairs]
    for index, choice in enumerate(choices):
        if refusal := choice.refusal(f"optimizer {index}"):
            raise MismatchError(refusal)
    yield
    for choice in choices:
        choice.apply()
