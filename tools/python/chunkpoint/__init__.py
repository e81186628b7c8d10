"""Chunkpoint: checkpoints for training jobs. docs/python.md is the manual.

Each package imports only those below it:

  accelerate, deepspeed, jax, megatron, torchtitan
                                 adapters, which import only the names that are listed here
  dcp, lightning, transformers   the plug-ins; _command serves the command line
  _adapters                      what the plug-ins are made of
  _run                           the Run and the Store that users hold: start at Run.save
  _formats                       PyTorch's own files
  _save, _load                   from a state to pieces, and from a checkpoint to a state
  _models                        modules, optimizers, transformers and PEFT
  _state                         what a state may hold, and the tree that describes it
  _ranks                         how ranks talk
  _engine                        the C library, and tensors as memory
"""

import importlib as _importlib
import typing as _typing

from ._adapters._common import require
from ._adapters._data_position import DataPosition
from ._engine._handles import Checkpoint
from ._engine._library import lib as _lib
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
from ._formats._imports import ImportedFolder, import_checkpoint, import_run
from ._formats._weights import load
from ._load._loading import Loaded
from ._ranks._communicator import Communicator, register_group
from ._run._commits import Commit
from ._run._open import open
from ._run._resume import Resumed
from ._run._run import Run
from ._run._save import MirrorLag, Save, Saved
from ._run._store import Store
from ._state._markers import RNG, Files, FlatShard, PerRank, Trainable, Weights
from ._state._registry import register
from ._state._shards import Shard

__version__: str = _lib.ckpt_version().decode()

__all__ = [
    "RNG",
    "Checkpoint",
    "CheckpointWarning",
    "Commit",
    "Communicator",
    "ConflictError",
    "CorruptError",
    "DataPosition",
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
    "Shard",
    "StorageError",
    "Store",
    "TimedOutError",
    "Trainable",
    "Weights",
    "import_checkpoint",
    "import_run",
    "load",
    "open",
    "register",
    "register_group",
    "require",
]

if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """The plug-ins import their libraries, so each is imported when it is first named."""
        lazy = "accelerate", "dcp", "lightning", "megatron", "torchtitan", "transformers"
        if name in (*lazy, "trackers"):
            return _importlib.import_module(f".{name}", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
