"""Chunkpoint: checkpoints for training jobs. docs/python.md is the manual."""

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
