"""Lightning's own checkpoint files: finding them, and reading imported ones."""

from __future__ import annotations

import importlib
import os
import warnings
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .._engine._handles import Checkpoint
    from .._run._run import Run


def is_file(path: Any) -> bool:
    """Whether `ckpt_path` is one of Lightning's own checkpoints, which it reads itself."""
    if not isinstance(path, str):
        return isinstance(path, os.PathLike)
    named = path == "hpc" or "://" in path or path.lower().endswith(".ckpt")
    return named or os.path.isfile(path) or os.path.isfile(os.path.join(path, "meta.pt"))


def last(trainer: Any) -> str:
    """The file that "last" would mean without Chunkpoint. Empty if there is none."""
    connector = trainer._checkpoint_connector
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*there is no last checkpoint")
        path = type(connector)._parse_ckpt_path(connector, trainer.state.fn, "last", True, True)
    return str(path or "")


def read(run: Run, imported: Checkpoint, package: str) -> dict[str, Any]:
    """Collective. An older Lightning may have written it."""
    migration = importlib.import_module(package + ".utilities.migration")
    return dict(migration.migrate_checkpoint(run.load(imported))[0])
