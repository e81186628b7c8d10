"""Lightning's checkpoint dict as a state to save, without gathering or pickling anything."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from .._engine._tensors import tensor_sort
from .._errors import CheckpointWarning, InvalidError, some
from .._models._modules import Contents
from .._state import _containers, _values
from .._state._composites import is_composite
from .._state._markers import role
from ._lightning_callbacks import is_a, model_checkpoints

_HYPERPARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")


def _storable(value: Any) -> Any:
    """A hyper-parameter as it is, if that takes no pickle, or else in plain containers."""
    if tensor_sort(type(value)) or _values.is_plain(value):
        return value
    if role(type(value)) == "container":
        _values.container_type(value)
        members = _containers.members(value)
        items = {_storable(key): _storable(item) for key, item in members.items()}
        if all(items.get(key) is item for key, item in members.items()):
            return value
    if isinstance(value, Mapping):
        return {key: _storable(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, (str, bytes)):
        return [_storable(item) for item in value]
    raise _values.NotPlain


def _is_dense(value: Any) -> bool:
    return tensor_sort(type(value)) == "torch" and not is_composite(value)


def _holds_just(module: Any, weights: Mapping[str, Any]) -> bool:
    """Whether Lightning's hooks have left the state dict as it was, and saving `module` would give
    the same names."""
    own = {member[0]: member[2] for member in Contents(module).members}
    return own.keys() == weights.keys() and all(
        _is_dense(value) and _is_dense(own[name]) and value.is_set_to(own[name])
        for name, value in weights.items()
    )


@contextmanager
def _without_gathering(strategy: Any) -> Iterator[None]:
    strategy.lightning_module_state_dict = dict
    strategy.optimizer_state = lambda optimizer: {}
    try:
        yield
    finally:
        del strategy.lightning_module_state_dict, strategy.optimizer_state


def sharded_optimizers(trainer: Any) -> list[Any]:
    """Those that are saved beside a sharded strategy's model. A DeepSpeed engine holds its own."""
    return [] if is_a(trainer.strategy, "DeepSpeedStrategy") else list(trainer.optimizers)


class Dumps:
    def __init__(self, trainer: Any, sharded: bool, allow_pickle: bool) -> None:
        self._trainer, self._sharded, self._allow_pickle = trainer, sharded, allow_pickle
        self._omitted: set[str] = set()  # the hyper-parameters that have been warned of

    def take(self, weights_only: bool) -> tuple[dict[str, Any], dict[str, Any]]:
        """The weights and optimizers, which all ranks write, and the rest of Lightning's dict."""
        trainer, strategy = self._trainer, self._trainer.strategy
        with _without_gathering(strategy) if self._sharded else ExitStack():
            checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only)
        weights, optimizers = checkpoint.pop("state_dict"), checkpoint.pop("optimizer_states", [])
        if self._sharded:
            if weights:
                raise InvalidError(
                    f"a hook that sets the checkpoint's state_dict is not covered "
                    f"with {type(strategy).__name__}"
                )
            weights, optimizers = strategy.model, sharded_optimizers(trainer)
        elif strategy.reduce_boolean_decision(_holds_just(trainer.lightning_module, weights)):
            # The ranks share a module's writing, and it can be exported.
            weights = trainer.lightning_module
        elif trainer.global_rank != 0:
            weights = {}
        for each in model_checkpoints(trainer):  # the catalog knows this better
            checkpoint.get("callbacks", {}).pop(each.state_key, None)
        checkpoint["loops"]["fit_loop"]["state_dict"].pop("combined_loader", None)  # rank 0's
        if not self._allow_pickle:
            self._make_plain(checkpoint)
        return {"model": weights, **({} if weights_only else {"optim": optimizers})}, checkpoint

    def _make_plain(self, checkpoint: dict[str, Any]) -> None:
        omitted = []
        for key in _HYPERPARAMETERS:
            checkpoint.pop(key.replace("hyper_parameters", "hparams_type"), None)
            if key in checkpoint and not _values.is_plain(checkpoint[key]):
                given, checkpoint[key] = checkpoint[key], {}
                for name, value in given.items():
                    try:
                        checkpoint[key][name] = _storable(value)
                    except _values.NotPlain:
                        omitted.append(str(name))
        if not self._omitted.issuperset(omitted):
            self._omitted.update(omitted)
            warnings.warn(
                f"these hyper-parameters are not saved, since only pickle can hold them: "
                f"{some(omitted)}. Pass them to load_from_checkpoint(), or use allow_pickle=True",
                CheckpointWarning,
                stacklevel=2,
            )
