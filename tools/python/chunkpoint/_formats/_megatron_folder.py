"""What chunkpoint.megatron saved, as Megatron's own folder: DCP's files, and two beside them."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from .._engine._tensors import torch
from .._state._tree import Node
from . import _dcp_write
from ._dcp_write import Read

_COMMON, _CONFIG = FILES = ("common.pt", "metadata.json")


def is_one(root: Node) -> bool:
    return root.children().keys() >= set(FILES)


def write(path: Path, state: dict[str, Any], origins: Any, read: Read) -> None:
    common = _dcp_write.filled(state.pop(_COMMON, {}), origins, read)
    config = state.pop(_CONFIG, None)
    _dcp_write.write(path, state, origins, read, facts={})
    if config is not None:
        torch().save(common, path / _COMMON)
        (path / _CONFIG).write_text(json.dumps(config), "utf-8")
