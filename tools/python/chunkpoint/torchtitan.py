"""A checkpoint manager for torchtitan that saves to a run. docs/frameworks.md is the manual."""

from __future__ import annotations

import copy
import dataclasses
import os
from collections.abc import Sequence
from typing import Any, TypeVar

import torchtitan
from torchtitan.components import checkpointer

from . import RNG, InvalidError, NotFoundError, PerRank, Run, require
from . import open as open_run

__all__ = ["enable"]

Config = TypeVar("Config")

_LIBRARY = f"torchtitan {getattr(torchtitan, '__version__', '')}"
_HOOKS = (
    "load step",
    "_save curr_step last_step",
    "_should_save curr_step last_step",
    "_save_last_step curr_step",
    "_states_to_load model_only",
    "_is_purge_exempt step",
    "maybe_wait_for_saving",
    "_close",
    "Config",
)
_BY_RANK = ("dataloader", "train_state")

require(checkpointer, _LIBRARY, "CheckpointManager")
_Base: Any = checkpointer.CheckpointManager
require(_Base, _LIBRARY, *_HOOKS)


def enable(
    config: Config,
    store: str | os.PathLike[str] | None = None,
    run: str = "default",
    **options: Any,
) -> Config:
    """Makes the trainer that is built from `config` save to a run of `store`, by default
    `chunkpoint` in its checkpoint folder. `options` are `chunkpoint.open`'s.

    It changes a trainer's config and returns it. For a CheckpointManager's, it returns another."""
    holder: Any = config
    is_own = isinstance(config, _Base.Config)
    given: Any = config if is_own else getattr(config, "checkpointer", False)
    given = _Base.Config() if given is None else given
    if isinstance(given, CheckpointManager.Config):
        raise InvalidError("this config saves through Chunkpoint already")
    if type(given) is not _Base.Config:
        kind = type(config if given is False else given).__qualname__
        raise InvalidError(
            f"enable() takes the config of a trainer or of a CheckpointManager, not a {kind}"
        )
    settings = {each.name: getattr(given, each.name) for each in dataclasses.fields(given)}
    address = None if store is None else os.fspath(store)
    made: Any = CheckpointManager.Config(**settings, store=address, run=run, options=options)
    if not is_own:
        holder.checkpointer = made
    return made if is_own else config


def _merged(states: Sequence[Any], rank: int, world_size: int) -> Any:
    """Each rank finds its own key there, as it does after torchtitan's own save."""
    return copy.deepcopy({key: each for state in states[::-1] for key, each in state.items()})


class CheckpointManager(_Base):  # type: ignore[misc]
    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(_Base.Config):  # type: ignore[misc]
        store: str | None = None
        run: str = "default"
        options: dict[str, Any] = dataclasses.field(default_factory=dict)

    run: Run | None = None

    def __init__(self, config: Any, **parts: Any) -> None:
        # The run does the staging and the purging, so the base class starts nothing for them.
        super().__init__(
            dataclasses.replace(config, async_mode="disabled", keep_latest_k=0), **parts
        )
        options = {"keep_last": config.keep_latest_k or None, **config.options}
        store = config.store or os.path.join(self.folder, "chunkpoint")
        self.run = open_run(store, config.run, **options)

    @property
    def _run(self) -> Run:
        if self.run is None:
            raise InvalidError("the checkpoint manager has been closed")
        return self.run

    def _state(self, states: dict[str, Any]) -> dict[str, Any]:
        """A pipeline's stages have no one module, so their weights are saved as a dict."""
        parts = states["model"].model
        state = {**states, "rng": RNG}
        state["model"] = parts[0] if len(parts) == 1 else dict(states["model"].state_dict())
        for name in states.keys() & _BY_RANK:
            state[name] = PerRank(states[name], reshard=_merged)
        return state

    def _save(self, curr_step: int, last_step: bool = False) -> bool:
        if not self._should_save(curr_step, last_step):
            return False
        if curr_step > 0:  # a seed checkpoint has only weights, and stays a folder
            tags = f"kept-{curr_step}" if self._is_purge_exempt(curr_step) else None
            self._run.save(curr_step, self._state(self.states), tags=tags, blocking=last_step)
        if curr_step == 0 or (last_step and self.last_save_model_only):
            self._save_last_step(curr_step)
        return True

    def load(self, step: int = -1) -> bool:
        states = self._states_to_load(model_only=False)
        state = self._state(states)
        weights = self.states["model"].state_dict().keys()
        try:
            resumed = self._run.resume(
                state,
                "latest" if step == -1 else step,
                optional="rng",
                # In a checkpoint that was imported from torchtitan, the weights have no prefix.
                rename=lambda name: f"model.{name}" if name in weights else name,
            )
        except NotFoundError:
            if step == -1 or not self._storage.isdir(self._create_checkpoint_id(step)):
                raise
            resumed = None
        if resumed is None:  # there may be torchtitan's own folders, or an initial_load_path
            return bool(super().load(step))
        if isinstance(state["model"], dict):
            self.states["model"].load_state_dict(state["model"])
        if "ema" in self.states.keys() - states.keys():
            self.states["ema"].load_state_dict({})  # it starts anew from the loaded weights
        return True

    def maybe_wait_for_saving(self) -> None:
        if self.run is not None:
            self.run.wait()

    def _close(self) -> None:
        run, self.run = self.run, None
        try:
            if run is not None:
                run.close()
        finally:
            super()._close()
