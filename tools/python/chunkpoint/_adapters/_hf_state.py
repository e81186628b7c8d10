"""Hugging Face Trainer's record of its training: its TrainerState, and its callbacks' states."""

from __future__ import annotations

from typing import Any

from transformers import EarlyStoppingCallback, Trainer
from transformers.trainer_callback import ExportableState

# What a resumed TrainerState takes from the checkpoint. The rest follows from the arguments.
_HISTORY = (
    "epoch",
    "global_step",
    "num_input_tokens_seen",
    "total_flos",
    "log_history",
    "best_metric",
    "best_global_step",
    "best_model_checkpoint",
)


def _stateful_callbacks(trainer: Trainer) -> dict[str, list[Any]]:
    by_class: dict[str, list[Any]] = {}
    for each in trainer.callback_handler.callbacks:
        if isinstance(each, ExportableState):
            by_class.setdefault(type(each).__name__, []).append(each)
    return by_class


def capture(trainer: Trainer) -> dict[str, Any]:
    stateful = _stateful_callbacks(trainer).items()
    callbacks = {name: [each.state() for each in same] for name, same in stateful}
    return {**vars(trainer.state), "stateful_callbacks": callbacks}


def restore(trainer: Trainer, saved: dict[str, Any]) -> None:
    for name in _HISTORY:
        setattr(trainer.state, name, saved[name])
    states = saved["stateful_callbacks"]
    if trainer.args.restore_callback_states_from_checkpoint:  # with their saved arguments
        own, trainer.state.stateful_callbacks = trainer.state.stateful_callbacks, states
        trainer._load_callback_state()
        trainer.state.stateful_callbacks = own
        return
    for name, callbacks in _stateful_callbacks(trainer).items():
        for callback, state in zip(callbacks, states.get(name, ())):
            for attribute, value in state.get("attributes", {}).items():
                setattr(callback, attribute, value)


def stopped_early(trainer: Trainer) -> bool:
    return any(
        each.early_stopping_patience_counter >= max(each.early_stopping_patience, 1)
        for each in trainer.callback_handler.callbacks
        if isinstance(each, EarlyStoppingCallback)
    )
