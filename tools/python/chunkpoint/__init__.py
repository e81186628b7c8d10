"""Chunkpoint: checkpoints for training jobs. docs/python.md is the manual.

Where to start reading:

  a run          _opening, _run and _session; _ranks, _gathering and _wire for several ranks
  a save         _capture walks the state, and makes _pieces and the tree that _tree describes
  a load         _loading leads _restore, which fills a state, or _build, which makes one
  the engine     _library declares the C API, and _engine wraps its handles
  other formats  _foreign, _importing and _export; _command serves the command line
  the plug-ins   dcp, lightning and transformers, with _dcp_*, _lightning_* and _trainer*
"""

import importlib as _importlib
import typing as _typing

from ._commits import Commit
from ._engine import Checkpoint
from ._errors import (
    CheckpointWarning,
    ConflictError,
    CorruptError,
    DeviceError,
    Error,
    ExistsError,
    InvalidError,
    MismatchError,
    NoSpaceError,
    NotFoundError,
    StorageError,
    TimedOutError,
)
from ._foreign import load
from ._importing import ImportedFolder, import_checkpoint, import_run
from ._library import lib as _lib
from ._loading import Loaded
from ._markers import RNG, Files, FlatShard, PerRank, Trainable
from ._opening import open
from ._resuming import Resumed
from ._run import Run
from ._saving import MirrorLag, Save, Saved

__version__: str = _lib.ckpt_version().decode()

__all__ = [
    "RNG",
    "Checkpoint",
    "CheckpointWarning",
    "Commit",
    "ConflictError",
    "CorruptError",
    "DeviceError",
    "Error",
    "ExistsError",
    "Files",
    "FlatShard",
    "ImportedFolder",
    "InvalidError",
    "Loaded",
    "MirrorLag",
    "MismatchError",
    "NoSpaceError",
    "NotFoundError",
    "PerRank",
    "Resumed",
    "Run",
    "Save",
    "Saved",
    "StorageError",
    "TimedOutError",
    "Trainable",
    "import_checkpoint",
    "import_run",
    "load",
    "open",
]

if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """The plug-ins import their libraries, so each is imported when it is first named."""
        if name in ("dcp", "lightning", "transformers"):
            return _importlib.import_module(f".{name}", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
