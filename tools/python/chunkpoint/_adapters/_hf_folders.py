"""Hugging Face Trainer's own checkpoint folders, for a job that moves over from them. Trainer reads
them itself, whether they lie where it wrote them or have been imported."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from transformers.trainer_utils import get_last_checkpoint

from .._engine._handles import Checkpoint
from .._errors import NotFoundError
from .._run._run import Run
from . import _common

STATE = "trainer_state.json"


@contextmanager
def unpacked(trainer: Any, run: Run, checkpoint: Checkpoint) -> Iterator[str]:
    """Collective. An imported checkpoint as a folder again, for a while."""
    folder = os.path.join(trainer.args.output_dir, f".chunkpoint-{checkpoint.id}")

    def unpack() -> None:
        run.export(checkpoint, folder, overwrite=True)  # a killed job leaves it behind

    try:
        _common.look_up(run, unpack)
        yield folder
        trainer.accelerator.wait_for_everyone()
    finally:
        if run.rank == 0:
            shutil.rmtree(folder, ignore_errors=True)


def to_resume(stack: ExitStack, trainer: Any, run: Run, ref: Any) -> str | None:
    """Collective. The folder that `resume_from_checkpoint` stands for, if any."""
    if isinstance(ref, (str, os.PathLike)):
        if os.path.isfile(os.path.join(ref, STATE)):
            return os.fspath(ref)
        if isinstance(ref, os.PathLike) or (os.sep in ref and "@" not in ref and _is_path(ref)):
            raise NotFoundError(f"{ref} is not one of Trainer's checkpoints: it has no {STATE}")
    if found := _common.imported(run, "latest" if ref is True else ref, STATE):
        _common.continue_from(run, found)
        return stack.enter_context(unpacked(trainer, run, found))
    # Without Chunkpoint, True means this folder. A job that has just moved must not start anew.
    last = _common.look_up(run, _last_in, trainer.args.output_dir) if ref is True else None
    return last if last and _common.is_new(run) else None


def _is_path(ref: str) -> bool:
    """A run's name may have slashes too."""
    return os.path.basename(os.path.normpath(ref)).startswith("checkpoint-")


def _last_in(output_dir: str) -> str | None:
    return get_last_checkpoint(output_dir) if os.path.isdir(output_dir) else None
