"""The C API as ctypes sees it. ctypes releases the GIL for every call that may wait."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import operator
import os
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_double, c_int, c_size_t, c_uint, c_void_p
from ctypes import c_int32 as i32
from ctypes import c_int64 as i64
from ctypes import c_uint32 as u32
from ctypes import c_uint64 as u64
from pathlib import Path
from typing import Any

from .._errors import Error, InvalidError, as_error, from_status

ECORRUPT, EPENDING, EUNSUPPORTED = 5, 17, 18
EPICKLED, EINCOMPLETE = 20, 21
SHARED = -1
MAX_METRICS = 10000
TENSOR, BLOB, FILE = 0, 1, 2
PIECE_FLAT, PIECE_PER_RANK, PIECE_LOWEST_RANK, PIECE_FROZEN = 1, 2, 4, 8
PIECE_DEVICE, PIECE_DEFERRED = 16, 32
STORE_MUST_EXIST, STORE_READ_ONLY, STORE_NO_COMPRESSION, STORE_DELTAS = 1, 2, 4, 16
STORE_FORCE, STORE_DRY_RUN = 8, 32
WATCH_NEWEST = 1
LIST_REMOVED, LIST_METADATA, LIST_PATTERN = 1, 2, 4
REMOVE_TAGGED, REMOVE_EVERYWHERE, REMOVE_LOCAL_ONLY = 1, 2, 4
PRUNE_DRY_RUN = 1
SYNC_PRUNE = 1
VALUE_NULL, VALUE_INTEGER, VALUE_REAL, VALUE_TEXT = 0, 1, 2, 3
KEEP_LAST, KEEP_LOWEST, KEEP_HIGHEST, KEEP_EVERY, KEEP_YOUNGER, KEEP_UNMEASURED = 1, 2, 3, 4, 5, 6
MATCH_NONE, MATCH_INSIDE, MATCH_WHOLE = 0, 1, 2
RUN_IMPORT = 1
SAVE_OVERWRITE, SAVE_BLOCKING, SAVE_BEST_ONLY = 1, 2, 4
RUN_SET_MIRROR_POLICY = 4
EXPORT_OVERWRITE, EXPORT_WITH_BASE, EXPORT_MERGE_ADAPTER = 1, 2, 4
RUN_GATHER = 8
RUN_NODE_LOCAL = 16
SHARING_NEEDED = 2
COMM_CREATE_NCCL = 1
IMPORT_RAW = 1
WEIGHTS_PICKLES = 1
RESUME_AUTO, RESUME_MUST, RESUME_FRESH = 0, 1, 2


class Sized(ctypes.Structure):
    """A struct that starts with its own size."""

    def __init__(self, **fields: Any) -> None:
        super().__init__(struct_size=ctypes.sizeof(self), **fields)


class Piece(Sized):
    _fields_ = (
        ("struct_size", u32),
        ("flags", u32),
        ("name", c_void_p),
        ("kind", c_uint),
        ("dtype", c_uint),
        ("ndim", u32),
        ("rank", u32),
        ("shape", c_void_p),
        ("offset", c_void_p),
        ("extent", c_void_p),
        ("first", i64),
        ("count", i64),
        ("strides", c_void_p),
        ("data", c_void_p),
        ("size", u64),
        ("stream", c_void_p),
        ("stream_arg", c_void_p),
        ("device_stream", c_void_p),
    )


class Progress(Sized):
    _fields_ = (
        ("struct_size", u32),
        ("done_bytes", u64),
        ("total_bytes", u64),
        ("written_bytes", u64),
        ("read_bytes", u64),
        ("reused_bytes", u64),
        ("freed_bytes", u64),
        ("stall_us", u64),
        ("elapsed_us", u64),
        ("id", ctypes.c_char * 33),
    )


class MirrorLag(Sized):
    _fields_ = (
        ("struct_size", u32),
        ("checkpoints", u64),
        ("logical_bytes", u64),
        ("behind_ms", i64),
        ("mirrored_step", i64),
        ("status", c_int),
        ("message", ctypes.c_char * 1024),
    )


class StoreOptions(Sized):
    _fields_ = (
        ("struct_size", u32),
        ("flags", u32),
        ("threads", u32),
        ("staging_bytes", u64),
        ("min_free_bytes", u64),
        ("timeout_ms", i64),
    )


class Metric(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("value", c_double))


class Info(ctypes.Structure):
    _fields_ = (
        ("id", c_char_p),
        ("run", c_char_p),
        ("step", i64),
        ("generation", u64),
        ("state", c_uint),
        ("world_size", u32),
        ("created_ms", i64),
        ("removed_ms", i64),
        ("logical_bytes", u64),
        ("new_bytes", u64),
        ("parent", c_char_p),
        ("base", c_char_p),
        ("metadata", c_char_p),
        ("metrics", POINTER(Metric)),
        ("metric_count", c_size_t),
        ("tags", POINTER(c_char_p)),
        ("tag_count", c_size_t),
        ("attachments", POINTER(c_char_p)),
        ("attachment_count", c_size_t),
        ("share", u32),
        ("share_count", u32),
        ("nan_count", i64),
        ("nan_tensors", POINTER(c_char_p)),
        ("nan_tensor_count", c_size_t),
    )


class Rule(Sized):
    _fields_ = (
        ("struct_size", u32),
        ("kind", c_uint),
        ("count", i64),
        ("metric", c_char_p),
        ("from_step", i64),
    )


class CommitEvent(ctypes.Structure):
    _fields_ = (
        ("saved", POINTER(Info)),
        ("best", POINTER(Info)),
        ("best_metric", c_char_p),
        ("best_value", c_double),
        ("best_count", c_size_t),
        ("removed_count", c_size_t),
        ("elapsed_us", u64),
        ("stall_us", u64),
    )


class Message(ctypes.Structure):
    _fields_ = (("peer", u32), ("sends", u32), ("data", c_void_p), ("size", c_size_t))


class Role(Sized):
    _fields_ = (
        ("struct_size", u32),
        ("writers", u32),
        ("blind_ranks", u32),
        ("writes", u32),
        ("is_blind", u32),
        ("nodes", u64),
        ("node", u64),
    )


StreamFn = CFUNCTYPE(c_int, c_void_p, u64, c_void_p, c_size_t)
GatherFn = CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p, c_size_t)
ExchangeFn = CFUNCTYPE(c_int, c_void_p, POINTER(Message), c_size_t)
CommitFn = CFUNCTYPE(None, c_void_p, POINTER(CommitEvent))
PickleFn = CFUNCTYPE(c_int, c_void_p, c_void_p, POINTER(c_void_p), POINTER(c_size_t))
RestoreFn = CFUNCTYPE(c_int, c_void_p, c_void_p)


StreamGetterFn = ctypes.CFUNCTYPE(c_void_p, c_void_p)


class Comm(Sized):
    _fields_ = (
        ("struct_size", u32),
        ("rank", u32),
        ("world_size", u32),
        ("all_gather", GatherFn),
        ("arg", c_void_p),
        ("exchange", ExchangeFn),
        ("nccl", c_void_p),
        ("flags", u64),
        ("fan_in", GatherFn),
        ("fan_out", GatherFn),
        ("training_stream", StreamGetterFn),
    )


class RunOptions(Sized):
    _fields_ = (
        ("struct_size", u32),
        ("flags", u32),
        ("comm", POINTER(Comm)),
        ("rules", POINTER(Rule)),
        ("rule_count", c_size_t),
        ("every_steps", i64),
        ("every_ms", i64),
        ("on_commit", CommitFn),
        ("on_commit_arg", c_void_p),
        ("job", c_char_p),
        ("mirror", c_void_p),
        ("mirror_rules", POINTER(Rule)),
        ("mirror_rule_count", c_size_t),
        ("writers", u64),
        ("window_bytes", u64),
    )


class SaveOptions(Sized):
    _fields_ = (
        ("struct_size", u32),
        ("flags", u32),
        ("metrics", POINTER(Metric)),
        ("metric_count", c_size_t),
        ("tags", POINTER(c_char_p)),
        ("tag_count", c_size_t),
        ("metadata", c_char_p),
        ("base", c_char_p),
    )


class Entry(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("kind", c_uint),
        ("dtype", c_uint),
        ("ndim", u32),
        ("rank", i32),
        ("shape", POINTER(i64)),
        ("size", u64),
    )


class ResumeOptions(Sized):
    _fields_ = (
        ("struct_size", u32),
        ("mode", c_uint),
        ("ref", c_char_p),
        ("pieces", c_void_p),
        ("piece_count", c_size_t),
        ("restore", RestoreFn),
        ("restore_arg", c_void_p),
        ("flags", u32),
        ("start_from", c_char_p),
    )


class WatchOptions(Sized):
    _fields_ = (
        ("struct_size", u32),
        ("metric", c_char_p),
        ("from_step", i64),
        ("until", c_char_p),
        ("idle_ms", i64),
        ("poll_ms", i64),
        ("pieces", c_void_p),
        ("piece_count", c_size_t),
        ("restore", RestoreFn),
        ("restore_arg", c_void_p),
        ("flags", u32),
    )


class ImportOptions(Sized):
    _fields_ = (
        ("struct_size", u32),
        ("flags", u32),
        ("save", POINTER(SaveOptions)),
        ("read_pickles", PickleFn),
        ("read_pickles_arg", c_void_p),
    )


class WeightsOptions(Sized):
    _fields_ = (("struct_size", u32), ("flags", u32), ("timeout_ms", i64))


class ExportOptions(Sized):
    _fields_ = (
        ("struct_size", u32),
        ("flags", u32),
        ("only", POINTER(c_char_p)),
        ("only_count", c_size_t),
        ("strip", c_char_p),
        ("dtype", c_uint),
        ("max_shard_bytes", u64),
        ("format", c_uint),
        ("average", POINTER(c_void_p)),
        ("average_count", c_size_t),
    )


class GcOptions(Sized):
    _fields_ = (("struct_size", u32), ("silent_ms", i64))


class SyncOptions(Sized):
    _fields_ = (("struct_size", u32), ("flags", u32), ("as", c_char_p))


class Value(ctypes.Structure):
    _fields_ = (("type", c_uint), ("integer", i64), ("real", c_double), ("text", c_char_p))


_P, _TEXT = c_void_p, c_char_p

# The result, then the arguments. ckpt_error_set is variadic, so only its fixed ones are listed.
PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "ckpt_version": (_TEXT,),
    "ckpt_error_message": (_TEXT,),
    "ckpt_error_set": (c_int, c_int, _TEXT),
    "ckpt_dtype_name": (_TEXT, c_uint),
    "ckpt_dtype_parse": (c_uint, _TEXT),
    "ckpt_dtype_bits": (c_uint, c_uint),
    "ckpt_table_rows": (c_size_t, _P),
    "ckpt_table_columns": (c_size_t, _P),
    "ckpt_table_column_key": (_TEXT, _P, c_size_t),
    "ckpt_table_get": (POINTER(Value), _P, c_size_t, c_size_t),
    "ckpt_table_free": (None, _P),
    "ckpt_op_wait": (c_int, _P, i64),
    "ckpt_op_cancel": (None, _P),
    "ckpt_op_progress": (c_int, _P, _P),
    "ckpt_op_close": (None, _P),
    "ckpt_store_open": (c_int, _P, _TEXT, _P),
    "ckpt_store_close": (None, _P),
    "ckpt_store_next_warning": (c_uint, _P, _P, c_size_t),
    "ckpt_op_report": (_P, _P),
    "ckpt_store_resolve": (c_int, _P, _P, _TEXT, c_uint),
    "ckpt_store_runs": (c_int, _P, _P, _TEXT),
    "ckpt_store_list": (c_int, _P, _P, _TEXT, c_uint),
    "ckpt_store_query_with": (c_int, _P, _P, _TEXT, _P, c_size_t),
    "ckpt_store_usage": (c_int, _P, _P),
    "ckpt_store_set_metrics": (c_int, _P, _TEXT, _P, c_size_t),
    "ckpt_store_tag": (c_int, _P, _TEXT, _TEXT),
    "ckpt_store_untag": (c_int, _P, _TEXT, _TEXT),
    "ckpt_store_attach": (c_int, _P, _P, _TEXT, _TEXT, _TEXT),
    "ckpt_store_detach": (c_int, _P, _TEXT, _TEXT),
    "ckpt_store_remove": (c_int, _P, _TEXT, c_uint),
    "ckpt_store_remove_run": (c_int, _P, _P, _TEXT, c_uint),
    "ckpt_store_lineage": (c_int, _P, _P, _TEXT),
    "ckpt_store_policy": (c_int, _P, _P, _TEXT),
    "ckpt_store_set_policy": (c_int, _P, _TEXT, _P, c_size_t),
    "ckpt_store_prune": (c_int, _P, _P, _TEXT, c_uint),
    "ckpt_store_gc": (c_int, _P, _P, _P),
    "ckpt_store_verify": (c_int, _P, _P, _TEXT),
    "ckpt_store_repair": (c_int, _P, _P, _P),
    "ckpt_store_sync_with": (c_int, _P, _P, _P, _P, c_size_t, _P),
    "ckpt_store_drain": (c_int, _P, _P, _TEXT),
    "ckpt_store_import": (c_int, _P, _P, _TEXT, _TEXT, i64, _P),
    "ckpt_store_import_run": (c_int, _P, _P, _TEXT, _TEXT, _P),
    "ckpt_list_count": (c_size_t, _P),
    "ckpt_list_get": (POINTER(Info), _P, c_size_t),
    "ckpt_list_free": (None, _P),
    "ckpt_run_open": (c_int, _P, _P, _TEXT, _P),
    "ckpt_run_list": (c_int, _P, _P, c_uint),
    "ckpt_run_resolve": (c_int, _P, _P, _TEXT, c_uint),
    "ckpt_run_set_metrics": (c_int, _P, _TEXT, _P, c_size_t),
    "ckpt_run_attach": (c_int, _P, _P, _TEXT, _TEXT, _TEXT),
    "ckpt_run_await_mirror": (c_int, _P, _P),
    "ckpt_run_mirror_lag": (c_int, _P, _P),
    "ckpt_run_is_mirrored": (c_int, _P, _P, c_char_p),
    "ckpt_checkpoint_sharing": (c_uint, _P),
    "ckpt_run_close": (c_int, _P),
    "ckpt_run_due": (c_int, _P, _P, i64),
    "ckpt_run_request_save": (None, _P),
    "ckpt_run_would_be_best": (c_int, _P, _P, _TEXT, c_double, i64),
    "ckpt_run_vote": (c_int, _P, _P, c_int),
    "ckpt_run_checkpoint": (c_int, _P, _P, _TEXT),
    "ckpt_run_resume": (c_int, _P, _P, _P),
    "ckpt_run_wait": (c_int, _P, i64),
    "ckpt_run_role": (c_int, _P, _P),
    "ckpt_run_fence": (c_int, _P, _P),
    "ckpt_device_check": (c_int,),
    "ckpt_save_begin": (c_int, _P, _P, i64, _P),
    "ckpt_save_add": (c_int, _P, _P, c_size_t),
    "ckpt_save_submit": (c_int, _P, _P),
    "ckpt_checkpoint_open": (c_int, _P, _P, _TEXT),
    "ckpt_checkpoint_open_attachment": (c_int, _P, _P, _TEXT, _TEXT),
    "ckpt_checkpoint_close": (None, _P),
    "ckpt_checkpoint_info": (POINTER(Info), _P),
    "ckpt_checkpoint_read_bytes": (u64, _P),
    "ckpt_checkpoint_count": (c_size_t, _P),
    "ckpt_checkpoint_entry": (POINTER(Entry), _P, c_size_t),
    "ckpt_checkpoint_stats": (c_int, _P, _P),
    "ckpt_checkpoint_diff_values": (c_int, _P, _P, _P),
    "ckpt_checkpoint_diff": (c_int, _P, _P, _P),
    "ckpt_export_choose": (c_int, _P, _P, _TEXT, _P),
    "ckpt_average_open": (c_int, _P, _P, _P, _P),
    "ckpt_average_has": (c_uint, _P, _TEXT, c_int),
    "ckpt_average_read": (c_int, _P, _P, c_uint, _P, _TEXT, c_int),
    "ckpt_average_close": (None, _P),
    "ckpt_checkpoint_export": (c_int, _P, _P, _TEXT, _P),
    "ckpt_checkpoint_scatter": (c_int, _P, _P, c_size_t),
    "ckpt_draft_open": (c_int, _P, _TEXT),
    "ckpt_draft_path": (_TEXT, _P),
    "ckpt_draft_commit": (c_int, _P),
    "ckpt_draft_close": (None, _P),
    "ckpt_load_begin": (c_int, _P, _P),
    "ckpt_load_add": (c_int, _P, _P, c_size_t),
    "ckpt_load_prefetch": (c_int, _P, _P),
    "ckpt_load_submit": (c_int, _P, _P),
    "ckpt_watch_open": (c_int, _P, _P, _P),
    "ckpt_watch_next": (c_int, _P, _P, i64),
    "ckpt_watch_close": (None, _P),
    "ckpt_weights_open": (c_int, _P, _TEXT, _P),
    "ckpt_weights_close": (None, _P),
    "ckpt_weights_count": (c_size_t, _P),
    "ckpt_weights_entry": (POINTER(Entry), _P, c_size_t),
    "ckpt_weights_prefetch": (c_int, _P, _P, _P, c_size_t),
    "ckpt_weights_pickles": (c_int, _P, _P),
    "ckpt_weights_digest": (c_int, _P, _TEXT),
    "ckpt_weights_fetch": (c_int, _P, _P, c_size_t),
    "ckpt_weights_load": (c_int, _P, _P, _P, c_size_t),
    "ckpt_progress_show": (None, _P, c_size_t, _P, _TEXT),
    "ckpt_size_parse": (c_int, _P, _TEXT),
    "ckpt_cast_parse": (c_int, _P, _TEXT),
    "ckpt_name_match": (c_uint, _TEXT, _P, c_size_t),
    "ckpt_name_strip": (_TEXT, _TEXT, _TEXT),
    "ckpt_casts_open": (c_int, _P, _P, c_uint),
    "ckpt_casts_choose": (c_int, _P, _P, _TEXT, c_uint, u32),
    "ckpt_casts_close": (None, _P),
    "ckpt_pieces_sum": (c_int, _P, _P, c_size_t),
    "ckpt_base_find": (c_int, _P, _TEXT, _P, c_size_t, c_uint),
    "ckpt_name_unwrap": (None, _P),
    "ckpt_cast": (c_int, _P, c_uint, _P, c_uint, c_size_t),
}
# These are quick, and called for each name. Beside a busy thread, getting the GIL back takes 5 ms.
_KEEP_THE_GIL = ("ckpt_name_match", "ckpt_name_strip", "ckpt_casts_choose")


def _find() -> Path:
    chosen = os.environ.get("CHUNKPOINT_LIBRARY")
    if chosen:
        return Path(chosen)
    package = Path(__file__).resolve().parents[1]
    bundled = package / "libchunkpoint.so"
    built = package.parent.parent.parent / "build" / bundled.name
    return built if built.exists() and not bundled.exists() else bundled


def _load() -> ctypes.CDLL:
    # A library that was built from source shares the names of OpenSSL and SQLite with Python, whose
    # own versions must be the ones that are loaded.
    for name in ("ssl", "hashlib", "sqlite3"):
        with contextlib.suppress(ImportError):  # Python may have been built without them
            importlib.import_module(name)
    try:
        library = ctypes.CDLL(str(_find()))
    except OSError as cause:
        raise ImportError(
            f"cannot load the Chunkpoint library ({cause}): build it, or set CHUNKPOINT_LIBRARY"
        ) from cause
    for name, (result, *arguments) in PROTOTYPES.items():
        if name in _KEEP_THE_GIL:
            setattr(library, name, ctypes.PYFUNCTYPE(result)((name, library)))
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


lib = _load()


def failure(status: int) -> Error:
    """The error that this thread's latest call reported."""
    return from_status(status, lib.ckpt_error_message().decode("utf-8", "backslashreplace"))


def check(status: int) -> None:
    if status != 0:
        raise failure(status)


def report(cause: BaseException) -> int:
    """Hands an exception to the engine as a message, and returns its status."""
    error = as_error(cause)
    message = str(error).encode("utf-8", "backslashreplace")
    return int(lib.ckpt_error_set(error.status, b"%s", message))


def create(function: Any, *arguments: Any) -> c_void_p:
    """Calls a function whose first argument receives a handle."""
    handle = c_void_p()
    check(function(ctypes.byref(handle), *arguments))
    return handle


def text(value: object, what: str) -> bytes:
    """A C string. The engine checks the rest, but would not see past a NUL."""
    if not isinstance(value, str) or "\0" in value:
        raise InvalidError(f"{what} must be text without NUL characters, not {value!r}")
    try:
        return value.encode("utf-8", "surrogateescape")
    except UnicodeEncodeError:
        raise InvalidError(f"{what} is not valid Unicode: {value!r}") from None


def whole_number(value: Any, what: str) -> int:
    """ctypes would wrap a number that is out of range without a word."""
    try:
        number = (
            int(value) if isinstance(value, float) and value % 1 == 0 else operator.index(value)
        )
    except TypeError:
        number = -1
    if not 0 <= number < 1 << 63:
        raise InvalidError(f"{what} must be a whole number from 0 to 2^63 - 1, not {value!r}")
    return number
