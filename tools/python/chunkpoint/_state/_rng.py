"""Random number generators: the process's own, and generator objects."""

from __future__ import annotations

import hashlib
import random
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from .._engine._tensors import derives, has_torch, torch
from .._errors import MismatchError

_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


def sort_of(kind: type) -> str | None:
    """Which sort of generator a class is, if any."""
    if kind is random.Random:
        return "python"
    if kind is np.random.Generator:
        return "numpy"
    if kind is np.random.RandomState:
        return "numpy.legacy"
    return "torch" if derives(kind, "torch", "Generator") else None


def _listed(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _listed(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def _tensor_bytes(tensor: Any) -> bytes:
    return bytes(tensor.numpy())


def _byte_tensor(data: bytes) -> Any:
    return torch().frombuffer(bytearray(data), dtype=torch().uint8)


def get_state(generator: Any) -> dict[str, Any]:
    """As a plain value."""
    sort = sort_of(type(generator))
    if sort == "python":
        return {"sort": sort, "state": generator.getstate()}
    if sort == "torch":
        state = _tensor_bytes(generator.get_state())
        return {"sort": sort, "state": state, "device": generator.device.type}
    state = generator.bit_generator.state if sort == "numpy" else generator.get_state(legacy=False)
    return {"sort": sort, "state": _listed(state)}


def check_fits(generator: Any, saved: dict[str, Any], where: str) -> None:
    def summary(state: dict[str, Any]) -> str:
        numpy = state["sort"].startswith("numpy")
        detail = state["state"]["bit_generator"] if numpy else state.get("device", "")
        return f"{state['sort']} {detail}".strip()

    own = summary(get_state(generator))
    if own != summary(saved):
        raise MismatchError(f"{where} was saved from a {summary(saved)} generator, not a {own} one")


def set_state(generator: Any, saved: dict[str, Any]) -> Any:
    sort, state = saved["sort"], saved["state"]
    if sort == "python":
        generator.setstate(state)
    elif sort == "torch":
        generator.set_state(_byte_tensor(state))
    elif sort == "numpy":
        generator.bit_generator.state = state
    else:
        generator.set_state(state)
    return generator


def _seeded(saved: dict[str, Any], seed: int) -> Any:
    """A new generator of the sort that `saved` came from."""
    if saved["sort"] == "python":
        return random.Random(seed)
    if saved["sort"] == "torch":
        return torch().Generator(saved["device"]).manual_seed(seed)
    name = _BIT_GENERATORS[_BIT_GENERATORS.index(saved["state"]["bit_generator"])]
    bits = getattr(np.random, name)(seed)
    return np.random.Generator(bits) if saved["sort"] == "numpy" else np.random.RandomState(bits)


def make(saved: dict[str, Any]) -> Any:
    return set_state(_seeded(saved, 0), saved)


def derive(saved: dict[str, Any], rank: int) -> dict[str, Any]:
    """A stream for a rank that the saving job lacked: repeatable, and unlike any other rank's."""
    digest = hashlib.sha256(repr((saved, rank)).encode()).digest()
    return get_state(_seeded(saved, int.from_bytes(digest[:8], "little") >> 1))


def _library(kind: str) -> Any:
    """The module for a type of device, if this process has such devices and they have
    generators."""
    module: Any = getattr(torch(), kind, None)
    return module if hasattr(module, "get_rng_state") and module.is_available() else None


def _device_state(kind: str, *index: Any) -> dict[str, Any]:
    state = _tensor_bytes(getattr(torch(), kind).get_rng_state(*index))
    return {"sort": "torch", "state": state, "device": kind}


def get_process_state(devices: Iterable[Any] = ()) -> dict[str, dict[str, Any]]:
    """With the generators of `devices`, by their names, and that of the current CUDA device."""
    states: dict[str, dict[str, Any]] = {
        "python": {"sort": "python", "state": random.getstate()},
        "numpy": {"sort": "numpy.legacy", "state": _listed(np.random.get_state(legacy=False))},
    }
    if sys.modules.get("torch"):
        states["torch"] = get_state(torch().default_generator)
        if torch().cuda.is_initialized():
            states["cuda"] = _device_state("cuda")
        for kind, index in _places(devices):
            if _library(kind):
                states[f"{kind}:{index}"] = _device_state(kind, index)
    return states


def _places(devices: Iterable[Any]) -> list[tuple[str, int]]:
    return sorted({(each.type, each.index or 0) for each in devices if each.type != "cpu"})


def usable(
    states: dict[str, dict[str, Any]], devices: Iterable[Any] = ()
) -> dict[str, dict[str, Any]]:
    """Leaves out the generators that this process lacks. Those of the devices that the state was on
    go, in order, to `devices`, which need not have the indices that they had in the saving job."""
    found = {name: state for name, state in states.items() if name in ("python", "numpy")}
    if "torch" not in states or not has_torch():
        return found
    found["torch"] = states["torch"]
    if "cuda" in states and torch().cuda.is_available():
        found["cuda"] = states["cuda"]
    for kind in filter(_library, {name.partition(":")[0] for name in states if ":" in name}):
        saved = [name for name in states if name.startswith(f"{kind}:")]
        own = [f"{kind}:{index}" for each, index in _places(devices) if each == kind]
        if not own:  # a trainer that moves its model after the load
            saved = [name for name in saved if states[name] != states.get(kind)]
            count = getattr(torch(), kind).device_count()
            own = [name for name in saved if int(name.partition(":")[2]) < count]
        found.update(zip(own, map(states.__getitem__, saved)))
    return found


def set_process_state(states: dict[str, dict[str, Any]]) -> None:
    random.setstate(states["python"]["state"])
    np.random.set_state(states["numpy"]["state"])
    for name, saved in states.items():
        if name == "torch":
            set_state(torch().default_generator, saved)
        elif saved.get("sort") == "torch":
            kind, _, index = name.partition(":")
            place = [int(index)] if index else []  # without one, it is the current device
            getattr(torch(), kind).set_rng_state(_byte_tensor(saved["state"]), *place)
