"""The copy that an async_save makes. PyTorch's own stager takes only dense tensors."""

from __future__ import annotations

from typing import Any

from torch.distributed.checkpoint._state_dict_stager import StateDictStager

from .._engine._tensors import tensor_sort
from .._state import _composites


class Stager(StateDictStager):
    """Not a DefaultStager, which wraps this class and in PyTorch 2.11 works only once."""

    def _offload_tensor(self, x: Any, memo: Any, *args: Any, **kwargs: Any) -> Any:
        base: Any = StateDictStager

        def offload(tensor: Any) -> Any:
            return base.deepcopy_with_tensor_offload(self, tensor, memo)

        if not _composites.is_composite(x):
            return base._offload_tensor(self, x, memo, *args, **kwargs)
        if tensor_sort(type(x)) == "dtensor":
            return type(x)(offload(x._local_tensor), x._spec, requires_grad=False)
        form, parts = _composites.split(x)
        return _composites.join(form, {name: offload(part) for name, part in parts.items()})
