"""Saving an optimizer, with its state under the names of its parameters."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .._engine._tensors import tensor_sort
from .._models import _schedules, _settings
from .._models._modules import Span
from .._models._optimizers import UNNAMED, kinds, name_groups
from .._state import _values
from .._state._composites import is_lazy
from .._state._tree import join

if TYPE_CHECKING:
    from ._capture import Capture


def _follows(key: str, value: Any, span: Span) -> bool:
    """Whether a state tensor is laid out like its flat parameter, as a moment is and a step not."""
    if key == "step" or tensor_sort(type(value)) != "torch":
        return False
    return bool(value.numel() == span.length and (value.ndim > 0 or span.shape == ()))


def node_of(capture: Capture, path: str, optimizer: Any, rank: int) -> Any:
    packed = optimizer.state_dict()
    if not {"state", "param_groups"} <= packed.keys():
        return {"type": "object", "state": capture.node(path, packed, rank)}
    states: dict[str, Any] = {}
    settings: dict[str, Any] = {}
    node: dict[str, Any] = {"type": "optimizer", "groups": {}, "shapes": {}, "built": {}}
    node["kinds"] = kinds(optimizer)
    is_scheduled = any(_schedules.drives(each, optimizer) for each in capture.schedulers)
    built = _settings.built(optimizer, False, is_scheduled)
    rest = dict(packed["state"])
    prefix = join(path, "state.")
    for index, members in enumerate(name_groups(optimizer, capture.names)):
        group = packed["param_groups"][index]
        for position, (parameter, named) in zip(group["params"], members):
            state = rest.pop(position, None)
            for name, span in named:
                if name.startswith(UNNAMED) and not is_lazy(parameter):
                    node["shapes"][name] = list(parameter.shape)
                # FSDP1 does not step a parameter on the ranks that hold none of it.
                if state and (span is None or span.length > 0):
                    states[name] = _capture_state(capture, f"{prefix}{name}.", state, span, rank)
        # Pipeline stages number their groups alike, so a group goes by its least parameter.
        names = [name for _, named in members for name, _ in named]
        title = min(names, default=f"empty{index}")
        node["groups"][title] = names
        node["built"][title] = _values.encode(built[index])
        if given := group.get("param_names"):
            pairs = ((name, own) for (_, named), own in zip(members, given) for name, _ in named)
            node.setdefault("param_names", {}).update(pairs)
        own = {key: value for key, value in group.items() if key not in _settings.NOT_SETTINGS}
        settings[title] = capture.node(join(path, f"param_groups.{title}"), own, rank)
    node["items"] = {
        "state": {"type": "dict", "items": states},
        "param_groups": {"type": "dict", "items": settings},
    }
    extra = {key: value for key, value in packed.items() if key not in node["items"]}
    if extra or rest:
        node["items"]["extra"] = capture.node(join(path, "extra"), {**extra, "state": rest}, rank)
    return node


def _capture_state(capture: Capture, prefix: str, state: Any, span: Span | None, rank: int) -> Any:
    items = {}
    for key, value in state.items():
        own = span.of(value) if span and _follows(key, value, span) else value
        items[key] = capture.node(prefix + key, own, rank)
    return {"type": "dict", "items": items}
