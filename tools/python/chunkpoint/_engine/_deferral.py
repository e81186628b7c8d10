"""The deferred wait: what only an optimizer's step changes is copied behind forward and backward.

A tensor qualifies by its memory, which must lie within a parameter or a state tensor of one of the
state's optimizers. That covers shards and views of them, and leaves out the copies that a
state_dict() may make, and the gathered parameters that FSDP frees in mid-step."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

from .._errors import Error, some
from ._devices import Defers, Device
from ._library import check, lib
from ._tensors import derives, tensor_sort, torch


def _hookable(optimizer: Any) -> Any:
    """The optimizer whose hooks run before each step, or None if there is none to rely on."""
    while derives(type(optimizer), "accelerate.optimizer", "AcceleratedOptimizer"):
        optimizer = optimizer.optimizer
    hooked = getattr(type(optimizer).step, "hooked", False)
    if not hooked or "_optimizer_step_pre_hooks" not in vars(optimizer):
        return None
    # Such a step is meant to be replayed from a CUDA graph, which runs no hooks.
    return None if any(group.get("capturable") for group in optimizer.param_groups) else optimizer


def _ranges(values: Iterable[Any]) -> Iterator[tuple[int, int]]:
    """The addresses of those that are contiguous tensors. The host and CUDA share one space."""
    strided = torch().strided
    for value in values:
        local = value._local_tensor if tensor_sort(type(value)) == "dtensor" else value
        if (
            tensor_sort(type(local)) == "torch"
            and local.layout is strided
            and local.is_contiguous()
        ):
            yield local.data_ptr(), local.data_ptr() + local.nbytes


def _stepped(optimizer: Any) -> Iterator[Any]:
    for group in optimizer.param_groups:
        yield from group["params"]
    for state in optimizer.state.values():
        yield from state.values() if isinstance(state, dict) else ()


def _renormalized(models: list[Any]) -> Iterator[Any]:
    """An embedding with max_norm changes its own weight in forward."""
    for model in models:
        for module in model.modules():
            if vars(module).get("max_norm") is not None:
                yield getattr(module, "weight", None)


class Deferral:
    """A run's hooks, and the tensors that its latest save may still be reading."""

    def __init__(self, run: Any, notes: list[str]) -> None:
        self._run, self._notes = run, notes
        self._hooks: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
        self._device: int | None = None  # set while there is something to wait for
        self._held: list[tuple[str, Any, int]] = []  # names, tensors and their versions

    def chooser(self, optimizers: list[Any], models: list[Any]) -> Defers:
        """For one save: says whether a CUDA tensor's copy may wait, and if so takes it on."""
        stepping = [each for each in map(_hookable, optimizers) if each is not None]
        owned = sorted(span for each in stepping for span in _ranges(_stepped(each)))
        changing = list(_ranges(_renormalized(models)))
        for optimizer in stepping:
            self._hook(optimizer)

        def defers(name: str, local: Any) -> bool:
            first = local.data_ptr()
            end, at = first + local.nbytes, bisect_right(owned, (first, math.inf))
            if at == 0 or end > owned[at - 1][1] or not local.is_contiguous():
                return False
            if local.is_inference() or any(low < end and first < high for low, high in changing):
                return False
            # An alias, since a parameter lets go of its memory when its `data` is replaced.
            alias = local.detach()
            self._held.append((name, alias, alias._version))
            self._device = local.get_device()
            return True

        return defers

    def _hook(self, optimizer: Any) -> None:
        if optimizer not in self._hooks:
            hook = torch().compiler.disable(self._before_step)
            self._hooks[optimizer] = handle = optimizer.register_step_pre_hook(hook)
            # Another hook may change the parameters.
            optimizer._optimizer_step_pre_hooks.move_to_end(handle.id, last=False)

    def _before_step(self, *_: Any) -> None:
        try:
            self.fence()
        except Error as failure:  # the engine has waited itself, so the step may go on
            self._notes.append(f"the host waited for a save's copy in place of the GPU: {failure}")

    def fence(self) -> None:
        """Makes the current stream wait for the copy. A later step may be on another stream, so
        this has work to do until the save ends."""
        index = self._device
        if index is None:
            return
        device = Device(index)
        with device.current():
            if torch().cuda.is_current_stream_capturing():  # nothing runs until the replay
                return
            check(lib.ckpt_run_fence(self._run, device.stream.cuda_stream))
        for tensor in self._let_go():
            tensor.record_stream(device.stream)

    def end(self) -> None:
        """The save has ended."""
        self._device = None
        self._let_go()

    def _let_go(self) -> list[Any]:
        held, self._held = self._held, []
        if changed := [f'"{name}"' for name, tensor, version in held if tensor._version != version]:
            self._notes.append(
                f"{some(changed)} changed between save() and the optimizer's step, so that "
                "checkpoint may mix old and new values: with deferred_wait, call run.fence() first"
            )
        return [tensor for _, tensor, _ in held]

    def close(self) -> None:
        self.end()
        while self._hooks:
            self._hooks.popitem()[1].remove()
