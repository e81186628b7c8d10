"""Whose optimizer settings count when Lightning, and not a resume, loads the optimizers' state."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .._errors import MismatchError
from .._models import _settings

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


@contextmanager
def choosing(trainer: Any, saved: Built, settings: str) -> Iterator[None]:
    """Around Lightning's loading of optimizers and schedulers. "same" refuses a difference."""
    configs = trainer.lr_scheduler_configs
    schedulers = [each for config in configs for each in _settings.schedulers_in(config.scheduler)]
    choices = [_settings.Choice(*pair, schedulers) for pair in zip(trainer.optimizers, saved)]
    for index, choice in enumerate(choices):
        if settings == "same" and (refusal := choice.refusal(f"optimizer {index}")):
            raise MismatchError(refusal)
    yield
    for choice in choices:
        choice.apply(settings)
