"""Loading into tensors on the meta device, which have a shape and no memory."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from .._engine._tensors import derives, tensor_sort, torch
from .._errors import InvalidError, some
from .._state import _composites


def is_meta(tensor: Any) -> bool:
    is_tensor = tensor_sort(type(tensor)) in ("torch", "dtensor", "composite")
    return is_tensor and not _composites.is_lazy(tensor) and bool(tensor.is_meta)


def _device(tensor: Any) -> Any:
    if tensor_sort(type(tensor)) == "dtensor":
        return tensor.device_mesh.device_type
    default = torch().get_default_device()
    return "cpu" if default.type == "meta" else default


class Materialized:
    """The tensors that one load has given memory. Each stays the object that it was, so ties hold,
    and so does an optimizer that was built on the meta device."""

    def __init__(self) -> None:
        self._shells: dict[int, tuple[Any, Any]] = {}

    def __contains__(self, tensor: Any) -> bool:
        return id(tensor) in self._shells

    def add(self, tensor: Any) -> None:
        if is_meta(tensor):
            made = torch().empty_like(tensor.detach(), device=_device(tensor))
            self._shells[id(tensor)] = (tensor, _composites.replace(tensor, made))

    def add_module(self, modules: list[Any]) -> None:
        for module in modules:
            for name, tensor in (*module._parameters.items(), *module._buffers.items()):
                if name not in module._non_persistent_buffers_set:
                    self.add(tensor)
        for module in modules:
            own = [module._buffers.get(name) for name in module._non_persistent_buffers_set]
            if any(map(is_meta, own)):
                self._compute_buffers(module, modules)

    def _compute_buffers(self, module: Any, modules: list[Any]) -> None:
        """No state dict has a buffer that is not persistent, so the model must make it again."""
        buffers = {n: module._buffers.get(n) for n in module._non_persistent_buffers_set}
        unset = {name: each for name, each in buffers.items() if is_meta(each)}
        real = [
            each for each in module._parameters.values() if each is not None and each not in self
        ]
        for each in unset.values():
            self.add(each)
            each.fill_(_blank(each))
        with torch().random.fork_rng(devices=[]), torch().no_grad():
            for initialize in () if real else _initializers(module, modules):
                initialize()
                if not any(_is_blank(module._buffers[name]) for name in unset):
                    return
        raise InvalidError(
            f"the buffer {some(sorted(unset))} of its {type(module).__name__} is on the meta "
            "device and in no state dict: give it values first, or set them in reset_parameters()"
        )

    def give_back(self, tensors: Iterable[Any] | None = None) -> None:
        """Those that the load does not fill go back to the meta device; by default, all."""
        for key in list(self._shells) if tensors is None else map(id, tensors):
            if key in self._shells:
                _composites.swap(*self._shells.pop(key))


def _blank(buffer: Any) -> Any:
    if buffer.is_floating_point() or buffer.is_complex():
        return float("nan")
    return False if buffer.dtype == torch().bool else torch().iinfo(buffer.dtype).max


def _is_blank(buffer: Any) -> bool:
    if buffer.is_meta or buffer.is_floating_point() or buffer.is_complex():
        return bool(buffer.is_meta or buffer.isnan().any())
    return buffer.numel() > 0 and bool((buffer == _blank(buffer)).all())


def _initializers(module: Any, modules: list[Any]) -> Iterable[Any]:
    """As from_pretrained and FSDP do it for a model that they build on the meta device."""
    for model in reversed(modules):
        is_model = derives(type(model), "transformers.modeling_utils", "PreTrainedModel")
        if is_model and any(each is module for each in model.modules()):
            yield lambda model=model: model._init_weights(module)
    if hasattr(module, "reset_parameters"):
        yield module.reset_parameters
