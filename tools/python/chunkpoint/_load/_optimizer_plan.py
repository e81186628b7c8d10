"""Restoring an optimizer.

State is allocated from what the checkpoint lists, so restoring takes no step of the optimizer."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .._engine import _library as c
from .._engine._tensors import tensor_sort, torch, torch_dtype
from .._errors import label
from .._models import _meta, _settings
from .._models._modules import Span
from .._models._optimizers import UNNAMED, Named, given_names, kinds, name_groups
from .._models._schedules import drives
from .._state import _values
from .._state._composites import is_composite, is_lazy
from .._state._tree import TENSORS, Node, join
from . import _tensor_plan

if TYPE_CHECKING:
    from ._restore import Restore


def _dense_like(parameter: Any) -> Any:
    if tensor_sort(type(parameter)) != "dtensor":
        shape = () if is_lazy(parameter) else parameter.shape
        return torch().empty(shape, device=parameter.device)
    layout = {"device_mesh": parameter.device_mesh, "placements": parameter.placements}
    return torch().distributed.tensor.empty(parameter.shape, **layout)


def _allocate(parameter: Any, shape: tuple[int, ...], dtype: Any, key: str) -> Any:
    if key == "step":
        return torch().empty(shape, dtype=dtype, device="cpu")
    if is_composite(parameter):  # its state is dense
        parameter = _dense_like(parameter)
    if shape == tuple(parameter.shape):
        return torch().empty_like(parameter.detach(), dtype=dtype)
    factored = len(shape) == parameter.ndim and all(
        size in (1, full) for size, full in zip(shape, parameter.shape)
    )
    if tensor_sort(type(parameter)) != "dtensor" or not factored:
        return torch().empty(shape, dtype=dtype, device=parameter.device)
    # Statistics of rows or columns are sharded like their parameter where they are as long.
    dtensor = torch().distributed.tensor
    placements = [
        dtensor.Replicate() if hasattr(each, "dim") and shape[each.dim] == 1 else each
        for each in parameter.placements
    ]
    mesh = parameter.device_mesh
    return dtensor.empty(shape, dtype=dtype, device_mesh=mesh, placements=placements)


class OptimizerPlan:
    """Restores one optimizer from an "optimizer" node."""

    def __init__(self, restore: Restore, path: str, optimizer: Any, node: Node) -> None:
        self._restore, self._path, self._optimizer, self._node = restore, path, optimizer, node
        parts = node.children()
        self._saved_states = parts["state"].children()
        self._saved_settings = parts["param_groups"].children()
        self._states: dict[int, dict[str, Callable[[], Any]]] = {}
        self._settings: list[dict[str, Callable[[], Any]]] = []
        self._extra: Callable[[], Any] = dict
        if "extra" in parts:
            self._extra = restore.build(join(path, "extra"), parts["extra"])
        # By the name in this state: the stored name, and the title of its group.
        listed = [(name, title) for title, names in node.json["groups"].items() for name in names]
        self._saved: dict[str | None, tuple[str, str]] = {}
        # A name says nothing if the parameter had none, or if hooks have since given it another.
        self._by_position: dict[int, tuple[str, str]] = {}
        for position, (name, title) in enumerate(listed):
            if name.startswith(UNNAMED):
                self._by_position[int(name[1:])] = (name, title)
                continue
            own = restore.selection.renamed(name)
            self._saved[own] = (name, title)
            if own in restore.migrated and not node.get("uneven"):
                self._by_position[position] = (name, title)
        self._stored_names: list[str] = []  # of its parameters, in their order
        position = 0
        for index, members in enumerate(name_groups(optimizer, restore.names)):
            titles = set()
            for parameter, named in members:
                titles |= self._plan_parameter(position, parameter, named)
                position += 1
            if not members:
                titles = {f"empty{index}"} & self._saved_settings.keys()
            group = optimizer.param_groups[index]
            self._settings.append({t: self._plan_settings(t, group) for t in sorted(titles)})
        self._schedulers = [
            p for p, each in restore.schedules.items() if drives(each.scheduler, optimizer)
        ]
        if len(node.json["groups"]) > len(optimizer.param_groups) and not node.get("uneven"):
            restore.hints.add(
                f"{label(path)} was saved with {len(node.json['groups'])} groups: add the others "
                "before you resume"
            )
        restore.checks += [self._check_groups, self._choose_settings]
        self._check_order()
        self._check_kind()

    def _choose_settings(self) -> None:
        restore, schedules = (
            self._restore,
            [self._restore.schedules[path] for path in self._schedulers],
        )
        titles = [next(iter(sources), "") for sources in self._settings]
        if "built" in self._node.json:
            saved = [_values.decode(self._node.json["built"].get(t, [])) or {} for t in titles]
        else:
            groups: list[Any] = [
                sources[t]() if t else {} for sources, t in zip(self._settings, titles)
            ]
            saved = _settings.infer(groups, {}, False, bool(schedules))
        choice = _settings.Choice(self._optimizer, saved, schedules, restore.options.preference)
        if refusal := choice.refusal(label(self._path)):
            restore.problems.append(refusal)
        restore.finishing.append(choice.apply)

    def _check_kind(self) -> None:
        """Another kind would take the state, and fail on it only once the weights have changed."""
        saved, own = self._node.get("kinds"), kinds(self._optimizer)
        differs = saved and own and saved[0] not in own and own[0] not in saved
        if differs and not self._restore.options.any_optimizer:
            self._restore.problems.append(
                f"{label(self._path)} was saved from {saved[0]}, and is {own[0]}: leave it out of "
                'the state, or if the two keep the same state, pass allow="optimizer"'
            )

    def _check_order(self) -> None:
        """A scheduler lists its rates by the groups' positions, and would swap them."""
        if not self._schedulers or self._node.get("uneven"):  # the ranks' groups have no one order
            return
        saved = [[title] for title in self._node.json["groups"]]
        own = [list(sources) for sources in self._settings]
        if own != saved and sorted(own) == sorted(saved):
            self._restore.problems.append(
                f"the groups of {label(self._path)} are in another order than when saved, "
                f"and the scheduler {label(self._schedulers[0])} goes by their order"
            )

    def _plan_settings(self, title: str, group: Any) -> Callable[[], Any]:
        path = join(self._path, f"param_groups.{title}")
        return self._restore.build(path, self._saved_settings[title], group)

    def _plan_parameter(self, position: int, parameter: Any, named: Named) -> set[str]:
        """Returns the titles of the groups that it was in."""
        titles = set()
        state = self._states[position] = {}
        for own_name, span in named:
            found = self._saved.get(own_name) or self._by_position.get(position)
            if found is None:
                self._lacks(own_name)
                continue
            name, title = found
            titles.add(title)
            self._stored_names.append(name)
            shape = self._node.json["shapes"].get(name)
            if shape is not None and not is_lazy(parameter) and shape != list(parameter.shape):
                self._restore.problems.append(
                    f"parameter {name} of {label(self._path)} was saved with the shape {shape}, "
                    f"not {list(parameter.shape)}"
                )
            elif name in self._saved_states:
                for key, node in self._saved_states[name].children().items():
                    self._plan_entry(state, key, node, parameter, span)
        return titles

    def _lacks(self, name: str) -> None:
        if name.startswith(UNNAMED) and not self._node.json["shapes"]:
            self._restore.hints.add(
                f"{label(self._path)} is keyed by parameter name, so its model must be in the state"
            )
        self._restore.missing.append(join(self._path, f"state.{name}"))

    def _plan_entry(
        self, state: dict[str, Any], key: str, node: Node, parameter: Any, span: Span | None
    ) -> None:
        restore = self._restore
        if node.type == "composite":
            state[key] = _tensor_plan.like(restore, node.name, node, parameter, parameter.device)
            return
        if node.type not in TENSORS or node.type == "array":
            state[key] = restore.build(node.name, node, device=parameter.device)
            return
        entry = node.stored.entry(c.TENSOR, node.name, node.rank)
        dtype = torch_dtype(entry.dtype)
        if span and key != "step" and entry.shape == span.shape:
            if key not in state:
                like = parameter.shape if parameter.numel() == span.length else (span.length,)
                flat = torch().zeros(like, dtype=dtype, device=parameter.device)
                state[key] = lambda: flat
            restore.load_into(node.name, span.of(state[key]()), node)
            return
        if key in state:  # every parameter in a flat one has the same step
            restore.mark_used(node)
            return
        tensor = self._optimizer.state.get(parameter, {}).get(key)
        is_dense = (
            tensor_sort(type(tensor)) and not is_composite(tensor) and not _meta.is_meta(tensor)
        )
        if not is_dense or (tensor.dtype, tuple(tensor.shape)) != (dtype, entry.shape):
            tensor = _allocate(parameter, entry.shape, dtype, key)
        restore.load_into(node.name, tensor, node)
        state[key] = lambda: tensor

    def _check_groups(self) -> None:
        for index, sources in enumerate(self._settings):
            if len(sources) > 1 and len({repr(settings()) for settings in sources.values()}) > 1:
                self._restore.problems.append(
                    f"group {index} of {label(self._path)} joins parameters that were saved "
                    "in groups with different settings"
                )

    def apply(self) -> None:
        optimizer = self._optimizer
        states = {
            position: {key: value() for key, value in state.items()}
            for position, state in self._states.items()
            if state
        }
        groups = []
        parameters: list[Any] = []
        for group, sources in zip(optimizer.param_groups, self._settings):
            positions = list(range(len(parameters), len(parameters) + len(group["params"])))
            saved: dict[str, Any] = next((settings() for settings in sources.values()), {})
            stored = self._stored_names[len(parameters) : len(parameters) + len(positions)]
            given = given_names(self._node, stored) if len(stored) == len(positions) else {}
            groups.append({**group, **given, **saved, "params": positions})
            parameters += group["params"]
        extra = self._extra()
        packed = {**extra, "state": {**extra.get("state", {}), **states}, "param_groups": groups}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Optimizer.load_state_dict currently casts")
            optimizer.load_state_dict(packed)
        # That cast fp32 masters and moments to their parameters' dtype, so put them back.
        for position, state in states.items():
            held = optimizer.state.get(parameters[position], {})
            for key in (state.keys() & held.keys()) - {"step"}:
                is_dense = tensor_sort(type(held[key])) and not is_composite(held[key])
                if not is_dense or held[key].dtype != state[key].dtype:
                    held[key] = state[key]
